//! Validation of names, which also serve as folder names and host names, and of guest paths.

use std::path::{Component, Path};

use crate::{Error, Result};

/// Validates a name. `field` is what the error message calls it.
pub fn checked_name(field: &str, name: &str) -> Result<String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if name.len() <= 63 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed)
    {
        return Ok(name.to_owned());
    }
    let remedy = "Use 1 to 63 letters, digits, dots, underscores and hyphens, with a letter or digit first.";
    Err(Error::invalid(format!("{field} \"{name:.100}\" is not a valid name"), remedy))
}

pub fn guest_path<P: AsRef<Path> + ToOwned + ?Sized>(field: &str, path: &P) -> Result<P::Owned> {
    let parts = path.as_ref();
    let bytes = parts.as_os_str().as_encoded_bytes();
    if parts.is_absolute()
        && !parts.components().any(|part| part == Component::ParentDir)
        && !bytes.contains(&0)
        && bytes.len() < 4096
    {
        return Ok(path.to_owned());
    }
    let message = format!("{field} \"{:.200}\" is not a guest path", parts.to_string_lossy());
    Err(Error::invalid(message, "Give an absolute path, of under 4,096 bytes, with no `..` in it."))
}

/// Whether a guest path is in one of the kernel's virtual filesystems.
pub fn is_reserved(path: &Path) -> bool {
    ["/dev", "/proc", "/sys"].iter().any(|reserved| path.starts_with(reserved))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_never_a_path_or_a_flag() {
        assert!(["a", "0.b_C-d", &"n".repeat(63)].iter().all(|name| checked_name("", name).is_ok()));
        assert!(
            ["", "..", "a/b", "-a", "a b", "é", &"n".repeat(64)]
                .iter()
                .all(|name| checked_name("", name).is_err())
        );
        assert!(
            checked_name("", &"n".repeat(9000)).unwrap_err().to_string().ends_with("is not a valid name")
        );
    }
}
