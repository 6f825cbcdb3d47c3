//! The git repositories that a walk comes across.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::{Scope, Source, Walk, identity, unreadable};
use crate::Result;
use crate::sync::git;
use crate::sync::git::{Contents, Index, Repository};
use crate::sync::rules::{Ignores, read_patterns};

/// A repository whose working tree is being copied.
pub struct Checkout {
    pub repository: Repository,
    pub index: Index,
    /// Tracked paths at which the guest's git must not look, or it would see a change that nobody made.
    pub hidden: RefCell<Vec<PathBuf>>,
}

impl Checkout {
    /// The patterns of the files that have a filter by `.git/info/attributes`.
    pub fn own_filters(&self) -> Ignores {
        let Repository { root, common_dir, .. } = &self.repository;
        self.add_filters(&Ignores::default(), root, &common_dir.join("info/attributes"))
    }

    /// Adds to `filters` the patterns for `folder` that the file `attributes` gives a filter.
    pub fn add_filters(&self, filters: &Ignores, folder: &Path, attributes: &Path) -> Ignores {
        let pattern = |line: &str| {
            let mut words = line.split_whitespace();
            // Git LFS writes a space in this form.
            let pattern = words.next()?.replace("[[:space:]]", "[ ]");
            let attribute =
                words.rfind(|word| word.starts_with("filter=") || matches!(*word, "-filter" | "!filter"))?;
            let is_filtered =
                attribute.strip_prefix("filter=").is_some_and(|name| self.repository.has_filter(name));
            Some(format!("{}{pattern}\n", if is_filtered { "" } else { "!" }))
        };
        let lines: String =
            read_patterns(attributes).unwrap_or_default().lines().filter_map(pattern).collect();
        filters.with_text(folder, &lines)
    }
}

