//! An earlier report, to compare with.

use std::path::Path;

use base::Progress;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{BenchmarkReport, Subject};
use crate::config::read_text;
use crate::{Error, Result};

#[derive(Deserialize)]
pub struct EarlierReport {
    benchmark: Value,
    backend: Value,
    profile: Value,
    measurements: Vec<Median>,
}

#[derive(Deserialize)]
struct Median {
    name: String,
    unit: String,
    p50: f64,
}

pub fn read(path: &Path, subject: Subject) -> Result<EarlierReport> {
    let refuse = |fault: String| {
        Error::invalid(
            format!("--baseline {} {fault}", path.display()),
            "Save one by running the same benchmark with `--json > FILE`.",
        )
    };
    let text = read_text("--baseline", path, 1024)?;
    let baseline: EarlierReport =
        serde_json::from_str(&text).map_err(|error| refuse(format!("is not a report: {error}")))?;
    if baseline.benchmark != json!(subject) {
        return Err(refuse(format!("is a report of {}, not {}", baseline.benchmark, json!(subject))));
    }
    Ok(baseline)
}

impl EarlierReport {
    pub fn compare(&self, report: &mut BenchmarkReport, progress: &dyn Progress) {
        if self.backend != json!(report.backend) || self.profile != json!(report.profile) {
            progress.notice(&format!(
                "the baseline is of a {} guest on {}, and this is not",
                self.profile, self.backend
            ));
        }

        for current in &mut report.measurements {
            let earlier = self
                .measurements
                .iter()
                .find(|earlier| earlier.name == current.name && earlier.unit == current.unit);
            current.baseline_p50 = earlier.map(|earlier| earlier.p50);
            current.change_percent = match current.baseline_p50 {
                Some(p50) if p50 != 0.0 => Some(((current.p50 / p50 - 1.0) * 1e3).round() / 10.0),
                _ => None,
            };
        }
    }
}
