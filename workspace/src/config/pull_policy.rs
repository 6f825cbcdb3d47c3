//! When to ask a registry for an image.

use std::str::FromStr;

use rootfs::Pull;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::macros::from_string;
use crate::{Error, Result};

/// When to ask a registry for an image.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", try_from = "String")]
#[non_exhaustive]
pub enum PullPolicy {
    /// Only if the store does not have it.
    #[default]
    Missing,
    /// Every time, in case its tag has moved. Layers that the store has are not fetched again.
    Always,
    /// Never.
    Never,
}

from_string!(PullPolicy);

impl FromStr for PullPolicy {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().as_str() {
            "missing" => Ok(Self::Missing),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => Err(Error::invalid("the pull policies are missing, always and never", "Name one of them.")),
        }
    }
}

impl PullPolicy {
    pub(crate) fn for_store(self) -> Pull {
        match self {
            Self::Missing => Pull::Missing,
            Self::Always => Pull::Always,
            Self::Never => Pull::Never,
        }
    }
}
