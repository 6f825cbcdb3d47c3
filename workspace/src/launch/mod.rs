//! The one pipeline behind `run`, `start`, `fork` and maintenance.
//!
//! ```text
//! Plan ── draft ────────┐
//! snapshot ── draft ────┼── Boot ── supervisor
//! stored workspace ─────┘
//! ```
//!
//! A [`Draft`] is a new workspace under `runs/`. [`start`] and [`maintenance`] open a stored one. Each gives a
//! [`Boot`], and only that launches a supervisor.

mod boot;
mod context;
mod copy_limits;
mod draft;
mod from_snapshot;
mod maintenance;
mod network_setup;
mod provision;
mod rollback;
mod start;
mod verification;

pub use self::boot::{Purpose, RunningVm};
pub use self::context::Context;
pub use self::draft::sync_folder;
pub use self::maintenance::MaintenanceDisks;
pub use self::verification::{Divergence, Measured, Verification};
