//! A saved guest that has mounted one image over a blank disk.
//!
//! Nothing of the image has run in it. Once it is saved, a copy rehearses a run and is thrown away, and only the
//! addresses of the pages that the copy touched are kept.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use devices::block::Access;
use devices::disk::{Backing, Layer};
use protocol::control::Configuration;
use protocol::exec::{Attachment, Command, Limits};

use super::WarmGuest;
use super::cache::Entry;
use super::disk_patch::DiskPatch;
use super::template_vm::TemplateVm;
use crate::Result;
use crate::config::Exec;
use crate::error::Cannot;
use crate::guest::{IMAGE_SERIAL, Process, WRITABLE_SERIAL};
use crate::state::{ROOT_DISK, SavedMachine, link, seal};
use crate::vm::channel::Fd;
use crate::vm::messages::{Disk, Launch, MachineCommand, SavedState};

const DISK_PATCH: &str = "disk.patch";
const WORKING_SET: &str = "working-set";

/// The image's shell is given this long to do nothing.
const REHEARSAL_TIMEOUT: Duration = Duration::from_secs(5);
const NOBODY: &str = "65534:65534";

/// Returns `None` if the entry is damaged, or has just been removed.
pub fn open(entry: &Entry, machine: SavedMachine, notify: &mut dyn FnMut(String)) -> Option<WarmGuest> {
    let patch = match DiskPatch::read(&entry.path().join(DISK_PATCH)) {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            entry.discard_as_damaged(&error, notify);
            return None;
        }
        read => read.ok()?,
    };
    // Another guest may have taken the entry's place, and its patch does not fit this memory.
    machine.layers.last().filter(|layer| layer.fault(entry.path(), true).is_none())?;
    let working_set = File::open(entry.path().join(WORKING_SET)).ok();
    Some(WarmGuest { machine, entry: entry.path().into(), working_set, disk_patch: Some(patch) })
}

/// Fills `folder`, starting from the blank guest in the folder `blank`. The disks of `launch` are only read.
pub fn save(folder: &Path, blank: &Path, launch: &Launch) -> Result<()> {
    log::debug!("saving a guest that has mounted the image in {}", folder.display());
    let mounted = TemporaryLayer::create(folder, launch).cannot("add a layer to a disk")?;
    mount_and_save(folder, blank, launch, &mounted)?;
    // Hypervisor.framework cannot map pages ahead.
    if cfg!(target_os = "macos") {
        return Ok(());
    }
    let scratch = TemporaryLayer::create(folder, launch).cannot("add a layer to a disk")?;
    rehearse(folder, launch, &[&mounted, &scratch])
}

fn mount_and_save(folder: &Path, blank: &Path, launch: &Launch, layer: &TemporaryLayer) -> Result<()> {
    let saved = SavedMachine::open(blank, blank)?;
    let kept = saved.layers.clone();
    link(kept.iter().map(|layer| &*layer.name), blank, folder)?;

    let disks = root_disks(launch, &[layer]).cannot("open a disk")?;
    let mut vm = TemplateVm::start(launch, Some(saved.into()), disks)?;
    vm.ask_init(|init| init.mount_root(launch.configuration.network))?;
    vm.execute(MachineCommand::Pause)?;
    vm.execute(MachineCommand::Flush(WRITABLE_SERIAL.into()))?;

    let path = folder.join(DISK_PATCH);
    let keep_patch = || DiskPatch::of(&Layer::open(layer.file.try_clone()?, layer.len)?)?.write(&path);
    keep_patch().and_then(|()| seal(&path)).cannot("save the guest's disk")?;
    vm.save(folder, &kept, [DISK_PATCH])
}

/// Runs the image's shell in a copy of the saved guest, with no network and no setting of the workspace's.
fn rehearse(folder: &Path, launch: &Launch, layers: &[&TemporaryLayer]) -> Result<()> {
    let saved = SavedState { is_watched: true, ..SavedMachine::open(folder, folder)?.into() };
    let mut vm = TemplateVm::start(launch, Some(saved), root_disks(launch, layers).cannot("open a disk")?)?;
    vm.ask_init(|init| init.configure(rehearsal_configuration(launch)))?;

    // If the image has no shell, the attempt has still touched most of the pages.
    let _ = Process::start(vm.guest(), &rehearsal_command(), &Exec::default()).and_then(Process::wait);
    vm.execute(MachineCommand::Pause)?;
    let list = File::create_new(folder.join(WORKING_SET)).cannot("list the guest's pages")?;
    vm.execute(MachineCommand::SaveWorkingSet(list.into())).map(drop)
}

fn rehearsal_configuration(launch: &Launch) -> Configuration {
    Configuration {
        hostname: "rehearsal".into(),
        now: UNIX_EPOCH,
        seed: [0; 32],
        runs_workload: false,
        image_disk: IMAGE_SERIAL.into(),
        writable_disk: WRITABLE_SERIAL.into(),
        grow_to: None,
        volumes: Vec::new(),
        workdir: "/".into(),
        user: NOBODY.into(),
        network: launch.configuration.network,
        authorities: String::new(),
        secrets: Vec::new(),
        extras: Default::default(),
        sends_log: false,
        dockerd: None,
    }
}

fn rehearsal_command() -> Command {
    Command {
        argv: ["/bin/sh", "-c", "echo"].map(Vec::from).into(),
        env: Vec::new(),
        user: NOBODY.into(),
        workdir: "/".into(),
        make_workdir: false,
        stdin: false,
        terminal: None,
        timeout: Some(REHEARSAL_TIMEOUT),
        attachment: Attachment::Attached,
        limits: Limits { no_new_privileges: true, ..Limits::default() },
    }
}

/// A layer with no name, which takes a template's writes in place of the workspace's disk.
struct TemporaryLayer {
    file: File,
    len: u64,
}

impl TemporaryLayer {
    fn create(folder: &Path, launch: &Launch) -> io::Result<Self> {
        let len = rustix::fs::fstat(&launch.disks[1].file.0)?.st_size.unsigned_abs();
        let path = folder.join("layer");
        let file = File::create_new(&path)?;
        fs::remove_file(path)?;
        Ok(Self { file: Layer::create(file, len, Backing::Raw(ROOT_DISK))?.into_file(), len })
    }
}

/// The image of `launch`, and its blank disk under `layers`.
fn root_disks(launch: &Launch, layers: &[&TemporaryLayer]) -> io::Result<Vec<Disk>> {
    let disk = |like: &Disk, layers: &[&TemporaryLayer], access| {
        let layers = layers.iter().map(|layer| Ok((layer.file.try_clone()?.into(), layer.len)));
        Ok(Disk {
            serial: like.serial.clone(),
            location: like.location.clone(),
            file: Fd(like.file.0.try_clone()?),
            layers: layers.collect::<io::Result<_>>()?,
            access,
        })
    };
    [disk(&launch.disks[0], &[], Access::ReadOnly), disk(&launch.disks[1], layers, Access::Throwaway)]
        .into_iter()
        .collect()
}
