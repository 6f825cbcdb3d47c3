//! Warm starts: guests that were saved before they knew any workspace.
//!
//! A *blank guest* has booted with empty disks, and serves every start of its shape. An [`image_guest`] is a blank
//! one that has gone on to mount one image, and serves the runs of that image. Each is made in a [`template_vm`], and
//! kept in the [`cache`].

mod cache;
mod disk_patch;
mod image_guest;
mod template_vm;

use std::fs::File;
use std::path::{Path, PathBuf};

use base::Digest;
use base::text::printable;

use self::cache::Entry;
pub use self::cache::{discard_image, discard_shape};
use self::disk_patch::DiskPatch;
use self::template_vm::TemplateVm;
use crate::Result;
use crate::error::Cannot;
use crate::state::SavedMachine;
use crate::vm::messages::{Launch, MachineCommand};

pub struct WarmGuest {
    pub machine: SavedMachine,
    /// Its folder in the cache.
    pub entry: PathBuf,
    /// The list of pages that it is expected to touch.
    pub working_set: Option<File>,
    /// What it had written to its blank disk.
    disk_patch: Option<DiskPatch>,
}

/// Returns the saved guest that leaves `launch` the least to do, or `None` if it must boot. With `image`, the
/// writable disk must be blank. Trouble with the cache only slows the start, so it goes into `notices`.
pub fn obtain(
    cache: &Path,
    image: Option<Digest>,
    launch: &Launch,
    notices: &mut Vec<String>,
) -> Result<Option<WarmGuest>> {
    let mut notify = |notice: String| notices.push(printable(&notice));
    let guest = match find_or_save(cache, image, launch, &mut notify) {
        Ok(guest) => guest,
        Err(error) => {
            notify(format!(
                "the guest was booted cold, which is slower, because no warm start could be saved in {}: {error}",
                cache.display()
            ));
            None
        }
    };

    if let Some(patch) = guest.as_ref().and_then(|guest| guest.disk_patch.as_ref()) {
        patch.apply(&launch.disks[1].file).cannot("write to the workspace's disk")?;
    }
    Ok(guest)
}

fn find_or_save(
    cache: &Path,
    image: Option<Digest>,
    launch: &Launch,
    notify: &mut dyn FnMut(String),
) -> Result<Option<WarmGuest>> {
    let blank_entry = Entry::of_shape(cache, launch).cannot("compute the cache key of its warm start")?;
    // A caller's own device may act on the host, and a rehearsal must not reach it.
    let image = image.filter(|_| launch.devices.is_empty());
    let image_entry = image.map(|image| blank_entry.with_image(image, launch)).transpose();
    let image_entry = image_entry.cannot("compute the cache key of its warm start")?;
    if let Some(entry) = &image_entry
        && let Some(found) = entry.open(notify).and_then(|machine| image_guest::open(entry, machine, notify))
    {
        return Ok(Some(found));
    }

    let blank = match blank_entry.open(notify) {
        Some(blank) => Some(blank),
        None => blank_entry.fill(|folder| save_blank_guest(folder, launch))?,
    };
    let Some(blank) = blank else { return Ok(None) };

    // Saving one takes as long as several runs, so an image that is run only once never gets one.
    if let Some(entry) = image_entry.filter(Entry::was_wanted_before) {
        match entry.fill(|folder| image_guest::save(folder, blank_entry.path(), launch)) {
            Ok(machine) => {
                if let Some(found) = machine.and_then(|machine| image_guest::open(&entry, machine, notify)) {
                    return Ok(Some(found));
                }
            }
            // Another process has removed the blank guest meanwhile.
            Err(_) if !blank_entry.path().exists() => {}
            Err(error) => {
                notify(format!("no guest could be saved for this image, so its runs are slower: {error}"))
            }
        }
    }
    Ok(Some(WarmGuest {
        machine: blank,
        entry: blank_entry.path().into(),
        working_set: None,
        disk_patch: None,
    }))
}

fn save_blank_guest(folder: &Path, launch: &Launch) -> Result<()> {
    log::debug!("saving a blank guest in {}", folder.display());
    let mut vm = TemplateVm::start(launch, None, Vec::new())?;
    vm.ask_init(|init| init.await_hello())?;
    vm.ask_init(|init| init.prepare(launch.configuration.network))?;
    vm.execute(MachineCommand::Pause)?;
    vm.save(folder, &[], [])
}
