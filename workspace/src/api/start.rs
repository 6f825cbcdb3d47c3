//! Starting a workspace that exists.

use super::status::Status;
use super::workspace::Workspace;
use crate::launch::RunningVm;
use crate::spec::Start;
use crate::{Error, ErrorKind, Result};

impl Workspace {
    /// Boots the workspace, and returns once it can run commands. It keeps running after this process has ended.
    ///
    /// One that is suspended is woken. It must not be live, and its kernel and root filesystem must have the hashes recorded for them.
    pub fn start(&self, start: &Start) -> Result<Status> {
        self.launch(start)?;
        self.status()
    }

    /// Halts the workspace if it is live, and starts it again.
    pub fn restart(&self) -> Result<Status> {
        let folder = self.folder()?;
        folder.quarantine().check_allows("restart")?;
        if folder.ends_with_its_vm() {
            let message =
                format!("cannot restart {}, because it is a run that ends with its command", self.name);
            return Err(Error::new(ErrorKind::Conflict, message, "Run it again."));
        }
        self.halt()?;
        self.start(&Start::default())
    }

    pub(crate) fn launch(&self, start: &Start) -> Result<RunningVm> {
        let folder = self.folder()?;
        self.context.start(&folder, folder.locks().own("start")?, &self.caller, start)
    }
}
