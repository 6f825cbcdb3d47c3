//! Gathers the descriptors that a VM needs, and hands them to a supervisor.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use base::{Digest, Progress};
use devices::block::Access;
use protocol::control::{Configuration, Volume};

use super::context::Context;
use crate::config::{Caller, Connectivity, Exec, Identity, Resources, VolumeKind};
use crate::error::Cannot;
use crate::guest::{IMAGE_SERIAL, WRITABLE_SERIAL, init_sha256};
use crate::state::{Definition, DiskStack, Record, WorkspaceDir, bundle_name, volume_serial};
use crate::vm::{
    BootRecord, BootTimes, Disk, Handover, Hypervisor, Launch, Lifetime, Origin, SelectedBackend,
    SupervisorHandle, cannot_suspend_emulated,
};
use crate::{Error, ErrorKind, Result};

/// QEMU's machine has eight device slots, and the other devices take the rest.
const MAX_EMULATED_VOLUMES: usize = 3;

/// A workspace whose kernel and image are checked and open.
pub struct Boot {
    pub folder: WorkspaceDir,
    pub definition: Definition,
    /// The record as it stands before this boot.
    pub record: Record,
    pub selected: SelectedBackend,
    pub kernel: File,
    /// Absent for a run that was given a kernel of its own.
    pub kernel_sha256: Option<Digest>,
    pub base: File,
    /// Ignored when `memory` is restored, which keeps the size in `record`.
    pub resources: Resources,
    /// The folder of the saved memory to restore.
    pub memory: Option<PathBuf>,
    /// The secrets and the bound ports that a fork's parent or a waker passes on, and so are not got again.
    pub inherited: Handover,
    /// Whether it was asked not to start warm.
    pub is_cold: bool,
    /// Whether the writable disk has just been formatted, and nothing has written to it.
    pub has_blank_disk: bool,
}

/// What a VM is for.
pub enum Purpose {
    /// The workspace's own work, which its state shows.
    Work {
        lifetime: Lifetime,
        /// Whether the guest's flushes reach the host's disk.
        is_durable: bool,
        identity: Identity,
        /// For the event that records the start.
        detail: String,
    },
    /// Running the workspace's setup lines. No port is published.
    Setup,
    /// Reading and writing the workspace's files. The VM has no network, and takes none of the host's capacity.
    Maintenance,
}

impl Purpose {
    /// Work that `caller` has asked for, as the request that `identity` describes.
    pub fn work(lifetime: Lifetime, identity: Identity, caller: &Caller) -> Self {
        let is_durable = lifetime != Lifetime::Throwaway;
        Self::Work { lifetime, is_durable, identity, detail: caller.detail("it was started") }
    }
}

/// A guest that can run commands.
pub struct RunningVm {
    pub supervisor: Arc<SupervisorHandle>,
    pub times: BootTimes,
}

impl SelectedBackend {
    pub fn check_volumes(&self, count: usize) -> Result<()> {
        if matches!(self, Self::Emulated(_)) && count > MAX_EMULATED_VOLUMES {
            let message = format!("the emulated back end carries at most {MAX_EMULATED_VOLUMES} volumes");
            return Err(Error::new(ErrorKind::Unsupported, message, "Give fewer, or use a host with KVM."));
        }
        Ok(())
    }

    /// Fails if the workspace should be suspended when it is idle, and never could be. It `inherits_secrets` if
    /// it goes on from memory that holds some.
    pub fn check_idle_suspend(&self, definition: &Definition, inherits_secrets: bool) -> Result<()> {
        let remedy = "Leave out --idle-suspend, or give it as 0.";
        if definition.idle_suspend.is_none_or(|time| time.is_zero()) {
            Ok(())
        } else if matches!(self, Self::Emulated(_)) {
            Err(Error::new(ErrorKind::Unsupported, cannot_suspend_emulated(), remedy))
        } else if inherits_secrets || definition.connectivity.delivers_secrets() {
            let message = "--idle-suspend would write the secrets of --secret-deliver to the host's disk";
            Err(Error::new(ErrorKind::Conflict, message, remedy))
        } else {
            Ok(())
        }
    }
}

