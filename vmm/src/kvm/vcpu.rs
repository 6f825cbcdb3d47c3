//! Running a KVM vCPU, and getting it out of the guest.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use devices::{Memory, Saved};
use kvm_ioctls::{VcpuExit, VcpuFd};
use parking_lot::Mutex;
use rustix::process::{Pid, getpid};
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler, unblock_signal};

use super::arch::Model;
use crate::Error;
use crate::error::During;
use crate::hypervisor::{Exit, Kicker, Space, Vcpu};

/// A KVM vCPU. It stays on the thread that made it.
pub struct KvmVcpu {
    fd: VcpuFd,
    model: Model,
    target: Arc<Mutex<Option<KickTarget>>>,
    immediate_exit: *const AtomicU8,
    /// Whether a signal ended the last run, as it does for a pause or for SIGSTOP.
    was_interrupted: bool,
    _memory: Memory,
}

/// What a kick needs. Both fields are valid until the vCPU is dropped, which clears this.
#[derive(Debug)]
struct KickTarget {
    thread: Pid,
    /// The address of `kvm_run.immediate_exit`.
    flag: usize,
}

extern "C" fn empty_signal_handler(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}

impl KvmVcpu {
    pub(super) fn new(mut fd: VcpuFd, model: Model, memory: Memory) -> Result<Self, Error> {
        register_signal_handler(SIGRTMIN(), empty_signal_handler)
            .during("install the vCPU signal handler")?;
        // A thread inherits its signal mask, even from another program.
        let unblocked = unblock_signal(SIGRTMIN()).map_err(|error| std::io::Error::other(error.to_string()));
        unblocked.during("unblock the vCPU signal")?;

        let immediate_exit = (&raw mut fd.get_kvm_run().immediate_exit).cast::<AtomicU8>().cast_const();
        let thread = rustix::thread::gettid();
        let target = KickTarget { thread, flag: immediate_exit.expose_provenance() };
        Ok(Self {
            fd,
            model,
            target: Arc::new(Mutex::new(Some(target))),
            immediate_exit,
            was_interrupted: false,
            _memory: memory,
        })
    }
}

#[expect(unsafe_code, reason = "a kick is a signal and a store to memory shared with KVM")]
impl Vcpu for KvmVcpu {
    fn run(&mut self) -> Result<Exit<'_>, Error> {
        if std::mem::take(&mut self.was_interrupted) {
            self.model.note_pause(&self.fd);
        }
        match self.fd.run() {
            Ok(VcpuExit::MmioRead(address, data)) => Ok(Exit::Read(Space::Memory, address, data)),
            Ok(VcpuExit::MmioWrite(address, data)) => Ok(Exit::Write(Space::Memory, address, data)),
            Ok(VcpuExit::IoIn(port, data)) => Ok(Exit::Read(Space::Port, port.into(), data)),
            Ok(VcpuExit::IoOut(port, data)) => Ok(Exit::Write(Space::Port, port.into(), data)),
            Ok(VcpuExit::Shutdown | VcpuExit::SystemEvent(..)) => Ok(Exit::Stopped),
            Ok(exit) => Err(Error::Vcpu(format!("KVM reported {exit:x?}"))),
            // EAGAIN comes when the guest wakes a secondary processor.
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {
                // SAFETY: `self.fd` keeps `kvm_run` mapped, and we touch this byte only atomically.
                unsafe { &*self.immediate_exit }.store(0, Ordering::SeqCst);
                self.was_interrupted = error.errno() == libc::EINTR;
                Ok(Exit::Kicked)
            }
            Err(error) => Err(error).during("run a vCPU"),
        }
    }

    fn settle(&mut self) -> Result<(), Error> {
        self.model.settle(&self.fd)
    }

    #[cfg(target_arch = "x86_64")]
    fn map_ahead(&mut self, runs: &[(u64, u64)]) {
        // Linux has this since 6.11.
        let _ = runs.iter().try_for_each(|(start, end)| super::arch::pre_fault(&self.fd, *start..*end));
    }

    fn save(&self) -> Result<Saved, Error> {
        self.model.save(&self.fd).during("save a vCPU")
    }

    fn kicker(&self) -> Kicker {
        let target = self.target.clone();
        Box::new(move || {
            if let Some(KickTarget { thread, flag }) = &*target.lock() {
                // The signal ends a run in progress; the flag ends one that is about to begin.
                // SAFETY: the lock holds off `drop`, so `kvm_run` is mapped and its thread alive.
                unsafe {
                    (*std::ptr::with_exposed_provenance::<AtomicU8>(*flag)).store(1, Ordering::SeqCst);
                    // musl's `pthread_kill` uses `tkill`, which a confined machine may not call.
                    libc::syscall(libc::SYS_tgkill, getpid().as_raw_pid(), thread.as_raw_pid(), SIGRTMIN());
                }
            }
        })
    }
}

impl Drop for KvmVcpu {
    fn drop(&mut self) {
        *self.target.lock() = None;
    }
}
