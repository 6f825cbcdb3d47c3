//! QEMU's confinement. QEMU is another project's program, in any version, so its system calls are limited by a
//! denylist. Its own sandbox adds more, but allows sockets.
//!
//! QEMU serves a network device over vhost-user only on a socket that it connected itself, by path.
//! So the kernel is told to skip those two calls and return 0 from each. To `connect` that means
//! success, and to `socket` it means stdin, which is where QEMU's end of the pair is.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use landlock::{AccessFs, PathBeneath, RulesetCreatedAttr, RulesetError, path_beneath_rules};
use libc::*;
use rustix::process::Resource;

use super::filter::Test::{IsNot, Masked, OneOf};
use super::filter::{Filter, OWN_PID, always};
use super::{HEADROOM, LANDLOCK, Restrictions, deny_all};

/// QEMU's `-chardev` option for the socket on its stdin. Nothing ever looks at the path.
pub const ON_STDIN: &str = "path=/dev/stdin";

/// Where systems keep programs, libraries and firmware.
const SYSTEM_PATHS: [&str; 13] = [
    "/bin",
    "/lib",
    "/lib64",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/share",
    "/etc/ld.so.cache",
    "/etc/ld-musl-x86_64.path",
    "/etc/ld-musl-aarch64.path",
    "/dev/urandom",
    "/nix/store",
    "/gnu/store",
];

/// The folders of libraries and firmware under the prefix that QEMU is installed in.
const QEMU_FOLDERS: [&str; 3] = ["lib", "lib64", "share/qemu"];

const SOCKETS: &[c_long] = &[SYS_socket, SYS_socketpair, SYS_connect, SYS_bind, SYS_io_uring_setup];

const OTHER_PROCESSES: &[c_long] = &[
    SYS_kill,
    SYS_tkill,
    SYS_rt_sigqueueinfo,
    SYS_rt_tgsigqueueinfo,
    SYS_pidfd_open,
    SYS_pidfd_send_signal,
    SYS_ptrace,
    SYS_process_vm_readv,
    SYS_process_vm_writev,
    SYS_setpriority,
    SYS_ioprio_set,
    SYS_sched_setaffinity,
    SYS_sched_setattr,
    SYS_sched_setparam,
    SYS_sched_setscheduler,
    SYS_shmat,
    SYS_shmctl,
    SYS_shmget,
    SYS_msgctl,
    SYS_msgrcv,
    SYS_msgsnd,
    SYS_semctl,
    SYS_semop,
    SYS_semtimedop,
    SYS_mq_open,
    SYS_mq_unlink,
];

const SYS_FCHMODAT2: c_long = 452;
const SYS_SETXATTRAT: c_long = 463;
const SYS_REMOVEXATTRAT: c_long = 466;
const SYS_FILE_SETATTR: c_long = 469;

/// File system calls that Landlock does not restrict, or not in all its versions.
const FILES: &[c_long] = &[
    SYS_openat2,
    SYS_inotify_add_watch,
    SYS_fanotify_init,
    SYS_truncate,
    SYS_fchmod,
    SYS_fchmodat,
    SYS_FCHMODAT2,
    SYS_fchown,
    SYS_fchownat,
    SYS_utimensat,
    SYS_setxattr,
    SYS_lsetxattr,
    SYS_fsetxattr,
    SYS_removexattr,
    SYS_lremovexattr,
    SYS_fremovexattr,
    SYS_SETXATTRAT,
    SYS_REMOVEXATTRAT,
    SYS_FILE_SETATTR,
];

#[cfg(target_arch = "x86_64")]
const LEGACY_FILES: &[c_long] =
    &[SYS_creat, SYS_chmod, SYS_chown, SYS_lchown, SYS_utime, SYS_utimes, SYS_futimesat];
#[cfg(target_arch = "aarch64")]
const LEGACY_FILES: &[c_long] = &[];

