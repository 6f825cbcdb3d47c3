//! The files that a copied folder's changes are measured from. `sync` reads and writes them.

use std::fs;
use std::path::Path;

use super::definition::Definition;
use super::disks::{link, volume_serial};
use crate::Result;

pub fn baseline_names(index: usize) -> [String; 4] {
    ["json", "synced", "bundled", "log"].map(|kind| format!("{}.{kind}", volume_serial(index)))
}

/// Hard-links the baselines in `from` into `to`, and removes those that `from` lacks. Call it wherever disks
/// are linked.
pub fn share_baselines(definition: &Definition, from: &Path, to: &Path) -> Result<()> {
    for name in definition.writable_folders().flat_map(|(index, _)| baseline_names(index)) {
        if from.join(&name).exists() {
            link([&*name], from, to)?;
        } else {
            let _ = fs::remove_file(to.join(name));
        }
    }
    Ok(())
}
