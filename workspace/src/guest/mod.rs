//! The client of init: commands, file copies and other agent requests.

mod agent;
mod artifacts;
mod cancel;
mod connection;
mod copy;
mod exit;
mod file_reader;
mod init_client;
mod jobs;
mod layer;
mod output;
mod process;
mod timed_reader;
mod transcript;
mod tunnel;
mod user_files;

pub use self::agent::{AGENT_TIMEOUT, Agent, guest_error};
pub use self::artifacts::Collected;
pub use self::cancel::{Cancel, CancellableGuest};
pub use self::connection::{Controller, Stdin};
pub use self::copy::Copied;
pub use self::exit::{Exit, ExitStatus};
pub use self::init_client::{Guest, IMAGE_SERIAL, Init, WRITABLE_SERIAL, boot_config, init_sha256};
pub use self::jobs::{FollowedJob, Job, JobDocument, JobOutput, JobStatus};
pub use self::output::{Captured, ExecOutput, ExitDocument};
pub use self::process::Process;
pub use self::timed_reader::TimedReader;
pub use self::transcript::Transcript;
pub use self::user_files::{FileEvent, FolderWatch, PathInfo, UserFiles};
