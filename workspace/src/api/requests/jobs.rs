//! Requests about a job.

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::Result;
use crate::api::Host;
use crate::config::Time;
use crate::guest::{Job, JobStatus};

#[derive(Args, Deserialize, JsonSchema)]
pub struct JobTarget {
    /// The workspace
    name: String,
    /// The job's ID
    id: String,
}

impl JobTarget {
    pub fn open(self, host: &Host) -> Result<Job> {
        host.workspace(&self.name)?.job(&self.id)
    }
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct WaitJobRequest {
    #[command(flatten)]
    #[serde(flatten)]
    target: JobTarget,

    /// Give up after this long, as 30 (seconds) or 5m
    #[arg(long, value_name = "TIME")]
    timeout: Option<Time>,
}

impl WaitJobRequest {
    pub fn run(self, host: &Host) -> Result<JobStatus> {
        self.target.open(host)?.wait(self.timeout.map(|time| time.0).filter(|timeout| !timeout.is_zero()))
    }
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct KillJobRequest {
    #[command(flatten)]
    #[serde(flatten)]
    target: JobTarget,

    /// HUP, INT, QUIT, KILL, USR1, USR2 or TERM [default: KILL]
    #[arg(short, long)]
    signal: Option<String>,
}

impl KillJobRequest {
    pub fn run(self, host: &Host) -> Result<JobStatus> {
        let signal = self.signal.as_deref().unwrap_or("KILL").parse()?;
        self.target.open(host)?.signal(signal)
    }
}
