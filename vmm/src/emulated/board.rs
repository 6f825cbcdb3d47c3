//! The QEMU machine type for each architecture, and the kernel arguments that it needs.

#[cfg(target_arch = "x86_64")]
pub use self::microvm::*;
#[cfg(target_arch = "aarch64")]
pub use self::virt::*;

#[cfg(target_arch = "aarch64")]
mod virt {
    /// The program that [`command`](crate::emulated::command) runs.
    pub const PROGRAM: &str = "qemu-system-aarch64";
    pub const MACHINE: &str = "virt,gic-version=3,its=off,acpi=off";
    /// With `max`, most of the time would go on pointer authentication.
    pub const CPU: &str = "neoverse-n1";

    pub fn kernel_arguments() -> String {
        "console=ttyAMA0".into()
    }
}

#[cfg(target_arch = "x86_64")]
mod microvm {
    use std::time::{Duration, Instant};

    /// The program that [`command`](crate::emulated::command) runs.
    pub const PROGRAM: &str = "qemu-system-x86_64";
    pub const MACHINE: &str = "microvm,acpi=off";
    pub const CPU: &str = "max";

    /// QEMU 7.2 can leave an operand of CMPXCHG16B in the flags register, and Linux's allocator then corrupts memory.
    /// `clearcpuid` keeps only the kernel from using that instruction.
    pub fn kernel_arguments() -> String {
        format!("clearcpuid=cx16 no_timer_check tsc=reliable tsc_early_khz={}", tsc_khz())
    }

    /// The rate of the host's time stamp counter, which QEMU passes through. Linux would calibrate it
    /// against the emulated PIT, and on a busy host that fails and the boot hangs.
    fn tsc_khz() -> u128 {
        // Of several readings, the one taken fastest is the one that was not interrupted.
        let sample = || {
            let reading = |_| {
                let before = Instant::now();
                #[expect(unsafe_code, reason = "rdtsc")]
                // SAFETY: every x86-64 processor has this instruction, and it touches no memory.
                let ticks = unsafe { std::arch::x86_64::_rdtsc() };
                (before.elapsed(), before, ticks)
            };
            (0..16).map(reading).fold(reading(0), Ord::min)
        };
        let (_, started, first) = sample();
        std::thread::sleep(Duration::from_millis(5));
        let (_, ended, last) = sample();
        u128::from(last.wrapping_sub(first)) * 1_000_000 / (ended - started).as_nanos()
    }
}
