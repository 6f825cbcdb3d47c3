//! What a caller asks of a sync.

use std::path::PathBuf;

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::setters;

/// Settings for [`Workspace::sync`](crate::Workspace::sync). The default takes every change.
#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct SyncOptions {
    /// Sync only these paths, even if they are ignored; each relative to its folder, or absolute
    #[arg(value_name = "PATH")]
    pub(crate) paths: Vec<PathBuf>,

    /// Say what would be done, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,

    /// Refuse unless the changes are still those for which `diff` printed this digest
    #[arg(long, value_name = "DIGEST")]
    pub(crate) expect: Option<String>,

    /// Make the changes even if the host has switched branch since the copy
    #[arg(long)]
    pub(crate) allow_branch_change: bool,
}

impl SyncOptions {
    setters! {
        /// Refuses unless the changes are those that had this [digest](Diff::digest), or some of them.
        expect => expect: impl Into<String>;
    }

    /// Takes only the paths that are given, as [`Workspace::diff`](crate::Workspace::diff) reads them.
    pub fn path(mut self, path: impl Into<PathBuf>) -> Self {
        self.paths.push(path.into());
        self
    }

    /// Reports what would be done, and changes nothing.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Makes the changes even if the host has switched branch since the copy.
    pub fn allow_branch_change(self, allow_branch_change: bool) -> Self {
        Self { allow_branch_change, ..self }
    }

    /// Whether this is a dry run.
    #[doc(hidden)]
    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }
}
