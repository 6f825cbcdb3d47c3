//! Limits on what is copied out of a guest.

use protocol::tree::Rules;

use super::context::Context;
use crate::state::{Definition, WorkspaceDir};

/// Hard links and sparse files make a copy larger than the disk that it came from.
const INFLATION: u64 = 4;

impl Context {
    /// The most bytes that are taken from a guest in one copy: a few times what it could hold.
    pub fn copy_limit(&self, folder: &WorkspaceDir, definition: &Definition) -> u64 {
        let volumes = definition
            .volumes
            .iter()
            .enumerate()
            .flat_map(|(index, volume)| [folder.bundle(index), volume.source.clone()]);
        let root =
            folder.disks().list(definition).map_or(folder.disk(), |disks| folder.path().join(disks[0].top()));
        let disks = [self.base_path(definition), root].into_iter().chain(volumes);
        let disk_bytes = disks.filter_map(|path| path.metadata().ok()).map(|disk| disk.len()).sum::<u64>();
        let memory_bytes = u64::from(definition.resources.memory_mib) << 20;
        INFLATION * (disk_bytes + memory_bytes)
    }

    /// The rules for a copy to the host. A server's callers get no symlinks, which could redirect a checked path.
    pub fn copy_rules(&self, folder: &WorkspaceDir, definition: &Definition) -> Rules {
        let rules = Rules::on_host(self.copy_limit(folder, definition));
        self.policy.restrict_copy_rules(rules.skipping_links(folder.is_caller_owned()))
    }
}
