//! A workspace's folder, from the reserving of its name until it is moved into place.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use base::{Digest, LockedFolder};
use rootfs::RunConfig;

use crate::backend::Selected;
use crate::error::Cannot;
use crate::folders::{Mount, copy_to_disk};
use crate::spec::{Plan, VolumeKind};
use crate::state::{Base, Definition, Folder, Journal, Record};
use crate::{Error, ErrorKind, Event, Host, ImageInfo, Result, State, hashes};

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
    /// The folder of the saved memory that it goes on from.
    pub memory: Option<PathBuf>,
}

impl Host {
    /// Reserves a name, with an empty folder under `runs/`.
    pub(super) fn claim(&self, name: &str) -> Result<LockedFolder> {
        let path = self.runs_dir().join(name);
        let claim = || {
            // A command that is collecting abandoned folders holds each for a moment.
            for _ in 0..20 {
                match LockedFolder::try_acquire(&path)? {
                    Some(scratch) if fs::read_dir(&path)?.next().is_none() => {
                        // The state directory may be one that others can read.
                        return fs::set_permissions(&path, Permissions::from_mode(0o700))
                            .map(|()| Some(scratch));
                    }
                    Some(abandoned) => drop(abandoned),
                    None => std::thread::sleep(Duration::from_millis(10)),
                }
            }
            Ok::<_, std::io::Error>(None)
        };
        let claimed = claim().cannot(format_args!("create {}", path.display()))?;
        let scratch =
            claimed.filter(|_| !self.kept_folder(name).path().exists()).ok_or_else(|| taken(name))?;
        self.enrol(&Folder::at(scratch.path())).map(|()| scratch)
    }

    /// Fetches what the plan needs, and writes its disks and its definition.
    pub(crate) fn draft(&self, plan: &Plan, is_run: bool) -> Result<Draft> {
        if let Some(snapshot) = &plan.snapshot {
            return self.draft_from_snapshot(plan, snapshot, is_run);
        }
        let selected = self.select_backend()?;
        selected.check_volumes(plan.volumes.len())?;
        let scratch = self.claim(&plan.name)?;
        let folder = Folder::at(scratch.path());
        let (base, base_sha256, file, config, image) = match (&plan.image, &plan.spec.rootfs) {
            (Some(reference), _) => {
                self.unpack_image(reference)?;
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
                let sha256 =
                    hashes::hash_if_changed(&file, &folder.stamp("rootfs")).cannot("read --rootfs")?;
                (Base::File(path), sha256, file, RunConfig::default(), None)
            }
        };
        self.check_wanted()?;
        let definition = plan.define(base, base_sha256, &config, is_run)?;
        let (kernel, mut kernel_sha256) = self.kernel_to_boot(definition.kernel.as_deref())?;
        if kernel_sha256.is_none() && (!is_run || plan.may_keep(&definition)) {
            let sha256: Digest =
                hashes::hash_if_changed(&kernel, &folder.stamp("kernel")).cannot("read --kernel")?;
            kernel_sha256 = Some(sha256);
        }

        self.format_disk(&folder.disk(), plan.resources.disk_mib)?;
        self.write_bundles(plan, &folder)?;
        self.copy_folders(plan, &definition, &folder)?;
        folder.cover_folders(&definition)?;
        folder.write_definition(&definition)?;
        let identity = plan.spec.caller.identify(&plan.name, &plan.spec.caller, selected.backend())?;
        let detail = plan.spec.caller.detail(&format!("created from {}", definition.base.describe()));
        let record =
            Record::prepared(Event::new(&identity, State::Prepared, &detail), plan.resources, kernel_sha256);
        Ok(Draft { scratch, definition, record, selected, kernel, base: file, config, image, memory: None })
    }

    fn write_bundles(&self, plan: &Plan, folder: &Folder) -> Result<()> {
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

    fn copy_folders(&self, plan: &Plan, definition: &Definition, folder: &Folder) -> Result<()> {
        let private = self.fence.iter().flat_map(|fence| &fence.paths.private).map(PathBuf::as_path);
        let withheld: Vec<_> =
            plan.connectivity.source_files().chain(private).chain([self.state_dir()]).collect();

        let in_memory = definition
            .extras
            .for_init(&plan.volumes)?
            .tmpfs
            .into_iter()
            .map(|tmpfs| (tmpfs.mountpoint, false));
        let on_disks = plan.volumes.iter().map(|volume| (volume.mountpoint.clone(), volume.is_file));
        let mounts: Vec<_> = on_disks
            .chain(in_memory)
            .map(|(point, is_file)| Mount { point: point.into(), is_file })
            .collect();
        for volume in plan.volumes.iter().enumerate().filter(|(_, volume)| volume.kind == VolumeKind::Folder)
        {
            copy_to_disk(volume, &mounts, folder, plan.resources.disk_mib, &withheld, &*self.progress)?;
        }
        Ok(())
    }

    /// Makes a finished folder durable, and gives it its place. Returns the lock that owns it.
    pub(crate) fn keep(&self, scratch: LockedFolder, record: Record) -> Result<File> {
        let draft = Folder::at(scratch.path());
        let kept = self.kept_folder(draft.name());
        let parent = kept.path().parent().unwrap_or(kept.path());
        Journal { folder: draft, record }.commit()?;
        let place = || {
            sync_folder(&scratch)?;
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

/// Makes a folder and the files in it durable, before it is moved into place.
pub fn sync_folder(scratch: &LockedFolder) -> std::io::Result<()> {
    fs::read_dir(scratch.path())?.try_for_each(|file| File::open(file?.path())?.sync_all())?;
    scratch.share()?.sync_all()
}

pub fn taken(name: &str) -> Error {
    let remedy = format!("Choose another name, or use that workspace: `microagent status {name}` shows it.");
    Error::new(ErrorKind::Conflict, format!("there is already a workspace named {name}"), remedy)
}
