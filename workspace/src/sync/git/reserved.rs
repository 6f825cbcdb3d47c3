//! Git's own folders, which a sync never writes in and never makes. Git runs what their settings say.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::Path;

use super::repository::Repository;
use crate::sync::item::{Item, Place, as_path, is_within};

/// Git takes a folder of any name for a git directory if it has `HEAD`, and either `commondir` or `objects` and `refs`.
const MARKERS: [&str; 4] = ["HEAD", "commondir", "objects", "refs"];

/// Whether some filesystem would take `name` for `.git`.
pub fn is_named_git(name: &[u8]) -> bool {
    is_spelling_of(name, ".git") || is_spelling_of(name, "git~1")
}

/// Whether any component of `place` is a spelling of `.git`.
pub fn is_in_git(place: &[u8]) -> bool {
    place.split(|byte| *byte == b'/').any(is_named_git)
}

/// Case, invisible characters, and Windows's trailing dots and streams do not count.
fn is_spelling_of(name: &[u8], plain: &str) -> bool {
    let is_invisible = |c| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name = String::from_utf8_lossy(name).replace(is_invisible, "");
    let without_stream = name.split([':', '\\']).next().unwrap_or_default();
    without_stream.trim_end_matches(['.', ' ']).to_uppercase() == plain.to_uppercase()
}

/// The git directory that keeps a branch, a tag or `HEAD` at this path, if one does.
pub fn repository_of_reference(place: &[u8]) -> Option<Place> {
    let names: Vec<_> = place.split(|byte| *byte == b'/').collect();
    let inside = names.iter().position(|name| is_named_git(name))? + 1;
    let is_last = |index: usize| index + 1 == names.len();
    let start = (inside..names.len()).find(|index| match names[*index] {
        b"HEAD" | b"packed-refs" => is_last(*index),
        b"refs" | b"reftable" | b"logs" => !is_last(*index),
        _ => false,
    })?;
    (names[start] != b"logs").then(|| names[..start].join(&b'/'))
}

/// Whether a folder is a git directory. `has` says which of the `MARKERS` it holds.
fn is_git_dir(has: &dyn Fn(&str) -> bool) -> bool {
    has("HEAD") && (has("commondir") || has("objects") && has("refs"))
}

fn has_marker(folder: &Path, marker: &str) -> bool {
    folder.join(marker).symlink_metadata().is_ok()
}

/// Whether git would take `folder` for one of its own.
pub fn is_git_dir_at(folder: &Path) -> bool {
    is_git_dir(&|marker| has_marker(folder, marker))
}

/// Whether writing `name` in `folder` would change one of git's own folders, or make one. The folders above
/// `folder` are not looked at.
pub fn is_reserved_for_git(folder: &Path, name: &OsStr) -> bool {
    let name = name.as_encoded_bytes();
    is_named_git(name) || is_git_dir(&|marker| is_spelling_of(name, marker) || has_marker(folder, marker))
}

/// Removes the edits that are inside a git directory under `top`, or that would turn a folder into one.
/// Returns the paths at and under which edits were removed.
pub fn remove_git_edits(top: &Path, edits: &mut BTreeMap<Place, Option<Item>>) -> Vec<Place> {
    // People keep a bare repository's worktrees inside it.
    let worktree = Repository::holding(top)
        .filter(|found| found.is_linked_worktree() && found.belongs_to_root(|_| false));
    let is_above_worktree =
        |folder: &Path| worktree.as_ref().is_some_and(|found| !folder.starts_with(&found.root));
    let is_inside_git_dir = top.ancestors().take_while(|folder| !is_above_worktree(folder)).any(|folder| {
        is_named_git(folder.file_name().unwrap_or_default().as_encoded_bytes()) || is_git_dir_at(folder)
    });

    let mut folders = BTreeSet::new();
    let mut markers = BTreeMap::<_, Vec<_>>::new();
    for (place, new) in edits.iter() {
        let (folder, name) = split(place);
        let mut ancestor = folder;
        while folders.insert(ancestor) && !ancestor.is_empty() {
            ancestor = split(ancestor).0;
        }
        if let Some(marker) = MARKERS.into_iter().find(|marker| new.is_some() && is_spelling_of(name, marker))
        {
            markers.entry(folder).or_default().push((marker, place));
        }
    }

    let mut cuts = BTreeSet::new();
    for folder in folders {
        let path = top.join(as_path(folder));
        let added = markers.remove(folder).unwrap_or_default();
        if is_inside_git_dir || is_git_dir_at(&path) {
            cuts.insert(folder.to_vec());
        } else if is_git_dir(&|marker| {
            has_marker(&path, marker) || added.iter().any(|(added, _)| *added == marker)
        }) {
            cuts.extend(added.into_iter().map(|(_, place)| place.clone()));
        }
    }

    for cut in &cuts {
        let sharing =
            edits.range(cut.clone()..).map(|(place, _)| place).take_while(|place| place.starts_with(cut));
        let within: Vec<_> = sharing.filter(|place| is_within(place, cut)).cloned().collect();
        for place in &within {
            edits.remove(place);
        }
    }
    cuts.into_iter().collect()
}

/// Splits a path into its folder and its last name.
fn split(place: &[u8]) -> (&[u8], &[u8]) {
    match place.iter().rposition(|byte| *byte == b'/') {
        Some(slash) => (&place[..slash], &place[slash + 1..]),
        None => (b"", place),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gits_folder_is_known_under_each_of_its_spellings() {
        let is_git = |name: &str| is_named_git(name.as_bytes());
        assert!(
            [".git", ".GiT", ".git. ", "GIT~1", ".g\u{200c}it", ".git::$INDEX_ALLOCATION"]
                .into_iter()
                .all(is_git)
        );
        assert!(![".gitignore", ".github", "git", "a.git"].into_iter().any(is_git));
    }

    #[test]
    fn a_reference_belongs_to_the_git_directory_that_it_is_in() {
        for (place, expected) in [
            (".git/HEAD", Some(".git")),
            ("lib/.git/refs/heads/logs/HEAD", Some("lib/.git")),
            (".git/modules/lib/packed-refs", Some(".git/modules/lib")),
            (".git/logs/refs/heads/main", None),
            (".git/index", None),
            ("refs/HEAD", None),
        ] {
            assert_eq!(repository_of_reference(place.as_bytes()), expected.map(Place::from), "{place}");
        }
    }

    #[test]
    fn a_repository_is_neither_written_in_nor_completed() {
        let top = tempfile::tempdir().unwrap();
        for folder in ["bare/HEAD", "bare/objects", "bare/refs", "half/objects", "half/refs"] {
            std::fs::create_dir_all(top.path().join(folder)).unwrap();
        }
        let places = [
            "bare.txt",
            "bare/hooks/x",
            "half/head",
            "half/x",
            "new/HEAD",
            "new/commondir",
            "refs",
            "refs/x",
        ];
        let mut edits = BTreeMap::from(places.map(|place| (Place::from(place), Some(Item::Folder))));
        assert_eq!(
            remove_git_edits(top.path(), &mut edits),
            ["bare", "half/head", "new/HEAD", "new/commondir"].map(Place::from)
        );
        assert!(edits.keys().eq(&["bare.txt", "half/x", "refs", "refs/x"].map(Place::from)));
        remove_git_edits(&top.path().join("bare/refs"), &mut edits);
        assert!(edits.is_empty());
    }
}
