//! Runs commands in Linux microVMs booted from OCI images.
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
//! Each VM runs in processes of its own, which are the `microagent` program from `PATH` unless
//! [`HostBuilder::supervisor`] names another. [`Host::spawn`] streams instead of collecting.

mod backend;
mod doctor;
mod error;
mod exec;
mod hashes;
mod host;
mod images;
mod kernel;
mod output;
mod perf;
mod process;
mod run;
mod setup;
mod spec;
mod tools;

pub use backend::{Backend, Isolation};
pub use doctor::{Diagnosis, Finding, HostFacts, Verdict};
pub use error::{Error, ErrorKind, Result};
pub use exec::{Controller, Exec, ExitStatus, Signal, Stdin, Stream, TerminalSize};
pub use host::{Host, HostBuilder};
pub use images::{ImageInfo, PullPolicy, Removal, RootfsBuild};
pub use kernel::{KernelInfo, KernelSource};
pub use output::{Captured, Output};
pub use perf::{Benchmark, BenchmarkReport, PhaseTimes};
pub use process::serve_if_helper;
pub use rootfs::{Amount, Progress, Task};
pub use run::{Run, Summary};
pub use setup::{Setup, SetupReport, StarterImage};
pub use spec::units::parse_duration;
pub use spec::{Profile, Resources, Spec};

/// This library's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
