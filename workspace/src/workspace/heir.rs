//! Drafts a workspace from a snapshot.

use std::path::Path;

use base::LockedFolder;
use rootfs::RunConfig;

use super::draft::Draft;
use crate::process::open_quiet_disk;
use crate::spec::Plan;
use crate::state::{Base, Folder, Manifest, Record, SavedMachine};
use crate::{Event, Host, ImageInfo, Result, State};

impl Host {
    /// The workspace and the folder of the snapshot that a plan names.
    pub(super) fn find_snapshot(
        &self,
        (name, tag): &(String, String),
    ) -> Result<(Folder, std::path::PathBuf)> {
        let parent = self.find(name)?;
        parent.check_not_quarantined("use a snapshot of")?;
        parent.snapshot(tag).map(|path| (parent, path))
    }

    pub(super) fn draft_from_snapshot(
        &self,
        plan: &Plan,
        snapshot: &(String, String),
        is_run: bool,
    ) -> Result<Draft> {
        let (parent, path) = self.find_snapshot(snapshot)?;
        let mut draft = self.draft_heir(plan, self.claim(&plan.name)?, &parent, &path, is_run)?;
        if let Some(memory) = &draft.memory {
            self.check_restorable(memory, memory)?;
            if !is_run || plan.may_keep(&draft.definition) {
                SavedMachine::link(memory, &Folder::at(draft.scratch.path()).origin())?;
                draft.record.resumes = true;
            }
        }
        if let (true, Base::Image { digest, image_ref, resolved_ref, .. }) = (is_run, &draft.definition.base)
        {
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
    pub(super) fn draft_heir(
        &self,
        plan: &Plan,
        scratch: LockedFolder,
        parent: &Folder,
        path: &Path,
        is_run: bool,
    ) -> Result<Draft> {
        let (folder, selected) = (Folder::at(scratch.path()), self.select_backend()?);
        let (manifest, inherited) = (Manifest::read(path, parent)?, parent.definition()?);
        (!plan.spec.cold).then(|| manifest.check_unchanged(path)).transpose()?;
        let rules = parent.rules(&inherited.connectivity.rules)?;
        let mut definition = self.bound(plan.inherit(inherited, rules, is_run)?)?;
        let Manifest { resources, formatted_mib, kernel_sha256, init_sha256, .. } = manifest;
        definition.resources = resources;
        let identity = plan.spec.caller.identify(&plan.name, &definition.creator, selected.backend())?;
        let detail = match &plan.snapshot {
            Some((name, tag)) if !tag.is_empty() => format!("created from the snapshot {name}:{tag}"),
            _ => format!("forked from {}", parent.name()),
        };
        let event = Event::new(&identity, State::Prepared, &plan.spec.caller.detail(&detail));
        let mut record = Record { formatted_mib, ..Record::prepared(event, resources, kernel_sha256) };

        // This keeps the image from being removed until the new workspace pins it.
        let _image = matches!(definition.base, Base::Image { .. })
            .then(|| open_quiet_disk(&self.base_path(&definition)))
            .transpose()?;
        let base = self.verified_base(parent, &definition)?;
        let (kernel, current_sha256) = self.verified_kernel(parent, &definition, &record)?;
        folder.adopt_disks(&manifest.disks, path)?;
        crate::folders::share_baselines(&definition, path, folder.path())?;
        folder.write_definition(&definition)?;
        folder.inherit_from(parent, plan.connectivity.secrets.is_empty())?;
        let memory = (manifest.has_memory && !plan.spec.cold).then(|| path.into());
        match memory {
            Some(_) => (record.init_sha256, record.holds_secrets) = (init_sha256, manifest.holds_secrets),
            None => record.kernel_sha256 = Some(current_sha256),
        }
        Ok(Draft {
            scratch,
            definition,
            record,
            selected,
            kernel,
            base,
            config: RunConfig::default(),
            image: None,
            memory,
        })
    }
}
