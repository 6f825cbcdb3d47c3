//! Making a workspace, whole or not at all.

use std::fs::{self, File};
use std::sync::Arc;
use std::time::Duration;

use protocol::control::{UPPER_DIR, WORK_DIR};
use rootfs::{Digest, ImageRef, LockedFolder, Pull, RunConfig};
use serde::Serialize;
use vmm::console::Tail;

use super::Errands;
use super::boot::Boot;
use crate::backend::Selected;
use crate::error::Cannot;
use crate::process::{Guest, Tenure, Verdict};
use crate::spec::{Plan, VolumeKind};
use crate::state::{Base, Definition, Folder, Journal, Record};
use crate::{
    Amount, Artifacts, Error, ErrorKind, Event, Exec, Host, ImageInfo, Process, Resources, Result, Spec,
};
use crate::{State, Workspace, hashes};

/// Enough to show why a setup line failed.
const SETUP_LINES: usize = 20;

/// What [`Host::create`] would make.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct DryRun {
    /// Its name.
    pub name: String,
    /// Its image, or its root filesystem.
    pub image: String,
    /// Its size.
    pub resources: Resources,
    /// The lines that would run once.
    pub setup: Vec<String>,
    /// Its volumes and outputs.
    pub artifacts: Artifacts,
}

/// A workspace that has been laid out under `runs/`. If it is dropped, it is removed.
pub struct Draft {
    pub scratch: LockedFolder,
    pub definition: Definition,
    pub record: Record,
    pub selected: Selected,
    pub kernel: File,
    /// Open, so that the image stays until the workspace pins it.
    pub base: File,
    pub config: RunConfig,
    pub image: Option<ImageInfo>,
}

impl Host {
    /// Makes a workspace, without starting it. On first use this fetches the image and builds the
    /// kernel. If the spec has files or setup lines, a guest boots to apply them.
    pub fn create(&self, spec: &Spec) -> Result<Workspace> {
        let plan = Plan::new(spec, &[], "workspace", &*self.progress)?;
        self.establish(&plan, self.draft(&plan, false)?, None)?;
        self.workspace(&plan.name)
    }

    /// Makes the checks that [`create`](Self::create) makes first. It creates nothing, and asks no registry.
    pub fn dry_run(&self, spec: &Spec) -> Result<DryRun> {
        let plan = Plan::new(spec, &[], "workspace", &*self.progress)?;
        self.backend.select()?.check_volumes(plan.volumes.len())?;
        if self.find(&plan.name).is_ok() {
            return Err(taken(&plan.name));
        }
        let is_local = |image: &&ImageRef| !matches!(image, ImageRef::Named(name) if !name.is_local());
        plan.image
            .as_ref()
            .filter(is_local)
            .map(|image| self.store().resolve(image, Pull::Never))
            .transpose()?;
        let rootfs = plan.spec.rootfs.as_ref().map(|path| path.display().to_string());
        Ok(DryRun {
            image: plan.image.as_ref().map(ToString::to_string).or(rootfs).unwrap_or_default(),
            resources: plan.resources,
            setup: plan.spec.setup.iter().map(|line| line.to_string_lossy().into()).collect(),
            artifacts: Artifacts::of(&plan.volumes, &plan.artifacts),
            name: plan.name,
        })
    }

    /// Reserves a name, with an empty folder under `runs/`.
    pub(super) fn claim(&self, name: &str) -> Result<LockedFolder> {
        let path = self.runs_dir().join(name);
        let claim = || {
            // A command that is collecting abandoned folders holds each for a moment.
            for _ in 0..20 {
                match LockedFolder::try_acquire(&path)? {
                    Some(scratch) if fs::read_dir(&path)?.next().is_none() => return Ok(Some(scratch)),
                    Some(abandoned) => drop(abandoned),
                    None => std::thread::sleep(Duration::from_millis(10)),
                }
            }
            Ok::<_, std::io::Error>(None)
        };
        let claimed = claim().cannot(format_args!("create {}", path.display()))?;
        claimed.filter(|_| !self.kept_folder(name).path().exists()).ok_or_else(|| taken(name))
    }

