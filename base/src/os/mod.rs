//! What Linux and macOS do in different ways, under one set of names. Hypervisors and confinement differ too
//! much for that, and are in the VMM.

mod fd_passing;
mod shutdown;
pub mod signals;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(target_os = "macos", path = "macos/mod.rs")]
mod system;

#[cfg(not(any(
    all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")),
    all(target_os = "macos", target_arch = "aarch64")
)))]
compile_error!(
    "microagent runs on Linux (x86-64 and arm64) and on macOS with Apple Silicon. On Windows, use WSL 2."
);

use std::time::Duration;

pub use self::system::{counters, events, files, host, memory, process};

/// Unix sockets.
pub mod sockets {
    pub use crate::os::fd_passing::{NO_SIGNAL, Received, receive, send};
    pub use crate::os::shutdown::{cut, finish, set_read_timeout};
    pub use crate::os::system::sockets::{connect_at_once, message_pair, with_short_path};
}

/// A watched descriptor has become ready.
#[derive(Debug, Clone, Copy)]
pub struct Event {
    /// The token that it was registered with.
    pub token: u32,
    /// A read will not block.
    pub readable: bool,
    /// A write will not block.
    pub writable: bool,
    /// Its peer will neither read nor write again.
    pub hung_up: bool,
}

/// What a process has done with a page of a private mapping.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PageUse {
    /// It shares the page with the file.
    Read,
    /// It has a page of its own.
    Written,
}

/// A process's resource usage.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    /// Its processor time.
    pub cpu: Duration,
    /// Its resident memory.
    pub resident_bytes: u64,
    /// Its resident memory, with shared pages divided among the processes that share them.
    pub proportional_bytes: u64,
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::Shutdown;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::events::{Doorbell, Poller, Timer};
    use super::*;

    fn drain(poller: &mut Poller) -> Vec<Event> {
        std::iter::from_fn(|| poller.next(false).unwrap()).collect()
    }

    #[test]
    fn a_doorbell_and_a_timer_wake_a_poller_each_time() {
        let (mut poller, bell, timer) =
            (Poller::new().unwrap(), Doorbell::new().unwrap(), Timer::new().unwrap());
        poller.watch(bell.as_fd(), 1).and_then(|()| poller.watch(timer.as_fd(), 2)).unwrap();
        for _ in 0..3 {
            drain(&mut poller);
            (0..100_000).for_each(|_| bell.ring());
            assert!(drain(&mut poller).iter().any(|event| event.token == 1 && event.readable));
            timer.set(Duration::ZERO).unwrap();
            assert_eq!(poller.next(true).unwrap().unwrap().token, 2);
        }
    }

    #[test]
    fn half_a_close_is_no_hang_up() {
        let (mut poller, (ours, mut theirs)) = (Poller::new().unwrap(), UnixStream::pair().unwrap());
        poller.watch(ours.as_fd(), 7).unwrap();
        ours.shutdown(Shutdown::Write).and_then(|()| theirs.write_all(b"x")).unwrap();
        let events = drain(&mut poller);
        assert!(events.iter().any(|event| event.readable) && !events.iter().any(|event| event.hung_up));
        drop(theirs);
        assert!(drain(&mut poller).iter().any(|event| event.hung_up));
    }
}
