//! Reading a repository on the host: where its files are, its settings and its index.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use gix_config::file::{Metadata, includes, init};
use gix_config::{Source, source};
use gix_index::entry::Flags;

/// The longest file that holds one path or one reference.
pub const MAX_LINE_FILE: u64 = 8 << 10;
const MAX_CONFIG_FILE: u64 = 16 << 20;
const MAX_INDEX_ALLOCATION: usize = 1 << 30;

/// A repository, in the terms of `gitrepository-layout(5)`.
pub struct Repository {
    /// The top of its working tree. For a bare repository, this is `git_dir`.
    pub root: PathBuf,
    /// What belongs to this working tree alone, such as `HEAD` and the index.
    pub git_dir: PathBuf,
    /// What all its working trees share, such as objects and branches.
    pub common_dir: PathBuf,
    /// The system's, the user's and its own settings, with their includes.
    pub config: gix_config::File,
}

/// The top of the working tree that `folder` is in.
pub fn working_tree(folder: &Path) -> Option<&Path> {
    folder.ancestors().find(|folder| folder.join(".git").exists())
}

/// The bytes of a regular file, or `None` if there is none. A pipe or a device never blocks this.
pub fn read_file(path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let about = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
    let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file.map_err(about)?,
    };
    let found = file.metadata()?;
    if !found.is_file() || found.len() > limit {
        return Err(about(io::Error::other("it is too long, or is not a regular file")));
    }

    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes).map_err(about)?;
    Ok(Some(bytes))
}

/// Where the path in `file` leads, after `prefix`. A relative one starts at the file's folder.
fn read_pointer(file: &Path, prefix: &str) -> io::Result<Option<PathBuf>> {
    let Some(line) = read_file(file, MAX_LINE_FILE)? else { return Ok(None) };
    let Some(path) = line.trim_ascii_end().strip_prefix(prefix.as_bytes()) else {
        return Err(io::Error::other(format!("{} does not start with {prefix:?}", file.display())));
    };
    let target = file.with_file_name("").join(OsStr::from_bytes(path));
    let real = target.canonicalize().map_err(|error| {
        io::Error::other(format!("{} points to {}: {error}", file.display(), target.display()))
    })?;
    Ok(Some(real))
}

