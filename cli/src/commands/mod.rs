//! One module for each family of verbs. Each returns the exit status.

pub mod changes;
mod docker_flags;
pub mod egress;
pub mod exec;
pub mod export;
pub mod files;
pub mod host;
pub mod images;
pub mod inspect;
pub mod jobs;
pub mod kernel;
pub mod lifecycle;
pub mod perf;
pub mod ports;
pub mod run;
pub mod secrets;
pub mod snapshots;
pub mod ssh;
