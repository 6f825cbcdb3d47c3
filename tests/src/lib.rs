//! What the tests and benchmarks share. `make test` prepares the [`fixtures`] that they need.

pub mod image;
pub mod nested;
pub mod packages;
pub mod reference;
mod sandbox;

use std::path::PathBuf;

pub use sandbox::{Finished, Running, Sandbox, eventually};

/// Cargo's folder for this profile.
fn target_dir() -> PathBuf {
    let folder = std::env::current_exe().unwrap().parent().unwrap().to_owned();
    if folder.ends_with("deps") { folder.parent().unwrap().to_owned() } else { folder }
}

/// The `microagent` under test.
pub fn program() -> PathBuf {
    target_dir().join("microagent")
}

/// A state directory with the kernel and both starter images.
pub fn fixtures() -> PathBuf {
    target_dir().join("fixtures")
}

/// `short` in an ordinary run, and `long` under `make soak`.
pub fn scaled(short: usize, long: usize) -> usize {
    if std::env::var_os("MICROAGENT_SOAK").is_some() { long } else { short }
}
