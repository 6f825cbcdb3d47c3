//! Keeps QEMU from making a socket or connecting one, while it believes that it has.
//!
//! QEMU serves a network device over vhost-user only on a socket that it connected itself, by path.
//! So the kernel is told to skip those two calls and return 0 from each. To `connect` that means
//! success, and to `socket` it means stdin, which is where QEMU's end of the pair is.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use seccompiler::{BackendError, SeccompFilter, SeccompRule};
use seccompiler::{BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition};

/// QEMU's `-chardev` option for the socket on its stdin. Nothing ever looks at the path.
pub const ON_STDIN: &str = "path=/dev/stdin";

pub fn apply(qemu: &mut Command) -> io::Result<()> {
    let filters = filters().map_err(io::Error::other)?;
    let install = move || {
        filters
            .iter()
            .try_for_each(|filter| seccompiler::apply_filter(filter).map_err(|_| io::Error::last_os_error()))
    };
    #[expect(unsafe_code, reason = "code between fork and exec")]
    // SAFETY: the closure only makes system calls. It takes no lock and does not allocate.
    unsafe {
        qemu.pre_exec(install)
    };
    Ok(())
}

/// Where both filters match, the later one's number is returned.
fn filters() -> Result<[BpfProgram; 2], BackendError> {
    let returning = |errno: i32, calls: Vec<(i64, Vec<SeccompRule>)>| {
        let (action, arch) = (SeccompAction::Errno(errno as u32), std::env::consts::ARCH.try_into()?);
        SeccompFilter::new(calls.into_iter().collect(), SeccompAction::Allow, action, arch)?.try_into()
    };
    let is = |argument, value: i32| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64)
    };
    let unix_stream =
        SeccompRule::new(vec![is(0, libc::AF_UNIX)?, is(1, libc::SOCK_STREAM | libc::SOCK_CLOEXEC)?])?;
    let on_stdin = SeccompRule::new(vec![is(0, libc::STDIN_FILENO)?])?;
    Ok([
        returning(libc::EPERM, vec![(libc::SYS_socket, vec![]), (libc::SYS_connect, vec![])])?,
        returning(0, vec![(libc::SYS_socket, vec![unix_stream]), (libc::SYS_connect, vec![on_stdin])])?,
    ])
}
