//! Warm starts. A guest is booted once with empty disks, and saved just before init would be given its
//! workspace. Later guests with the same CPUs, memory and devices are restored from it.

use std::fs::{self, File};
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use base::{Digest, ScratchFolder};
use devices::block::Access;

use super::children::Children;
use super::events::{self, SupervisorEvent};
use crate::error::Cannot;
use crate::state::{SavedMachine, Stamp};
use crate::vm::channel::Fd;
use crate::vm::hypervisor_handle::Hypervisor;
use crate::vm::messages::{Disk, FromMachine, Launch, MachineCommand, MachineConfig};
use crate::{Error, Result};

/// The least recently used snapshots are removed when the cache exceeds `MAX_ENTRIES` or `MAX_BYTES`.
const MAX_ENTRIES: usize = 8;
const MAX_BYTES: u64 = 2 << 30;

const DEADLINE: Duration = Duration::from_secs(90);

/// Where the snapshot for guests like this one is, or would be.
fn entry(cache: &Path, launch: &Launch) -> io::Result<PathBuf> {
    let disks: Vec<_> =
        launch.disks.iter().map(|disk| (&disk.serial, disk.access == Access::ReadOnly)).collect();
    let key = (
        // A restart may bring new microcode or another hypervisor, and may have lost what was never synced.
        base::os::host::boot_id()?,
        // A host can mark its TSC as unstable while it runs.
        #[cfg(target_arch = "x86_64")]
        base::os::host::has_stable_tsc(),
        Stamp::of(&fs::metadata(base::os::process::own_program()?)?),
        Stamp::of(&File::from(launch.kernel.0.try_clone()?).metadata()?),
        (launch.resources.cpus, launch.resources.memory_mib, launch.configuration.network, disks),
        &launch.devices,
    );
    Ok(cache.join(&Digest::of(serde_json::to_vec(&key)?).hex()[..32]))
}

/// Returns the snapshot for this guest and its path in `cache`. It is built if it is missing or damaged. There is
/// none while another supervisor is building it.
pub fn obtain(cache: &Path, launch: &Launch) -> Result<(Option<SavedMachine>, PathBuf)> {
    let entry = entry(cache, launch).cannot("compute the cache key of its warm start")?;
    if let Ok(saved) = SavedMachine::open(&entry, &entry) {
        let _ = File::open(&entry).and_then(|entry| entry.set_modified(SystemTime::now()));
        return Ok((Some(saved), entry));
    }

    let draft = ScratchFolder::try_acquire(&entry.with_extension("new")).cannot("create a folder")?;
    let Some(draft) = draft else { return Ok((None, entry)) };
    for leftover in fs::read_dir(draft.path()).cannot("list a folder")?.flatten() {
        let _ = fs::remove_file(leftover.path());
    }
    log::debug!("saving a blank guest in {}", entry.display());
    build(draft.path(), launch)?;

    discard(&entry);
    fs::rename(draft.path(), &entry).cannot("move the snapshot into place")?;
    drop(draft.into_lock_file());
    let saved = SavedMachine::open(&entry, &entry)?;
    trim(cache);
    Ok((Some(saved), entry))
}

/// Removes a cache entry. Guests that were restored from it keep what they have mapped.
pub fn discard(entry: &Path) {
    let _ = fs::remove_dir_all(entry);
}

fn trim(cache: &Path) {
    let paths = fs::read_dir(cache).into_iter().flatten().flatten().map(|entry| entry.path());
    let (drafts, mut entries): (Vec<_>, Vec<_>) = paths.partition(|path| path.extension().is_some());
    for draft in &drafts {
        // Dropping the lock removes a draft that its supervisor has abandoned.
        drop(ScratchFolder::try_acquire(draft));
    }

    entries.sort_by_cached_key(|entry| {
        std::cmp::Reverse(entry.metadata().and_then(|entry| entry.modified()).ok())
    });
    let mut bytes = 0;
    for (rank, entry) in entries.iter().enumerate() {
        let files = fs::read_dir(entry).into_iter().flatten().flatten();
        bytes += files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum::<u64>();
        if rank >= MAX_ENTRIES || rank > 0 && bytes > MAX_BYTES {
            discard(entry);
        }
    }
}

/// Boots a blank guest, and saves it in `folder`.
fn build(folder: &Path, launch: &Launch) -> Result<()> {
    let (config, init, _kept_open) =
        blank_config(launch).cannot("prepare the blank guest's configuration")?;
    let mut children = Children::default();
    let built = boot_and_save(&mut children, &config, init, folder, launch);
    children.kill_and_report();
    built
}

/// A machine with the CPUs, memory and devices of `launch`, and none of its data. Also returns the connection to
/// init, and sockets that must stay open while the machine runs.
fn blank_config(launch: &Launch) -> io::Result<(MachineConfig, UnixStream, [UnixStream; 2])> {
    let empty_disk = |disk: &Disk| {
        Ok(Disk {
            serial: disk.serial.clone(),
            location: String::new(),
            file: File::open("/dev/null")?.into(),
            layers: Vec::new(),
            access: disk.access,
        })
    };
    let (init, control) = UnixStream::pair()?;
    let (unread_link, link) = UnixStream::pair()?;
    let hypervisor = launch.hypervisor.as_ref().map(Hypervisor::try_clone).transpose()?;
    let kernel = Fd(launch.kernel.0.try_clone()?);

    let config = MachineConfig {
        resources: launch.resources,
        hypervisor: hypervisor.map(|hypervisor| (hypervisor, kernel)),
        saved: None,
        disks: launch.disks.iter().map(empty_disk).collect::<io::Result<_>>()?,
        control: control.into(),
        link: launch.configuration.network.map(|_| link.into()),
        listening: Vec::new(),
        devices: launch.devices.clone(),
        trace: None,
        sends_log: false,
    };
    Ok((config, init.try_clone()?, [init, unread_link]))
}

fn boot_and_save(
    children: &mut Children,
    config: &MachineConfig,
    init: UnixStream,
    folder: &Path,
    launch: &Launch,
) -> Result<()> {
    let deadline = Instant::now() + DEADLINE;
    let (sender, events) = mpsc::sync_channel(0);
    let machine = children.start_machine(None, sender.clone())?;
    let send = |command: MachineCommand| command.send_to(&machine).cannot("reach the machine");
    let await_reply = || loop {
        match events.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(SupervisorEvent::Machine(Some(FromMachine::Started { .. }))) => {}
            Ok(SupervisorEvent::Prepared) => return Ok(String::new()),
            Ok(SupervisorEvent::Machine(Some(FromMachine::Done(outcome)))) => return outcome,
            Ok(SupervisorEvent::Machine(Some(FromMachine::Ended(Err(error))))) => {
                return Err(error.sanitized());
            }
            _ => return Err(Error::invalid("the blank guest did not boot", "")),
        }
    };

    machine.send(config).cannot("send the machine its configuration")?;
    let machine_events = sender.clone();
    events::from_channel(machine.clone(), move |message| {
        _ = machine_events.send(SupervisorEvent::Machine(message))
    })?;
    events::from_blank_init(init, launch.configuration.network, sender)?;
    await_reply()?;

    send(MachineCommand::Pause)?;
    await_reply()?;
    SavedMachine::write(folder, &[], [], |layer| {
        send(MachineCommand::Save { kept: 0, layer: layer.into() })?;
        await_reply()
    })
}
