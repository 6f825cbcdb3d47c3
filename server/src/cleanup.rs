//! Deletes labelled workspaces when the server ends.

use std::thread;

use microagent::{Caller, ErrorKind, Filter, Host, Listing, Progress, Result, State};

/// How many deletions run at once. Each may wait for a guest to shut down, or boot one to check for unsynced work.
const MAX_PARALLEL_DELETES: usize = 8;

#[derive(clap::Args)]
#[group(id = "cleanup")]
pub struct Options {
    /// Delete the workspaces that have this label when the server ends; one with unsynced work is halted and kept
    #[arg(long, value_name = "label=KEY[=VALUE]")]
    delete_on_exit: Vec<Filter>,

    /// Delete the workspaces that have this label when the server ends, even with unsynced work
    #[arg(long, value_name = "label=KEY[=VALUE]")]
    force_delete_on_exit: Vec<Filter>,
}

/// A quarantined workspace is evidence, and stays. One failure does not stop the other deletions.
pub fn run(host: &Host, options: &Options, log: &dyn Progress) -> Result<()> {
    let forced = delete_matching(host, &options.force_delete_on_exit, true, log);
    let unforced = delete_matching(host, &options.delete_on_exit, false, log);
    forced.and(unforced)
}

fn delete_matching(host: &Host, filters: &[Filter], force: bool, log: &dyn Progress) -> Result<()> {
    if filters.is_empty() {
        return Ok(());
    }
    let mut listings = host.workspaces(filters)?;
    listings.retain(|listing| listing.state != State::Quarantined);

    let mut outcomes = Vec::new();
    for batch in listings.chunks(MAX_PARALLEL_DELETES) {
        thread::scope(|scope| {
            let workers: Vec<_> =
                batch.iter().map(|listing| scope.spawn(move || delete(host, listing, force, log))).collect();
            for worker in workers {
                outcomes.push(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
        });
    }
    outcomes.into_iter().collect()
}

fn delete(host: &Host, listing: &Listing, force: bool, log: &dyn Progress) -> Result<()> {
    let workspace = host.workspace(&listing.name)?;
    let Err(error) = workspace.delete(force) else { return Ok(()) };

    log.notice(&format!("kept the workspace {}: {error}. {}", listing.name, error.remediation()));
    workspace.caller(Caller::default().reason("its server ended, and could not delete it")).halt()?;
    if error.kind() == ErrorKind::Conflict { Ok(()) } else { Err(error) }
}
