//! The certificate authorities that the host adds to the image's own.
//!
//! They go into the system's bundle, since some programs read no other and `sudo` drops variables.
//! A boot with none takes them out again, which keeps them out of committed images.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use protocol::control::{ALL_AUTHORITIES, EXTRA_AUTHORITIES};

use crate::text_file;

/// Where Debian, Red Hat, SUSE and Alpine keep their bundles.
const BUNDLES: [&str; 4] =
    [ALL_AUTHORITIES, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];

/// What Red Hat's `update-ca-trust` reads.
const OTHER_ANCHOR: &str = "/etc/pki/ca-trust/source/anchors/microagent.crt";

pub fn adopt(authorities: &str) {
    let last = text_file::read(EXTRA_AUTHORITIES).unwrap_or_default();
    if last == authorities {
        return;
    }
    for file in [ALL_AUTHORITIES, EXTRA_AUTHORITIES] {
        let _ = Path::new(file).parent().map(fs::create_dir_all);
    }
    let found =
        BUNDLES.iter().find_map(|path| fs::canonicalize(path).ok()?.into_os_string().into_string().ok());
    let bundle = found.as_deref().unwrap_or(ALL_AUTHORITIES);
    let _ = text_file::read(bundle).map(|text| keep(bundle, &swapped(text, &last, authorities)));
    let _ = found.as_ref().map(|bundle| symlink(bundle, ALL_AUTHORITIES));
    keep(OTHER_ANCHOR, authorities);
    keep(EXTRA_AUTHORITIES, authorities);
}

fn keep(path: &str, text: &str) {
    if text.is_empty() { _ = fs::remove_file(path) } else { text_file::replace(path, text) }
}

fn swapped(mut bundle: String, old: &str, new: &str) -> String {
    if let Some(start) = bundle.rfind(old) {
        bundle.drain(start..start + old.len());
    }
    let gap = if bundle.is_empty() || bundle.ends_with('\n') { "" } else { "\n" };
    bundle + gap + new
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_images_own_authorities_are_always_kept() {
        assert_eq!(swapped("image".into(), "", "ours\n"), "image\nours\n");
        assert_eq!(swapped("same\nsame\nlater\n".into(), "same\n", ""), "same\nlater\n");
    }
}
