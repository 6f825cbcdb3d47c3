//! Rotating a running workspace's secrets.

use super::workspace::Workspace;
use crate::config::StoredSecret;
use crate::vm::{Request, SecretValues};
use crate::{Error, ErrorKind, Result};

impl Workspace {
    /// Reads the secrets with these names from their sources again, or all of them if `names` is empty, and returns
    /// their names. Requests that follow carry the new values, under the same placeholders, and a delivered
    /// secret's file is replaced. If any source cannot be read, nothing changes.
    pub fn refresh_secrets(&self, names: &[String]) -> Result<Vec<String>> {
        let mut secrets = self.folder()?.definition()?.connectivity.secrets;
        let unknown = names.iter().find(|name| secrets.iter().all(|secret| secret.name != **name));
        if unknown.is_some() || secrets.is_empty() {
            // A value may have been typed in place of a name, so it is not repeated.
            let message =
                format!("{} has no {}secret", self.name, if unknown.is_some() { "such " } else { "" });
            let remedy =
                format!("`microagent status {}` shows its secrets. They are given at `create`.", self.name);
            return Err(Error::new(ErrorKind::NotFound, message, remedy));
        }
        secrets.retain(|secret| names.is_empty() || names.contains(&secret.name));
        self.caller.check()?;

        let read = |secret: &StoredSecret| Ok((secret.name.clone(), secret.read_for_use()?));
        let values = secrets.iter().map(read).collect::<Result<SecretValues>>()?;
        let control = self.running_guest("refresh the secrets of")?;
        control.require_own_release()?;
        control.command::<()>(&Request::ReplaceSecrets(values))?;

        let names: Vec<_> = secrets.into_iter().map(|secret| secret.name).collect();
        self.record_event(&control, &format!("its secrets were read again: {}", names.join(", ")))?;
        Ok(names)
    }
}
