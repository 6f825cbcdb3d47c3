//! The file that holds the HTTP server's bearer token.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use microagent::{Error, Progress, Result};

use crate::invalid;

const LEN: std::ops::RangeInclusive<usize> = 16..=1024;

/// A new token starts with `prefix`.
pub fn read_or_make_token(path: &Path, prefix: &str, log: &dyn Progress) -> Result<String> {
    let shown = path.display();
    if path.symlink_metadata().is_err() {
        make(path, prefix)
            .map_err(|error| Error::io(format_args!("cannot write the token to {shown}"), &error))?;
    }

    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| (&file).take(8 << 10).read_to_end(&mut bytes).and(file.metadata()));
    let metadata =
        read.map_err(|error| Error::io(format_args!("cannot read the token in {shown}"), &error))?;
    if metadata.is_file() && metadata.mode() & 0o077 != 0 {
        log.notice(&format!("other users can read the token in {shown}; run `chmod 600` on it"));
    }

    match encoding_rs::UTF_8.decode(&bytes).0.trim() {
        token if LEN.contains(&token.len()) && token.chars().all(|c| c.is_ascii_graphic()) => {
            Ok(token.into())
        }
        _ => Err(invalid(
            format!(
                "{shown} is not one line of {} to {} ASCII characters with no spaces",
                LEN.start(),
                LEN.end()
            ),
            "Put only the token in it, or delete it to have one made.",
        )),
    }
}

/// Creates the token file atomically, readable only by its owner. If two servers race, both use the first token.
fn make(path: &Path, prefix: &str) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name("."))?;
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)?;
    writeln!(file, "{prefix}{}", hex::encode(secret))?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}
