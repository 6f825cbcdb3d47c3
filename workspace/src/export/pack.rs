//! Gathers the files of an export.

use std::fs::File;
use std::path::{Path, PathBuf};

use base::{Digest, versioned};

use super::contents::{Contents, Disk, Memory, Part};
use crate::config::Resources;
use crate::error::Cannot;
use crate::launch::Context;
use crate::state::{
    Base, DiskStack, Manifest, Record, SavedMachine, Suspension, WorkspaceDir, baseline_names,
};
use crate::{Error, ErrorKind, Result};

/// Disks that nothing is writing to, and what goes with them.
pub struct Source {
    /// The folder of the disks and the baselines.
    pub path: PathBuf,
    pub disks: Vec<DiskStack>,
    pub resources: Resources,
    pub formatted_mib: u32,
    /// The folder of the saved memory.
    pub memory: Option<PathBuf>,
    pub holds_secrets: bool,
    pub kernel_sha256: Option<Digest>,
    pub init_sha256: Digest,
    pub suspension: Option<Suspension>,
}

impl Source {
    pub fn of_snapshot(folder: &WorkspaceDir, path: &Path) -> Result<Self> {
        let Manifest {
            disks,
            resources,
            formatted_mib,
            has_memory,
            holds_secrets,
            kernel_sha256,
            init_sha256,
            ..
        } = Manifest::read(path, folder)?;
        let memory = has_memory.then(|| path.into());
        Ok(Self {
            path: path.into(),
            disks,
            resources,
            formatted_mib,
            memory,
            holds_secrets,
            kernel_sha256,
            init_sha256,
            suspension: None,
        })
    }

    /// The caller owns the workspace, and so it is not live.
    pub fn of_workspace(folder: &WorkspaceDir, record: &Record) -> Result<Self> {
        let definition = folder.definition()?;
        let Record { resources, formatted_mib, kernel_sha256, init_sha256, suspension, .. } = *record;
        let disks = folder.disks().list(&definition)?;
        crate::vm::open_idle_disk(&folder.path().join(disks[0].top()))?;
        let (memory, holds_secrets) =
            (record.resumes.then(|| folder.origin()), record.memory_holds_secrets(&definition));
        Ok(Self {
            path: folder.path().into(),
            disks,
            resources,
            formatted_mib,
            memory,
            holds_secrets,
            kernel_sha256,
            init_sha256,
            suspension,
        })
    }
}

#[derive(Default)]
struct Parts(Vec<File>);

impl Parts {
    fn add(&mut self, file: File) -> Part {
        self.0.push(file);
        self.0.len() - 1
    }

    fn open(&mut self, path: &Path) -> Result<Part> {
        Ok(self.add(File::open(path).cannot(format_args!("open {}", path.display()))?))
    }
}

/// Returns the archive's files, and whether they hold memory. The authority's key is in none of them.
pub fn pack(
    context: &Context,
    folder: &WorkspaceDir,
    tag: Option<&str>,
    source: &Source,
) -> Result<(Vec<File>, bool)> {
    let mut definition = folder.definition()?;
    let Base::Image { digest, .. } = definition.base else {
        let message =
            format!("{} boots a --rootfs file of this host, and so cannot be exported", folder.name());
        return Err(Error::new(ErrorKind::Unsupported, message, "Get its files with `microagent cp`."));
    };
    definition.connectivity.rules = folder.rules(&definition.connectivity.rules)?;
    definition.connectivity.forwards = folder.requested_ports(&definition)?;
    definition.resources = source.resources;

    let mut parts = Parts::default();
    let image_disk = parts.add(context.verified_base(folder, &definition)?);
    let blobs = context
        .store()
        .open_blobs(digest)?
        .into_iter()
        .map(|(digest, file)| (digest, parts.add(file)))
        .collect();

    let mut disks = Vec::new();
    for stack in &source.disks {
        let base = parts.open(&source.path.join(&stack.base))?;
        let layers =
            stack.layers.iter().map(|layer| Ok((parts.open(&source.path.join(&layer.name))?, layer.len)));
        disks.push(Disk { base, layers: layers.collect::<Result<_>>()? });
    }
    let baselines = definition.writable_folders().flat_map(|(index, _)| baseline_names(index));
    let baselines = baselines.filter(|name| source.path.join(name).exists());
    let baselines = baselines
        .map(|name| parts.open(&source.path.join(&name)).map(|part| (name, part)))
        .collect::<Result<_>>()?;

    let memory = match &source.memory {
        Some(_) if source.holds_secrets => left_out(context, "secrets were delivered into it"),
        Some(_) if definition.attached_disks().next().is_some() => {
            left_out(context, "it holds parts of a disk of this host")
        }
        Some(path) => {
            let SavedMachine { state, files, .. } = SavedMachine::open(path, &source.path)?;
            let as_created = Suspension {
                runs_workload: true,
                ttl: definition.ttl,
                idle_suspend: definition.idle_suspend,
            };
            Some(Memory {
                state,
                layers: files.into_iter().map(|file| parts.add(file)).collect(),
                protocol: protocol::VERSION,
                kernel_sha256: source.kernel_sha256,
                init_sha256: source.init_sha256,
                suspension: source.suspension.unwrap_or(as_created),
            })
        }
        None => None,
    };

    let has_memory = memory.is_some();
    let (name, tag, formatted_mib) = (folder.name().into(), tag.map(Into::into), source.formatted_mib);
    let contents =
        Contents { name, tag, definition, formatted_mib, blobs, image_disk, disks, baselines, memory };
    let scratch = context.state.private_scratch()?;
    let path = scratch.path().join("contents.json");
    versioned::write_lightly(&path, &contents)?;
    parts.open(&path)?;
    Ok((parts.0, has_memory))
}

fn left_out(context: &Context, why: &str) -> Option<Memory> {
    context.progress.notice(&format!("its memory is left out, because {why}"));
    None
}
