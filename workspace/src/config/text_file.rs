//! Reads text files that users write.

use std::io::Read;
use std::path::Path;

use crate::error::Cannot;
use crate::{Error, Result};

/// Reads a text file of at most `max_kib`. It honours a byte order mark, and converts line endings to `\n`.
pub fn read_text(what: &str, path: &Path, max_kib: u64) -> Result<String> {
    let shown = path.display();
    let mut bytes = Vec::new();
    let len = std::fs::File::open(path)
        .and_then(|file| file.take((max_kib << 10) + 1).read_to_end(&mut bytes))
        .cannot(format_args!("read {what} {shown}"))?;
    if len as u64 > max_kib << 10 {
        return Err(Error::invalid(
            format!("{what} {shown} is over {max_kib} KiB"),
            "Check that it is the right file.",
        ));
    }

    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        _ => Err(Error::invalid(format!("{what} {shown} is not UTF-8 text"), "Save it as UTF-8.")),
    }
}
