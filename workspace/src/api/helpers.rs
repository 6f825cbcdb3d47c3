//! The entry of the processes that microagent starts from its own program.

use std::process::ExitCode;

use super::host::Host;
use crate::Result;
use crate::config::Caller;
use crate::error::Cannot;
use crate::state::{Capacity, WorkspaceDir};

/// If this process was started to supervise, run or wake a VM, does that and returns its exit code.
///
/// Call it first in `main`, before any thread or async runtime starts, and your program can be its own
/// [supervisor](crate::HostBuilder::supervisor), with no `microagent` installed.
pub fn serve_if_helper() -> Option<ExitCode> {
    crate::vm::serve_if_helper(wake_for_connection)
}

fn wake_for_connection(folder: &WorkspaceDir, capacity: Capacity) -> Result<()> {
    let state_dir = folder.path().ancestors().nth(2).unwrap_or(folder.path());
    let mut host = Host::builder()
        .state_dir(state_dir)
        .backend(folder.record()?.event.identity.backend)
        .supervisor(base::os::process::own_program().cannot("find this program")?)
        .build()?;
    host.context.capacity = capacity;
    let caller = Caller::default().reason("a connection to a published port");
    host.workspace(folder.name())?.caller(caller).running_guest("wake").map(drop)
}