    pub(crate) fn draft(&self, plan: &Plan, is_run: bool) -> Result<Draft> {
        let selected = self.select_backend()?;
        selected.check_volumes(plan.volumes.len())?;
        let scratch = self.claim(&plan.name)?;
        let folder = Folder::at(scratch.path());
        let (base, base_sha256, file, config, image) = match (&plan.image, &plan.spec.rootfs) {
            (Some(reference), _) => {
                let image = self.store().get(reference, plan.spec.pull.unwrap_or_default().into())?;
                let rootfs::Listed { image_ref, resolved_ref, digest, disk_path, disk_sha256, .. } =
                    image.listed.clone();
                let disk = disk_path.file_name().unwrap_or_default().to_string_lossy().into();
                let base = Base::Image { image_ref, resolved_ref, digest, disk };
                (base, disk_sha256, image.disk, image.config, Some(ImageInfo::of(image.listed)))
            }
            (None, path) => {
                let path = path.clone().unwrap_or_default();
                let file = File::open(&path).cannot(format_args!("open {}", path.display()))?;
                let sha256 =
                    hashes::hash_if_changed(&file, &folder.stamp("rootfs")).cannot("read --rootfs")?;
                (Base::File(path), sha256, file, RunConfig::default(), None)
            }
        };
        let definition = plan.define(base, base_sha256, &config, is_run)?;
        let (kernel, mut kernel_sha256) = self.kernel_to_boot(definition.kernel.as_deref())?;
        if kernel_sha256.is_none() && (!is_run || plan.spec.keep) {
            let sha256: Digest =
                hashes::hash_if_changed(&kernel, &folder.stamp("kernel")).cannot("read --kernel")?;
            kernel_sha256 = Some(sha256);
        }

        rootfs::format_overlay_disk(&folder.disk(), plan.resources.disk_mib, UPPER_DIR, WORK_DIR)?;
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
        folder.write_definition(&definition)?;
        let identity = plan.spec.caller.identify(&plan.name, &plan.spec.caller, selected.backend())?;
        let detail = plan.spec.caller.detail(&format!("created from {}", definition.base.describe()));
        let record =
            Record::prepared(Event::new(&identity, State::Prepared, &detail), plan.resources, kernel_sha256);
        Ok(Draft { scratch, definition, record, selected, kernel, base: file, config, image })
    }

    /// Provisions a draft and keeps it. Returns the lock that owns it.
    pub(crate) fn establish(&self, plan: &Plan, draft: Draft, timeout: Option<Duration>) -> Result<File> {
        let Draft { scratch, definition, record, selected, kernel, base, .. } = draft;
        if plan.needs_provisioning() {
            let (folder, base) = (&Folder::at(scratch.path()), base.try_clone().cannot("open the image")?);
            let boot = Boot {
                folder,
                definition: &definition,
                selected,
                kernel,
                base,
                resources: plan.resources,
                is_maintenance: false,
                flushes: true,
            };
            let (vm, _) =
                boot.launch(self, || scratch.share().cannot("share a lock"), Tenure::Attached, None)?;
            self.provision(plan, folder, &definition, vm.clone(), timeout)?;
            vm.finish(Verdict::at_once(State::Stopped, "it is set up"))?;
        }
        self.keep(scratch, record)
    }

    /// Copies the plan's files in, and runs its setup lines.
    pub(crate) fn provision(
        &self,
        plan: &Plan,
        folder: &Folder,
        definition: &Definition,
        guest: Arc<dyn Guest>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        for file in &plan.spec.files {
            Errands(&*guest).place(file, &definition.user)?;
        }
        let (exec, mut log) = (Exec::default().timeout(timeout.unwrap_or_default()), folder.output());
        for line in &plan.spec.setup {
            let shown = format!("{:.60?}", line.to_string_lossy().lines().next().unwrap_or_default());
            let _task = self.progress.begin(&format!("Running {shown}"), Amount::Unknown);
            let command =
                definition.command(&plan.name, &definition.shell_words(line), &exec, &*self.progress)?;
            let (mut process, mut tail) = (Process::start(guest.clone(), &command, &exec)?, Tail::default());
            while let Some((_, bytes)) = process.read() {
                tail.push(bytes);
                let _ = log.append(bytes);
            }
            let exit = process.wait()?;
            if exit.status.code() != 0 {
                let said = exit
                    .status
                    .obstacle()
                    .map_or_else(|| tail.lines(SETUP_LINES), |reason| vec![reason.into()]);
                let said: String = said.iter().map(|line| format!("\n  {line}")).collect();
                let message =
                    format!("the setup line {shown} ended with status {}{said}", exit.status.code());
                let remedy = if exit.oom_killed {
                    "Raise --memory."
                } else {
                    "Correct it, and try again. Nothing was kept."
                };
                return Err(Error::invalid(message, remedy));
            }
        }
        Ok(())
    }

    /// Makes a finished folder durable, and gives it its place. Returns the lock that owns it.
    pub(super) fn keep(&self, scratch: LockedFolder, record: Record) -> Result<File> {
        let draft = Folder::at(scratch.path());
        let kept = self.kept_folder(draft.name());
        let parent = kept.path().parent().unwrap_or(kept.path());
        Journal { folder: draft, record }.commit()?;
        let place = || {
            fs::read_dir(scratch.path())?.try_for_each(|file| File::open(file?.path())?.sync_all())?;
            scratch.share()?.sync_all()?;
            fs::create_dir_all(parent)?;
            fs::rename(scratch.path(), kept.path())
        };
        place().cannot(format_args!("create {}", kept.path().display()))?;
        let owner = scratch.give_away();
        File::open(parent)
            .and_then(|parent| parent.sync_all())
            .map(|()| owner)
            .cannot("sync the state directory")
    }
}

fn taken(name: &str) -> Error {
    let remedy = format!("Choose another name, or remove it with `microagent delete {name}`.");
    Error::new(ErrorKind::Conflict, format!("there is already a workspace named {name}"), remedy)
}
