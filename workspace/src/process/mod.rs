//! The two processes behind a running workspace.
//!
//! ```text
//! caller ── supervisor ── machine ── guest
//!               └──────── QEMU, when emulated
//! ```
//!
//! The [`supervisor`] owns the workspace's files and its children. The [`machine`] runs the vCPUs
//! and devices, and so faces the guest; it opens nothing, and is handed descriptors. Each is
//! started with a [`channel`] to its parent as stdin, and ends when that channel closes.

mod channel;
mod client;
mod guest;
mod machine;
mod messages;
mod supervisor;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use self::channel::Channel;
pub use self::client::Supervisor;
pub use self::messages::{Ending, Launch};

const SUPERVISOR: &str = "__supervisor";
const MACHINE: &str = "__machine";

/// If this process was started to supervise or run a VM, does that and returns its exit code.
///
/// Call it first in `main`, and your program can be its own
/// [supervisor](crate::HostBuilder::supervisor), with no `microagent` installed.
pub fn serve_if_helper() -> Option<ExitCode> {
    let role: fn(Channel) -> io::Result<()> = match std::env::args_os().nth(1)?.to_str()? {
        SUPERVISOR => supervisor::serve,
        MACHINE => machine::serve,
        _ => return None,
    };
    match io::stdin().as_fd().try_clone_to_owned().and_then(|fd| role(Channel::new(fd.into()))) {
        Ok(()) => Some(ExitCode::SUCCESS),
        Err(error) => {
            eprintln!("{error}");
            Some(ExitCode::FAILURE)
        }
    }
}

/// The command that starts `program` in `role`, and our end of its channel.
fn helper(program: &Path, role: &str) -> io::Result<(Command, Channel)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(program);
    command.arg0("microagent").arg(role).stdin(OwnedFd::from(theirs));
    Ok((command, Channel::new(ours)))
}
