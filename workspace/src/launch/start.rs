//! Starting a workspace that exists.

use std::fs::File;

use super::boot::{Boot, Purpose, RunningVm};
use super::context::Context;
use super::rollback::Rollback;
use crate::config::Caller;
use crate::error::Cannot;
use crate::spec::Start;
use crate::state::{Definition, Journal, WorkspaceDir};
use crate::vm::{Handover, Lifetime, take_over_from_waker};
use crate::{Error, Result};

impl Context {
    /// Starts the stored workspace in `folder`, which the caller owns, and leaves it running.
    pub fn start(
        &self,
        folder: &WorkspaceDir,
        owner: File,
        caller: &Caller,
        start: &Start,
    ) -> Result<RunningVm> {
        folder.quarantine().check_allows("start")?;
        let mut record = Journal::open(folder)?.record;
        let mut definition = folder.definition()?;
        let wakes = record.suspension.filter(|_| !start.cold && start.from_snapshot.is_none());
        if let Some(suspension) = wakes {
            (definition.ttl, definition.idle_suspend) = (suspension.ttl, suspension.idle_suspend);
        }
        if start.no_command || wakes.is_some_and(|suspension| !suspension.runs_workload) {
            definition.workload = None;
        }
        definition.ttl = start.ttl.map(|time| time.0).or(definition.ttl);
        definition.idle_suspend = start.idle_suspend.map(|time| time.0).or(definition.idle_suspend);

        let selected = self.select_backend()?;
        let identity = caller.identify(folder.name(), &definition.creator, selected.backend())?;
        let may_restore_memory = !start.cold && (record.resumes || start.from_snapshot.is_some());
        if definition.kernel.is_none() && !may_restore_memory {
            self.kernels().upgrade_if_outdated();
        }
        let (kernel, kernel_sha256) = self.verified_kernel(folder, &definition, &record)?;
        let base = self.verified_base(folder, &definition)?;

        let rollback = match &start.from_snapshot {
            Some(tag) => Some(Rollback::find(folder, tag, start.cold)?),
            None => None,
        };
        let (memory, disk_mib) = match &rollback {
            Some(rollback) => (rollback.memory(), rollback.disk_mib()),
            None => (record.resumes.then(|| folder.origin()), disk_mib(folder, &definition)?),
        };
        let memory = memory.filter(|_| !start.cold);
        if let Some(path) = &memory {
            start.check_keeps_size()?;
            self.check_restorable(path, if rollback.is_some() { path } else { folder.path() })?;
        }
        let resources = start.resources(definition.resources, disk_mib)?;
        if !start.force
            && let Some(rollback) = &rollback
        {
            self.check_no_unsynced_work(folder, &owner, Some(rollback.disks()))?;
        }

        // Nothing has changed until here.
        let inherited = if wakes.is_some() {
            take_over_from_waker(folder)
        } else {
            let mut journal = Journal { folder: folder.clone(), record };
            journal.discard_suspension(&identity, &caller.detail("its saved memory was discarded"))?;
            record = journal.record;
            Handover::default()
        };
        let _frozen = folder.disks().hold_frozen_files()?;
        let is_rollback = rollback.is_some();
        let boot = || {
            let what = match rollback {
                Some(rollback) => {
                    let tag = rollback.apply(folder, &definition, &mut record)?;
                    format!("it was started from the snapshot {tag}")
                }
                None if wakes.is_some() => "it was woken".into(),
                None => "it was started".into(),
            };
            // Asking for a size always fills the disk, even if an earlier attempt was given up.
            if start.size_mib.is_some() {
                record.formatted_mib = 0;
            }
            let boot = Boot {
                folder: folder.clone(),
                definition,
                record,
                selected,
                kernel,
                kernel_sha256: Some(kernel_sha256),
                base,
                resources,
                memory,
                inherited,
                is_cold: start.cold,
                has_blank_disk: false,
            };
            let detail = caller.detail(&what);
            let purpose = Purpose::Work { lifetime: Lifetime::Detached, is_durable: true, identity, detail };
            boot.launch(self, || owner.try_clone().cannot("share a lock"), purpose)
        };
        let started = boot();

        // Opening the journal undoes a rollback.
        if let Err(error) = &started
            && is_rollback
            && let Err(cause) = Journal::open(folder)
        {
            let message = format!("{error}; and its previous disks have not been restored yet: {cause}");
            return Err(Error::new(error.kind(), message, "The next command that uses them puts them back."));
        }
        started
    }
}

fn disk_mib(folder: &WorkspaceDir, definition: &Definition) -> Result<u32> {
    let len = folder.disks().list(definition)?[0]
        .size(folder.path())
        .cannot(format_args!("open {}", folder.disk().display()))?;
    Ok(u32::try_from(len >> 20).unwrap_or(u32::MAX))
}