const KERNEL_SURFACE: &[c_long] = &[
    SYS_unshare,
    SYS_setns,
    SYS_bpf,
    SYS_perf_event_open,
    SYS_userfaultfd,
    SYS_keyctl,
    SYS_add_key,
    SYS_request_key,
];

/// Lets `qemu` read only the system's programs, its own files and `kernel`, and write nothing. It gets none of
/// our variables but those that say where its libraries are.
pub fn confine_emulator(qemu: &mut Command, kernel: &File, memory_mib: u32) -> io::Result<()> {
    let kept = ["LD_LIBRARY_PATH", "QEMU_MODULE_DIR"].map(|name| Some((name, std::env::var_os(name)?)));
    qemu.env_clear().envs(kept.into_iter().flatten());

    let memory = u64::from(memory_mib) << 20;
    let mut restrictions = Restrictions {
        ruleset: read_only_ruleset(&Path::new(qemu.get_program()).canonicalize()?, kernel)
            .map_err(io::Error::other)?,
        // Under QEMU the guest's memory is a memfd, so it counts as a file.
        limits: vec![(Resource::Data, HEADROOM), (Resource::Fsize, memory + HEADROOM)],
        filters: filters(),
    };
    #[expect(unsafe_code, reason = "code between fork and exec")]
    // SAFETY: the closure only makes system calls. It takes no lock and does not allocate.
    unsafe {
        qemu.pre_exec(move || restrictions.apply())
    };
    Ok(())
}

fn read_only_ruleset(program: &Path, kernel: &File) -> Result<Option<OwnedFd>, RulesetError> {
    let prefix = program.ancestors().nth(2).unwrap_or(program);
    let own = QEMU_FOLDERS.map(|folder| prefix.join(folder)).into_iter().chain([program.into()]);
    let rules = path_beneath_rules(own.chain(SYSTEM_PATHS.map(Into::into)), AccessFs::from_read(LANDLOCK));
    Ok(deny_all()?.add_rules(rules)?.add_rule(PathBeneath::new(kernel, AccessFs::ReadFile))?.into())
}

/// Where both filters match a call, it returns the errno of the later one.
fn filters() -> Vec<Filter> {
    const F_SETOWN_EX: c_int = 15;
    const FIOSETOWN: c_int = 0x8901;
    const SIOCSPGRP: c_int = 0x8902;
    let by_argument = vec![
        // Before Linux 6.2 Landlock lets any file be truncated. It never checks the access mode 3.
        #[cfg(target_arch = "x86_64")]
        (SYS_open, vec![Masked(1, O_TRUNC, O_TRUNC)]),
        #[cfg(target_arch = "x86_64")]
        (SYS_open, vec![Masked(1, 3, 3)]),
        (SYS_openat, vec![Masked(2, O_TRUNC, O_TRUNC)]),
        (SYS_openat, vec![Masked(2, 3, 3)]),
        (SYS_tgkill, vec![IsNot(0, OWN_PID)]),
        (SYS_prlimit64, vec![IsNot(0, 0)]),
        // Each of these chooses a process for SIGIO.
        (SYS_fcntl, vec![OneOf(1, vec![F_SETOWN, F_SETOWN_EX])]),
        (SYS_ioctl, vec![OneOf(1, vec![FIOSETOWN, SIOCSPGRP])]),
    ];
    let lists = [SOCKETS, OTHER_PROCESSES, FILES, LEGACY_FILES, KERNEL_SURFACE];
    let skipped = vec![
        (SYS_socket, vec![OneOf(0, vec![AF_UNIX]), OneOf(1, vec![SOCK_STREAM | SOCK_CLOEXEC])]),
        (SYS_connect, vec![OneOf(0, vec![STDIN_FILENO])]),
    ];
    vec![
        Filter::new(
            [always(&lists.concat()), by_argument].concat(),
            SECCOMP_RET_ERRNO | EPERM as u32,
            SECCOMP_RET_ALLOW,
        ),
        Filter::new(skipped, SECCOMP_RET_ERRNO, SECCOMP_RET_ALLOW),
    ]
}
