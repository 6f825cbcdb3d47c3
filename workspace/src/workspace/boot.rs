//! Gathers the descriptors that a VM needs, and hands them to a supervisor.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use devices::block::Access;
use protocol::control::{Configuration, Volume};

use crate::backend::Selected;
use crate::error::Cannot;
use crate::process::{BootTimes, Disk, IMAGE_SERIAL, Launch, Opening, Supervisor, Tenure, WRITABLE_SERIAL};
use crate::spec::VolumeKind;
use crate::state::{Connectivity, Definition, Folder, lock_within};
use crate::{Error, ErrorKind, Host, Resources, Result};

/// QEMU's machine has eight slots, and the rest are spoken for.
const MAX_EMULATED_VOLUMES: usize = 3;

/// A machine holds its disks until it is quite dead, which can be a little after its supervisor.
const OWN_DISK_PATIENCE: Duration = Duration::from_secs(60);
const SHARED_DISK_PATIENCE: Duration = Duration::from_secs(2);

/// What a VM boots from, checked and open.
pub struct Boot<'a> {
    pub folder: &'a Folder,
    pub definition: &'a Definition,
    pub selected: Selected,
    pub kernel: File,
    pub base: File,
    pub resources: Resources,
    pub purpose: Purpose,
}

/// What a VM is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The workspace's own work.
    Work,
    /// The same, on disks that will not outlast it, and so are never flushed.
    ThrowawayWork,
    /// Its setup lines. No port is published.
    Setup,
    /// Reading and writing its files. It is connected to nothing, and takes none of the host's capacity.
    Maintenance,
}

impl Selected {
    pub fn check_volumes(&self, count: usize) -> Result<()> {
        if matches!(self, Self::Emulated(_)) && count > MAX_EMULATED_VOLUMES {
            let message = format!("the emulated back end carries at most {MAX_EMULATED_VOLUMES} volumes");
            return Err(Error::new(ErrorKind::Unsupported, message, "Give fewer, or use a host with KVM."));
        }
        Ok(())
    }
}

impl Boot<'_> {
    /// Returns once the guest can run commands. `owner` is the lock on the folder.
    pub fn launch(
        self,
        host: &Host,
        owner: impl FnOnce() -> Result<File>,
        tenure: Tenure,
        opening: Option<Opening>,
    ) -> Result<(Arc<Supervisor>, BootTimes)> {
        let Self { folder, definition, selected, kernel, base, resources, purpose } = self;
        let is_maintenance = purpose == Purpose::Maintenance;
        selected.check_volumes(definition.volumes.len())?;
        let slot = (!is_maintenance).then(|| host.admit(resources.memory_mib)).transpose()?;
        let own = if purpose == Purpose::ThrowawayWork { Access::Throwaway } else { Access::Durable };
        let writable = open_disk(&folder.disk(), own, OWN_DISK_PATIENCE)?;
        let mut volumes = Vec::new();
        let mut disks = Vec::new();
        for (index, volume) in definition.volumes.iter().enumerate() {
            let (path, inside, access, patience) = match volume.kind {
                VolumeKind::Bundle => (folder.bundle(index), rootfs::BUNDLE_FOLDER, own, OWN_DISK_PATIENCE),
                VolumeKind::Disk => (volume.source.clone(), "", Access::Durable, SHARED_DISK_PATIENCE),
            };
            if is_maintenance && !path.exists() {
                // Its loss must not lock away the files on the other disks.
                host.progress.notice(&format!(
                    "the disk {path:?} is missing, so nothing is mounted on {:?}",
                    volume.mountpoint
                ));
                continue;
            }
            let (serial, read_only) = (format!("volume{index}"), volume.read_only);
            let access = if read_only { Access::ReadOnly } else { access };
            disks.push(Disk {
                serial: serial.clone(),
                file: open_disk(&path, access, patience)?.into(),
                access,
            });
            volumes.push(Volume {
                disk: serial,
                folder: inside.into(),
                mountpoint: volume.mountpoint.clone(),
                read_only,
            });
        }
        let create = |path| File::create(path).cannot(format_args!("write the trace {path:?}"));
        let trace =
            definition.trace_devices.as_ref().filter(|_| opening.is_some()).map(create).transpose()?;

        // The file grows now, and the guest grows its filesystem, at this boot or else the next.
        let is_short =
            opening.as_ref().is_some_and(|opening| opening.record.formatted_mib < resources.disk_mib);
        let grow_to = is_short.then_some(u64::from(resources.disk_mib) << 20);
        let mut configuration = Configuration {
            hostname: definition.hostname(folder.name()).into(),
            now: UNIX_EPOCH,
            image_disk: IMAGE_SERIAL.into(),
            writable_disk: WRITABLE_SERIAL.into(),
            grow_to,
            volumes,
            workdir: definition.workdir.clone(),
            user: definition.user.clone(),
            network: None,
            authorities: String::new(),
            secrets: Vec::new(),
        };
        let connectivity = if is_maintenance { &Connectivity::none() } else { &definition.connectivity };
        let mut wiring = connectivity.wire(folder, &mut configuration, &*host.progress)?;
        wiring.withheld = definition.connectivity.source_variables();
        wiring.forwards.retain(|_| purpose != Purpose::Setup);
        grow_to
            .map(|len| writable.set_len(len).and_then(|()| writable.sync_all()))
            .transpose()
            .cannot("grow the disk")?;

        let root = [(IMAGE_SERIAL, base, Access::ReadOnly), (WRITABLE_SERIAL, writable, own)];
        let root =
            root.map(|(serial, file, access)| Disk { serial: serial.into(), file: file.into(), access });
        let launch = Launch {
            folder: (folder.path().into(), owner()?.into()),
            slot: slot.map(|slot| (slot.path().into(), slot.give_away().into())),
            tenure,
            opening,
            resources,
            configuration,
            wiring,
            stop_signal: definition.stop_signal,
            kvm: if let Selected::Kvm(kvm) = selected { Some(kvm.into()) } else { None },
            kernel: kernel.into(),
            disks: root.into_iter().chain(disks).collect(),
            trace: trace.map(Into::into),
        };
        Supervisor::launch(&host.supervisor, launch).map(|(supervisor, times)| (Arc::new(supervisor), times))
    }
}

/// The lock goes to the machine with the descriptor, so no disk ever has a writer and another user.
fn open_disk(path: &Path, access: Access, patience: Duration) -> Result<File> {
    let read_only = access == Access::ReadOnly;
    let open = || {
        let file = File::options().read(true).write(!read_only).open(path)?;
        lock_within(&file, read_only, patience).map(|locked| locked.then_some(file))
    };
    open().cannot(format_args!("open the disk {}", path.display()))?.ok_or_else(|| {
        let remedy = "Halt the workspace that has it, or mount it read-only in both.";
        Error::new(ErrorKind::Conflict, format!("the disk {} is in use", path.display()), remedy)
    })
}

/// Waits until no machine can be writing to the disk at `path`, and opens it for reading.
pub fn open_quiet_disk(path: &Path) -> Result<File> {
    open_disk(path, Access::ReadOnly, OWN_DISK_PATIENCE)
}
