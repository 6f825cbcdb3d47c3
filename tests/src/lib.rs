//! What the tests and benchmarks share. `make test` prepares the [`fixtures`] that they need.

#[cfg(target_os = "linux")]
pub mod faults;
pub mod image;
#[cfg(target_os = "linux")]
pub mod lab;
pub mod manual;
pub mod nested;
pub mod packages;
pub mod reference;
mod sandbox;
pub mod stress;
mod workspaces;

use std::path::PathBuf;

pub use sandbox::{Finished, Running, Sandbox, eventually};
pub use workspaces::{read_until, terminal};

/// Cargo's folder for this profile.
fn target_dir() -> PathBuf {
    let folder = std::env::current_exe().unwrap().parent().unwrap().to_owned();
    if folder.ends_with("deps") { folder.parent().unwrap().to_owned() } else { folder }
}

/// The `microagent` under test: the one that `MICROAGENT_UNDER_TEST` names, or else this build's.
pub fn program() -> PathBuf {
    std::env::var_os("MICROAGENT_UNDER_TEST").map_or_else(|| target_dir().join("microagent"), PathBuf::from)
}

/// The names of the crates' examples.
pub const EXAMPLES: [&str; 3] = ["workspace", "boot", "shout"];

/// One of them.
pub fn example(name: &str) -> PathBuf {
    target_dir().join("examples").join(name)
}

/// A file of the last release: `microagent`, or one of its source. `make test-last-release` provides them.
pub fn last_release(name: &str) -> PathBuf {
    target_dir().join("last-release").join(name)
}

/// A state directory with the kernel and starter images. `MICROAGENT_FIXTURES` names one with more images.
pub fn fixtures() -> PathBuf {
    target_dir().join(std::env::var_os("MICROAGENT_FIXTURES").unwrap_or("fixtures".into()))
}

/// `short` in an ordinary run, and `long` under `make soak`.
pub fn scaled(short: usize, long: usize) -> usize {
    if std::env::var_os("MICROAGENT_SOAK").is_some() { long } else { short }
}
