//! Triggers the OOM killer when the guest is so short of memory that it thrashes.
//!
//! The kernel kills only when it can reclaim nothing more. With no swap it first evicts the code of running
//! programs, and can then spend minutes reading the same pages again. This finds that state from the kernel's
//! counters and calls the kernel's own OOM killer, which chooses the victim and counts the kill in its cgroup.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::OnceLock;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::{cgroup, containers};

const INTERVAL: Duration = Duration::from_secs(1);

/// The guest kernels of both architectures are built with this page size and clock tick.
const PAGE_SIZE: u64 = 4096;
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// Memory is short when the page cache has less than a tenth of it, and less than this.
const ENOUGH_CACHE_PAGES: u64 = (128 << 20) / PAGE_SIZE;

/// A fault reads 32 pages around itself. A file that is read or mapped in order brings hundreds for each.
const MAX_REFAULTS_PER_FAULT: u64 = 64;

/// A process is killed after `MIN_INTERVALS` bad intervals in a row, if the whole cache was read again
/// `MIN_TURNOVERS` times in them.
const MIN_INTERVALS: u32 = 3;
const MIN_TURNOVERS: u64 = 2;

static MONITOR: OnceLock<Thread> = OnceLock::new();

/// A custom kernel may lack the files that the monitor needs. It then relies on its own OOM killer alone.
pub fn start_monitor() {
    if let Ok(kernel) = Kernel::open() {
        MONITOR.get_or_init(|| thread::spawn(|| monitor(kernel)).thread().clone());
    }
}

/// Wakes the monitor, which is parked while no command has a process.
pub fn command_started() {
    if let Some(monitor) = MONITOR.get() {
        monitor.unpark();
    }
}

fn monitor(mut kernel: Kernel) {
    let memory = rustix::system::sysinfo();
    let total_pages = memory.totalram * u64::from(memory.mem_unit) / PAGE_SIZE;
    loop {
        thread::park();
        let mut detector = Detector::new(total_pages);
        loop {
            thread::sleep(INTERVAL);
            if cgroup::tasks().is_ok_and(|tasks| tasks == 0) {
                break;
            }
            if kernel.sample().is_some_and(|sample| detector.should_kill(sample)) {
                let _ = kernel.trigger_oom_kill();
            }
            // This is the only thread that wakes while commands run.
            containers::prepare_for_new_engines();
        }
    }
}

/// Files in `/proc`. They are opened before any command could hide them, and while there is memory to do so.
struct Kernel {
    vmstat: File,
    stat: File,
    sysrq: File,
    text: String,
}

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    /// The pages of files that the kernel could evict.
    cache_pages: u64,
    /// The pages that have been read again after an eviction.
    refaults: u64,
    /// The times that a program has had to wait for a mapped page.
    major_faults: u64,
    /// The time that all CPUs together have spent in the kernel, or waiting for a disk or for the host.
    overhead: Duration,
}

impl Kernel {
    fn open() -> io::Result<Self> {
        Ok(Self {
            vmstat: File::open("/proc/vmstat")?,
            stat: File::open("/proc/stat")?,
            sysrq: File::options().write(true).open("/proc/sysrq-trigger")?,
            text: String::new(),
        })
    }

    fn sample(&mut self) -> Option<Sample> {
        let vmstat = read_again(&self.vmstat, &mut self.text)?;
        let counter = |key: &str| vmstat.lines().find_map(|line| line.strip_prefix(key)?.parse::<u64>().ok());
        let cache_pages = counter("nr_active_file ")? + counter("nr_inactive_file ")?;
        let refaults = counter("workingset_refault_file ")?;
        let major_faults = counter("pgmajfault ")?;

        // The first line is: cpu user nice system idle iowait irq softirq steal.
        let stat = read_again(&self.stat, &mut self.text)?;
        let ticks = |column| stat.split_whitespace().nth(column)?.parse::<u64>().ok();
        let overhead_ticks = ticks(3)? + ticks(5)? + ticks(8)?;
        let overhead = CLOCK_TICK.mul_f64(overhead_ticks as f64);
        Some(Sample { at: Instant::now(), cache_pages, refaults, major_faults, overhead })
    }

    fn trigger_oom_kill(&mut self) -> io::Result<()> {
        self.sysrq.write_all(b"f")
    }
}

fn read_again<'a>(mut file: &File, text: &'a mut String) -> Option<&'a str> {
    text.clear();
    file.rewind().and_then(|()| file.read_to_string(text)).ok()?;
    Some(text)
}

struct Detector {
    scarce_cache_pages: u64,
    previous: Option<Sample>,
    bad_intervals: u32,
    /// The refaults during `bad_intervals`.
    refaults: u64,
}

impl Detector {
    fn new(total_pages: u64) -> Self {
        let scarce_cache_pages = ENOUGH_CACHE_PAGES.min(total_pages / 10);
        Self { scarce_cache_pages, previous: None, bad_intervals: 0, refaults: 0 }
    }

    fn should_kill(&mut self, now: Sample) -> bool {
        let Some(before) = self.previous.replace(now) else { return false };
        let refaults = now.refaults.saturating_sub(before.refaults);
        let major_faults = now.major_faults.saturating_sub(before.major_faults);

        let is_short = now.cache_pages < self.scarce_cache_pages;
        let rereads_cache = refaults > now.cache_pages / 16;
        let is_streaming = refaults > major_faults * MAX_REFAULTS_PER_FAULT;
        let is_slowed = now.overhead.saturating_sub(before.overhead) > (now.at - before.at) / 4;
        if is_short && rereads_cache && is_slowed && !is_streaming {
            self.bad_intervals += 1;
            self.refaults += refaults;
        } else {
            self.bad_intervals = 0;
            self.refaults = 0;
        }

        let should_kill =
            self.bad_intervals >= MIN_INTERVALS && self.refaults > now.cache_pages * MIN_TURNOVERS;
        if should_kill {
            self.bad_intervals = 0;
            self.refaults = 0;
        }
        should_kill
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a guest of 128 MiB has a process killed, given what happens in each second.
    fn kills(cache_pages: u64, refaults: u64, major_faults: u64, overhead_ms: u64) -> Vec<u64> {
        let (mut detector, start) = (Detector::new(28_777), Instant::now());
        let sample = |second| Sample {
            at: start + Duration::from_secs(second),
            cache_pages,
            refaults: refaults * second,
            major_faults: major_faults * second,
            overhead: Duration::from_millis(overhead_ms * second),
        };
        (0..8).filter(|second| detector.should_kill(sample(*second))).collect()
    }

    #[test]
    fn only_a_guest_that_thrashes_has_a_process_killed() {
        const NONE: [u64; 0] = [];
        assert_eq!(kills(600, 4400, 200, 1200), [3, 6]);
        assert_eq!(kills(600, 200, 9, 1200), [7], "its disk is slow");
        assert_eq!(kills(1100, 9400, 0, 750), NONE, "it reads a large file with little memory to spare");
        assert_eq!(kills(1600, 18_900, 75, 1400), NONE, "it maps that file and reads it in order");
        assert_eq!(kills(23_000, 17_700, 730, 1760), NONE, "it reads at random, with memory to spare");
        assert_eq!(kills(600, 4400, 200, 50), NONE, "its faults cost it little");
        assert_eq!(kills(600, 0, 0, 1000), NONE, "it is busy, and what it needs fits");
    }
}
