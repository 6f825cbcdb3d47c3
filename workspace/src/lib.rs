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

mod backend;
mod bounds;
mod cancel;
mod capacity;
mod distribution;
mod doctor;
mod embedded;
mod error;
mod exec;
mod folders;
mod hashes;
mod host;
mod images;
mod kernel;
mod output;
mod perf;
mod process;
mod run;
mod secrets;
mod setters;
mod setup;
mod spec;
mod state;
mod tools;
mod workspace;

pub use backend::{Backend, Isolation};
pub use base::{Amount, Progress, Task};
pub use bounds::Bounds;
pub use cancel::Cancel;
pub use doctor::{Diagnosis, Finding, HostFacts, Verdict};
pub use error::{Error, ErrorKind, Result};
pub use exec::{Controller, Exec, Exit, ExitStatus, FullDisk, Process, Signal, Stdin, Stream, TerminalSize};
#[doc(hidden)]
pub use folders::some_of;
pub use folders::{Change, ChangeKind, Diff, FolderDiff, SkipReason, Skipped};
pub use host::{Host, HostBuilder};
pub use images::{ImageInfo, PullPolicy, Removal, RootfsBuild};
pub use kernel::{KernelInfo, KernelSource, VerifiedKernel};
pub use output::{Captured, ExecOutput, Output};
#[doc(hidden)]
pub use perf::{Benchmark, BenchmarkReport, Measurement, StartKind, Subject};
pub use process::serve_if_helper;
pub use run::{Run, Summary};
pub use setup::{Setup, SetupReport, StarterImage};
#[doc(hidden)]
pub use spec::units::parse_duration;
pub use spec::{
    Caller, Egress, Fork, Health, NetworkMode, Profile, Resources, Restart, Safeguards, Secret, Security,
    Spec, Volume,
};
pub use state::{Event, Identity, State, WorkloadResult};
pub use vmm::confinement::Layer as Confinement;
pub use workspace::{
    Action, Artifact, Artifacts, Collected, Copied, Decision, Divergence, DryRun, FileEntry, Files, Filter,
    Forked, GuestUsage, Listing, Mediation, PortForward, SecretInfo, VsockListener,
};
pub use workspace::{
    Measured, Network, NewSnapshot, Readiness, Ready, Snapshot, Start, Stats, Status, Supervision,
    SyncOptions, Verification, Workspace,
};

/// This library's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
