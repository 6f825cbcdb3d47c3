//! Whether a workspace's kernel and root filesystem are still the ones that were recorded.
//!
//! A file is read only when it has changed since it was last hashed. See [`hash_if_changed`].

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use base::Digest;
use schemars::JsonSchema;
use serde::Serialize;

use super::context::Context;
use crate::error::Cannot;
use crate::guest::init_sha256;
use crate::state::{Base, Definition, Record, WorkspaceDir, hash_if_changed};
use crate::{Error, ErrorKind, Result};

/// What a workspace boots, compared with what was recorded for it.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Verification {
    /// Whether there is no divergence, so that it can be started.
    pub ok: bool,
    /// Its image, as it was named.
    pub image_ref: Option<String>,
    /// A name that will always give that image.
    pub resolved_ref: Option<String>,
    /// The digest of that image's manifest.
    pub image_digest: Option<String>,
    /// The kernel that is running, or else the one that the next start will boot.
    pub kernel: Measured,
    /// The read-only filesystem under its writable disk.
    pub rootfs: Measured,
    /// The guest's first process, which is part of microagent itself.
    pub init: Measured,
    /// Each part that is not what it should be.
    pub divergence: Vec<Divergence>,
}

/// One part's hashes. They may differ without a [`Divergence`], after an upgrade.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Measured {
    /// Its file, or `embedded`.
    pub path: String,
    /// The SHA-256 that it has now, if it can be read.
    pub sha256: Option<String>,
    /// The SHA-256 that it had when the workspace was created or last started.
    #[serde(rename = "recordedSHA256")]
    pub recorded_sha256: Option<String>,
}

/// A part that is not what it should be.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Divergence {
    /// `kernel` or `rootfs`.
    pub artifact: &'static str,
    /// What differs: `sha256`.
    pub field: &'static str,
    /// What it should be.
    pub expected: String,
    /// What it is, or why it cannot be read.
    pub actual: String,
}

/// A kernel or root filesystem, opened and hashed.
struct Inspected {
    artifact: &'static str,
    path: PathBuf,
    found: io::Result<(File, Digest)>,
    expected: Option<Digest>,
}

impl Inspected {
    fn new(artifact: &'static str, path: PathBuf, stamp: &Path, expected: Option<Digest>) -> Self {
        let found =
            File::open(&path).and_then(|file| hash_if_changed(&file, stamp).map(|sha256| (file, sha256)));
        Self { artifact, path, found, expected }
    }

    fn actual(&self) -> Option<Digest> {
        self.found.as_ref().ok().map(|(_, sha256)| *sha256)
    }

    fn divergence(&self) -> Option<Divergence> {
        let expected = self.expected.filter(|expected| Some(*expected) != self.actual())?.hex();
        let actual = match &self.found {
            Ok((_, sha256)) => sha256.hex(),
            Err(error) => format!("unreadable: {error}"),
        };
        Some(Divergence { artifact: self.artifact, field: "sha256", expected, actual })
    }

    fn measured(&self, recorded: Option<Digest>) -> Measured {
        let hex = |sha256: Option<Digest>| sha256.map(|sha256| sha256.hex());
        Measured {
            path: self.path.display().to_string(),
            sha256: hex(self.actual()),
            recorded_sha256: hex(recorded),
        }
    }

    fn require(self, remedy: &str) -> Result<(File, Digest)> {
        let artifact = self.artifact;
        let path = self.path.display();
        match (self.divergence(), self.found) {
            (Some(Divergence { expected, actual, .. }), Ok(_)) => Err(Error::invalid(
                format!("the {artifact} {path} has SHA-256 {actual}, but should have {expected}"),
                remedy,
            )),
            (_, found) => {
                found.cannot(format_args!("read the {artifact} {path}")).map_err(|error| match error.kind() {
                    ErrorKind::NotFound => Error::new(error.kind(), error, remedy),
                    _ => error,
                })
            }
        }
    }
}

