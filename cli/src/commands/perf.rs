//! `perf`.

use microagent::{Benchmark, BenchmarkReport, Host, PhaseTimes, Result};

use crate::render::{Format, table};

const BAR_WIDTH: f64 = 30.0;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Time whole runs in newly booted guests, phase by phase
    Boot(Benchmark),
}

pub fn run(host: &Host, verb: Verb, format: Format) -> Result<u8> {
    let Verb::Boot(benchmark) = verb;
    let report = host.benchmark_boot(&benchmark)?;
    format.print(&report, || describe(&report))?;
    Ok(if report.ok { 0 } else { crate::FAILED })
}

fn describe(report: &BenchmarkReport) -> String {
    let longest = report.phases.iter().map(|phase| phase.p50_ms).fold(f64::MIN_POSITIVE, f64::max);
    let row = |phase: &PhaseTimes| {
        let [min, p50, p95, max] =
            [phase.min_ms, phase.p50_ms, phase.p95_ms, phase.max_ms].map(|ms| format!("{ms:7.1}"));
        [
            phase.name.into(),
            min,
            p50,
            p95,
            max,
            "█".repeat((phase.p50_ms / longest * BAR_WIDTH).round() as usize),
        ]
    };
    let times = table(["MS", "    MIN", "    P50", "    P95", "    MAX", ""], report.phases.iter().map(row));
    let failures: String = report.failures.iter().map(|failure| format!("\nfailed: {failure}")).collect();
    let BenchmarkReport { iterations, profile, backend, host, .. } = report;
    let machine = format!("{} {}, {} CPUs", host.os, host.arch, host.cpus);
    format!("{iterations} runs of a {profile} guest on {backend} ({machine})\n{times}{failures}")
}
