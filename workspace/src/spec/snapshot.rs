//! What a caller asks of a new snapshot.

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::setters;

/// Settings for [`Workspace::snapshot`](crate::Workspace::snapshot).
#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct NewSnapshot {
    /// Its name [default: the date and time]
    #[arg(long)]
    pub(crate) tag: Option<String>,

    /// Save its memory even though secrets were delivered into that
    #[arg(long)]
    pub(crate) include_secrets: bool,
}

impl NewSnapshot {
    setters! {
        /// Its name, of the same form as a workspace's. The default is the date and time.
        tag => tag: impl Into<String>;
    }

    /// Saves the guest's memory even though secrets were delivered into it.
    pub fn include_secrets(self, include_secrets: bool) -> Self {
        Self { include_secrets, ..self }
    }
}
