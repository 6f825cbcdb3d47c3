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
    match baseline.benchmark == json!(subject) {
        true => Ok(baseline),
        false => Err(refuse(format!("is a report of {}, not {}", baseline.benchmark, json!(subject)))),
    }
}

impl EarlierReport {
    pub fn compare(&self, report: &mut BenchmarkReport, progress: &dyn Progress) {
        if (&self.backend, &self.profile) != (&json!(report.backend), &json!(report.profile)) {
            progress.notice(&format!(
                "the baseline is of a {} guest on {}, and this is not",
                self.profile, self.backend
            ));
        }
        for now in &mut report.measurements {
            now.baseline_p50 =
                self.measurements.iter().find(|then| then.name == now.name).map(|then| then.p50);
            now.change_percent = now
                .baseline_p50
                .filter(|then| *then != 0.0)
                .map(|then| ((now.p50 / then - 1.0) * 1e3).round() / 10.0);
        }
    }
}
