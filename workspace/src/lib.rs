//! Runs commands in Linux microVMs booted from OCI images.
//!
//! A [`Host`] runs one command in a VM that ends with it:
//!
//! ```no_run
//! use microagent::{Exec, Host, Spec};
//!
//! let host = Host::builder().build()?;
//! let output = host.run(&Spec::new("local/busybox"), &Exec::new(["echo", "hi"]))?;
//! assert_eq!(output.stdout.bytes, b"hi\n");
//! # Ok::<(), microagent::Error>(())
//! ```
//!
//! Or it creates a [`Workspace`], which keeps its disk and outlives the program:
//!
//! ```no_run
//! use microagent::{Exec, Host, Spec, Start};
//!
//! let workspace = Host::builder().build()?.create(&Spec::new("local/debian").name("research"))?;
//! workspace.start(&Start::default())?;
//! workspace.copy_in("task.py", "/root")?;
//! let mut process = workspace.spawn(&Exec::new(["python3", "/root/task.py"]))?;
//! while let Some((_stream, bytes)) = process.read() {
//!     print!("{}", String::from_utf8_lossy(bytes));
//! }
//! println!("it ended with status {}", process.wait()?.status.code());
//! workspace.halt()?;
//! # Ok::<(), microagent::Error>(())
//! ```
//!
//! Every call blocks, and needs no async runtime. Each VM runs in processes of its own, which are the
//! `microagent` program from `PATH` unless the [`HostBuilder`] says otherwise.

mod api;
mod assets;
mod build;
mod config;
mod error;
mod export;
mod guest;
mod launch;
mod policy;
mod spec;
mod ssh;
mod state;
mod sync;
mod vm;

pub use api::{
    Artifact, Artifacts, Diagnosis, DryRun, Exported, FileEntry, Files, Filter, Finding, Forked, GuestSocket,
    GuestUsage, Host, HostBuilder, HostFacts, Imported, Listing, Mediation, Network, Output, PortForward,
    Ports, Readiness, Ready, Removal, RootfsBuild, Run, SecretInfo, Setup, SetupReport, Snapshot, Stats,
    Status, Summary, Supervision, Suspend, Verdict, VsockListener, Workspace, serve_if_helper,
};
#[doc(hidden)]
pub use api::{Benchmark, BenchmarkReport, Measurement, StartKind, Subject};
pub use assets::{ImageInfo, KernelInfo, KernelSource, StarterImage, VerifiedKernel};
pub use base::{Amount, Progress, Task};
pub use config::{
    Backend, Build, Caller, Egress, Exec, Health, Identity, Isolation, NetworkMode, Profile, PullPolicy,
    Resources, Restart, Safeguards, Secret, Security, Signal, Stream, TerminalSize, Volume,
};
/// The interface that a device model implements, and the mock driver that tests one.
pub use devices;
pub use error::{Error, ErrorKind, Result};
pub use export::Import;
pub use guest::{
    Cancel, Captured, Collected, Controller, Copied, ExecOutput, Exit, ExitStatus, FileEvent, FolderWatch,
    FollowedJob, Job, JobOutput, JobStatus, PathInfo, Process, Stdin, UserFiles,
};
pub use launch::{Divergence, Measured, Verification};
pub use policy::Bounds;
pub use protocol::user_files::FileEventKind;
pub use spec::{Fork, NewSnapshot, Spec, Start};
pub use ssh::SshOptions;
pub use state::{Action, Decision, Event, FullDisk, State, WorkloadResult};
#[doc(hidden)]
pub use sync::summarize_paths;
pub use sync::{
    Branch, Change, ChangeKind, Diff, FolderDiff, PushOptions, Pushed, Side, SkipReason, Skipped, SyncOptions,
};
pub use vm::register_device;
pub use vmm::confinement::Layer as Confinement;

/// This library's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What the CLI and the servers share. It is no part of the public interface.
#[doc(hidden)]
pub mod frontend {
    pub use crate::api::requests::*;
    pub use crate::api::responses::*;
    pub use crate::config::parse_mode;
    pub use crate::guest::JobDocument;
    pub use crate::spec::fields::*;
}
