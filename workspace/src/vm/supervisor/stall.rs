//! Tells a boot that is stuck from one that is slow: a slow QEMU still uses CPU time.

use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(1);

/// Checks are counted, not timed, so that the host's sleep does not count as a stall.
const IDLE_CHECKS: u32 = 15;

/// How long QEMU has been idle when it counts as stalled.
pub const STALL_TIME: Duration = INTERVAL.saturating_mul(IDLE_CHECKS);

pub struct StallDetector {
    process: u32,
    cpu_time: Option<Duration>,
    idle_checks: u32,
    pub next_check: Instant,
}

impl StallDetector {
    pub fn new(process: u32) -> Self {
        Self { process, cpu_time: None, idle_checks: 0, next_check: Instant::now() + INTERVAL }
    }

    /// Looks at the process if a check is due.
    pub fn has_stalled(&mut self, now: Instant) -> bool {
        if now >= self.next_check {
            let cpu_time = base::os::process::usage(self.process).map(|usage| usage.cpu);
            let is_idle = cpu_time.is_some() && cpu_time == self.cpu_time;
            self.idle_checks = if is_idle { self.idle_checks + 1 } else { 0 };
            self.cpu_time = cpu_time;
            self.next_check = now + INTERVAL;
        }
        self.idle_checks >= IDLE_CHECKS
    }
}
