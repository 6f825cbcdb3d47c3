//! Makes a workspace of an archive's files. Every file's name is chosen here.

use std::fs::{self, File};
use std::path::Path;

use base::{Digest, ScratchFolder};
use rootfs::ImageRef;

use super::archive::Extracted;
use super::contents::{Contents, Memory};
use crate::Result;
use crate::config::{Identity, Resources, VolumeKind};
use crate::error::Cannot;
use crate::guest::init_sha256;
use crate::launch::{Context, sync_folder};
use crate::state::{
    Base, DiskStack, Event, Manifest, ROOT_DISK, Record, SavedMachine, State, WorkspaceDir, baseline_names,
    bundle_name, share_baselines,
};

/// Fills `draft` and moves it into place. Returns whether it has memory that can run here.
pub fn unpack(
    context: &Context,
    archive: &Extracted,
    mut contents: Contents,
    draft: ScratchFolder,
    identity: &Identity,
    detail: &str,
) -> Result<bool> {
    // The files are laid out as a snapshot, from which the workspace is then made like any other.
    let snapshot = context.state.private_scratch()?;
    let disks = place_disks(archive, &contents, snapshot.path())?;
    for name in contents.definition.writable_folders().flat_map(|(index, _)| baseline_names(index)) {
        if let Some(part) = contents.baselines.get(&name) {
            archive.take(*part, &snapshot.path().join(name))?;
        }
    }

    let resources = contents.definition.resources;
    let event = |state| Event::new(identity, state, detail);
    let mut record = Record {
        formatted_mib: contents.formatted_mib,
        ..Record::prepared(event(State::Prepared), resources, None, init_sha256())
    };
    if let Some(memory) = contents.memory.take() {
        place_memory(archive, &memory, resources, &disks, snapshot.path())?;
        (record.resumes, record.kernel_sha256, record.init_sha256) =
            (true, memory.kernel_sha256, memory.init_sha256);
        match context.check_restorable(snapshot.path(), snapshot.path()) {
            Ok(()) => (record.event, record.suspension) = (event(State::Suspended), Some(memory.suspension)),
            Err(error) => context.progress.notice(&format!("{error}. {}", error.remediation())),
        }
    }

    // This keeps the image from being removed until the workspace pins it.
    let _image = add_image(context, archive, &mut contents)?;
    let folder = WorkspaceDir::at(draft.path());
    folder.write_definition(&contents.definition)?;
    folder.disks().adopt(&disks, snapshot.path())?;
    share_baselines(&contents.definition, snapshot.path(), folder.path())?;
    if record.resumes {
        SavedMachine::link(snapshot.path(), &folder.origin())?;
    }

    Manifest::write(snapshot.path(), &folder, &record, &disks, record.resumes)?;
    sync_folder(&snapshot).cannot("write out the import")?;
    if let Some(tag) = &contents.tag {
        let path = folder.snapshot(tag)?;
        fs::create_dir(folder.snapshots())
            .and_then(|()| fs::rename(snapshot.path(), path))
            .cannot("store the snapshot")?;
        drop(snapshot.into_lock_file());
    }
    let has_memory = record.suspension.is_some();
    context.keep(draft, record).map(|_| has_memory)
}

fn place_disks(archive: &Extracted, contents: &Contents, folder: &Path) -> Result<Vec<DiskStack>> {
    let volumes =
        contents.definition.volumes.iter().enumerate().filter(|(_, volume)| volume.kind != VolumeKind::Disk);
    let bases = [(ROOT_DISK.into(), false)]
        .into_iter()
        .chain(volumes.map(|(index, volume)| (bundle_name(index), volume.read_only)));

    let mut stacks = Vec::new();
    for ((base, read_only), disk) in bases.zip(&contents.disks) {
        archive.take(disk.base, &folder.join(&base))?;
        let mut stack = DiskStack { base, read_only, layers: Vec::new() };
        for &(part, len) in &disk.layers {
            let path = folder.join(".layer");
            archive.take(part, &path)?;
            stack
                .add_foreign_layer(folder, &path, len)
                .map_err(|error| archive.damaged(format_args!("a disk's layer is damaged: {error}")))?;
        }
        stack.seal(folder)?;
        stacks.push(stack);
    }
    Ok(stacks)
}

fn place_memory(
    archive: &Extracted,
    memory: &Memory,
    resources: Resources,
    disks: &[DiskStack],
    folder: &Path,
) -> Result<()> {
    let mut layers = Vec::new();
    for part in &memory.layers {
        let path = folder.join(format!(".memory{part}"));
        archive.take(*part, &path)?;
        layers.push(path);
    }
    SavedMachine::assemble(
        folder,
        &layers,
        disks.iter().flat_map(DiskStack::names),
        &memory.state,
        memory.protocol,
    )?;

    // The host's capacity is counted from the resources.
    let size = vmm::Snapshot::size_of(&memory.state);
    if size.is_some_and(|(memory_mib, cpus)| {
        memory_mib != resources.memory_mib || cpus != resources.cpus as usize
    }) {
        return Err(archive.damaged("its saved machine is not of the size that its settings give"));
    }
    Ok(())
}

/// The image is converted like any stranger's, and is given no name. The definition is changed to refer to it.
fn add_image(context: &Context, archive: &Extracted, contents: &mut Contents) -> Result<rootfs::Image> {
    let Base::Image { image_ref, resolved_ref, digest, disk } = &mut contents.definition.base else {
        return Err(archive.damaged("it has no image"));
    };
    let path = archive.path(contents.image_disk);
    let hash = File::open(&path).and_then(|file| Digest::copy(file, std::io::sink()));
    if hash.ok().map(|(sha256, _)| sha256) != Some(contents.definition.base_sha256) {
        return Err(archive.damaged("its image's filesystem is not the one that its settings name"));
    }

    let store = context.store();
    let blobs = contents.blobs.iter().map(|(digest, part)| (*digest, archive.path(*part))).collect();
    let image = store.add_blobs(*digest, blobs)?;
    *disk = store.keep_disk(&image, &path, contents.definition.base_sha256)?;
    for reference in [image_ref, resolved_ref] {
        if !matches!(reference.parse(), Ok(ImageRef::Named(_))) {
            *reference = digest.to_string();
        }
    }
    Ok(image)
}
