//! The certificate authorities that the host adds to the image's own.
//!
//! They go into the system's bundle, since some programs read no other and `sudo` drops variables.
//! An image with no bundle gets the public authorities too, since programs are told to read that file and no other.
//! A boot with no extra authorities removes them all again, which keeps them out of committed images.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use protocol::control::{ALL_AUTHORITIES, EXTRA_AUTHORITIES};

use crate::text_file;

/// Where Debian, Red Hat, SUSE and Alpine keep their bundles.
const BUNDLES: [&str; 4] =
    [ALL_AUTHORITIES, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];

/// What Red Hat's `update-ca-trust` reads.
const RED_HAT_ANCHOR: &str = "/etc/pki/ca-trust/source/anchors/microagent.crt";

/// Marker lines around the public authorities, so that the init of another release, whose list differs, can
/// remove them.
const PUBLIC_START: &str = "# Mozilla's authorities, added by microagent\n";
const PUBLIC_END: &str = "# End of Mozilla's authorities\n";

static PUBLIC_AUTHORITIES: LazyLock<String> = LazyLock::new(public_authorities);

/// Does ahead of time, for a guest that is about to be saved, the slow part of adopting any authority.
pub fn prepare() {
    if !BUNDLES.iter().any(|path| Path::new(path).exists()) {
        LazyLock::force(&PUBLIC_AUTHORITIES);
    }
}

pub fn adopt(authorities: &str) {
    let previous = text_file::read(EXTRA_AUTHORITIES).unwrap_or_default();
    if previous.is_empty() && authorities.is_empty() {
        return;
    }
    for file in [ALL_AUTHORITIES, EXTRA_AUTHORITIES] {
        if let Some(parent) = Path::new(file).parent() {
            let _ = fs::create_dir_all(parent);
        }
    }

    let found =
        BUNDLES.iter().find_map(|path| fs::canonicalize(path).ok()?.into_os_string().into_string().ok());
    let bundle = found.as_deref().unwrap_or(ALL_AUTHORITIES);
    if let Ok(text) = text_file::read(bundle) {
        write_or_remove(bundle, &replace_authorities(text, &previous, authorities));
    }
    if let Some(bundle) = &found {
        let _ = symlink(bundle, ALL_AUTHORITIES);
    }

    write_or_remove(RED_HAT_ANCHOR, authorities);
    write_or_remove(EXTRA_AUTHORITIES, authorities);
}

fn write_or_remove(path: &str, text: &str) {
    if text.is_empty() { _ = fs::remove_file(path) } else { text_file::replace(path, text) }
}

fn replace_authorities(mut bundle: String, old: &str, new: &str) -> String {
    if let Some(start) = bundle.rfind(old) {
        bundle.drain(start..start + old.len());
    }
    if let Some((before, rest)) = bundle.split_once(PUBLIC_START)
        && let Some((_, after)) = rest.split_once(PUBLIC_END)
    {
        bundle = [before, after].concat();
    }

    let separator = if bundle.is_empty() || bundle.ends_with('\n') { "" } else { "\n" };
    let needs_public = !new.is_empty() && !bundle.contains("CERTIFICATE-----");
    let public = if needs_public { PUBLIC_AUTHORITIES.as_str() } else { "" };
    [&bundle, separator, public, new].concat()
}

fn public_authorities() -> String {
    let mut pem = String::from(PUBLIC_START);
    for certificate in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
        pem += "-----BEGIN CERTIFICATE-----\n";
        for line in certificate.chunks(48) {
            BASE64_STANDARD.encode_string(line, &mut pem);
            pem.push('\n');
        }
        pem += "-----END CERTIFICATE-----\n";
    }
    pem + PUBLIC_END
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_images_own_authorities_are_always_kept() {
        let own = "-----BEGIN CERTIFICATE-----";
        assert_eq!(replace_authorities(own.into(), "", "ours\n"), format!("{own}\nours\n"));
        assert_eq!(replace_authorities("same\nsame\nlater\n".into(), "same\n", ""), "same\nlater\n");
    }

    #[test]
    fn the_public_authorities_come_and_go_with_ours() {
        let first = replace_authorities(String::new(), "", "ours\n");
        assert!(first.matches("BEGIN CERTIFICATE").count() > 100 && first.ends_with("\nours\n"));
        assert_eq!(replace_authorities(first.clone(), "ours\n", "ours\n"), first);
        assert_eq!(replace_authorities("ours\n".into(), "ours\n", "ours\n"), first);
        assert_eq!(replace_authorities(first + "the user's\n", "ours\n", ""), "the user's\n");
    }
}
