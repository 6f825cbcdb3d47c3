//! Reads and replaces the image's configuration files, which may be missing, huge or not regular files.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;

const MAX_LEN: u64 = 16 << 20;

/// The text of the file at `path`, or an empty string if it is missing. It never blocks on a pipe or reads
/// an endless device.
pub fn read(path: &str) -> io::Result<String> {
    let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => {
            return Ok(String::new());
        }
        file => file?,
    };
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_LEN {
        return Err(io::Error::other("it is not a regular file of at most 16 MiB"));
    }
    let mut bytes = Vec::new();
    file.take(MAX_LEN).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Never writes through a link, or into a pipe, that the image left at `path`. On a full disk the file
/// stays as it was, and the guest still boots.
pub fn replace(path: &str, text: &str) {
    if read(path).is_ok_and(|current| current == text) {
        return;
    }
    let temporary = format!("{path}.microagent");
    let _ = fs::remove_file(&temporary);
    let written = File::create_new(&temporary).and_then(|mut file| file.write_all(text.as_bytes()));
    if written.and_then(|()| fs::rename(&temporary, path)).is_err() {
        let _ = fs::remove_file(&temporary);
    }
}

/// The lines that are neither blank nor comments.
pub fn records(text: &str) -> impl Iterator<Item = &str> {
    text.trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
}
