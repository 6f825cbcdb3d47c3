//! The result of a benchmark.

use serde::Serialize;

use super::{StartKind, Subject};
use crate::api::doctor::HostFacts;
use crate::config::{Backend, Isolation, NetworkMode, Profile};

/// One value of each quantity, with its name and unit.
pub type Sample = Vec<(&'static str, &'static str, f64)>;

/// The result of a [`Benchmark`](crate::Benchmark).
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct BenchmarkReport {
    /// Whether every sample succeeded.
    pub ok: bool,
    /// What was measured.
    pub benchmark: Subject,
    /// The back end that ran the guests.
    pub backend: Backend,
    /// What isolated the guests from the host.
    pub isolation: Isolation,
    /// The host that was measured.
    pub host: HostFacts,
    /// The image, by a name that pins it.
    pub image: String,
    /// The size of the guests.
    pub profile: Profile,
    /// The guests' network mode.
    pub network: NetworkMode,
    /// How the guests started. A warm start is reported as cold if any guest had to boot.
    pub start: StartKind,
    /// How many samples were taken.
    pub iterations: u32,
    /// The error of each sample that failed. The measurements leave those out.
    pub failures: Vec<String>,
    /// The measured quantities. Phases are in order, followed by `total`.
    pub measurements: Vec<Measurement>,
}

/// The spread of one quantity, by nearest rank.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Measurement {
    /// The name of the quantity.
    pub name: &'static str,
    /// What was counted, or else `ms`, `MiB`, `%`, `MiB/s` or `ops/s`. More is better only for the last two.
    pub unit: &'static str,
    /// The minimum.
    pub min: f64,
    /// The median.
    pub p50: f64,
    /// The 95th percentile.
    pub p95: f64,
    /// The maximum.
    pub max: f64,
    /// The baseline's median.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline_p50: Option<f64>,
    /// The change of the median from the baseline's, in percent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change_percent: Option<f64>,
}

impl Measurement {
    /// `samples` must not be empty, and every sample must have the same quantities in the same order.
    pub(crate) fn summarise(samples: &[Sample]) -> Vec<Self> {
        let spread = |(index, &(name, unit, _)): (usize, &(&'static str, &'static str, f64))| {
            let mut values: Vec<_> = samples.iter().map(|sample| sample[index].2).collect();
            values.sort_by(f64::total_cmp);
            let rank = |percent: usize| {
                let index = (values.len() * percent).div_ceil(100).max(1) - 1;
                (values[index] * 1e3).round() / 1e3
            };
            Self {
                name,
                unit,
                min: rank(0),
                p50: rank(50),
                p95: rank(95),
                max: rank(100),
                baseline_p50: None,
                change_percent: None,
            }
        };
        samples[0].iter().enumerate().map(spread).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_values_that_were_seen() {
        let spread = |count: u32| {
            let samples: Vec<_> = (1..=count).rev().map(|value| vec![("", "", value.into())]).collect();
            let Measurement { min, p50, p95, max, .. } = Measurement::summarise(&samples)[0];
            [min, p50, p95, max]
        };
        assert_eq!(spread(1), [1.0; 4]);
        assert_eq!(spread(20), [1.0, 10.0, 19.0, 20.0]);
    }
}