impl Boot {
    /// Returns once the guest can run commands. `owner` gives the lock on the folder.
    pub fn launch(
        mut self,
        context: &Context,
        owner: impl FnOnce() -> Result<File>,
        purpose: Purpose,
    ) -> Result<RunningVm> {
        let folder = &self.folder;
        let definition = &self.definition;
        let resources = if self.memory.is_some() { self.record.resources } else { self.resources };
        let is_maintenance = matches!(purpose, Purpose::Maintenance);
        let (lifetime, boot_record) = match &purpose {
            Purpose::Work { lifetime, identity, detail, .. } => {
                (*lifetime, Some(self.boot_record(context, identity, detail)))
            }
            Purpose::Setup | Purpose::Maintenance => (Lifetime::Attached, None),
        };

        log::debug!(
            "booting {} from {} on {}, with {resources:?} and {} volumes",
            folder.name(),
            definition.base.describe(),
            self.selected.backend(),
            definition.volumes.len(),
        );
        self.selected.check_volumes(definition.volumes.len())?;
        if lifetime == Lifetime::Detached {
            self.selected
                .check_idle_suspend(definition, self.memory.is_some() && self.record.holds_secrets)?;
        }
        let slot = if is_maintenance {
            None
        } else {
            Some(context.state.admit(context.capacity, resources.memory_mib)?)
        };
        let trace = match &definition.trace_devices {
            Some(path) if boot_record.is_some() => Some(create_trace(path)?),
            _ => None,
        };

        let mut configuration = self.configuration(lifetime)?;
        // The file grows now, and the guest grows its filesystem, at this boot or else the next.
        if boot_record.is_some() && self.record.formatted_mib < resources.disk_mib {
            configuration.grow_to = Some(u64::from(resources.disk_mib) << 20);
        }

        if let Some(argv) = definition.dockerd.as_ref().filter(|_| !is_maintenance) {
            let exec = Exec { user: Some("0".into()), cwd: Some("/".into()), ..Exec::default() };
            configuration.dockerd =
                Some(definition.command(folder.name(), argv, &exec, &*context.progress)?);
        }

        let connectivity = if is_maintenance { &Connectivity::none() } else { &definition.connectivity };
        let mut network_setup =
            connectivity.set_up(folder, &mut configuration, &self.inherited.secrets, &*context.progress)?;
        network_setup.withheld = definition.connectivity.source_variables();
        if boot_record.is_some() {
            let mut bound = std::mem::take(&mut self.inherited.ports);
            for port in folder.ports(definition)? {
                let socket = bound.extract_if(.., |(held, _)| *held == port).next();
                network_setup.ports.push((port, socket.map(|(_, socket)| socket)));
            }
        }

        let writable_disks = self.open_disks(&purpose, &mut configuration, &*context.progress)?;
        let image = Disk {
            serial: IMAGE_SERIAL.into(),
            location: String::new(),
            file: self.base.into(),
            layers: Vec::new(),
            access: Access::ReadOnly,
        };

        let hypervisor = match self.selected {
            SelectedBackend::Hardware(native) => Some(Hypervisor::new(native)),
            SelectedBackend::Emulated(_) => None,
        };
        // A trace should show the devices being set up.
        let must_be_cold = hypervisor.is_none() || self.is_cold || context.is_cold || trace.is_some();
        let origin = match self.memory {
            Some(path) => Origin::Saved(path.into()),
            None if must_be_cold => Origin::Cold,
            None => Origin::Warm {
                cache: context.state.warm_dir().into(),
                image: definition.base.image_digest().filter(|_| self.has_blank_disk),
            },
        };

        let launch = Launch {
            folder: (folder.path().into(), owner()?.into()),
            slot: slot.map(|slot| (slot.path().into(), slot.into_lock_file().into())),
            lifetime,
            boot_record,
            resources,
            configuration,
            network_setup,
            stop_signal: definition.stop_signal,
            hypervisor,
            kernel: self.kernel.into(),
            disks: [image].into_iter().chain(writable_disks).collect(),
            origin,
            devices: if is_maintenance { Vec::new() } else { definition.devices.clone() },
            trace: trace.map(Into::into),
            log: base::debug_log::share().map(Into::into),
        };
        let (supervisor, times) = SupervisorHandle::launch(&context.supervisor, launch, &*context.progress)?;
        Ok(RunningVm { supervisor: Arc::new(supervisor), times })
    }

