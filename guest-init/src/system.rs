//! Settings of the kernel as a whole.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use rustix::ioctl::{NoArg, Setter, ioctl, opcode};
use rustix::system::{RebootCommand, reboot};
use rustix::time::{ClockId, clock_settime};
use socket2::Socket;

/// Raises the vsock connect timeout. The default is two seconds, which a loaded host can miss.
#[expect(unsafe_code, reason = "no safe wrapper has this option")]
pub fn allow_slow_connect(socket: &Socket) -> io::Result<()> {
    const SO_VM_SOCKETS_CONNECT_TIMEOUT: libc::c_int = 6;
    let timeout = libc::timeval { tv_sec: 600, tv_usec: 0 };
    let (value, len) = ((&raw const timeout).cast(), size_of_val(&timeout) as _);
    // SAFETY: the pointer and length describe `timeout`, which outlives the call.
    check(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::AF_VSOCK, SO_VM_SOCKETS_CONNECT_TIMEOUT, value, len)
    })
}

/// Sleeps briefly, so that the kernel can free memory before a failed call is retried.
pub fn wait_for_memory() {
    std::thread::sleep(std::time::Duration::from_millis(10));
}

pub fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub fn set_clock(now: SystemTime) -> io::Result<()> {
    let since_epoch = now.duration_since(UNIX_EPOCH).map_err(io::Error::other)?;
    Ok(clock_settime(ClockId::Realtime, since_epoch.try_into().map_err(io::Error::other)?)?)
}

/// Reseeds the kernel's random number generator. Guests restored from one snapshot would otherwise all produce
/// the same random numbers.
#[expect(unsafe_code, reason = "the generator is seeded by ioctl")]
pub fn reseed(seed: [u8; 32]) -> io::Result<()> {
    const RNDADDENTROPY: u32 = opcode::write::<[libc::c_int; 2]>(b'R', 3);
    const RNDRESEEDCRNG: u32 = opcode::none(b'R', 7);
    /// `rand_pool_info`: the bits of entropy, and the number of bytes that follow.
    #[repr(C)]
    struct Pool(libc::c_int, libc::c_int, [u8; 32]);

    // The device is opened once, before any command could remove it.
    static GENERATOR: OnceLock<io::Result<File>> = OnceLock::new();
    let generator = GENERATOR.get_or_init(|| File::open("/dev/urandom")).as_ref().map_err(io::Error::kind)?;
    // SAFETY: the first request reads one `Pool`, and the second nothing.
    unsafe {
        ioctl(generator, Setter::<RNDADDENTROPY, Pool>::new(Pool(256, 32, seed)))?;
        Ok(ioctl(generator, NoArg::<RNDRESEEDCRNG>::new())?)
    }
}

/// Without ACPI the guest cannot power off, so it reboots and the host does not restart it.
pub fn power_off() -> Result<()> {
    rustix::fs::sync();
    Ok(reboot(RebootCommand::Restart)?)
}
