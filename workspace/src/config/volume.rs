//! Disks that a workspace mounts besides its root.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::json_forms::TextOrParts;
use super::name::is_reserved;
use super::volume_options::VolumeParts;
use super::{checked_name, guest_path};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

/// Low enough to leave device slots for devices that are not disks.
pub const MAX_VOLUMES: usize = 12;

/// A disk for a workspace to mount. It is writable unless it is made [`read_only`](Self::read_only).
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "TextOrParts<VolumeParts>")]
#[schemars(with = "TextOrParts<VolumeParts>")]
pub struct Volume {
    pub(crate) name: Option<String>,
    pub(crate) kind: VolumeKind,
    pub(crate) source: PathBuf,
    pub(crate) mountpoint: String,
    pub(crate) read_only: bool,
    pub(crate) exclude: Vec<String>,
    pub(crate) include: Vec<String>,
    /// Whether its kind is yet to be [inferred](Self::infer).
    pub(crate) is_kind_unknown: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeKind {
    Disk,
    Bundle,
    Folder,
}

/// A volume that has been checked. This is a stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredVolume {
    pub name: String,
    pub kind: VolumeKind,
    /// The disk itself, or the archive or folder that it was made from.
    pub source: PathBuf,
    pub mountpoint: String,
    pub read_only: bool,
    /// Patterns for the files that were left out when a folder was copied.
    pub exclude: Vec<String>,
    /// Patterns for the files that were copied even though git ignores them.
    #[serde(default)]
    pub include: Vec<String>,
    /// Whether `source` is a single file. It is then copied as a folder that holds only that file.
    #[serde(default)]
    pub is_file: bool,
    /// Whether it came with an import that was not allowed its source. `source` is then only a name.
    #[serde(default)]
    pub is_detached: bool,
}

impl StoredVolume {
    /// The host folder that paths in the copy are relative to.
    pub fn top(&self) -> &Path {
        match self.source.parent() {
            Some(parent) if self.is_file => parent,
            _ => &self.source,
        }
    }

    /// Converts a path that is relative to the copy into a guest path.
    pub fn in_guest(&self, relative: &Path) -> PathBuf {
        let mountpoint = PathBuf::from(&self.mountpoint);
        if self.is_file { mountpoint } else { mountpoint.join(relative) }
    }

    /// The path on its disk that is mounted.
    pub fn mounted_part(&self) -> String {
        match (self.kind, self.source.file_name()) {
            (VolumeKind::Disk, _) => String::new(),
            (_, Some(name)) if self.is_file => format!("{}/{}", rootfs::BUNDLE_FOLDER, name.display()),
            _ => rootfs::BUNDLE_FOLDER.into(),
        }
    }

    /// Whether this is a user's disk file that the guest can write to.
    pub fn is_writable_disk(&self) -> bool {
        self.kind == VolumeKind::Disk && !self.read_only
    }
}

impl Volume {
    /// An ext4 file. The guest's writes go to the file itself, and one workspace at a time may make them.
    pub fn disk(path: impl Into<PathBuf>, mountpoint: impl Into<String>) -> Self {
        Self::new(VolumeKind::Disk, path.into(), mountpoint.into())
    }

    /// A tar file, which may be compressed. Its files are copied to a disk of the workspace's own.
    pub fn bundle(path: impl Into<PathBuf>, mountpoint: impl Into<String>) -> Self {
        Self::new(VolumeKind::Bundle, path.into(), mountpoint.into())
    }

    /// A folder, or one file. It is copied to a disk of the workspace's own, and changes only by [`sync`](crate::Workspace::sync).
    pub fn folder(path: impl Into<PathBuf>, mountpoint: impl Into<String>) -> Self {
        Self::new(VolumeKind::Folder, path.into(), mountpoint.into())
    }

    pub(crate) fn new(kind: VolumeKind, source: PathBuf, mountpoint: String) -> Self {
        Self {
            name: None,
            kind,
            source,
            mountpoint,
            read_only: false,
            exclude: Vec::new(),
            include: Vec::new(),
            is_kind_unknown: false,
        }
    }

    /// Copies a folder without what matches this line of a `.gitignore`.
    pub fn exclude(mut self, pattern: impl Into<String>) -> Self {
        self.exclude.push(pattern.into());
        self
    }

    /// Copies what matches this line of a `.gitignore` even if git ignores it, or it is a `.env` file.
    pub fn include(mut self, pattern: impl Into<String>) -> Self {
        self.include.push(pattern.into());
        self
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.kind == VolumeKind::Folder
    }

    /// Names it, for listings.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Keeps even the guest's root from writing to it.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Sets the mode from `ro` or `rw`.
    #[doc(hidden)]
    pub fn mode(self, mode: &str) -> Result<Self> {
        match mode.to_ascii_lowercase().as_str() {
            "ro" => Ok(self.read_only(true)),
            "rw" => Ok(self.read_only(false)),
            _ => Err(Error::invalid(format!("the mode {mode:?} is not ro or rw"), "Give one of those.")),
        }
    }

