//! Requests to export and import.

use std::path::{Path, PathBuf};

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::{Exported, Host, Imported};
use crate::config::Caller;
use crate::export::Import;
use crate::{Error, ErrorKind, Result};

#[derive(Args, Deserialize, JsonSchema)]
pub struct ExportRequest {
    /// The workspace, or with :TAG one of its snapshots
    #[arg(value_name = "NAME[:TAG]")]
    name: String,

    /// The file to write
    #[arg(id = "file", short = 'o', long = "output", value_name = "FILE")]
    output: PathBuf,

    #[command(flatten)]
    #[serde(flatten)]
    caller: Caller,
}

impl ExportRequest {
    pub fn run(self, host: &Host) -> Result<Exported> {
        let (name, tag) =
            self.name.split_once(':').map_or((&*self.name, None), |(name, tag)| (name, Some(tag.trim())));
        if self.output == Path::new("-") {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "export does not write to stdout",
                "Give it a file's path.",
            ));
        }
        host.workspace(name)?.caller(self.caller).export(tag, &self.output)
    }
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct ImportRequest {
    /// A file that export wrote
    file: PathBuf,
    #[command(flatten)]
    #[serde(flatten)]
    options: Import,
}

impl ImportRequest {
    pub fn run(self, host: &Host) -> Result<Imported> {
        host.import(&self.file, &self.options)
    }
}
