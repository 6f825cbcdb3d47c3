//! The handle on a workspace. Its verbs are in the files beside this one.

use std::sync::Arc;

use super::host::Host;
use crate::Result;
use crate::config::{Backend, Caller, Identity, checked_name};
use crate::launch::Context;
use crate::state::{Definition, Event, State, WorkspaceDir};
use crate::vm::ControlClient;

/// A handle on a workspace, by its name. It holds nothing: any number of handles, in any number of
/// processes, can act on one workspace, and dropping them leaves it as it is.
#[derive(Clone)]
pub struct Workspace {
    pub(crate) context: Context,
    pub(crate) name: String,
    pub(crate) caller: Caller,
}

impl Host {
    /// The workspace called `name`. If there is none, its methods say so.
    pub fn workspace(&self, name: &str) -> Result<Workspace> {
        Ok(Workspace {
            context: self.context.clone(),
            name: checked_name("the name", name)?,
            caller: Caller::default(),
        })
    }
}

impl Workspace {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The same workspace, with `caller` on the events that this handle causes.
    pub fn caller(self, caller: Caller) -> Self {
        Self { caller, ..self }
    }

    /// Another workspace of the same host, for the same caller.
    pub(crate) fn sibling(&self, name: &str) -> Result<Self> {
        Ok(Self { name: checked_name("the name", name)?, ..self.clone() })
    }

    pub(crate) fn folder(&self) -> Result<WorkspaceDir> {
        self.context.find(&self.name)
    }

    pub(crate) fn identify(&self, definition: &Definition, backend: Backend) -> Result<Identity> {
        self.caller.identify(&self.name, &definition.creator, backend)
    }

    pub(crate) fn event(&self, remote: &ControlClient, state: State, what: &str) -> Result<Event> {
        let identity =
            self.identify(&remote.folder.definition()?, remote.folder.record()?.event.identity.backend)?;
        Ok(Event::new(&identity, state, &self.caller.detail(what)))
    }

    pub(crate) fn note_event(&self, remote: &ControlClient, what: &str) -> Result<()> {
        remote.folder.log_event(&self.event(remote, remote.folder.record()?.state(), what)?)
    }

    pub(crate) fn remote(&self, verb: &'static str) -> Result<Arc<ControlClient>> {
        Ok(Arc::new(ControlClient { folder: self.folder()?, verb }))
    }
}
