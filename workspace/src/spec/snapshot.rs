//! What a caller asks of a new snapshot.

use crate::config::setters;

/// Settings for [`Workspace::snapshot`](crate::Workspace::snapshot).
#[derive(Debug, Clone, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct NewSnapshot {
    /// Its name [default: the date and time]
    #[cfg_attr(feature = "clap", arg(long))]
    pub(crate) tag: Option<String>,

    /// Save its memory even though secrets were delivered into that
    #[cfg_attr(feature = "clap", arg(long))]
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
