//! Measures real runs, phase by phase.

use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;

use crate::{
    Amount, Backend, Error, Exec, Host, HostFacts, Isolation, Profile, Result, Spec, StarterImage, Summary,
};

/// What to measure, and how often.
#[derive(Debug, Clone, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct Benchmark {
    /// How many runs to measure [default: 10]
    #[cfg_attr(feature = "clap", arg(long, value_name = "COUNT"))]
    iterations: Option<u32>,

    /// How many runs to make first and leave out [default: 1]
    #[cfg_attr(feature = "clap", arg(long, value_name = "COUNT"))]
    warmups: Option<u32>,

    /// The image to boot, which must have `true` [default: local/busybox]
    #[cfg_attr(feature = "clap", arg(long))]
    image: Option<String>,

    /// The size of the guest [default: small]
    #[cfg_attr(feature = "clap", arg(long))]
    profile: Option<Profile>,

    /// Trace devices to this file, which keeps the last run
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    trace_devices: Option<PathBuf>,
}

impl Benchmark {
    /// Measures `iterations` runs, after `warmups` that are left out. The defaults are 10 and 1.
    pub fn runs(self, iterations: u32, warmups: u32) -> Self {
        Self { iterations: Some(iterations), warmups: Some(warmups), ..self }
    }

    /// Boots this image, which must have `true`, instead of `local/busybox`.
    pub fn image(self, image: impl Into<String>) -> Self {
        Self { image: Some(image.into()), ..self }
    }

    /// Sets the size of the guest.
    pub fn profile(self, profile: Profile) -> Self {
        Self { profile: Some(profile), ..self }
    }
}

/// The result of a [`Benchmark`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct BenchmarkReport {
    /// Whether every measured run succeeded.
    pub ok: bool,
    /// Which benchmark this was.
    pub benchmark: &'static str,
    /// What ran the guests.
    pub backend: Backend,
    /// What kept them in.
    pub isolation: Isolation,
    /// The machine.
    pub host: HostFacts,
    /// The image, by a name that pins it.
    pub image: String,
    /// The size of the guests.
    pub profile: Profile,
    /// How many runs were measured.
    pub iterations: u32,
    /// The error of each run that failed. The times leave those runs out.
    pub failures: Vec<String>,
    /// Each phase in order, and then `total`.
    pub phases: Vec<PhaseTimes>,
}

/// The spread of one phase's times, by nearest rank.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct PhaseTimes {
    /// The phase.
    pub name: &'static str,
    /// The shortest.
    pub min_ms: f64,
    /// The median.
    pub p50_ms: f64,
    /// The 95th percentile.
    pub p95_ms: f64,
    /// The longest.
    pub max_ms: f64,
}

impl PhaseTimes {
    /// `times` is not empty.
    fn new(name: &'static str, times: impl Iterator<Item = Duration>) -> Self {
        let mut times: Vec<_> = times.collect();
        times.sort();
        let rank =
            |percent: usize| times[(times.len() * percent).div_ceil(100).max(1) - 1].as_micros() as f64 / 1e3;
        Self { name, min_ms: rank(0), p50_ms: rank(50), p95_ms: rank(95), max_ms: rank(100) }
    }
}

impl Host {
    /// Times whole runs of `true`, each in a newly booted guest. It fails only if every run does.
    pub fn benchmark_boot(&self, benchmark: &Benchmark) -> Result<BenchmarkReport> {
        let (iterations, warmups) = (benchmark.iterations.unwrap_or(10), benchmark.warmups.unwrap_or(1));
        let profile = benchmark.profile.unwrap_or_default();
        let image = benchmark.image.as_deref().unwrap_or(StarterImage::Busybox.name());
        let spec = Spec::new(image).profile(profile).entrypoint("true");
        let spec = benchmark.trace_devices.iter().fold(spec, Spec::trace_devices);

        let task =
            self.progress.begin("Booting guests", Amount::Items(u64::from(warmups) + u64::from(iterations)));
        let once = |_| -> Result<Summary> {
            let run = self.spawn(&spec, &Exec::default()).and_then(|run| run.wait());
            task.advance(1);
            match run? {
                run if run.status.code() == 0 => Ok(run),
                run => Err(Error::invalid(
                    format!("`true` ended as {:?}", run.status),
                    "Use an image that has `true`.",
                )),
            }
        };
        (0..warmups).for_each(|number| drop(once(number)));
        let (mut runs, mut failures) = (Vec::new(), Vec::new());
        (0..iterations)
            .map(once)
            .for_each(|run| run.map_or_else(|error| failures.push(error), |run| runs.push(run)));

        let Some(first) = runs.first() else {
            return Err(failures
                .pop()
                .unwrap_or_else(|| Error::invalid("--iterations is 0", "Give 1 or more.")));
        };
        let phase = |(index, &(name, _)): (usize, &(&'static str, Duration))| {
            PhaseTimes::new(name, runs.iter().map(|run| run.phases[index].1))
        };
        let totals = runs.iter().map(|run| run.phases.iter().map(|(_, time)| *time).sum());
        Ok(BenchmarkReport {
            ok: failures.is_empty(),
            benchmark: "boot",
            backend: first.backend,
            isolation: first.isolation,
            host: HostFacts::gather(),
            image: first.image.resolved_ref.clone(),
            profile,
            iterations,
            failures: failures.iter().map(Error::to_string).collect(),
            phases: first
                .phases
                .iter()
                .enumerate()
                .map(phase)
                .chain([PhaseTimes::new("total", totals)])
                .collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_times_that_were_seen() {
        let spread = |count: u64| {
            let times = PhaseTimes::new("", (1..=count).rev().map(Duration::from_millis));
            [times.min_ms, times.p50_ms, times.p95_ms, times.max_ms]
        };
        assert_eq!(spread(1), [1.0; 4]);
        assert_eq!(spread(20), [1.0, 10.0, 19.0, 20.0]);
    }
}
