//! Drafts a workspace from a snapshot.

use std::path::Path;

use base::ScratchFolder;
use rootfs::RunConfig;

use super::boot::Boot;
use super::context::Context;
use super::draft::Draft;
use crate::assets::ImageInfo;
use crate::error::COLD_BOOT_REMEDY;
use crate::guest::init_sha256;
use crate::spec::Plan;
use crate::state::{Base, Event, Manifest, Record, SavedMachine, State, WorkspaceDir, share_baselines};
use crate::vm::{Handover, SelectedBackend, open_idle_disk};
use crate::{Error, ErrorKind, Result};

impl Context {
    /// Fails, with the reason, unless the memory that is saved at `path` can run here, on the
    /// disks in the folder `disks`.
    pub fn check_restorable(&self, path: &Path, disks: &Path) -> Result<()> {
        let SelectedBackend::Hardware(hypervisor) = SelectedBackend::select(self.backend)? else {
            let message = "the saved memory cannot be restored on the emulated back end";
            return Err(Error::new(ErrorKind::Unsupported, message, COLD_BOOT_REMEDY));
        };
        let saved = SavedMachine::open(path, disks)?;
        Ok(hypervisor.check(&vmm::Snapshot::new(&saved.state, saved.files)?)?)
    }

    /// The workspace and the folder of the snapshot that a plan names.
    pub fn find_snapshot(
        &self,
        (name, tag): &(String, String),
    ) -> Result<(WorkspaceDir, std::path::PathBuf)> {
        let parent = self.find(name)?;
        parent.quarantine().check_allows("use a snapshot of")?;
        parent.snapshot(tag).map(|path| (parent, path))
    }

    pub fn draft_from_snapshot(
        &self,
        plan: &Plan,
        snapshot: &(String, String),
        is_run: bool,
    ) -> Result<Draft> {
        let (parent, path) = self.find_snapshot(snapshot)?;
        let mut draft = self.draft_child(plan, self.claim(&plan.name)?, &parent, &path, is_run)?;
        if let Some(memory) = &draft.boot.memory {
            self.check_restorable(memory, memory)?;
            if !is_run {
                SavedMachine::link(memory, &WorkspaceDir::at(draft.scratch.path()).origin())?;
                draft.boot.record.resumes = true;
            }
        }

        if is_run && let Base::Image { digest, image_ref, resolved_ref, .. } = &draft.boot.definition.base {
            let listed = self.store().by_digest(*digest)?.listed;
            draft.image = Some(ImageInfo::of(rootfs::Listed {
                image_ref: image_ref.clone(),
                resolved_ref: resolved_ref.clone(),
                ..listed
            }));
        }
        Ok(draft)
    }

    /// Lays out a workspace on the disks of the snapshot at `path`, with the settings of `parent`.
    pub fn draft_child(
        &self,
        plan: &Plan,
        scratch: ScratchFolder,
        parent: &WorkspaceDir,
        path: &Path,
        is_run: bool,
    ) -> Result<Draft> {
        let folder = WorkspaceDir::at(scratch.path());
        let selected = self.select_backend()?;
        let manifest = Manifest::read(path, parent)?;
        let inherited = parent.definition()?;
        if !plan.spec.cold {
            manifest.check_unchanged(path)?;
        }

        let rules = parent.rules(&inherited.connectivity.rules)?;
        let mut definition = self.policy.restrict_definition(plan.inherit(inherited, rules, is_run)?)?;
        let Manifest { resources, formatted_mib, kernel_sha256, .. } = manifest;
        definition.resources = resources;

        let identity = plan.spec.caller.identify(&plan.name, &definition.creator, selected.backend())?;
        let detail = match &plan.snapshot {
            Some((name, tag)) if !tag.is_empty() => format!("created from the snapshot {name}:{tag}"),
            _ => format!("forked from {}", parent.name()),
        };
        let event = Event::new(&identity, State::Prepared, &plan.spec.caller.detail(&detail));
        let mut record =
            Record { formatted_mib, ..Record::prepared(event, resources, kernel_sha256, init_sha256()) };

        // This keeps the image from being removed until the new workspace pins it.
        let _image = match definition.base {
            Base::Image { .. } => Some(open_idle_disk(&self.base_path(&definition))?),
            Base::File(_) => None,
        };
        let base = self.verified_base(parent, &definition)?;
        let (kernel, current_sha256) = self.verified_kernel(parent, &definition, &record)?;

        folder.disks().adopt(&manifest.disks, path)?;
        share_baselines(&definition, path, folder.path())?;
        folder.write_definition(&definition)?;
        folder.inherit_from(parent, plan.connectivity.secrets.is_empty())?;

        let memory = (manifest.has_memory && !plan.spec.cold).then(|| path.into());
        if memory.is_some() {
            record.init_sha256 = manifest.init_sha256;
            record.holds_secrets = manifest.holds_secrets;
        } else {
            record.kernel_sha256 = Some(current_sha256);
        }

        let boot = Boot {
            folder,
            definition,
            record,
            selected,
            kernel,
            kernel_sha256: Some(current_sha256),
            base,
            resources,
            memory,
            inherited: Handover::default(),
            is_cold: plan.spec.cold,
            has_blank_disk: false,
        };
        Ok(Draft { scratch, boot, image_config: RunConfig::default(), image: None })
    }
}
