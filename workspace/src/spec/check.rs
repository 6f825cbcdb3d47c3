//! Checks each of a spec's options alone, so that a spec file can name the line of a fault.

use std::fs::File;

use super::Spec;
use crate::config::{PlacedFile, Volume, VolumeKind, check_sizes, checked_name, guest_path, regular_file};
use crate::error::Cannot;
use crate::{Error, Result};

const MAX_LABELS: usize = 256;
const MAX_LABEL_LEN: usize = 4096;

impl Spec {
    /// Moves its disks and bundles to the end of its volumes.
    pub(crate) fn gather_volumes(&mut self) {
        self.volume.extend(self.disk.drain(..).map(|disk| disk.0));
        self.volume
            .extend(self.bundle.drain(..).map(|bundle| Volume { kind: VolumeKind::Bundle, ..bundle.0 }));
    }

    /// Its memory, vCPUs and disk.
    pub(crate) fn sizes(&self) -> [Option<u32>; 3] {
        [self.memory.map(|size| size.0), self.cpus.map(|count| count.0), self.size_mib.map(|size| size.0)]
    }

    /// This opens the files that it names, so the operator's limits come first.
    pub(crate) fn check_values(&self) -> Result<()> {
        for (flag, name) in [("--name", &self.name), ("--hostname", &self.hostname)] {
            if let Some(name) = name {
                checked_name(flag, name)?;
            }
        }
        if let Some(path) = &self.workdir {
            guest_path("--workdir", path)?;
        }
        if let Some(health) = &self.health {
            health.0.check()?;
        }
        if let Some(path) = &self.kernel {
            let file = File::open(regular_file("the kernel", path)?).cannot("open the kernel")?;
            vmm::check_kernel(&file)?;
        }
        for (name, path) in &self.artifact {
            checked_name("--artifact", name)?;
            guest_path("--artifact", path)?;
        }

        check_sizes(self.sizes())?;
        check_labels(&self.label)?;
        self.copy.iter().try_for_each(PlacedFile::check)?;
        self.caller.check()?;
        self.networking.check_values()
    }
}

fn check_labels(labels: &[(String, String)]) -> Result<()> {
    let is_bad = |(key, value): &(String, String)| {
        key.is_empty() || key.contains('=') || key.len() + value.len() > MAX_LABEL_LEN
    };
    if labels.len() > MAX_LABELS || labels.iter().any(is_bad) {
        let remedy =
            format!("Give up to {MAX_LABELS} labels as KEY=VALUE, each of up to {MAX_LABEL_LEN} bytes.");
        return Err(Error::invalid("a --label has no key or is too long, or there are too many", remedy));
    }
    Ok(())
}
