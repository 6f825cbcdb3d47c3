//! A spec's volumes, disks and bundles, as one checked list.

use std::path::PathBuf;

use super::Spec;
use crate::config::{MAX_VOLUMES, StoredVolume, Volume, VolumeKind, check_count};
use crate::sync::Patterns;
use crate::{Error, Result};

impl Spec {
    /// Moves its disks and bundles to the end of its volumes.
    pub(crate) fn gather_volumes(&mut self) {
        self.volume.extend(self.disk.drain(..).map(|disk| disk.0));
        self.volume
            .extend(self.bundle.drain(..).map(|bundle| Volume { kind: VolumeKind::Bundle, ..bundle.0 }));
    }
}

/// In the order to mount them, so that none hides another.
pub fn checked_volumes(spec: &Spec) -> Result<Vec<StoredVolume>> {
    let given = spec.volume.iter().zip(1..);
    let check = |(volume, number): (&Volume, usize)| {
        let mut volume = volume.clone();
        if volume.is_folder() {
            volume.exclude.extend_from_slice(&spec.exclude);
            volume.include.extend_from_slice(&spec.include);
        }
        let volume = volume.checked(number)?;
        Patterns::of(&volume).map(|_| volume)
    };
    check_count("volumes", given.clone().count(), MAX_VOLUMES)?;
    let mut volumes = given.map(check).collect::<Result<Vec<_>>>()?;
    for (flag, patterns) in [("--exclude", &spec.exclude), ("--include", &spec.include)] {
        if !patterns.is_empty() && !spec.volume.iter().any(Volume::is_folder) {
            return Err(Error::invalid(format!("{flag} was given, but no folder"), "Add -v FOLDER:/path."));
        }
    }
    for (index, one) in volumes.iter().enumerate() {
        for other in &volumes[..index] {
            let is_writable_disk = |volume: &StoredVolume| volume.is_writable_disk();
            let clash = if other.name == one.name {
                format!("are named {}", one.name)
            } else if other.mountpoint == one.mountpoint {
                format!("are mounted on {}", one.mountpoint)
            } else if other.source == one.source && (is_writable_disk(one) || is_writable_disk(other)) {
                format!("are {}, and one can write to it", one.source.display())
            } else {
                continue;
            };
            return Err(Error::invalid(format!("two volumes {clash}"), "Change one of them."));
        }
    }
    volumes.sort_by_cached_key(|volume| PathBuf::from(&volume.mountpoint));
    Ok(volumes)
}
