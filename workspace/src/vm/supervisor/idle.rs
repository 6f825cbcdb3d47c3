//! Suspends a VM that has had no command, connection or CPU use for a time.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::events::spawn;
use super::vm_control::VmControl;
use crate::Result;
use crate::state::{Event, State};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A machine that uses more of one processor than this between two checks is busy.
const BUSY_PERCENT: u32 = 5;

pub fn watch(control: Arc<VmControl>, machine_id: u32, idle_time: Duration) -> Result<()> {
    let watch = move || {
        let mut last_seen = None;
        let mut last_cpu = Duration::ZERO;
        let mut quiet_since = None;
        loop {
            let began = Instant::now();
            thread::sleep(CHECK_INTERVAL);

            let cpu = base::os::process::cpu_time(machine_id).unwrap_or_default();
            let cpu_used = cpu.saturating_sub(std::mem::replace(&mut last_cpu, cpu));
            let last_use = control.folder.locks().last_use();
            let is_busy = (cpu_used * 100 > began.elapsed() * BUSY_PERCENT)
                | (std::mem::replace(&mut last_seen, last_use) != last_use)
                | control.network.was_used()
                || control.recorder.lock().state() != State::Running
                || control.folder.locks().exclude_users().is_none();

            if is_busy {
                quiet_since = None;
            } else if quiet_since.get_or_insert_with(Instant::now).elapsed() >= idle_time {
                quiet_since = None;
                suspend(&control, idle_time);
            }
        }
    };
    spawn(watch).map(drop)
}

/// After a failure, the next attempt comes once the VM has been idle for as long again.
fn suspend(control: &VmControl, idle_time: Duration) {
    let identity = control.recorder.lock().starter.clone();
    let detail = format!("it was idle for {}", humantime::format_duration(idle_time));
    if let Err(error) = control.suspend(&Event::new(&identity, State::Suspended, &detail), true)
        && !control.machine_client.is_ending()
    {
        let detail = format!("{detail}, but could not be suspended: {error}");
        let _ = control.folder.log_event(&Event::new(&identity, State::Running, &detail));
    }
}