    /// Infers the kind if it is unknown: a bundle or a disk by its extension, and anything else as a folder.
    pub(crate) fn infer(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_kind_unknown) {
            return Ok(());
        }
        let name = self.source.to_string_lossy().to_ascii_lowercase();
        let ends_in = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
        self.kind = if self.source.is_dir() {
            VolumeKind::Folder
        } else if ends_in(&[".tar", ".tar.gz", ".tgz", ".tar.zst"]) {
            VolumeKind::Bundle
        } else if ends_in(&[".ext4", ".img"]) {
            VolumeKind::Disk
        } else {
            self.source.metadata().cannot(format_args!("open {}", self.source.display()))?;
            VolumeKind::Folder
        };
        Ok(())
    }

    /// Parses `SRC:/DST[:MODE]`. The source may contain colons, so this splits from the end.
    pub(crate) fn split(text: &str, kind: VolumeKind) -> Result<Self> {
        let malformed =
            || Error::invalid("it has no `:` and absolute guest path after its source", "Add them.");
        let (source, rest) = text.rsplit_once(":/").ok_or_else(malformed)?;
        let (mountpoint, mode) = rest.rsplit_once(':').unwrap_or((rest, "rw"));
        Self::new(kind, source.into(), format!("/{mountpoint}")).mode(mode)
    }

    /// Validates the volume and converts it to its stored form. `number` goes in its default name.
    pub(crate) fn checked(&self, number: usize) -> Result<StoredVolume> {
        let mountpoint = guest_path("the mount point", Path::new(&self.mountpoint))?;
        let mountpoint = PathBuf::from_iter(mountpoint.components());
        if mountpoint.parent().is_none() || is_reserved(&mountpoint) {
            let message = format!("a volume cannot be mounted on {}", mountpoint.display());
            return Err(Error::invalid(
                message,
                "Choose a folder other than /, and outside /dev, /proc and /sys.",
            ));
        }

        let source = match self.kind {
            VolumeKind::Disk => check_ext4("the disk", &self.source)?,
            VolumeKind::Bundle => regular_file("the bundle", &self.source)?,
            VolumeKind::Folder => checked_folder(&self.source)?,
        };
        let has_patterns = !(self.exclude.is_empty() && self.include.is_empty());
        if has_patterns && !self.is_folder() {
            return Err(Error::invalid(
                "only a folder can have things excluded or included",
                "Remove the patterns.",
            ));
        }

        let name = match &self.name {
            Some(name) => checked_name("the volume's name", name)?,
            None => format!("volume{number}"),
        };
        let exclude = with_anchored_paths(&self.exclude, &source);
        let include = with_anchored_paths(&self.include, &source);
        let is_file = self.is_folder() && source.is_file();
        Ok(StoredVolume {
            name,
            kind: self.kind,
            source,
            mountpoint: mountpoint.display().to_string(),
            read_only: self.read_only,
            exclude,
            include,
            is_file,
            is_detached: false,
        })
    }
}

/// Returns `patterns`, each followed by its [`anchored_pattern`] if it has one.
fn with_anchored_paths(patterns: &[String], source: &Path) -> Vec<String> {
    let mut all = Vec::new();
    for pattern in patterns {
        all.push(pattern.clone());
        all.extend(anchored_pattern(pattern, source));
    }
    all
}

/// If `pattern` is also the path of a file in `source`, as shell completion gives it from the current folder,
/// returns a `.gitignore` pattern that matches exactly that file.
fn anchored_pattern(pattern: &str, source: &Path) -> Option<String> {
    let path = Path::new(pattern);
    if !pattern.contains('/') || path.symlink_metadata().is_err() {
        return None;
    }
    let real = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
    let relative = real.strip_prefix(source).ok()?.to_str()?;

    let mut anchored = String::from("/");
    for c in relative.chars() {
        if "\\*?[ ".contains(c) {
            anchored.push('\\');
        }
        anchored.push(c);
    }
    Some(anchored)
}

/// Returns the canonical path of a folder volume's source, since a sync does not follow symlinks.
fn checked_folder(path: &Path) -> Result<PathBuf> {
    let real = path.canonicalize().cannot(format_args!("open the folder {}", path.display()))?;
    if (real.is_dir() || real.is_file()) && real.to_str().is_some() {
        return Ok(real);
    }
    let message = format!("{} is not a folder or a regular file with a UTF-8 path", path.display());
    Err(Error::invalid(message, "Check the path. A guest cannot share the host's sockets or devices."))
}

/// The absolute path of a file that a workspace will refer to.
pub fn regular_file(what: &str, path: &Path) -> Result<PathBuf> {
    let found = path.metadata().and_then(|file| Ok((file, std::path::absolute(path)?)));
    match found.cannot(format_args!("open {what} {}", path.display()))? {
        (file, path) if file.is_file() && path.to_str().is_some() => Ok(path),
        _ => Err(Error::invalid(
            format!("{what} {} is not a regular file with a UTF-8 path", path.display()),
            "Check the path.",
        )),
    }
}

/// Checks the ext4 magic number, to catch a wrong file early. The host reads no more of the file than that.
pub fn check_ext4(what: &str, path: &Path) -> Result<PathBuf> {
    let path = regular_file(what, path)?;
    let mut magic = [0; 2];
    let file = File::open(&path).cannot(format_args!("open {what} {}", path.display()))?;
    if file.read_exact_at(&mut magic, 1080).is_err() || magic != [0x53, 0xef] {
        let remedy =
            "Make one with `mkfs.ext4` or `microagent rootfs build`. It must have no partition table.";
        return Err(Error::new(
            ErrorKind::Permanent,
            format!("{what} {} is not an ext4 filesystem", path.display()),
            remedy,
        ));
    }
    Ok(path)
}
