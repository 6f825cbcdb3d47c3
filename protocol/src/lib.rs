//! Messages between the host and the guest's init, carried over vsock.
//!
//! Init opens one [`control`] connection as soon as it runs. The host opens one [`exec`]
//! connection for each command, so bulk data never delays control. Both carry [`frame`]s.
//!
//! Init is embedded in the host binary, so the two ends normally come from one build. This crate
//! is not a stable interface.

pub mod control;
pub mod exec;
pub mod frame;

/// The revision of these messages. Raise it with any change to their encoding.
pub const VERSION: u32 = 1;

/// The host port that init connects to. It accepts one connection, which init makes before any
/// other process exists, so no workload can pose as init.
pub const CONTROL_PORT: u32 = 1;

/// The guest port on which init accepts commands.
pub const EXEC_PORT: u32 = 2;
