//! What a sandbox starts from, and what is run in it once it has booted.

use std::time::{Duration, Instant};

use microagent::{Exec, Profile, Spec, Stream, Workspace};
use serde::{Deserialize, Serialize};

use crate::e2b::account::DEFAULT_USER;
use crate::e2b::error::{ApiError, Result};
use crate::e2b::network::Network;

/// The tag of the one snapshot in a workspace that holds a template's.
pub const SNAPSHOT_TAG: &str = "template";

/// A shell line that runs its `$0` in bash, or in `sh` if the image has no bash.
pub const PREFER_BASH: &str = r#"command -v bash > /dev/null && exec bash -c "$0"; exec sh -c "$0""#;

const READY_TIMEOUT: Duration = Duration::from_secs(600);
const READY_INTERVAL: Duration = Duration::from_millis(200);
const SHOWN_OUTPUT_LEN: usize = 2000;

/// This is a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Source {
    pub image: Option<String>,
    /// The workspace that holds its snapshot, which is then used instead of the image.
    pub snapshot: Option<String>,
    /// Whether that snapshot has the guest's programs running.
    pub has_memory: bool,
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub startup: Startup,
    /// The rules of the sandbox that it is a snapshot of.
    pub network: Network,
}

/// This is a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Startup {
    /// Who commands run as, unless they say.
    pub user: String,
    /// Where they run, if not in their user's home.
    pub workdir: Option<String>,
    pub start_command: Option<String>,
    /// It is run until it succeeds.
    pub ready_command: Option<String>,
}

impl Default for Source {
    fn default() -> Self {
        let size = Profile::default().resources();
        Self {
            image: None,
            snapshot: None,
            has_memory: false,
            cpus: size.cpus,
            memory_mib: size.memory_mib,
            disk_mib: size.disk_mib,
            startup: Startup {
                user: DEFAULT_USER.into(),
                workdir: None,
                start_command: None,
                ready_command: None,
            },
            network: Network::default(),
        }
    }
}

impl Source {
    pub fn of_image(image: &str) -> Self {
        Self { image: Some(image.into()), ..Self::default() }
    }

    pub fn spec(&self) -> Spec {
        match &self.snapshot {
            Some(holder) => Spec::from_snapshot(holder, SNAPSHOT_TAG),
            None => {
                let spec = Spec::new(self.image.clone().unwrap_or_default());
                spec.cpus(self.cpus).memory_mib(self.memory_mib).disk_mib(self.disk_mib)
            }
        }
    }
}

impl Startup {
    pub fn has_commands(&self) -> bool {
        self.start_command.is_some() || self.ready_command.is_some()
    }

    /// Starts the start command, and waits until the ready command succeeds.
    pub fn run(&self, workspace: &Workspace) -> Result<()> {
        if !self.has_commands() {
            return Ok(());
        }
        let home = workspace.user_files()?.user(&self.user).home()?;
        let folder = self.workdir.clone().or(home).unwrap_or("/".into());
        let command =
            |line: &str| Exec::new(["/bin/sh", "-c", PREFER_BASH, line]).user(&self.user).cwd(&folder);

        let started = self
            .start_command
            .as_ref()
            .map(|line| workspace.exec(&command(line).detach(true)))
            .transpose()?;
        let job = started.map(|started| workspace.job(&started.exit.job.unwrap_or_default())).transpose()?;
        let began = Instant::now();
        loop {
            let check = self.ready_command.as_deref().unwrap_or("true");
            let checked = workspace
                .exec(&command(check).timeout(READY_TIMEOUT).limit(Stream::Stderr, SHOWN_OUTPUT_LEN))?;
            if let Some(job) = &job
                && let status = job.status()?
                && let Some(code @ 1..) = status.exit_code
            {
                let output = job.read(
                    status.output_bytes.saturating_sub(SHOWN_OUTPUT_LEN as u64),
                    SHOWN_OUTPUT_LEN,
                    None,
                )?;
                let output: Vec<u8> = output.pieces.into_iter().flat_map(|(_, bytes)| bytes).collect();
                let output = String::from_utf8_lossy(&output);
                return Err(ApiError::invalid(format_args!(
                    "the start command ended with {code}: {output:?}"
                )));
            }
            if checked.exit.status.code() == 0 {
                return Ok(());
            }
            if began.elapsed() > READY_TIMEOUT {
                let (seconds, output) = (READY_TIMEOUT.as_secs(), checked.stderr.text());
                return Err(ApiError::invalid(format_args!(
                    "the ready command did not succeed in {seconds} s: {output:?}"
                )));
            }
            std::thread::sleep(READY_INTERVAL);
        }
    }
}
