//! The handle on a workspace. Its operations are in the other files of this folder.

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
    /// A handle on the workspace called `name`. If there is none, the handle's methods fail with `NotFound`.
    pub fn workspace(&self, name: &str) -> Result<Workspace> {
        Ok(Workspace {
            context: self.context.clone(),
            name: checked_name("the name", name)?,
            caller: Caller::default(),
        })
    }
}

impl Workspace {
    /// The workspace's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns this handle with `caller` recorded on the events that it causes.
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

    /// A new event of this workspace, attributed to this handle's caller.
    pub(crate) fn event(&self, control: &ControlClient, state: State, what: &str) -> Result<Event> {
        let definition = control.folder.definition()?;
        let backend = control.folder.record()?.event.identity.backend;
        let identity = self.identify(&definition, backend)?;
        Ok(Event::new(&identity, state, &self.caller.detail(what)))
    }

    /// Logs an event that does not change the workspace's state.
    pub(crate) fn record_event(&self, control: &ControlClient, what: &str) -> Result<()> {
        let state = control.folder.record()?.state();
        control.folder.log_event(&self.event(control, state, what)?)
    }

    /// A client for the workspace's supervisor. `verb` names the operation in error messages.
    pub(crate) fn control_client(&self, verb: &'static str) -> Result<Arc<ControlClient>> {
        Ok(Arc::new(ControlClient::new(self.folder()?, verb)))
    }
}
