//! Records that a server keeps with a workspace. They are deleted with it, and no copy of it has them.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::workspace::Workspace;
use crate::Result;

impl Workspace {
    /// The record of the server called `owner`, if it has one here.
    #[doc(hidden)]
    pub fn note<T: DeserializeOwned>(&self, owner: &'static str) -> Result<Option<T>> {
        self.folder()?.read(&format!("{owner}.json"))
    }

    /// Replaces that record durably.
    #[doc(hidden)]
    pub fn write_note(&self, owner: &'static str, note: &impl Serialize) -> Result<()> {
        self.folder()?.write(&format!("{owner}.json"), note)
    }
}
