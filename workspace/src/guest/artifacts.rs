//! Copies a workspace's declared outputs to the host.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use protocol::tree::Rules;
use schemars::JsonSchema;
use serde::Serialize;

use super::agent::Agent;
use crate::{ErrorKind, Result};

/// An output that a run was asked to collect.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Collected {
    /// Its name.
    pub name: String,
    /// Where it was copied to.
    pub path: PathBuf,
    /// Why it was not copied, if it did not exist in the guest.
    pub error: Option<String>,
}

impl Agent<'_> {
    /// Copies each output into `folder`, under its name. One that is missing does not stop the rest.
    pub fn collect(
        &self,
        outputs: &BTreeMap<String, String>,
        folder: &Path,
        rules: Rules,
    ) -> Result<Vec<Collected>> {
        let collect = |(name, source): (&String, &String)| {
            let error = match self.copy_out(source.as_ref(), true, (folder, Some(name.as_ref())), rules) {
                Err(error) if error.kind() == ErrorKind::NotFound => Some(error.to_string()),
                Err(error) => return Err(error.about(format_args!("cannot collect {name}"))),
                Ok(_) => None,
            };
            Ok(Collected { name: name.clone(), path: folder.join(name), error })
        };
        // Try every output before returning the first error.
        let results: Vec<_> = outputs.iter().map(collect).collect();
        results.into_iter().collect()
    }
}
