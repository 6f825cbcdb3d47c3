//! A workspace's folder, from the reserving of its name until it is moved into place.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use base::durable::sync_together;
use base::{Digest, ScratchFolder};
use rootfs::RunConfig;

use super::boot::{Boot, Purpose, RunningVm};
use super::context::Context;
use crate::assets::ImageInfo;
use crate::config::VolumeKind;
use crate::error::Cannot;
use crate::guest::init_sha256;
use crate::spec::Plan;
use crate::state::{Base, Definition, Event, Journal, Record, State, WorkspaceDir, hash_if_changed};
use crate::sync::{CopyRules, copy_to_disk};
use crate::vm::Handover;
use crate::{Error, Result};

/// A workspace that has been laid out under `runs/`. If it is dropped, it is removed.
pub struct Draft {
    pub scratch: ScratchFolder,
    /// This holds the image open, so the image cannot be removed before the workspace pins it.
    pub boot: Boot,
    pub image_config: RunConfig,
    pub image: Option<ImageInfo>,
}

impl Draft {
    /// Boots the draft where it is. Its supervisor removes it when the VM ends.
    pub fn launch_throwaway(self, context: &Context, purpose: Purpose) -> Result<RunningVm> {
        self.boot.launch(context, || Ok(self.scratch.into_lock_file()), purpose)
    }

    /// Moves the draft into place. Returns it ready to boot there, and the lock that owns it. The move becomes durable
    /// when the guest is recorded as running.
    pub fn keep(self, context: &Context) -> Result<(Boot, File)> {
        let folder = context.state.kept_folder(self.boot.folder.name());
        let owner = context.move_into_place(self.scratch, self.boot.record.clone())?;
        Ok((Boot { folder, ..self.boot }, owner))
    }
}

impl Context {
    /// Reserves a name, with an empty folder under `runs/`.
    pub fn claim(&self, name: &str) -> Result<ScratchFolder> {
        let path = self.state.runs_dir().join(name);
        let claim = || {
            // A command that is collecting abandoned folders holds each for a moment.
            for _ in 0..20 {
                match ScratchFolder::try_acquire(&path)? {
                    Some(scratch) if fs::read_dir(&path)?.next().is_none() => {
                        // The state directory may be one that others can read.
                        fs::set_permissions(&path, Permissions::from_mode(0o700))?;
                        return Ok(Some(scratch));
                    }
                    Some(abandoned) => drop(abandoned),
                    None => std::thread::sleep(Duration::from_millis(10)),
                }
            }
            Ok::<_, std::io::Error>(None)
        };

        let Some(scratch) = claim().cannot(format_args!("create {}", path.display()))? else {
            return Err(self.policy.name_taken(&self.state, name));
        };
        if self.state.kept_folder(name).path().exists() {
            return Err(self.policy.name_taken(&self.state, name));
        }
        self.policy.claim_for_caller(&self.state, &WorkspaceDir::at(scratch.path()))?;
        Ok(scratch)
    }

    /// Fetches what the plan needs, and writes its disks and its definition.
    pub fn draft(&self, plan: &Plan, is_run: bool) -> Result<Draft> {
        if let Some(snapshot) = &plan.snapshot {
            return self.draft_from_snapshot(plan, snapshot, is_run);
        }

        let selected = self.select_backend()?;
        selected.check_volumes(plan.volumes.len())?;
        let scratch = self.claim(&plan.name)?;
        let folder = WorkspaceDir::at(scratch.path());

        let (base, base_sha256, file, image_config, image) = match (&plan.image, &plan.spec.rootfs) {
            (Some(reference), _) => {
                self.starter_images().unpack_embedded(reference)?;
                let image = self.store().get(reference, plan.spec.pull.unwrap_or_default().for_store())?;
                let rootfs::Listed { image_ref, resolved_ref, digest, disk_path, disk_sha256, .. } =
                    image.listed.clone();
                let disk = disk_path.file_name().unwrap_or_default().to_string_lossy().into();
                let base = Base::Image { image_ref, resolved_ref, digest, disk };
                (base, disk_sha256, image.disk, image.config, Some(ImageInfo::of(image.listed)))
            }
            (None, path) => {
                let path = path.clone().unwrap_or_default();
                let file = File::open(&path).cannot(format_args!("open {}", path.display()))?;
                let sha256 = hash_if_changed(&file, &folder.stamp("rootfs")).cannot("read --rootfs")?;
                (Base::File(path), sha256, file, RunConfig::default(), None)
            }
        };
        self.check_not_cancelled()?;

        let definition = plan.define(base, base_sha256, &image_config, is_run)?;
        selected.check_idle_suspend(&definition, false)?;
        if definition.kernel.is_none() {
            self.kernels().upgrade_if_outdated();
        }
        let (kernel, mut kernel_sha256) = self.kernels().open_to_boot(definition.kernel.as_deref())?;
        if kernel_sha256.is_none() && (!is_run || plan.may_keep(&definition)) {
            let sha256: Digest = hash_if_changed(&kernel, &folder.stamp("kernel")).cannot("read --kernel")?;
            kernel_sha256 = Some(sha256);
        }

        self.state.format_disk(&folder.disk(), plan.resources.disk_mib)?;
        self.write_bundles(plan, &folder)?;
        self.copy_folders(plan, &definition, &folder)?;
        folder.disks().cover_folders(&definition)?;
        folder.write_definition(&definition)?;

        let identity = plan.spec.caller.identify(&plan.name, &plan.spec.caller, selected.backend())?;
        let detail = plan.spec.caller.detail(&format!("created from {}", definition.base.describe()));
        let event = Event::new(&identity, State::Prepared, &detail);
        let boot = Boot {
            folder,
            definition,
            record: Record::prepared(event, plan.resources, kernel_sha256, init_sha256()),
            selected,
            kernel,
            kernel_sha256,
            base: file,
            resources: plan.resources,
            memory: None,
            inherited: Handover::default(),
            is_cold: plan.spec.cold,
            has_blank_disk: false,
        };
        Ok(Draft { scratch, boot, image_config, image })
    }

