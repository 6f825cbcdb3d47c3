//! The two processes behind a running workspace.
//!
//! ```text
//! caller ── supervisor ── machine ── guest
//!               └──────── QEMU, when emulated
//! ```
//!
//! The [`supervisor`] owns the workspace's files and its children. The [`machine`] runs the vCPUs
//! and devices, and so faces the guest; it opens nothing, and is handed descriptors. Each is
//! started with a [`channel`] to its parent as stdin, and ends when that channel closes. Only the
//! supervisor of a started workspace outlives its parent. Other callers reach any supervisor through
//! its control socket, with a [`ControlClient`]. A suspended workspace has neither, but may have a [`waker`].

mod channel;
mod control_client;
mod device_models;
mod disks;
mod hypervisor_handle;
mod machine;
mod messages;
mod select_backend;
mod supervisor;
mod supervisor_handle;
mod waker;

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use self::channel::Channel;
pub use self::control_client::ControlClient;
pub use self::device_models::{check_device, register_device};
pub use self::disks::open_idle_disk;
pub use self::hypervisor_handle::Hypervisor;
pub use self::messages::{
    BootRecord, BootTimes, Disk, Launch, Lifetime, NetworkSetup, Origin, PortChange, Request, SaveRequest,
    SecretValues, StopRequest,
};
pub use self::select_backend::SelectedBackend;
pub use self::supervisor::cannot_suspend_emulated;
pub use self::supervisor::warm::discard_image as discard_saved_guests_of;
pub use self::supervisor_handle::{Remains, SupervisorHandle};
pub use self::waker::{Handover, take_over as take_over_from_waker};

const SUPERVISOR: &str = "__supervisor";
const MACHINE: &str = "__machine";
const WAKER: &str = "__waker";

/// If this process was started as one of these helpers, does that work and returns its exit code.
pub fn serve_if_helper(wake: waker::Wake) -> Option<ExitCode> {
    // A wrapper that stands in for `microagent-supervisor` puts that verb first.
    let verb = std::env::args_os().skip(1).find(|argument| argument != "supervisor")?;
    let role: &dyn Fn(Channel) -> io::Result<()> = match verb.to_str()? {
        SUPERVISOR => &supervisor::serve,
        MACHINE => &machine::serve,
        WAKER => &|channel| waker::serve(channel, wake),
        _ => return None,
    };

    // A pipe or lock that the caller's own parent left open would be held for the workspace's life.
    #[expect(unsafe_code, reason = "closes descriptors that nothing owns")]
    // SAFETY: this runs first in `main`, before anything has opened a file.
    unsafe {
        base::os::process::close_inherited_descriptors()
    };
    base::os::signals::reset_inherited();

    match io::stdin().as_fd().try_clone_to_owned().and_then(|fd| role(Channel::new(fd.into()))) {
        Ok(()) => Some(ExitCode::SUCCESS),
        Err(error) => {
            let _ = writeln!(io::stderr(), "{error}");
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