impl Walk<'_> {
    pub(super) fn open_checkout(&mut self, root: &Path) -> Option<Rc<Checkout>> {
        let open = || {
            let repository = Repository::at(root)?;
            Ok(Checkout { index: repository.index()?, repository, hidden: RefCell::default() })
        };
        let checkout = open().inspect_err(|error| self.note_unreadable_repository(root, error)).ok()?;

        // The branch of a repository around the folder matters only if that has files in it.
        if root.starts_with(self.top) || checkout.index.tracks(self.top) {
            let place = root.strip_prefix(self.top).unwrap_or("".as_ref());
            if let Some(head) = checkout.repository.head() {
                self.selection.heads.push((place.into(), head));
                self.selection
                    .commits
                    .extend(checkout.repository.head_commit().map(|commit| (place.into(), commit)));
            }
        }
        Some(checkout.into())
    }

    fn note_unreadable_repository(&mut self, root: &Path, error: &io::Error) {
        self.selection.repository_faults.push(format!(
            "the git repository of {root:?} cannot be read, and is left out: {error}. Repair it until `git status` works there"
        ));
    }

    /// Whether the guest gets the `.git` of the repository that `scope` is in.
    pub(super) fn copies_history(&self, scope: &Scope) -> bool {
        let root = scope.checkout.as_ref().map(|checkout| &checkout.repository.root);
        root.is_some_and(|root| {
            root.starts_with(self.top) && !self.patterns.excludes(&root.join(".git"), true)
        })
    }

    pub(super) fn add_bare_repository(&mut self, index: usize, folder: &Path) -> Result<()> {
        if self.wanted.is_some() {
            self.selection.git_dirs.push(self.inside_top(folder));
            return Ok(());
        }
        match Repository::bare(folder) {
            Ok(repository) => match self.read_repository(&repository, None) {
                Some(contents) => self.push_git_dir(index, folder, contents),
                None => Ok(()),
            },
            Err(error) => {
                self.note_unreadable_repository(folder, &error);
                Ok(())
            }
        }
    }

    pub(super) fn add_dot_git(
        &mut self,
        parent: usize,
        checkout: &Checkout,
        outer: Option<&Checkout>,
    ) -> Result<()> {
        let repository = &checkout.repository;
        let dot_git = repository.root.join(".git");
        if self.patterns.excludes(&dot_git, true) {
            return Ok(());
        }

        // A worktree that is inside another of the same repository uses that one's objects.
        let lender = outer.map(|outer| &outer.repository).filter(|outer| {
            outer.common_dir == repository.common_dir
                && outer.root.starts_with(self.top)
                && !self.patterns.excludes(&outer.root.join(".git"), true)
        });
        let borrowed_objects = lender.map(|lender| {
            let depth = dot_git.components().count() + 1 - lender.root.components().count();
            PathBuf::from("../".repeat(depth)).join(".git/objects")
        });
        let Some(mut contents) = self.read_repository(repository, borrowed_objects.as_deref()) else {
            return Ok(());
        };

        let hidden = checkout.hidden.borrow();
        if !hidden.is_empty() {
            let index =
                checkout.index.with_skip_worktree(&hidden).map_err(|error| unreadable(&dot_git, &error))?;
            contents.insert("index".into(), Source::Bytes(index));
        }
        match self.push(Some(parent), &dot_git, Source::NewFolder)? {
            Some(index) => self.push_git_dir(index, &dot_git, contents),
            None => Ok(()),
        }
    }

    /// Returns `None`, and notes the reason, if the repository must not or cannot be copied.
    fn read_repository(
        &mut self,
        repository: &Repository,
        borrowed_objects: Option<&Path>,
    ) -> Option<Contents> {
        let root = &repository.root;
        let is_copied = |git_dir: &Path| {
            let mut ancestors = git_dir.ancestors().take_while(|folder| *folder != self.top);
            git_dir.starts_with(self.top) && !ancestors.any(|folder| self.patterns.excludes(folder, true))
        };
        if !repository.belongs_to_root(is_copied) {
            self.selection.repository_faults.push(format!(
                "the git repository {:?} is left out, because it does not name {root:?} as its working tree. \
                 If it is yours, run `git worktree repair` or `git config core.worktree \"$PWD\"` there",
                repository.common_dir
            ));
            return None;
        }

        if repository.common_dir.join("objects/info/alternates").metadata().is_ok_and(|file| file.len() > 0) {
            self.selection.repository_faults.push(format!(
                "the git repository of {root:?} borrows objects from another, which is not copied. \
                 Run `git repack -a -d` there, and remove .git/objects/info/alternates"
            ));
        }
        let mut needed = ["objects", "refs"].iter().map(|name| repository.common_dir.join(name));
        if let Some(link) = needed.find(|path| path.is_symlink()) {
            self.selection.repository_faults.push(format!(
                "the git repository of {root:?} is left out, because {link:?} is a symlink. \
                 Copy a clone of it instead"
            ));
            return None;
        }

        let contents = git::contents(repository, borrowed_objects);
        contents.inspect_err(|error| self.note_unreadable_repository(root, error)).ok()
    }

    fn push_git_dir(&mut self, index: usize, git_dir: &Path, contents: Contents) -> Result<()> {
        let mut folders = HashMap::from([(git_dir.to_owned(), index)]);
        for (inside, source) in contents {
            let path = git_dir.join(inside);
            let (is_folder, is_withheld) = match &source {
                Source::Host(_, found) | Source::Changed(_, found) => {
                    (found.is_dir(), self.withheld.contains(&identity(found)))
                }
                other => (matches!(other, Source::NewFolder), false),
            };
            if is_withheld || self.patterns.excludes_in_git(&path, is_folder) {
                continue;
            }

            let missing: Vec<_> =
                path.ancestors().skip(1).take_while(|folder| !folders.contains_key(*folder)).collect();
            let missing = missing.into_iter().rev().map(|folder| (folder, Source::NewFolder, true));
            for (path, source, is_folder) in missing.chain([(&*path, source, is_folder)]) {
                let parent = path.parent().and_then(|parent| folders.get(parent)).copied();
                if let Some(index) = self.push(parent, path, source)?.filter(|_| is_folder) {
                    folders.insert(path.into(), index);
                }
            }
        }
        Ok(())
    }
}
