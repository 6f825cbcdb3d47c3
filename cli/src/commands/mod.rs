//! One module for each family of verbs. Each returns the exit status.

pub mod changes;
mod docker_flags;
pub mod egress;
pub mod exec;
pub mod files;
pub mod host;
pub mod images;
pub mod inspect;
pub mod kernel;
pub mod lifecycle;
pub mod perf;
pub mod run;
pub mod snapshots;
