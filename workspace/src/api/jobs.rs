//! Commands that run in the background of a workspace.

use super::workspace::Workspace;
use crate::Result;
use crate::guest::{Agent, Job, JobStatus};

impl Workspace {
    /// The workspace's jobs, oldest first: all that run, and the last 256 that have ended. They carry on in forks and
    /// through a suspension, and are forgotten when it halts.
    pub fn jobs(&self) -> Result<Vec<JobStatus>> {
        Agent(&*self.running_guest("list the jobs of")?).jobs()
    }

    /// A handle on the job with this [ID](crate::Exit::job). If there is none, its methods fail with `NotFound`.
    pub fn job(&self, id: &str) -> Result<Job> {
        Job::new(self.context.cancellable(self.running_guest("use a job of")?), id)
    }
}