    /// Saved memory holds the kernel, the init and the secrets that it was saved with.
    fn boot_record(&self, context: &Context, identity: &Identity, detail: &str) -> BootRecord {
        let mut record = self.record.clone();
        record.holds_secrets &= self.memory.is_some();
        let (kernel_sha256, init_sha256) = match self.memory {
            Some(_) => (record.kernel_sha256, record.init_sha256),
            None => (self.kernel_sha256, init_sha256()),
        };

        BootRecord {
            record,
            identity: identity.clone(),
            detail: detail.into(),
            kernel_sha256,
            init_sha256,
            ttl: self.definition.ttl,
            idle_suspend: self.definition.idle_suspend.filter(|time| !time.is_zero()),
            capacity: context.capacity,
            trash: self.definition.removes_itself.then(|| context.state.scratch_path().into()),
        }
    }

    /// What init is told, apart from the network and the volumes.
    fn configuration(&self, lifetime: Lifetime) -> Result<Configuration> {
        let definition = &self.definition;
        Ok(Configuration {
            hostname: definition.hostname(self.folder.name()).into(),
            now: UNIX_EPOCH,
            seed: [0; 32],
            runs_workload: lifetime == Lifetime::Detached && definition.workload.is_some(),
            image_disk: IMAGE_SERIAL.into(),
            writable_disk: WRITABLE_SERIAL.into(),
            grow_to: None,
            volumes: Vec::new(),
            workdir: definition.workdir.clone(),
            user: definition.user.clone(),
            network: None,
            authorities: String::new(),
            secrets: Vec::new(),
            sends_log: false,
            dockerd: None,
            extras: definition.extras.for_init(&definition.volumes)?,
        })
    }

    /// Opens the root's writable disk and then each volume, and adds the volumes to `configuration`.
    fn open_disks(
        &self,
        purpose: &Purpose,
        configuration: &mut Configuration,
        progress: &dyn Progress,
    ) -> Result<Vec<Disk>> {
        let folder = &self.folder;
        let mut stacks = folder.disks().list(&self.definition)?;
        if let Some(len) = configuration.grow_to {
            folder.disks().grow(&mut stacks, len)?;
        }
        let open_stack = |stack: &DiskStack| {
            let mut disk = Disk::of_stack(stack, folder.path())?;
            if matches!(purpose, Purpose::Work { is_durable: false, .. }) && !stack.read_only {
                disk.access = Access::Throwaway;
            }
            Ok::<_, Error>(disk)
        };

        let mut disks = vec![open_stack(&stacks[0])?];
        for (index, volume) in self.definition.volumes.iter().enumerate() {
            let stack = stacks.iter().find(|stack| stack.base == bundle_name(index));
            let path = if stack.is_some() { folder.bundle(index) } else { volume.source.clone() };
            if matches!(purpose, Purpose::Maintenance) && !path.exists() {
                // A missing disk must not prevent access to the files on the other disks.
                progress.notice(&format!(
                    "the disk {path:?} is missing, so nothing is mounted on {:?}",
                    volume.mountpoint
                ));
                continue;
            }

            let serial = volume_serial(index);
            disks.push(match stack {
                Some(stack) => open_stack(stack)?,
                None => Disk::of_file(serial.clone(), &path, volume.read_only)?,
            });
            configuration.volumes.push(Volume {
                disk: serial,
                folder: volume.mounted_part(),
                mountpoint: volume.mountpoint.clone(),
                read_only: volume.read_only,
                is_copied_folder: volume.kind == VolumeKind::Folder,
            });
        }
        Ok(disks)
    }
}

/// Replaces an earlier trace, but no other file: the path may come from a spec file, and is opened at every start.
fn create_trace(path: &Path) -> Result<File> {
    const TRACE_START: &[u8] = br#"{"ns":"#;
    let action = format!("write the trace {path:?}");
    if path.is_file() {
        let mut start = Vec::new();
        File::open(path)
            .and_then(|file| file.take(TRACE_START.len() as u64).read_to_end(&mut start))
            .cannot(&action)?;
        if !TRACE_START.starts_with(&start) {
            let message = format!("cannot {action}: that file exists, and is not a trace");
            return Err(Error::new(ErrorKind::Conflict, message, "Name another file, or remove that one."));
        }
    }
    File::create(path).cannot(&action)
}