pub fn git_error(error: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{error:#}"))
}

impl Repository {
    /// The repository whose `.git` is in `root`. That may be a file, as in a worktree or a submodule.
    pub fn at(root: &Path) -> io::Result<Self> {
        let dot_git = root.join(".git");
        let git_dir = match dot_git.is_dir() {
            true => dot_git.canonicalize()?,
            false => read_pointer(&dot_git, "gitdir: ")?.ok_or(io::ErrorKind::NotFound)?,
        };
        Self::open(root, git_dir)
    }

    pub fn bare(git_dir: &Path) -> io::Result<Self> {
        Self::open(git_dir, git_dir.into())
    }

    /// The repository whose working tree holds `folder`, if there is one that can be read.
    pub fn holding(folder: &Path) -> Option<Self> {
        Self::at(working_tree(folder)?).ok()
    }

    fn open(root: &Path, git_dir: PathBuf) -> io::Result<Self> {
        let common_dir = read_pointer(&git_dir.join("commondir"), "")?.unwrap_or(git_dir.clone());
        let config = read_config(&git_dir, &common_dir)?;
        Ok(Self { root: root.into(), git_dir, common_dir, config })
    }

    pub fn is_linked_worktree(&self) -> bool {
        self.git_dir != self.common_dir
    }

    pub fn is_bare(&self) -> bool {
        self.root == self.git_dir || !self.is_linked_worktree() && self.is_set("core.bare")
    }

    fn is_set(&self, key: &str) -> bool {
        matches!(self.config.boolean(key), Ok(Some(true)))
    }

    /// Whether its files may be copied with its working tree. Anyone can write a `.git` that names another
    /// repository, so one that `is_copied` does not cover must name this working tree in return.
    pub fn belongs_to_root(&self, is_copied: impl Fn(&Path) -> bool) -> bool {
        let named_worktree = read_pointer(&self.git_dir.join("gitdir"), "").ok().flatten();
        let named_root = self.config.string_filter("core.worktree", is_repository_setting);
        let named_root =
            named_root.and_then(|path| self.git_dir.join(OsStr::from_bytes(&path)).canonicalize().ok());
        let names_root =
            named_worktree == Some(self.root.join(".git")) || named_root.as_ref() == Some(&self.root);

        let is_registered = self.git_dir.parent() == Some(&self.common_dir.join("worktrees"));
        let has_valid_common_dir = !self.is_linked_worktree() || is_registered;
        (names_root || is_copied(&self.git_dir)) && has_valid_common_dir
    }

    pub fn uses_reftable(&self) -> bool {
        self.config.string("extensions.refStorage").is_some_and(|format| format == "reftable")
    }

    pub fn hash_kind(&self) -> gix_hash::Kind {
        match self.config.string("extensions.objectFormat") {
            Some(format) if format == "sha256" => gix_hash::Kind::Sha256,
            _ => gix_hash::Kind::Sha1,
        }
    }

    /// The file of `core.excludesFile`, and whether the user chose it rather than the repository.
    pub fn excludes_file(&self) -> Option<(PathBuf, bool)> {
        let home = std::env::home_dir();
        let Some(setting) = self.config.path("core.excludesFile") else {
            let config_home = match std::env::var_os("XDG_CONFIG_HOME") {
                Some(path) if !path.is_empty() => PathBuf::from(path),
                _ => home?.join(".config"),
            };
            return Some((config_home.join("git/ignore"), true));
        };

        let context =
            gix_config::path::interpolate::Context { home_dir: home.as_deref(), ..Default::default() };
        let is_users = self.config.string_filter("core.excludesFile", is_repository_setting).is_none();
        Some((self.root.join(setting.interpolate(context).ok()?), is_users))
    }

    /// Whether the host's git changes a file with the attribute `filter=NAME` before it stores it.
    pub fn has_filter(&self, name: &str) -> bool {
        ["clean", "process"].iter().any(|key| self.config.string(&*format!("filter.{name}.{key}")).is_some())
    }

    pub fn index(&self) -> io::Result<Index> {
        let path = self.git_dir.join("index");
        if path.exists() && !path.is_file() {
            return Err(io::Error::other(format!("{} is not a regular file", path.display())));
        }
        let options = gix_index::decode::Options {
            thread_limit: Some(1),
            alloc_limit_bytes: Some(MAX_INDEX_ALLOCATION),
            ..Default::default()
        };
        let file =
            gix_index::File::at_or_default(path, self.hash_kind(), false, options).map_err(git_error)?;
        Ok(Index { root: self.root.clone(), file })
    }
}

/// Whether a setting is the repository's own, and not the user's or the system's.
pub fn is_repository_setting(origin: &Metadata) -> bool {
    origin.source.kind() == source::Kind::Repository
}

fn read_config(git_dir: &Path, common_dir: &Path) -> io::Result<gix_config::File> {
    let outer = [Source::System, Source::Git, Source::User]
        .into_iter()
        .filter_map(|source| Some((source, source.storage_location(&mut |name| std::env::var_os(name))?)))
        .filter(|(_, path)| path.is_file());
    let own =
        [(Source::Local, common_dir.join("config")), (Source::Worktree, git_dir.join("config.worktree"))];

    let home = std::env::home_dir();
    let includes = includes::Options::follow(
        gix_config::path::interpolate::Context { home_dir: home.as_deref(), ..Default::default() },
        includes::conditional::Context { git_dir: Some(git_dir), branch_name: None },
    );
    let options = init::Options { includes, lossy: true, ..Default::default() };
    let mut config = gix_config::File::new(Metadata::api());
    for (source, path) in outer.chain(own) {
        let Some(mut bytes) = read_file(&path, MAX_CONFIG_FILE)? else { continue };
        let file = gix_config::File::from_bytes_owned(&mut bytes, Metadata::from(source).at(&path), options);
        let file = file.map_err(|error| io::Error::other(format!("{}: {error:#}", path.display())))?;
        config.append(file).map_err(git_error)?;
    }
    Ok(config)
}

/// The paths that a repository tracks.
pub struct Index {
    root: PathBuf,
    file: gix_index::File,
}

impl Index {
    pub fn into_file(self) -> gix_index::File {
        self.file
    }

    /// The entry at `path`, or else those under it.
    fn range(&self, path: &Path) -> std::ops::Range<usize> {
        let Ok(inside) = path.strip_prefix(&self.root) else { return 0..0 };
        let name = inside.as_os_str().as_bytes();
        if name.is_empty() {
            return 0..self.file.entries().len();
        }
        let under = || self.file.prefixed_entries_range([name, b"/"].concat().as_slice().into());
        self.file.entry_range(name.into()).or_else(under).unwrap_or(0..0)
    }

    /// Whether it tracks `path`, or anything under that.
    pub fn tracks(&self, path: &Path) -> bool {
        !self.range(path).is_empty()
    }

    /// Whether it tracks more in `folder` than the files that are there only to make git keep it.
    pub fn tracks_content_in(&self, folder: &Path) -> bool {
        self.file.entries()[self.range(folder)].iter().any(|entry| {
            let name = entry.path(&self.file).rsplit(|byte| *byte == b'/').next().unwrap_or_default();
            !matches!(name, b".gitignore" | b".gitkeep" | b".keep")
        })
    }

    /// The index as a file, in which git takes whatever is at or under `paths` to be unchanged.
    pub fn with_skip_worktree(&self, paths: &[PathBuf]) -> io::Result<Vec<u8>> {
        let mut file = self.file.clone();
        for path in paths {
            for entry in &mut file.entries_mut()[self.range(path)] {
                entry.flags |= Flags::EXTENDED | Flags::SKIP_WORKTREE;
            }
        }
        let mut bytes = Vec::new();
        let options =
            gix_index::write::Options { extensions: gix_index::write::Extensions::None, skip_hash: false };
        file.write_to(&mut bytes, options).map_err(git_error)?;
        Ok(bytes)
    }
}
