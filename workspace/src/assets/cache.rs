//! The user's cache of slow builds.

use std::env;
use std::path::PathBuf;

use crate::{Error, Result};

pub fn home() -> Result<PathBuf> {
    env::home_dir().ok_or_else(|| Error::invalid("this user has no home folder", "Set HOME."))
}

/// Where slow builds are kept, so that another state directory need not repeat them.
pub fn cache_dir() -> Result<PathBuf> {
    let base = match env::var_os("XDG_CACHE_HOME").map(PathBuf::from) {
        Some(path) if path.is_absolute() => path,
        _ => home()?.join(".cache"),
    };
    Ok(base.join("microagent"))
}
