//! Which paths are never copied or synced: the excluded and the ignored.

use std::io::Read;
use std::path::Path;
use std::rc::Rc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::host_tree::HostTree;
use super::item::as_path;
use super::repositories::working_tree;
use crate::state::Volume;
use crate::{Error, Result};

const MAX_IGNORE_FILE: u64 = 1 << 20;

/// A Mac's disk usually ignores case, so there another spelling must not slip past a pattern.
fn builder_for(folder: &Path) -> GitignoreBuilder {
    let mut builder = GitignoreBuilder::new(folder);
    let _ = builder.case_insensitive(cfg!(target_os = "macos"));
    builder
}

/// A volume's `--exclude` patterns.
pub fn exclusions(volume: &Volume) -> Result<Gitignore> {
    let mut builder = builder_for(&volume.source);
    let bad = |error| Error::invalid(format!("--exclude: {error}"), "Write it as a line of a .gitignore.");
    for pattern in &volume.exclude {
        // A shell completes a path in this form, with which git would match nothing.
        let (negation, pattern) = pattern.trim().split_at(pattern.trim().starts_with('!').into());
        let line = format!(
            "{negation}{}",
            pattern.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(pattern)
        );
        builder.allow_unclosed_class(false).add_line(None, &line).map_err(bad)?;
    }
    builder.build().map_err(bad)
}

/// The host's `.gitignore` files that bear on one folder, the nearest first.
#[derive(Clone, Default)]
pub struct Ignores(Option<Rc<(Gitignore, Ignores)>>);

impl Ignores {
    /// Those of the repository that holds `top`, from above it. A repository that ignores `top` has no say.
    pub fn above(top: &Path) -> Self {
        let Some(root) = working_tree(top) else { return Self::default() };
        let folders: Vec<_> = top.ancestors().take_while(|folder| folder.starts_with(root)).collect();
        let mut ignores = Self::default().with(root, b".git/info/exclude");
        for pair in folders.windows(2).rev() {
            ignores = ignores.with(pair[1], b".gitignore");
            if ignores.matches(pair[0], true) {
                return Self::default();
            }
        }
        ignores
    }

    /// These, under the file called `name` in `folder`. As in git, one that is a symlink does not count.
    pub fn with(&self, folder: &Path, name: &[u8]) -> Self {
        let (mut bytes, path) = (Vec::new(), folder.join(as_path(name)));
        let Ok(Ok(_)) =
            HostTree::open_file(&path).map(|file| file.take(MAX_IGNORE_FILE).read_to_end(&mut bytes))
        else {
            return self.clone();
        };
        let mut builder = builder_for(folder);
        encoding_rs::UTF_8.decode(&bytes).0.lines().for_each(|line| _ = builder.add_line(None, line));
        builder.build().map_or(self.clone(), |rules| Self(Some(Rc::new((rules, self.clone())))))
    }

    pub fn matches(&self, path: &Path, is_folder: bool) -> bool {
        let chain = std::iter::successors(self.0.as_ref(), |link| link.1.0.as_ref());
        let verdict = chain.map(|link| link.0.matched(path, is_folder)).find(|verdict| !verdict.is_none());
        verdict.is_some_and(|verdict| verdict.is_ignore())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_ignore_file_wins_and_a_repository_that_ignores_the_folder_has_no_say() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        [".git", "app", "build"].iter().for_each(|name| std::fs::create_dir(root.join(name)).unwrap());
        std::fs::write(root.join(".gitignore"), "\u{feff}*.log\r\n\r\nbuild/\r\n").unwrap();
        std::fs::write(root.join("app/.gitignore"), "!kept.log").unwrap();
        let ignored = |top: &str, name: &str| {
            let top = root.join(top);
            Ignores::above(&top).with(&top, b".gitignore").matches(&top.join(name), false)
        };
        assert_eq!(
            [ignored("app", "a.log"), ignored("app", "kept.log"), ignored("build", "a.log")],
            [true, false, false]
        );
    }
}
