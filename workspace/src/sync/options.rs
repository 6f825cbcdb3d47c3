//! What a caller asks of a sync or a push.

use std::path::PathBuf;

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use super::merge::Side;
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

    /// Bring its commits too, as branches under microagent/NAME/, and fast-forward the current branch if that is safe
    #[arg(long)]
    pub(crate) commits: bool,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) winner: Winner,
}

/// Settings for [`Workspace::push`](crate::Workspace::push). The default takes every change.
#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct PushOptions {
    /// Push only these paths, and no commits; each relative to its folder, or absolute
    #[arg(value_name = "PATH")]
    pub(crate) paths: Vec<PathBuf>,

    /// Say what would be done, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,

    /// Make the changes even if the host has switched branch since the copy
    #[arg(long)]
    pub(crate) allow_branch_change: bool,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) winner: Winner,
}

// Whose version settles a conflict.
#[derive(Debug, Clone, Copy, Default, Args, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Winner {
    /// Settle each conflict with the host's version
    #[arg(long, conflicts_with = "theirs")]
    ours: bool,

    /// Settle each conflict with the workspace's version
    #[arg(long)]
    theirs: bool,
}

impl Winner {
    fn of(side: Side) -> Self {
        Self { ours: side == Side::Host, theirs: side == Side::Guest }
    }

    pub fn side(self) -> Option<Side> {
        self.ours.then_some(Side::Host).xor(self.theirs.then_some(Side::Guest))
    }
}

impl PushOptions {
    /// Takes only the paths that are given, and no commits.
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

    /// Settles each conflict with this side's version.
    pub fn prefer(self, side: Side) -> Self {
        Self { winner: Winner::of(side), ..self }
    }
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

    /// Brings the guest's commits too, as branches under `microagent/NAME/`, and fast-forwards the host's current
    /// branch if that is safe.
    pub fn commits(self, commits: bool) -> Self {
        Self { commits, ..self }
    }

    /// Settles each conflict with this side's version.
    pub fn prefer(self, side: Side) -> Self {
        Self { winner: Winner::of(side), ..self }
    }

    /// Whether this is a dry run.
    #[doc(hidden)]
    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }
}
