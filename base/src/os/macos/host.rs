//! The host's memory size, boot ID and clock.

use std::ffi::CStr;
use std::io;
use std::time::{Duration, Instant, SystemTime};

#[expect(unsafe_code, reason = "sysctl")]
fn setting(name: &CStr) -> io::Result<Vec<u8>> {
    let (mut value, mut len) = (vec![0; 64], 64);
    // SAFETY: it writes at most `len` bytes.
    if unsafe {
        libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut len, std::ptr::null_mut(), 0)
    } != 0
    {
        return Err(io::Error::last_os_error());
    }
    value.truncate(len);
    Ok(value)
}

/// A number from `sysctl`, or 0 if there is none of that name.
pub fn number(name: &CStr) -> u64 {
    setting(name).unwrap_or_default().iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// The host's installed memory.
pub fn memory_bytes() -> u64 {
    number(c"hw.memsize")
}

/// An ID that changes each time the host boots.
pub fn boot_id() -> io::Result<Vec<u8>> {
    setting(c"kern.bootsessionuuid")
}

/// Calls `jumped` each time that the wall clock is set or the host wakes from sleep. It never returns.
pub fn watch_clock(mut jumped: impl FnMut()) -> io::Result<()> {
    const STEP: Duration = Duration::from_secs(1);
    loop {
        // `Instant` does not advance while the host sleeps.
        let (wall, steady) = (SystemTime::now(), Instant::now());
        std::thread::sleep(STEP);
        if !wall.elapsed().is_ok_and(|passed| passed.abs_diff(steady.elapsed()) < STEP / 4) {
            jumped();
        }
    }
}
