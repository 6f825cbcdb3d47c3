//! Messages between the host and the guest's init, carried over vsock.
//!
//! Init opens one [`control`] connection as soon as it runs. The host opens one [`exec`]
//! connection for each command and one [`errand`] connection for each other job, such as copying a
//! [`tree`] of files, so bulk data never delays control. All carry [`frame`]s.
//!
//! Init is embedded in the host binary, so the two ends normally come from one build. This crate
//! is not a stable interface.

pub mod control;
pub mod errand;
pub mod exec;
pub mod folder;
pub mod frame;
pub mod tree;

/// The revision of these messages. Raise it with any change to their encoding. A snapshot holds the
/// init that it was saved with, so a host must go on speaking every revision that was released.
pub const VERSION: u32 = 6;

/// The host port that init connects to. It accepts one connection, which init makes before any
/// other process exists, so no workload can pose as init.
pub const CONTROL_PORT: u32 = 1;

/// The guest port on which init accepts commands.
pub const EXEC_PORT: u32 = 2;

/// The guest port on which init accepts errands.
pub const ERRAND_PORT: u32 = 3;
