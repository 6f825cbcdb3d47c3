//! Where a symlink that a guest has made would lead on the host. One that leads out of the folder would have
//! the host's own tools, or the next copy, read or write there.

use std::collections::HashMap;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use super::git::is_named_git;
use super::item::{Edit, Item, as_path};

/// The most symlinks that Linux follows in one path.
const MAX_HOPS: usize = 40;

/// The host's folder as it will be after some edits.
pub struct Links<'a> {
    top: &'a Path,
    edited: HashMap<&'a [u8], Option<&'a Item>>,
}

impl<'a> Links<'a> {
    pub fn after(top: &'a Path, edits: &'a [Edit]) -> Self {
        Self { top, edited: edits.iter().map(|edit| (&edit.place[..], edit.new.as_ref())).collect() }
    }

    /// Whether a link at `place` stays in the folder and out of `.git`. An edit may be left out as a conflict,
    /// so it must do so both with the edits and without them.
    pub fn stays_inside(&self, place: &[u8], target: &[u8]) -> bool {
        let on_host =
            |place: &[u8]| Some(self.top.join(as_path(place)).read_link().ok()?.into_os_string().into_vec());
        let after_edits = |place: &[u8]| match self.edited.get(place) {
            Some(Some(Item::Symlink(target))) => Some(target.bytes()),
            _ => on_host(place),
        };
        resolves_inside(place, target, on_host) && resolves_inside(place, target, after_edits)
    }
}

fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = Vec<u8>> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b".")).map(Vec::from)
}

/// `..` may only start a target. After a name, where it leads would change if that name became a link later.
fn resolves_inside(place: &[u8], target: &[u8], link_at: impl Fn(&[u8]) -> Option<Vec<u8>>) -> bool {
    let mut reached: Vec<_> = names(place).collect();
    let mut remaining = Vec::new();
    let mut target = target.to_vec();
    for _ in 0..MAX_HOPS {
        if target.starts_with(b"/")
            || names(&target).skip_while(|name| name == b"..").any(|name| name == b"..")
        {
            return false;
        }

        reached.pop();
        remaining.extend(names(&target).rev());
        target = loop {
            let Some(name) = remaining.pop() else { return true };
            if is_named_git(&name) {
                return false;
            }
            if name == b".." {
                if reached.pop().is_none() {
                    return false;
                }
                continue;
            }
            reached.push(name);
            if let Some(next) = link_at(&reached.join(&b'/')) {
                break next;
            }
        };
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Text;

    #[test]
    fn a_link_is_judged_by_where_it_leads_through_other_links() {
        let top = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("/etc", top.path().join("hosts-own")).unwrap();
        let link = |place: &str, target: &str| Edit {
            place: place.into(),
            old: None,
            new: Some(Item::Symlink(Text::from(target))),
        };
        let edits = [link("here", "."), link("loop", "loop")];
        let links = Links::after(top.path(), &edits);
        for (place, target, expected) in [
            ("a", "b", true),
            ("dir/a", "../b/./c", true),
            ("dir/a", "../here/dir", true),
            ("a", "/etc/passwd", false),
            ("dir/a", "../../b", false),
            ("a", "dir/../b", false),
            ("a", "hosts-own/passwd", false),
            ("a", "here/hosts-own", false),
            ("a", ".GIT/hooks", false),
            ("a", "loop", false),
        ] {
            assert_eq!(
                links.stays_inside(place.as_bytes(), target.as_bytes()),
                expected,
                "{place} -> {target}"
            );
        }
    }
}
