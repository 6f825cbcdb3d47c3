//! A workspace's name, which is also a folder's, and its host name.

use crate::error::Cannot;
use crate::{Error, Result, Spec};

fn checked(flag: &str, name: &str) -> Result<String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if name.len() <= 63 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed)
    {
        return Ok(name.to_owned());
    }
    let remedy = "Use 1 to 63 letters, digits, dots, underscores and hyphens, with a letter or digit first.";
    Err(Error::invalid(format!("{flag} {name:?} is not a valid name"), remedy))
}

impl Spec {
    /// The workspace's name, made up if it has none, and its host name.
    pub(crate) fn names(&self) -> Result<(String, String)> {
        let name = match &self.name {
            Some(name) => checked("--name", name)?,
            None => format!("run-{:012x}", getrandom::u64().cannot("make up a name")? >> 16),
        };
        let hostname = checked("--hostname", self.hostname.as_ref().unwrap_or(&name))?;
        Ok((name, hostname))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_never_a_path_or_a_flag() {
        assert!(["a", "0.b_C-d", &"n".repeat(63)].iter().all(|name| checked("", name).is_ok()));
        assert!(
            ["", "..", "a/b", "-a", "a b", "é", &"n".repeat(64)]
                .iter()
                .all(|name| checked("", name).is_err())
        );
    }
}
