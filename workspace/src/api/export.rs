//! Exporting a workspace to a file, and importing one.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Serialize;

use super::host::Host;
use super::snapshots::Memory;
use super::status::Status;
use super::workspace::Workspace;
use crate::Result;
use crate::config::{Caller, checked_name, resize};
use crate::export::{self, Contents, Extracted, Import, Source};
use crate::policy::{Access, Bounds, Policy};
use crate::spec::check_labels;
use crate::state::Journal;
use crate::vm::SelectedBackend;

/// What [`Workspace::export`] wrote.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Exported {
    /// The workspace's name.
    pub workspace: String,
    /// The snapshot, if it was one.
    pub tag: Option<String>,
    /// The file.
    pub path: PathBuf,
    /// Its length.
    pub size_bytes: u64,
    /// Whether it holds the guest's memory.
    pub memory: bool,
}

/// What [`Host::import`] made.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Imported {
    /// The new workspace. It is suspended if it has memory that can run here.
    #[serde(flatten)]
    pub status: Status,
    /// Its snapshot, if the export was of one.
    pub tag: Option<String>,
    /// Whether it will go on from saved memory.
    pub memory: bool,
    /// The settings that it lost because they were not allowed.
    pub dropped: Vec<String>,
}

impl Workspace {
    /// Writes one file with the workspace's settings, image, disks and any saved memory: as they are now, or as in the
    /// snapshot `tag`. It holds no secret's value, so memory that secrets were delivered into is left out, with a notice.
    pub fn export(&self, tag: Option<&str>, path: impl AsRef<Path>) -> Result<Exported> {
        let (path, context) = (path.as_ref(), &self.context);
        let control = self.control_client("export")?;
        let folder = &control.folder;
        context.policy.check_path(path, Access::Write)?;
        folder.quarantine().check_allows(control.verb)?;
        self.caller.check()?;

        let write = |source: Source| {
            let (files, memory) = export::pack(context, folder, tag, &source)?;
            let size_bytes = export::write(path, &files, &*context.progress)?;
            Ok::<_, crate::Error>(Exported {
                workspace: self.name.clone(),
                tag: tag.map(Into::into),
                path: path.into(),
                size_bytes,
                memory,
            })
        };
        let (record, _) = folder.observe()?;
        let exported = if let Some(tag) = tag {
            let _frozen = folder.disks().hold_frozen_files()?;
            write(Source::of_snapshot(folder, &folder.snapshot(tag)?)?)?
        } else if record.state().is_live() {
            let holds_secrets = record.memory_holds_secrets(&folder.definition()?);
            if holds_secrets {
                context.progress.notice("its memory is left out, because secrets were delivered into it");
            }
            let control = self.running_guest(control.verb)?;
            let (snapshot, _) = self.capture(
                &control,
                true,
                if holds_secrets { Memory::Skipped } else { Memory::WithoutSecrets },
            )?;
            write(Source::of_snapshot(folder, snapshot.path())?)?
        } else {
            let _owner = folder.locks().own(control.verb)?;
            write(Source::of_workspace(folder, &Journal::open(folder)?.record)?)?
        };
        // The file is whole, whether or not the workspace still exists.
        let _ = self.record_event(&control, "it was exported");
        Ok(exported)
    }
}

impl Host {
    /// Makes a workspace from an [exported](Workspace::export) file, which is as little trusted as an image. One that is
    /// cut short or altered is refused, and leaves nothing.
    pub fn import(&self, path: impl AsRef<Path>, import: &Import) -> Result<Imported> {
        let (path, context) = (path.as_ref(), &self.context);
        context.policy.check_path(path, Access::Read)?;
        check_labels(&import.label)?;
        let bounds = import.bounds();
        if import.trust || bounds != Bounds::default() {
            context.policy.check_trusted("an import to name what it may use")?;
        }
        let allowed = match context.policy.limits() {
            Some(_) => context.policy.clone(),
            None => Policy::bounded(&bounds, &context.state)?,
        };
        let claim = |name: &str| context.claim(&checked_name("--name", name)?);
        let draft = import.name.as_deref().map(claim).transpose()?;

        let archive = Extracted::open(path, context.state.private_scratch()?, &*context.progress)?;
        let mut contents = Contents::read(&archive)?;
        let draft = draft.map_or_else(|| claim(&contents.name), Ok)?;
        let workspace = self.workspace(import.name.as_ref().unwrap_or(&contents.name))?;

        let definition = &mut contents.definition;
        let had_devices = definition.devices.len();
        let dropped = match allowed.limits().filter(|_| !import.trust) {
            Some(limits) => export::restrict(definition, limits)?,
            None => Vec::new(),
        };
        (definition.creator, definition.removes_itself) = (Caller::default(), false);
        definition.labels.extend(import.label.iter().cloned());
        resize(definition.resources, [None; 3])?;
        *definition = context.policy.restrict_definition(definition.clone())?;
        if definition.devices.len() < had_devices && contents.memory.take().is_some() {
            context.progress.notice("its memory is left out, because it cannot run without its devices");
        }

        let backend = SelectedBackend::select(context.backend)?.backend();
        let (identity, tag) = (workspace.identify(&contents.definition, backend)?, contents.tag.clone());
        let detail = format!("imported from an export of {}", contents.name);
        let memory = export::unpack(context, &archive, contents, draft, &identity, &detail)?;
        for setting in &dropped {
            context.progress.notice(&format!("{} has lost {setting}", workspace.name));
        }
        Ok(Imported { status: workspace.status()?, tag, memory, dropped })
    }
}
