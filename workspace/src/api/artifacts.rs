//! A workspace's volumes and declared outputs.

use std::collections::BTreeMap;
use std::path::Path;

use schemars::JsonSchema;
use serde::Serialize;

use super::workspace::Workspace;
use crate::config::{StoredVolume, VolumeKind};
use crate::guest::Copied;
use crate::{Error, ErrorKind, Result};

/// A workspace's volumes and declared outputs.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Artifacts {
    /// The volumes.
    pub ingress: Vec<Artifact>,
    /// The declared outputs.
    pub egress: Vec<Artifact>,
}

/// A volume or an output.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Artifact {
    /// The name of the volume or output.
    pub name: String,
    /// A volume's path on the host, or an output's in the guest.
    pub path: String,
    /// Where a volume is mounted.
    pub mountpoint: Option<String>,
    /// A volume's mode: `ro` or `rw`.
    pub mode: Option<&'static str>,
    /// `disk`, `bundle`, `folder` or `output`.
    pub kind: &'static str,
}

impl Artifacts {
    pub(crate) fn of(volumes: &[StoredVolume], outputs: &BTreeMap<String, String>) -> Self {
        let volume = |volume: &StoredVolume| Artifact {
            name: volume.name.clone(),
            path: volume.source.display().to_string(),
            mountpoint: Some(volume.mountpoint.clone()),
            mode: Some(if volume.read_only { "ro" } else { "rw" }),
            kind: match volume.kind {
                VolumeKind::Disk => "disk",
                VolumeKind::Bundle => "bundle",
                VolumeKind::Folder => "folder",
            },
        };
        let output = |(name, path): (&String, &String)| Artifact {
            name: name.clone(),
            path: path.clone(),
            mountpoint: None,
            mode: None,
            kind: "output",
        };
        Self { ingress: volumes.iter().map(volume).collect(), egress: outputs.iter().map(output).collect() }
    }
}

impl Workspace {
    /// The workspace's volumes and declared outputs.
    pub fn artifacts(&self) -> Result<Artifacts> {
        let definition = self.folder()?.definition()?;
        Ok(Artifacts::of(&definition.volumes, &definition.artifacts))
    }

    /// Copies a declared output out, as [`copy_out`](Self::copy_out) does. An output that is a symlink
    /// gives what it points to in the guest.
    pub fn get_artifact(&self, output: &str, target: impl AsRef<Path>) -> Result<Copied> {
        let outputs = self.folder()?.definition()?.artifacts;
        let path = outputs.get(output).ok_or_else(|| {
            let remedy = format!(
                "`microagent artifacts {}` lists its outputs, and `microagent cp` copies any path.",
                self.name
            );
            Error::new(ErrorKind::NotFound, format!("{} has no output named {output:?}", self.name), remedy)
        })?;
        self.copy_to_host(path.as_ref(), true, target.as_ref())
    }
}
