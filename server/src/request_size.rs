//! Limits on the JSON of one request.

use microagent::{Error, ErrorKind, Result};

/// The maximum size of a request, in bytes.
pub const MAX_REQUEST_LEN: usize = 16 << 20;

/// The maximum number of values in a request's lists and objects. A parsed value takes about 70 bytes, and its
/// text as few as 2.
const MAX_VALUES: usize = 100_000;

pub fn too_large() -> Error {
    let message = format!("the request is over {} MiB", MAX_REQUEST_LEN >> 20);
    Error::new(ErrorKind::Permanent, message, "Send a large file with cp, or over HTTP with PUT …/files.")
}

/// Refuses JSON that has too many values, without parsing it. A comma or a closing bracket follows each value.
pub fn check_value_count(json: &[u8]) -> Result<()> {
    let mut bytes = json.iter();
    let mut in_string = false;
    let mut values = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' if in_string => _ = bytes.next(),
            b',' | b']' | b'}' if !in_string => values += 1,
            _ => {}
        }
        if values > MAX_VALUES {
            let message = format!("the request's lists and objects have over {MAX_VALUES} items");
            return Err(Error::new(ErrorKind::Permanent, message, "Give fewer, or put them in a file."));
        }
    }
    Ok(())
}
