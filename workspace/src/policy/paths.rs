//! The host's files that callers may name.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::denied;
use crate::error::Cannot;
use crate::sync::is_reserved_for_git;
use crate::{Error, ErrorKind, Result};

const MAX_PATH_LEN: usize = 4096;

/// What is to be done at a path.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
    /// A folder is read, and whatever is private in it is left out.
    Copy,
    /// A folder that was copied is written to, except for what was left out of the copy.
    Sync,
}

pub struct Paths {
    /// Each allowed path, canonicalized, and whether it may be written to.
    allowed: Vec<(PathBuf, bool)>,
    /// The state directory and secrets' files, which no `--allow-path` gives access to.
    pub private: Vec<PathBuf>,
}

/// Canonicalizes `path`, whether or not its last components exist. Returns `None` for a dangling symlink.
fn resolved(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let existing = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok())?;
    let rest = path.strip_prefix(existing).ok()?;
    Some(PathBuf::from_iter(existing.canonicalize().ok()?.components().chain(rest.components())))
}

/// Whether a write at `path`, or inside it, would change one of git's own folders or make one.
fn touches_git(path: &Path) -> bool {
    let mut steps = path.ancestors().filter_map(|step| step.parent().zip(step.file_name()));
    is_reserved_for_git(path, "".as_ref()) || steps.any(|(folder, name)| is_reserved_for_git(folder, name))
}

impl Paths {
    pub fn new<'a>(
        allowed: impl Iterator<Item = &'a PathBuf>,
        private: impl Iterator<Item = &'a Path>,
    ) -> Result<Self> {
        let allow = |typed: &PathBuf| {
            let bytes = typed.as_os_str().as_bytes();
            let (prefix, suffix) = bytes.split_at(bytes.len().saturating_sub(3));
            let is_read_only = suffix.eq_ignore_ascii_case(b":ro");
            let has_mode = is_read_only || suffix.eq_ignore_ascii_case(b":rw");
            let path = if has_mode { Path::new(std::ffi::OsStr::from_bytes(prefix)) } else { typed };
            let real = path.canonicalize().cannot(format_args!("open --allow-path {}", path.display()))?;
            Ok((real, !is_read_only))
        };
        let private = private.map(|path| resolved(path).unwrap_or(path.into())).collect();
        Ok(Self { allowed: allowed.map(allow).collect::<Result<_>>()?, private })
    }

    /// A refusal says nothing of what is there, or of where a link leads.
    pub fn check(&self, path: &Path, access: Access) -> Result<()> {
        let shown = format!("{:.300}", path.display().to_string());
        if path.components().any(|part| part == Component::ParentDir) {
            let message = format!("this server does not allow `..` in a host path, as in {shown}");
            return Err(Error::new(ErrorKind::PolicyDenied, message, "Give the path in full."));
        }
        if path.as_os_str().len() >= MAX_PATH_LEN {
            return Err(Error::invalid(format!("the path {shown}… is too long"), "Give a shorter one."));
        }

        let real = resolved(path).unwrap_or_default();
        let holders = self.allowed.iter().filter(|(top, _)| real.starts_with(top));
        let Some((_, is_writable)) = holders.max_by_key(|(top, _)| top.as_os_str().len()) else {
            return Err(denied(format_args!("the host path {shown}"), "--allow-path"));
        };
        let holds_read_only =
            || self.allowed.iter().any(|(top, writable)| !writable && top.starts_with(&real));
        if matches!(access, Access::Write | Access::Sync) && (!is_writable || holds_read_only()) {
            return Err(denied(format_args!("writing to {shown}"), "--allow-path without :ro"));
        }

        // A `.git` may be a symlink, so the path counts as it was given too. A sync skips these folders itself.
        if access == Access::Write && (touches_git(&real) || touches_git(path)) {
            let message = format!("this server does not allow writing in git's own folders, as at {shown}");
            let remedy = "Name a place outside them. To bring commits back, write a bundle.";
            return Err(Error::new(ErrorKind::PolicyDenied, message, remedy));
        }

        let includes_contents = matches!(access, Access::Read | Access::Write);
        let overlaps =
            |private: &PathBuf| real.starts_with(private) || includes_contents && private.starts_with(&real);
        if self.private.iter().any(overlaps) {
            let message = format!("{shown} is, or holds, a secret's file or microagent's own state");
            return Err(Error::new(
                ErrorKind::PolicyDenied,
                message,
                "Give a path that neither is nor contains it.",
            ));
        }
        Ok(())
    }

    /// A socket is reached by its path at each connection, so it must be one that callers cannot replace.
    pub fn check_socket(&self, path: &Path) -> Result<()> {
        let is_named = self.allowed.iter().any(|(top, writable)| *writable && top == path);
        let is_inside = |(top, writable): &(PathBuf, bool)| *writable && top != path && path.starts_with(top);
        if !is_named || self.allowed.iter().any(is_inside) {
            let flag = "an --allow-path of the socket itself, outside every folder that callers can write to";
            return Err(denied(format_args!("the socket {}", path.display()), flag));
        }
        Ok(())
    }

    pub fn describe(&self) -> Vec<String> {
        let describe = |(path, writable): &(PathBuf, bool)| {
            format!("{}{}", path.display(), if *writable { "" } else { " (read only)" })
        };
        self.allowed.iter().map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_path_is_judged_by_where_it_leads() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        for folder in ["project/src", "project2", "data", "mixed/frozen", "outside"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        for (link, to) in
            [("project/out", "outside"), ("project/dangling", "outside/new"), ("alias", "project")]
        {
            symlink(at(to), at(link)).unwrap();
        }
        let allowed = ["alias", "data:RO", "mixed:rw", "mixed/frozen:ro"].map(at);
        let paths = Paths::new(allowed.iter(), [at("project/.env").as_path()].into_iter()).unwrap();
        let accesses = [("r", Access::Read), ("w", Access::Write), ("c", Access::Copy), ("s", Access::Sync)];
        for (path, expected) in [
            ("project/src", "rwcs"),
            ("alias/src/new/deeper", "rwcs"),
            ("project", "cs"),
            ("project/.env", ""),
            ("project2", ""),
            ("project/out", ""),
            ("project/out/new", ""),
            ("project/dangling", ""),
            ("project/new/../../outside", ""),
            (&format!("project/{}", "a/".repeat(1 << 20)), ""),
            ("data/file", "rc"),
            ("mixed", "rc"),
            ("mixed/frozen/file", "rc"),
            ("mixed/file", "rwcs"),
        ] {
            let granted = accesses.iter().filter(|(_, access)| paths.check(&at(path), *access).is_ok());
            assert_eq!(granted.map(|(letter, _)| *letter).collect::<String>(), expected, "{path}");
        }
    }
}
