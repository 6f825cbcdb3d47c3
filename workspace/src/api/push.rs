//! Bringing the host's changes to its folders into a workspace.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::workspace::Workspace;
use crate::guest::Guest;
use crate::policy::Access;
use crate::state::{Definition, State, WorkspaceDir};
use crate::sync::{Baseline, CopyRules, PushOptions, Pushed, Pusher, Spool, Watch, choose_folders};
use crate::{Error, ErrorKind, Result};

/// How often a watch looks for commits, and whether it should end. It is also the delay before a failed push is repeated.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// A folder to push, and the paths in it that were asked for.
type Chosen<'a> = (Pusher<'a>, Vec<Vec<u8>>);

impl Workspace {
    /// Applies what the host has changed in the workspace's folders to its copies, by the rules that they were copied
    /// with, and sends the host's new commits. It need not be running. Changes that the guest has made to other lines
    /// are kept. A change that conflicts is left out, which is not an error. If interrupted, this can be called again.
    pub fn push(&self, options: &PushOptions) -> Result<Pushed> {
        let (folder, definition, rules) = self.prepare_push(options)?;
        let pushed = self.with_guest(("push to", !options.dry_run), |guest, _, _| {
            let lock = |(index, _)| Baseline::lock(&folder, index);
            let _locks = definition.writable_folders().map(lock).collect::<Result<Vec<_>>>()?;
            let spool = Spool::new(&folder)?;

            let mut surveyed = Vec::new();
            for (pusher, wanted) in choose(&folder, &definition, &rules, options, false)? {
                let changes = pusher.survey(&spool, |survey| survey.take(&wanted))?;
                surveyed.push((pusher, wanted, changes));
            }
            let is_found = |place| {
                surveyed
                    .iter()
                    .any(|(_, wanted, changes)| wanted.contains(place) && !changes.unknown.contains(place))
            };
            if let Some(place) =
                surveyed.iter().flat_map(|(_, wanted, _)| wanted).find(|place| !is_found(*place))
            {
                let message = format!("there is nothing to push at {:?}", String::from_utf8_lossy(place));
                return Err(Error::new(
                    ErrorKind::NotFound,
                    message,
                    "Give a path from the top of the folder.",
                ));
            }
            surveyed
                .into_iter()
                .map(|(mut pusher, wanted, changes)| pusher.push(&guest, &spool, changes, &wanted))
                .collect()
        })?;

        let pushed = Pushed::new(pushed, options.dry_run);
        let changes = pushed
            .folders
            .iter()
            .flat_map(|folder| &folder.changes)
            .filter(|change| !change.conflict)
            .count();
        if changes > 0 && !options.dry_run {
            // The files are already in the guest, so a failure to log the event is ignored.
            let detail = format!("{changes} of the host's changes were pushed to it");
            let _ = self.control_client("push to").and_then(|client| self.record_event(&client, &detail));
        }
        Ok(pushed)
    }

    /// [Pushes](Self::push) now, and again whenever a file is saved or a commit is made. `report` is given the first
    /// result, and each later one that changed something. This returns when `report` breaks, the host is
    /// [cancelled](crate::Host::with_cancel) or the workspace ends. A push that fails is a notice, and is repeated.
    pub fn watch(
        &self,
        options: &PushOptions,
        mut report: impl FnMut(&Pushed) -> ControlFlow<()>,
    ) -> Result<()> {
        if options.dry_run {
            return Err(Error::invalid("both --watch and --dry-run were given", "Give one or the other."));
        }
        let (folder, definition, rules) = self.prepare_push(options)?;
        let guest = || Ok(self.running_guest("push to")? as Arc<dyn Guest>);
        let mut watch = Watch::new(choose(&folder, &definition, &rules, options, true)?)?;
        let mut flow = report(&Pushed::new(watch.push(&guest)?, false));

        let (mut last_check, mut last_failure) = (Instant::now(), None);
        while flow.is_continue() {
            if last_check.elapsed() >= CHECK_INTERVAL {
                last_check = Instant::now();
                let goes_on = folder.state().is_ok_and(|state| state.is_live() || state == State::Suspended);
                if !goes_on || self.context.check_not_cancelled().is_err() {
                    break;
                }
                watch.check_for_commits();
            }
            if !watch.wait(CHECK_INTERVAL) {
                continue;
            }
            match watch.push(&guest) {
                Ok(folders) if folders.is_empty() => last_failure = None,
                Ok(folders) => (flow, last_failure) = (report(&Pushed::new(folders, false)), None),
                Err(error) => {
                    let notice = format!("{error}. {}", error.remediation());
                    if last_failure.replace(notice.clone()).is_none_or(|last| last != notice) {
                        self.context.progress.notice(&notice);
                    }
                    std::thread::sleep(CHECK_INTERVAL);
                }
            }
        }
        Ok(())
    }

    fn prepare_push(&self, options: &PushOptions) -> Result<(WorkspaceDir, Definition, CopyRules)> {
        let folder = self.folder()?;
        let definition = folder.definition()?;
        self.caller.check()?;
        folder.quarantine().check_allows("push to")?;
        for (_, volume, _) in choose_folders(&folder, &definition, &options.paths)? {
            self.context.policy.check_path(&volume.source, Access::Copy)?;
        }
        let rules = self.context.copy_in_rules(&definition)?;
        Ok((folder, definition, rules))
    }
}

fn choose<'a>(
    folder: &'a WorkspaceDir,
    definition: &'a Definition,
    rules: &'a CopyRules,
    options: &'a PushOptions,
    is_watching: bool,
) -> Result<Vec<Chosen<'a>>> {
    let open = |(index, volume, wanted)| {
        let baseline = Baseline::read(folder, index, volume)?;
        Ok((Pusher { folder, definition, rules, options, baseline, is_watching }, wanted))
    };
    choose_folders(folder, definition, &options.paths)?.into_iter().map(open).collect()
}
