//! Makes containers trust the guest's extra authorities, so that they can use its secrets' placeholders.
//!
//! The guest's bundles are mounted under `/dev`, which leaves nothing in a container's layers, and variables point
//! to them. A container's own bundle is not covered, since its package manager must be able to replace that.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use protocol::control::{ALL_AUTHORITIES, EXTRA_AUTHORITIES, TRUST_VARIABLES};

use crate::text_file;

/// Each bundle's path in the guest, and in a container.
pub const BUNDLES: [(&str, &str); 2] =
    [(ALL_AUTHORITIES, "/dev/microagent/all.pem"), (EXTRA_AUTHORITIES, "/dev/microagent/extra.pem")];

/// Docker has no setting for all containers, so init stands in for its runtime. This folder is first on `PATH`.
pub const RUNC_LINK: &str = "/usr/local/sbin/runc";
const INIT: &str = "/proc/1/exe";

const PODMAN_SETTINGS: &str = "/etc/containers/containers.conf.d/00-microagent.conf";

/// Each as `NAME=VALUE`.
pub fn variables() -> impl Iterator<Item = String> {
    TRUST_VARIABLES.into_iter().filter_map(|(name, path)| {
        let (_, in_container) = BUNDLES.into_iter().find(|(in_guest, _)| *in_guest == path)?;
        Some(format!("{name}={in_container}"))
    })
}

pub fn set_for_docker(has_authorities: bool) {
    if has_authorities {
        create_parent(RUNC_LINK);
        let _ = symlink(INIT, RUNC_LINK);
    } else if fs::read_link(RUNC_LINK).is_ok_and(|target| target == Path::new(INIT)) {
        let _ = fs::remove_file(RUNC_LINK);
    }
}

/// See containers.conf(5).
pub fn set_for_podman(has_authorities: bool) {
    if !has_authorities {
        let _ = fs::remove_file(PODMAN_SETTINGS);
        return;
    }
    let env: Vec<_> = variables().collect();
    let volumes = BUNDLES.map(|(in_guest, in_container)| format!("{in_guest}:{in_container}:ro"));
    create_parent(PODMAN_SETTINGS);
    text_file::replace(PODMAN_SETTINGS, &format!("[containers]\nenv = {env:?}\nvolumes = {volumes:?}\n"));
}

fn create_parent(path: &str) {
    if let Some(parent) = Path::new(path).parent() {
        let _ = fs::create_dir_all(parent);
    }
}
