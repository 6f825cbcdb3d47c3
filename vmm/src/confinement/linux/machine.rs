//! The system calls that a machine may make. A device that needs another adds it here.

use base::os::memory::Advice;
use libc::*;

use super::filter::Test::{IsNot, Masked, OneOf};
use super::filter::{Filter, OWN_PID, always};

/// I/O on the descriptors that the process already has.
const FILES_AND_SOCKETS: &[c_long] = &[
    SYS_read,
    SYS_write,
    SYS_readv,
    SYS_writev,
    SYS_pread64,
    SYS_pwrite64,
    SYS_preadv,
    SYS_preadv2,
    SYS_pwritev,
    SYS_lseek,
    SYS_fdatasync,
    SYS_fstat,
    SYS_newfstatat,
    SYS_statx,
    SYS_recvfrom,
    SYS_recvmsg,
    SYS_sendto,
    SYS_sendmsg,
    SYS_shutdown,
    SYS_close,
];

const WAITING: &[c_long] = &[
    SYS_futex,
    SYS_epoll_create1,
    SYS_epoll_ctl,
    SYS_epoll_pwait,
    SYS_eventfd2,
    SYS_timerfd_create,
    SYS_timerfd_settime,
    SYS_clock_gettime,
    SYS_sched_yield,
    SYS_restart_syscall,
];

/// What Rust and the C library do for memory, threads and hash tables.
const RUNTIME: &[c_long] = &[
    SYS_brk,
    SYS_munmap,
    SYS_mremap,
    SYS_getrandom,
    SYS_getpid,
    SYS_gettid,
    SYS_rseq,
    SYS_set_robust_list,
    SYS_sched_getaffinity,
    SYS_sigaltstack,
    SYS_rt_sigprocmask,
    SYS_rt_sigreturn,
    SYS_exit,
    SYS_exit_group,
];

/// The C library guards a thread's stack with this, where Linux has it.
const MADV_GUARD_INSTALL: c_int = 102;

pub fn filter() -> Filter {
    let lacks = |index, bits| Masked(index, bits, 0);
    let requests = crate::kvm::requests().map(|request| request as c_int).chain([FIONBIO as c_int]);
    let ours = [
        Advice::Sparse,
        Advice::Dense,
        Advice::Scattered,
        Advice::Secret,
        Advice::Unneeded,
        Advice::WrittenSoon,
        Advice::Separate,
    ];
    let advice = ours.map(|advice| advice as c_int).into_iter().chain([MADV_GUARD_INSTALL]);
    let new_namespaces = CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWNET;
    let with_arguments = vec![
        (SYS_ioctl, vec![OneOf(1, requests.collect())]),
        (SYS_fcntl, vec![OneOf(1, vec![F_DUPFD_CLOEXEC, F_GETFD])]),
        // Memory that is both shared and anonymous, or is a stack, is not counted against the limit.
        (SYS_mmap, vec![lacks(2, PROT_EXEC), lacks(3, MAP_SHARED | MAP_GROWSDOWN)]),
        (SYS_mmap, vec![lacks(2, PROT_EXEC), lacks(3, MAP_ANONYMOUS | MAP_GROWSDOWN)]),
        (SYS_fallocate, vec![OneOf(1, vec![FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE])]),
        (SYS_mprotect, vec![lacks(2, PROT_EXEC)]),
        (SYS_madvise, vec![OneOf(2, advice.collect())]),
        (SYS_clone, vec![Masked(0, CLONE_THREAD | new_namespaces, CLONE_THREAD)]),
        (SYS_prctl, vec![OneOf(0, vec![PR_SET_NAME])]),
        (SYS_tgkill, vec![OneOf(0, vec![OWN_PID])]),
        (SYS_rt_sigaction, vec![IsNot(0, SIGSYS)]),
    ];

    let mut allowed = [always(FILES_AND_SOCKETS), always(WAITING), always(RUNTIME), with_arguments].concat();
    if cfg!(target_env = "musl") {
        allowed.extend([
            // musl repeats close-on-exec on a copied descriptor, and its allocator frees pages lazily.
            (SYS_fcntl, vec![OneOf(1, vec![F_SETFD])]),
            (SYS_madvise, vec![OneOf(2, vec![MADV_FREE])]),
        ]);
    }
    Filter::new(allowed, SECCOMP_RET_ALLOW, SECCOMP_RET_TRAP)
}

/// Runs lazy initialization before confinement. In some builds, each of these opens a file on first use.
pub fn run_lazy_initialization() {
    base::os::memory::prepare();
    #[cfg(target_arch = "x86_64")]
    base::os::host::has_stable_tsc();
    let _ = getrandom::u32();
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "mallopt")]
    // SAFETY: it takes two numbers. Only the allocator's second and later arenas read files.
    unsafe {
        mallopt(M_ARENA_MAX, 1)
    };
}
