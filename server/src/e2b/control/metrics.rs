//! A sandbox's use of its processors, memory and disk. A sample is taken each time that a caller asks.

use std::collections::VecDeque;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::http::StatusCode;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::time;
use crate::e2b::Server;
use crate::e2b::call::Call;
use crate::e2b::error::Result;
use crate::e2b::sandbox::Sandbox;
use crate::e2b::sandboxes::not_running_is_conflict;

const MAX_SAMPLES: usize = 360;

/// Oldest first.
#[derive(Default)]
pub struct Samples(Mutex<VecDeque<Sample>>);

struct Sample {
    taken_at: SystemTime,
    cpu_seconds: f64,
    document: Value,
}

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

pub fn list(server: &Server, call: &mut Call, id: &str) -> Result<()> {
    let sandbox = server.sandboxes.get(id)?;
    let wanted = call.query_number("start")?.unwrap_or(0)..=call.query_number("end")?.unwrap_or(u64::MAX);
    take_sample(&sandbox)?;
    let samples = sandbox.samples.0.lock();
    let samples = samples.iter().filter(|sample| wanted.contains(&unix_seconds(sample.taken_at)));
    call.respond_json(StatusCode::OK, samples.map(|sample| sample.document.clone()).collect())
}

/// A guest that is paused gives none.
fn take_sample(sandbox: &Sandbox) -> Result<()> {
    if sandbox.record().paused_at.is_some() {
        return Ok(());
    }
    let entered = sandbox.enter(&Default::default()).map_err(not_running_is_conflict)?;
    let stats = entered.workspace.stats()?;
    let Some(guest) = stats.guest else { return Ok(()) };
    let mut meminfo = Vec::new();
    entered.workspace.read_file("/proc/meminfo", 0..8192, &mut meminfo)?;
    let meminfo = String::from_utf8_lossy(&meminfo);
    let cached_kib = meminfo
        .lines()
        .find_map(|line| line.strip_prefix("Cached:")?.trim_end_matches("kB").trim().parse::<u32>().ok());

    // The processor's use is the mean since the last sample, or since the guest's VM started.
    let (now, started_at) = (SystemTime::now(), sandbox.record().started_at);
    let mut samples = sandbox.samples.0.lock();
    let last = samples.back().filter(|last| last.cpu_seconds <= stats.cpu_seconds);
    let (since, used_before) = last.map_or((started_at, 0.0), |last| (last.taken_at, last.cpu_seconds));
    let available = now.duration_since(since).unwrap_or_default().as_secs_f64().max(0.001)
        * f64::from(stats.resources.cpus);

    let document = json!({
        "timestamp": time(now),
        "timestampUnix": unix_seconds(now),
        "cpuCount": stats.resources.cpus,
        "cpuUsedPct": (100.0 * (stats.cpu_seconds - used_before) / available).min(100.0),
        "memTotal": guest.memory_total_bytes,
        "memUsed": guest.memory_total_bytes.saturating_sub(guest.memory_available_bytes),
        "memCache": u64::from(cached_kib.unwrap_or(0)) << 10,
        "diskTotal": guest.disk_total_bytes,
        "diskUsed": guest.disk_total_bytes.saturating_sub(guest.disk_available_bytes),
    });
    if samples.len() == MAX_SAMPLES {
        samples.pop_front();
    }
    samples.push_back(Sample { taken_at: now, cpu_seconds: stats.cpu_seconds, document });
    Ok(())
}
