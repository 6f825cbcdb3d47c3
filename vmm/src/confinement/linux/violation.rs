//! Reports the system call that killed a confined process.

use std::io::{self, Write};
use std::process::ExitStatus;

use libc::{c_int, c_void, siginfo_t};
use syscalls::Sysno;
use vmm_sys_util::signal::register_signal_handler;

use crate::console::Tail;

/// What a shell would show for death by SIGSYS.
const STATUS: c_int = 128 + libc::SIGSYS;

const PREFIX: &str = "forbidden system call: ";

/// The start of `siginfo_t`, as seccomp fills it.
#[repr(C)]
struct SigsysInfo {
    _header: [c_int; 3],
    _address: *const c_void,
    number: c_int,
}

pub fn install_sigsys_handler() -> io::Result<()> {
    Ok(register_signal_handler(libc::SIGSYS, report)?)
}

#[expect(unsafe_code, reason = "a signal handler")]
extern "C" fn report(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a whole `siginfo_t`, of which this is the first part.
    let number = unsafe { (*info.cast::<SigsysInfo>()).number };
    let mut line = io::Cursor::new([0; 80]);
    let _ = match Sysno::new(number as usize) {
        Some(call) => writeln!(line, "\n{PREFIX}{}", call.name()),
        None => writeln!(line, "\n{PREFIX}{number}"),
    };
    // SAFETY: both calls are safe in a handler, and the bytes are within `line`.
    unsafe {
        libc::write(libc::STDERR_FILENO, line.get_ref().as_ptr().cast(), line.position() as usize);
        libc::_exit(STATUS)
    }
}

/// The name of the forbidden system call, if one is why a process exited with `status` and `stderr`. The text
/// comes from that process: escape it for display.
pub fn forbidden_call(status: ExitStatus, stderr: &Tail) -> Option<String> {
    let name = |line: &String| line.strip_prefix(PREFIX).map(String::from);
    stderr.lines(usize::MAX).iter().rev().find_map(name).filter(|_| status.code() == Some(STATUS))
}