    fn write_bundles(&self, plan: &Plan, folder: &WorkspaceDir) -> Result<()> {
        for (index, volume) in
            plan.volumes.iter().enumerate().filter(|(_, volume)| volume.kind == VolumeKind::Bundle)
        {
            let spare_mib = (!volume.read_only).then_some(plan.resources.disk_mib);
            let written =
                rootfs::write_bundle(&volume.source, &folder.bundle(index), spare_mib, &*self.progress);
            written.map_err(|error| match error {
                rootfs::Error::Corrupt(why)
                | rootfs::Error::Unsupported(why)
                | rootfs::Error::TooLarge(why) => Error::invalid(
                    format!("cannot unpack {}: {why}", volume.source.display()),
                    "Check it with `tar -tf`.",
                ),
                error => error.into(),
            })?;
        }
        Ok(())
    }

    /// The rules for copying a workspace's folders in, and for pushing their changes.
    pub fn copy_in_rules(&self, definition: &Definition) -> Result<CopyRules> {
        let private =
            self.policy.limits().into_iter().flat_map(|limits| &limits.paths.private).map(PathBuf::as_path);
        CopyRules::new(definition, private.chain([self.state.path()]))
    }

    fn copy_folders(&self, plan: &Plan, definition: &Definition, folder: &WorkspaceDir) -> Result<()> {
        let rules = self.copy_in_rules(definition)?;
        for volume in plan.volumes.iter().enumerate().filter(|(_, volume)| volume.kind == VolumeKind::Folder)
        {
            copy_to_disk(volume, &rules, folder, plan.resources.disk_mib, &*self.progress)?;
        }
        Ok(())
    }

    /// Makes a finished folder a workspace, durably. Returns the lock that owns it.
    pub fn keep(&self, scratch: ScratchFolder, record: Record) -> Result<File> {
        let owner = self.move_into_place(scratch, record)?;
        File::open(self.state.kept_dir())
            .and_then(|kept| kept.sync_all())
            .cannot("sync the state directory")?;
        Ok(owner)
    }

    /// A power cut can undo the move, but cannot leave only a part of the folder.
    fn move_into_place(&self, scratch: ScratchFolder, record: Record) -> Result<File> {
        let draft = WorkspaceDir::at(scratch.path());
        let kept = self.state.kept_folder(draft.name());
        Journal { folder: draft, record }.commit()?;

        let place = || {
            sync_folder(&scratch)?;
            fs::create_dir_all(self.state.kept_dir())?;
            fs::rename(scratch.path(), kept.path())
        };
        place().cannot(format_args!("create {}", kept.path().display()))?;
        Ok(scratch.into_lock_file())
    }
}

/// Makes a folder and the files in it durable, before it is moved into place.
pub fn sync_folder(scratch: &ScratchFolder) -> std::io::Result<()> {
    let files = fs::read_dir(scratch.path())?.map(|file| File::open(file?.path()));
    sync_together(&files.chain([scratch.share()]).collect::<std::io::Result<Vec<_>>>()?)
}
