//! Files that are copied into a new workspace.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::json_forms::TextOrParts;
use super::macros::from_text_or_parts;
use super::name::guest_path;
use crate::error::Cannot;
use crate::{Error, Result};

/// A file or folder to copy into a new workspace.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "TextOrParts<PlacedFileParts>")]
#[schemars(with = "TextOrParts<PlacedFileParts>")]
pub struct PlacedFile {
    pub source: PathBuf,
    pub target: String,
    pub mode: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PlacedFileParts {
    src: PathBuf,
    dst: String,
    mode: Option<String>,
}

from_text_or_parts!(PlacedFile);

impl TryFrom<TextOrParts<PlacedFileParts>> for PlacedFile {
    type Error = Error;

    fn try_from(given: TextOrParts<PlacedFileParts>) -> Result<Self> {
        match given.parsed()? {
            TextOrParts::Parts(PlacedFileParts { src, dst, mode }) => {
                Ok(Self { source: src, target: dst, mode: mode.as_deref().map(parse_mode).transpose()? })
            }
            TextOrParts::Text(text) => match text.rsplit_once(":/") {
                Some((source, target)) => {
                    Ok(Self { source: source.into(), target: format!("/{target}"), mode: None })
                }
                None => Err(Error::invalid(
                    "it has no `:` and absolute guest path after its source",
                    "Give SRC:/DST.",
                )),
            },
        }
    }
}

impl PlacedFile {
    pub fn check(&self) -> Result<()> {
        guest_path("the target", &self.target)?;
        let found = self.source.metadata().cannot(format_args!("open {}", self.source.display()))?;
        if found.is_dir() && self.mode.is_some() {
            return Err(Error::invalid("a folder's files keep their own modes", "Remove `mode`."));
        }
        Ok(())
    }
}

/// Reads permissions in octal.
pub fn parse_mode(text: &str) -> Result<u32> {
    let mode =
        u32::from_str_radix(text.trim().trim_start_matches("0o"), 8).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or_else(|| {
        Error::invalid(format!("\"{text:.20}\" is not an octal mode such as 644"), "Give such a mode.")
    })
}
