//! Taking, listing and deleting a workspace's snapshots.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use base::ScratchFolder;
use base::durable::sync_together;
use base::text::timestamp;
use schemars::JsonSchema;
use serde::Serialize;

use super::workspace::Workspace;
use crate::config::{Backend, Resources};
use crate::error::Cannot;
use crate::launch::sync_folder;
use crate::spec::{Fork, NewSnapshot, Plan, PlanKind};
use crate::state::{Freeze, Journal, Manifest, WorkspaceDir, share_baselines};
use crate::vm::{ControlClient, Request, SaveRequest, SecretValues, SelectedBackend, open_idle_disk};
use crate::{Error, ErrorKind, Result};

/// A saved copy of a workspace's disks, and perhaps its memory.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Snapshot {
    /// The workspace's name.
    pub workspace: String,
    /// The snapshot's name.
    pub tag: String,
    /// When it was taken, in RFC 3339 form.
    pub created_at: String,
    /// Whether it holds the guest's memory. If not, a workspace started from it boots afresh.
    pub memory: bool,
    /// The workspace's memory, CPUs and disk when the snapshot was taken.
    pub resources: Resources,
    /// The space that its files take, much of which they share with the workspace and others.
    pub size_bytes: u64,
}

/// What to do with a live guest's memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Saved,
    /// It is saved, and it is an error if secrets were delivered into it.
    WithoutSecrets,
    Skipped,
}

impl Memory {
    pub fn unless_secret(includes_secrets: bool) -> Self {
        if includes_secrets { Self::Saved } else { Self::WithoutSecrets }
    }
}

impl Workspace {
    /// Saves the workspace's disks, and its memory too if it is live under a hypervisor. Its state does not change.
    pub fn snapshot(&self, new: &NewSnapshot) -> Result<Snapshot> {
        let now = || timestamp(SystemTime::now()).replace(['-', ':'], "");
        let control = self.running_guest("snapshot")?;
        let tag = new.tag.clone().unwrap_or_else(now);
        let name = &self.name;
        let folder = &control.folder;
        let path = folder.snapshot(&tag)?;
        let tag_taken = || {
            let remedy = format!("Choose another, or run `microagent snapshot delete {name} --tag {tag}`.");
            Error::new(ErrorKind::Conflict, format!("{name} already has a snapshot tagged {tag}"), remedy)
        };
        if path.exists() {
            return Err(tag_taken());
        }
        self.caller.check()?;

        let (scratch, _) = self.capture(&control, true, Memory::unless_secret(new.include_secrets))?;
        match move_into_place(&scratch, folder, &path) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => return Err(tag_taken()),
            moved => moved.cannot("store the snapshot")?,
        }
        drop(scratch.into_lock_file());

