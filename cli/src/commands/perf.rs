//! `perf`.

use microagent::{Benchmark, BenchmarkReport, Host, Measurement, Result, StartKind, Subject};

use crate::render::{Format, table};

const BAR_WIDTH: f64 = 30.0;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct PerfArgs {
    #[command(subcommand)]
    verb: Option<Verb>,
    #[command(flatten)]
    benchmark: Benchmark,
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Time whole runs in new guests, phase by phase
    Boot(Benchmark),
    /// Time a workspace from being asked for until it has run a command
    Ready {
        /// cold, warm, snapshot-fork, snapshot-restore or paused-resume
        #[arg(long, value_name = "HOW", default_value = "warm")]
        start: StartKind,
        #[command(flatten)]
        benchmark: Benchmark,
    },
    /// Time a command in a running workspace
    Exec(Benchmark),
    /// Measure the memory and disk that a newly started workspace takes
    Footprint(Benchmark),
    /// Measure an idle workspace, once a second
    Steady(Benchmark),
    /// Measure a durable disk's throughput, operations per second and flushes
    Disk(Benchmark),
    /// Measure throughput and latency between host and guest
    Vsock(Benchmark),
    /// Count the VM exits, page faults, system calls and fsyncs of a run, a start, an exec and a fork (needs root)
    Counts(Benchmark),
}

pub fn run(host: &Host, args: PerfArgs, format: Format) -> Result<u8> {
    let Some(verb) = args.verb else {
        let boot = host.benchmark(Subject::Boot, &args.benchmark)?;
        let footprint = host.benchmark(Subject::Footprint, &args.benchmark)?;
        let ok = boot.ok && footprint.ok;
        let both = serde_json::json!({ "ok": ok, "boot": boot, "footprint": footprint });
        format.print(&both, || format!("{}\n\n{}", describe(&boot), describe(&footprint)))?;
        return Ok(if ok { 0 } else { crate::FAILED });
    };

    let (subject, benchmark) = match verb {
        Verb::Boot(benchmark) => (Subject::Boot, benchmark),
        Verb::Ready { start, benchmark } => (Subject::Ready, benchmark.start(start)),
        Verb::Exec(benchmark) => (Subject::Exec, benchmark),
        Verb::Footprint(benchmark) => (Subject::Footprint, benchmark),
        Verb::Steady(benchmark) => (Subject::Steady, benchmark),
        Verb::Disk(benchmark) => (Subject::Disk, benchmark),
        Verb::Vsock(benchmark) => (Subject::Vsock, benchmark),
        Verb::Counts(benchmark) => (Subject::Counts, benchmark),
    };
    let report = host.benchmark(subject, &benchmark)?;
    format.print(&report, || describe(&report))?;
    Ok(if report.ok { 0 } else { crate::FAILED })
}

/// The last column compares with the baseline if there is one, and otherwise draws each phase's share.
fn describe(report: &BenchmarkReport) -> String {
    let total = report.measurements.iter().find(|one| one.name == "total").map(|total| total.p50);
    let row = |one: &Measurement| {
        let [min, p50, p95, max] = [one.min, one.p50, one.p95, one.max].map(|value| format!("{value:9.2}"));
        let last_column = match (one.baseline_p50, one.change_percent) {
            (Some(baseline), Some(change)) => format!("{change:+.1}% from {baseline:.2}"),
            (Some(baseline), None) => format!("from {baseline:.2}"),
            _ => {
                let width = total.map_or(0.0, |total| one.p50 / total * BAR_WIDTH);
                "█".repeat(width.round().min(BAR_WIDTH) as usize)
            }
        };
        [one.name.into(), one.unit.into(), min, p50, p95, max, last_column]
    };

    let headings = ["", "UNIT", "      MIN", "      P50", "      P95", "      MAX", ""];
    let values = table(headings, report.measurements.iter().map(row));
    let failures: String = report.failures.iter().map(|failure| format!("\nfailed: {failure}")).collect();
    let BenchmarkReport { iterations, profile, backend, host, .. } = report;
    let machine = format!("{} {}, {} CPUs", host.os, host.arch, host.cpus);
    let start = report.start;
    format!(
        "{iterations} samples of a {profile} guest on {backend}, {start} start ({machine})\n{values}{failures}"
    )
}
