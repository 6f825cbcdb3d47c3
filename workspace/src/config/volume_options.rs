//! Parses volumes from flags, API fields and spec files.

use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::json_forms::TextOrParts;
use super::macros::{from_string, from_text_or_parts};
use super::volume::{Volume, VolumeKind};
use crate::{Error, Result};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeParts {
    src: PathBuf,
    dst: String,
    mode: Option<String>,
    #[serde(default)]
    exclude: Vec<String>,
    #[serde(default)]
    include: Vec<String>,
}

from_text_or_parts!(Volume);

#[doc(hidden)]
impl TryFrom<TextOrParts<VolumeParts>> for Volume {
    type Error = Error;

    /// This looks at no file, so the kind is left to [`Volume::infer`].
    fn try_from(given: TextOrParts<VolumeParts>) -> Result<Self> {
        let volume = match given.parsed()? {
            TextOrParts::Text(text) => Self::split(&text, VolumeKind::Disk)?,
            TextOrParts::Parts(VolumeParts { src, dst, mode, exclude, include }) => {
                Self { exclude, include, ..Self::disk(src, dst) }.mode(mode.as_deref().unwrap_or("rw"))?
            }
        };
        Ok(Self { is_kind_unknown: true, ..volume })
    }
}

/// `NAME=PATH:DST[:ro|rw]`. The option that holds it says whether it is a disk or a bundle.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct NamedVolume(pub Volume);

from_string!(NamedVolume);

impl FromStr for NamedVolume {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unnamed = || Error::invalid("it does not start with NAME=", "Give NAME=PATH:/DST.");
        let (name, rest) = text.split_once('=').ok_or_else(unnamed)?;
        Ok(Self(Volume::split(rest, VolumeKind::Disk)?.name(name)))
    }
}