        self.record_event(&control, &format!("the snapshot {tag} was taken"))?;
        describe(folder, &path)
    }

    /// Takes a snapshot that outlives this workspace. It belongs to a new one called `name`, which has these settings
    /// under those of `fork`, and is not started. Without `memory`, only the disks are saved.
    pub fn snapshot_into(&self, name: &str, tag: &str, memory: bool, fork: &Fork) -> Result<Snapshot> {
        let (context, control) = (&self.context, self.running_guest("snapshot")?);
        let spec = fork.spec(&self.name, name.into(), &self.caller);
        let plan = Plan::new(context.plan_context(), &spec, &[], PlanKind::Fork)?;
        let claim = context.claim(&plan.name)?;
        let (snapshot, _) = self.capture(
            &control,
            true,
            if memory { Memory::unless_secret(fork.includes_secrets()) } else { Memory::Skipped },
        )?;

        let draft = context.draft_child(&plan, claim, &control.folder, snapshot.path(), false)?;
        let (folder, path) = (&draft.boot.folder, draft.boot.folder.snapshot(tag)?);
        Manifest::reassign(snapshot.path(), &control.folder, folder)?;
        move_into_place(&snapshot, folder, &path).cannot("store the snapshot")?;
        drop(snapshot.into_lock_file());
        context.keep(draft.scratch, draft.boot.record)?;

        let folder = context.find(&plan.name)?;
        describe(&folder, &folder.snapshot(tag)?)
    }

    /// The workspace's snapshots, oldest first. One that cannot be read is left out, with a notice.
    pub fn snapshots(&self) -> Result<Vec<Snapshot>> {
        let folder = self.folder()?;
        let mut snapshots = Vec::new();
        for entry in fs::read_dir(folder.snapshots()).into_iter().flatten().flatten() {
            match describe(&folder, &entry.path()) {
                Ok(snapshot) => snapshots.push(snapshot),
                Err(error) => self.context.progress.notice(&error.to_string()),
            }
        }
        snapshots.sort_by(|one, other| one.created_at.cmp(&other.created_at));
        Ok(snapshots)
    }

    /// Removes a snapshot. Workspaces that were made from it are not affected. Returns false if there was none.
    pub fn delete_snapshot(&self, tag: &str) -> Result<bool> {
        let control = self.control_client("delete a snapshot of")?;
        control.folder.quarantine().check_allows(control.verb)?;
        self.caller.check()?;
        match self.context.state.remove_atomically(&control.folder.snapshot(tag)?, None) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            removed => removed?,
        }
        // The snapshot is gone, whether or not its space comes back now. `gc` tries again.
        let _ = control.folder.disks().reclaim_space();
        self.record_event(&control, &format!("the snapshot {tag} was deleted"))?;
        Ok(true)
    }

    /// Writes a snapshot into a scratch folder. With `sync`, the guest flushes first, so the disks are complete
    /// without the memory.
    pub(crate) fn capture(
        &self,
        control: &ControlClient,
        sync: bool,
        memory: Memory,
    ) -> Result<(ScratchFolder, SecretValues)> {
        let ControlClient { folder, verb, .. } = control;
        folder.quarantine().check_allows(verb)?;
        let definition = folder.definition()?;
        let (record, _) = folder.observe()?;

        let refuse = |why: String, remedy: &str| {
            Err(Error::new(
                ErrorKind::Conflict,
                format!("cannot {verb} {}, because {why}", self.name),
                remedy,
            ))
        };
        if folder.is_temporary() {
            return refuse("it is a run that ends with its command".into(), "Run it with --keep.");
        }
        if let Some(shared) = definition.volumes.iter().find(|volume| volume.is_writable_disk()) {
            let why = format!("it writes to the host's disk {}", shared.source.display());
            return refuse(why, "Attach that disk read-only, or give its files as a bundle.");
        }
        let skips_memory = memory == Memory::Skipped;
        let saves_memory =
            !skips_memory && record.state().is_live() && record.event.identity.backend != Backend::Emulated;
        if saves_memory && memory == Memory::WithoutSecrets && record.memory_holds_secrets(&definition) {
            let why = "secrets were delivered into its memory".into();
            return refuse(why, "Add --include-secrets to write them to the host's disk, or halt it first.");
        }

        // Only a fork leaves unflushed writes in memory, so its children must be able to restore memory.
        if saves_memory
            && !sync
            && SelectedBackend::select(self.context.backend)?.backend() == Backend::Emulated
        {
            return refuse(
                "the emulated back end cannot restore its memory".into(),
                "Use the back end that runs it, or halt it first.",
            );
        }

        let _frozen = folder.disks().hold_frozen_files()?;
        let scratch = self.context.state.private_scratch()?;
        if record.state().is_live() {
            let request = SaveRequest { into: scratch.path().into(), sync, skips_memory };
            let secrets = control.command(&Request::Save(request))?;
            return Ok((scratch, secrets));
        }

        let _owner = folder.locks().own(verb)?;
        let record = Journal::open(folder)?.record;
        record.check_not_resuming(verb, &self.name)?;
        for stack in folder.disks().list(&definition)? {
            // A VM that was killed during a snapshot can leave unwritten data under the top layer too.
            let _idle = open_idle_disk(&folder.path().join(stack.top()))?;
            let files = stack
                .names()
                .map(|name| File::open(folder.path().join(name)))
                .collect::<io::Result<Vec<_>>>();
            files.and_then(|files| sync_together(&files)).cannot("write out a disk")?;
        }
        let freeze = Freeze::prepare(folder, &definition)?;
        freeze.commit()?;
        freeze.share(scratch.path())?;
        share_baselines(&definition, folder.path(), scratch.path())?;
        Manifest::write(scratch.path(), folder, &record, &freeze.frozen, false)?;
        Ok((scratch, Vec::new()))
    }
}

fn move_into_place(snapshot: &ScratchFolder, folder: &WorkspaceDir, path: &Path) -> io::Result<()> {
    sync_folder(snapshot)?;
    if let Err(error) = fs::create_dir(folder.snapshots())
        && !folder.snapshots().is_dir()
    {
        return Err(error);
    }
    fs::rename(snapshot.path(), path)?;
    File::open(folder.snapshots())?.sync_all()?;
    File::open(folder.path())?.sync_all()
}

fn describe(folder: &WorkspaceDir, path: &Path) -> Result<Snapshot> {
    let Manifest { created_at, has_memory: memory, resources, .. } = Manifest::read(path, folder)?;
    let files = fs::read_dir(path).into_iter().flatten().flatten();
    Ok(Snapshot {
        workspace: folder.name().into(),
        tag: path.file_name().unwrap_or_default().to_string_lossy().into(),
        created_at,
        memory,
        resources,
        size_bytes: files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum(),
    })
}
