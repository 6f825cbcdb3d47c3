//! Measures real guests.

mod baseline;
mod counts;
mod ready;
mod report;
mod temporary;
mod trials;

use std::path::PathBuf;

use base::Amount;
use clap::Args;
use serde::Serialize;

use super::doctor::HostFacts;
use super::host::Host;
use crate::assets::StarterImage;
use crate::config::{AttachedDevice, NetworkMode, Profile, setters};
use crate::spec::Spec;
use crate::{Error, Result};

pub use self::ready::StartKind;
pub use self::report::{BenchmarkReport, Measurement};

/// What to measure.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Subject {
    /// Whole runs of `true`, each in a new guest, phase by phase.
    Boot,
    /// A workspace, from being asked for until it has run `true`. See [`Benchmark::start`].
    Ready,
    /// `true` in a running workspace.
    Exec,
    /// The host's memory and disk that a newly started workspace takes.
    Footprint,
    /// The host's CPU time and memory that an idle workspace takes, second by second.
    Steady,
    /// Throughput, operations per second and flush latency, on a durable disk.
    Disk,
    /// Throughput each way, and the time for a round trip.
    Vsock,
    /// The VM exits, page faults, system calls and fsyncs of a run, a start, an exec and a fork.
    Counts,
}

/// How to measure.
#[derive(Debug, Clone, Default, Args)]
#[command(about = None, long_about = None)]
pub struct Benchmark {
    /// How many samples to take [default: 10]
    #[arg(long, value_name = "COUNT")]
    iterations: Option<u32>,

    /// How many warm-up samples to take and discard [default: 2]
    #[arg(long, value_name = "COUNT")]
    warmups: Option<u32>,

    /// The image to boot, which must have `true` [default: local/busybox]
    #[arg(long)]
    image: Option<String>,

    /// The size of the guest [default: small]
    #[arg(long)]
    profile: Option<Profile>,

    /// user, or isolated for no network device [default: user]
    #[arg(long, value_name = "MODE")]
    network: Option<NetworkMode>,

    /// Attach a device model that this program has registered
    #[arg(long, value_name = "NAME[:KEY=VALUE,...]")]
    device: Vec<AttachedDevice>,

    /// Write a device trace to this file; only the last guest's is kept
    #[arg(long, value_name = "FILE")]
    trace_devices: Option<PathBuf>,

    /// Compare with the JSON that an earlier run printed
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,

    /// Boot each guest's kernel afresh
    #[arg(long)]
    cold: bool,

    #[arg(skip)]
    start: Option<StartKind>,
}

impl Benchmark {
    setters! {
        /// Takes this many samples. The default is 10.
        iterations => iterations: u32;
        /// Takes and discards this many warm-up samples. The default is 2.
        warmups => warmups: u32;
        /// Boots this image, which must have `true`, instead of `local/busybox`.
        image => image: impl Into<String>;
        /// The size of the guest.
        profile => profile: Profile;
        /// Whether the guest has a network. By default it does.
        network => network: NetworkMode;
        /// Writes a device trace to this file. Only the last guest's is kept.
        trace_devices => trace_devices: impl Into<PathBuf>;
        /// Compares with the JSON of an earlier report.
        baseline => baseline: impl Into<PathBuf>;
        /// How guests start. The default is warm. Kinds other than warm and cold need [`Subject::Ready`].
        start => start: StartKind;
    }
}

impl Host {
    /// Runs a benchmark on this host. Failed samples are listed in the report. It is an error only if all fail.
    #[doc(hidden)]
    pub fn benchmark(&self, subject: Subject, benchmark: &Benchmark) -> Result<BenchmarkReport> {
        self.context.policy.check_trusted("benchmarks")?;
        let iterations = benchmark.iterations.unwrap_or(10);
        // An image's first two runs each save a guest.
        let warmups = benchmark.warmups.unwrap_or(2);
        if iterations == 0 {
            return Err(Error::invalid("--iterations is 0", "Give 1 or more."));
        }
        let is_cold = benchmark.cold || benchmark.trace_devices.is_some();
        let start = benchmark.start.unwrap_or_default().effective(self, is_cold);
        if subject != Subject::Ready && !matches!(start, StartKind::Cold | StartKind::Warm) {
            return Err(Error::invalid(
                format!("only `ready` measures a {start} start"),
                "Run `microagent perf ready --start KIND`.",
            ));
        }
        let baseline = benchmark.baseline.as_ref().map(|path| baseline::read(path, subject)).transpose()?;

        let profile = benchmark.profile.unwrap_or_default();
        let network = benchmark.network.unwrap_or_default();
        let image = benchmark.image.as_deref().unwrap_or(StarterImage::Busybox.name());
        let mut spec = Spec { device: benchmark.device.clone(), ..Spec::new(image).profile(profile) };
        spec = spec.network(network).cold(start == StartKind::Cold);
        if let Some(path) = &benchmark.trace_devices {
            spec = spec.trace_devices(path);
        }

        let task = self
            .context
            .progress
            .begin("Measuring", Amount::Items(u64::from(warmups) + u64::from(iterations)));
        let mut trial = trials::Trial::new(self, subject, spec, start);
        for _ in 0..warmups {
            let _ = trial.sample();
            task.advance(1);
        }
        let mut samples = Vec::new();
        let mut failures = Vec::new();
        for _ in 0..iterations {
            match trial.sample() {
                Ok(sample) => samples.push(sample),
                Err(error) => failures.push(error),
            }
            task.advance(1);
        }
        let Some((backend, image)) = trial.booted.take().filter(|_| !samples.is_empty()) else {
            return Err(failures.swap_remove(0));
        };

        let mut report = BenchmarkReport {
            ok: failures.is_empty(),
            benchmark: subject,
            backend,
            isolation: backend.isolation(),
            host: HostFacts::gather(),
            image,
            profile,
            network,
            start: if start == StartKind::Warm && trial.any_booted_cold { StartKind::Cold } else { start },
            iterations,
            failures: failures.iter().map(Error::to_string).collect(),
            measurements: Measurement::summarise(&samples),
        };
        if let Some(baseline) = baseline {
            baseline.compare(&mut report, &*self.context.progress);
        }
        Ok(report)
    }
}