impl Context {
    pub fn verify(
        &self,
        folder: &WorkspaceDir,
        definition: &Definition,
        record: &Record,
    ) -> Result<Verification> {
        let is_live = record.state().is_live();
        let wanted = if is_live { None } else { self.kernels().default_sha256()? };
        let kernel = self.inspect_kernel(folder, definition, record, wanted);
        let rootfs = self.inspect_base(folder, definition);
        let divergence: Vec<_> = [&kernel, &rootfs].into_iter().filter_map(Inspected::divergence).collect();

        let [image_ref, resolved_ref, image_digest] = match &definition.base {
            Base::Image { image_ref, resolved_ref, digest, .. } => {
                [image_ref.clone(), resolved_ref.clone(), digest.to_string()].map(Some)
            }
            Base::File(_) => Default::default(),
        };
        let init = if is_live { record.init_sha256 } else { init_sha256() };
        Ok(Verification {
            ok: divergence.is_empty(),
            image_ref,
            resolved_ref,
            image_digest,
            kernel: kernel.measured(record.kernel_sha256),
            rootfs: rootfs.measured(Some(definition.base_sha256)),
            init: Measured {
                path: "embedded".into(),
                sha256: Some(init.hex()),
                recorded_sha256: Some(record.init_sha256.hex()),
            },
            divergence,
        })
    }

    pub fn verified_kernel(
        &self,
        folder: &WorkspaceDir,
        definition: &Definition,
        record: &Record,
    ) -> Result<(File, Digest)> {
        if definition.kernel.is_none()
            && let (file, Some(sha256)) = self.kernels().open_to_boot(None)?
        {
            return Ok((file, sha256));
        }
        let remedy =
            "Put the old kernel back, or accept this one with `microagent kernel install --from FILE`.";
        self.inspect_kernel(folder, definition, record, None).require(remedy)
    }

    pub fn verified_base(&self, folder: &WorkspaceDir, definition: &Definition) -> Result<File> {
        let remedy = match &definition.base {
            Base::Image { resolved_ref, .. } => {
                format!(
                    "Delete that file, and make it again with `microagent run {resolved_ref} true`. The workspace's own disk is unharmed."
                )
            }
            Base::File(_) => {
                "Put the old file back. `microagent cp` can still read the workspace's files.".into()
            }
        };
        Ok(self.inspect_base(folder, definition).require(&remedy)?.0)
    }

    pub fn base_path(&self, definition: &Definition) -> PathBuf {
        match &definition.base {
            Base::Image { disk, .. } => self.store().disk_named(disk),
            Base::File(path) => path.clone(),
        }
    }

    /// An image's stamp is shared by all its workspaces, so a new one never hashes it again.
    fn inspect_base(&self, folder: &WorkspaceDir, definition: &Definition) -> Inspected {
        let path = self.base_path(definition);
        let stamp = if matches!(definition.base, Base::File(_)) {
            folder.stamp("rootfs")
        } else {
            path.with_extension("stamp")
        };
        Inspected::new("rootfs", path, &stamp, Some(definition.base_sha256))
    }

    /// Any kernel that was built or installed here is as good as the recorded one.
    fn inspect_kernel(
        &self,
        folder: &WorkspaceDir,
        definition: &Definition,
        record: &Record,
        default: Option<Digest>,
    ) -> Inspected {
        match (&definition.kernel, default.or(record.kernel_sha256)) {
            (None, Some(sha256)) => Inspected::new(
                "kernel",
                self.kernels().file(sha256, "vmlinux"),
                &self.kernels().file(sha256, "stamp"),
                Some(sha256),
            ),
            (path, _) => {
                let given = Inspected::new(
                    "kernel",
                    path.clone().unwrap_or_default(),
                    &folder.stamp("kernel"),
                    record.kernel_sha256,
                );
                let installed = given.actual().filter(|actual| self.kernels().has(*actual));
                Inspected { expected: installed.or(given.expected), ..given }
            }
        }
    }
}
