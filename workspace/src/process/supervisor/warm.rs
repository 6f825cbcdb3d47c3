//! Warm starts. A guest is booted once with empty disks, and saved just before it would learn its
//! workspace. Later guests of that shape go on from there.

use std::fs::{self, File};
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use devices::block::Access;
use rootfs::{Digest, LockedFolder};

use super::children::Children;
use super::news::{self, News};
use crate::error::Cannot;
use crate::hashes::Stamp;
use crate::process::channel::Fd;
use crate::process::messages::*;
use crate::state::SavedMachine;
use crate::{Error, Result};

/// The snapshots that were used longest ago make way past either of these.
const MAX_ENTRIES: usize = 8;
const MAX_BYTES: u64 = 2 << 30;

const DEADLINE: Duration = Duration::from_secs(90);

/// Where the snapshot for guests like this one is, or would be.
pub fn entry(cache: &Path, launch: &Launch) -> io::Result<PathBuf> {
    let disks: Vec<_> =
        launch.disks.iter().map(|disk| (&disk.serial, disk.access == Access::ReadOnly)).collect();
    let key = (
        // A restart may bring new microcode or another hypervisor, and may have lost what was never synced.
        os::host::boot_id()?,
        Stamp::of(&fs::metadata(os::process::own_program()?)?),
        Stamp::of(&File::from(launch.kernel.0.try_clone()?).metadata()?),
        (launch.resources.cpus, launch.resources.memory_mib, launch.configuration.network, disks),
    );
    Ok(cache.join(&Digest::of(serde_json::to_vec(&key)?).hex()[..32]))
}

/// The snapshot at `entry`, which is made if it is missing or damaged. Without it the guest boots
/// cold, and that reports whatever is wrong.
pub fn obtain(entry: &Path, launch: &Launch) -> Option<SavedMachine> {
    if let Ok(saved) = SavedMachine::open(entry, entry) {
        let _ = File::open(entry).and_then(|entry| entry.set_modified(SystemTime::now()));
        return Some(saved);
    }
    let draft = LockedFolder::try_acquire(&entry.with_extension("new")).ok()??;
    fs::read_dir(draft.path()).ok()?.flatten().for_each(|left| _ = fs::remove_file(left.path()));
    build(draft.path(), launch).ok()?;
    discard(entry);
    fs::rename(draft.path(), entry).ok()?;
    drop(draft.give_away());
    let saved = SavedMachine::open(entry, entry).ok();
    trim(entry.parent()?);
    saved
}

/// Guests that are running from it keep what they have mapped.
pub fn discard(entry: &Path) {
    let _ = fs::remove_dir_all(entry);
}

fn trim(cache: &Path) {
    let paths = fs::read_dir(cache).into_iter().flatten().flatten().map(|entry| entry.path());
    let (drafts, mut entries): (Vec<_>, Vec<_>) = paths.partition(|path| path.extension().is_some());
    drafts.iter().for_each(|abandoned| drop(LockedFolder::try_acquire(abandoned)));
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

/// The guest is given nothing of the workspace but its shape.
fn build(folder: &Path, launch: &Launch) -> Result<()> {
    let copy = |fd: &Fd| fd.0.try_clone().map(Fd);
    let parts = || {
        let empty = |disk: &Disk| {
            Ok(Disk {
                serial: disk.serial.clone(),
                file: File::open("/dev/null")?.into(),
                layers: Vec::new(),
                access: disk.access,
            })
        };
        let ((init, control), (nowhere, link)) = (UnixStream::pair()?, UnixStream::pair()?);
        let parts = Parts {
            resources: launch.resources,
            hypervisor: launch
                .hypervisor
                .as_ref()
                .map(crate::process::Hypervisor::try_clone)
                .transpose()?
                .zip(Some(copy(&launch.kernel)?)),
            saved: None,
            disks: launch.disks.iter().map(empty).collect::<io::Result<_>>()?,
            control: control.into(),
            link: launch.configuration.network.map(|_| link.into()),
            listening: Vec::new(),
            trace: None,
        };
        Ok::<_, io::Error>((parts, init.try_clone()?, (init, nowhere)))
    };
    let (parts, init, _kept_open) = parts().cannot("gather the machine's parts")?;
    let (mut children, deadline) = (Children::default(), Instant::now() + DEADLINE);
    let built = (|| {
        let (sender, news) = mpsc::sync_channel(0);
        let machine = children.start_machine(None, sender.clone())?;
        let tell = |order: Order| order.give(&machine).cannot("reach the machine");
        let hear = || loop {
            match news.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(News::Machine(Some(FromMachine::Started { .. }))) => {}
                Ok(News::Prepared) => return Ok(String::new()),
                Ok(News::Machine(Some(FromMachine::Done(outcome)))) => return outcome,
                _ => return Err(Error::invalid("the guest did not boot", "")),
            }
        };
        machine.send(&parts).cannot("brief the machine")?;
        let relay = sender.clone();
        news::from_channel(machine.clone(), move |message| _ = relay.send(News::Machine(message)))?;
        news::from_blank_init(init, launch.configuration.network, sender)?;
        hear()?;
        tell(Order::Pause).and_then(|()| hear())?;
        SavedMachine::write(folder, &[], [], |layer| {
            tell(Order::Save { kept: 0, layer: layer.into() }).and_then(|()| hear())
        })
    })();
    children.last_words();
    built
}
