//! A workspace that outlasts its commands, and the verbs that apply to it.

mod agent;
mod artifacts;
mod boot;
mod changes;
mod clone;
mod commands;
mod commit;
mod contents;
mod create;
mod draft;
mod egress;
mod end;
mod files;
mod fork;
mod heir;
mod history;
mod list;
mod maintenance;
mod network;
mod pause;
mod provision;
mod rollback;
mod snapshots;
mod start;
mod stats;
mod status;
mod supervise;
mod tenancy;
mod unsynced;
mod verification;
mod wiring;

use std::sync::Arc;

pub(crate) use self::agent::{Agent, TIMEOUT, in_guest};
pub use self::artifacts::{Artifact, Artifacts, Collected};
pub(crate) use self::boot::{Boot, Purpose};
pub use self::changes::SyncOptions;
pub(crate) use self::commands::DenialWatch;
pub use self::contents::{FileEntry, Files};
pub use self::create::DryRun;
pub(crate) use self::draft::Draft;
pub use self::egress::{Action, Decision};
pub use self::files::Copied;
pub use self::fork::Forked;
pub use self::list::{Filter, Listing};
pub use self::network::{Mediation, Network, PortForward, SecretInfo, VsockListener};
pub use self::snapshots::{NewSnapshot, Snapshot};
pub(crate) use self::start::Resumption;
pub use self::start::Start;
pub use self::stats::{GuestUsage, Stats};
pub use self::status::{Readiness, Ready, Status};
pub use self::supervise::Supervision;
pub(crate) use self::tenancy::Tenancy;
pub use self::verification::{Divergence, Measured, Verification};
use crate::process::Remote;
use crate::spec::checked_name;
use crate::state::{Definition, Folder};
use crate::{Backend, Caller, Event, Host, Identity, Result, State};

/// A handle on a workspace, by its name. It holds nothing: any number of handles, in any number of
/// processes, can act on one workspace, and dropping them leaves it as it is.
#[derive(Clone)]
pub struct Workspace {
    host: Host,
    name: String,
    caller: Caller,
}

impl Host {
    /// The workspace called `name`. If there is none, its methods say so.
    pub fn workspace(&self, name: &str) -> Result<Workspace> {
        Ok(Workspace { host: self.clone(), name: checked_name("the name", name)?, caller: Caller::default() })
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

    fn folder(&self) -> Result<Folder> {
        self.host.find(&self.name)
    }

    fn identify(&self, definition: &Definition, backend: Backend) -> Result<Identity> {
        self.caller.identify(&self.name, &definition.creator, backend)
    }

    fn event(&self, remote: &Remote, state: State, what: &str) -> Result<Event> {
        let identity =
            self.identify(&remote.folder.definition()?, remote.folder.record()?.event.identity.backend)?;
        Ok(Event::new(&identity, state, &self.caller.detail(what)))
    }

    fn note_event(&self, remote: &Remote, what: &str) -> Result<()> {
        remote.folder.log_event(&self.event(remote, remote.folder.record()?.state(), what)?)
    }

    pub(crate) fn remote(&self, verb: &'static str) -> Result<Arc<Remote>> {
        Ok(Arc::new(Remote { folder: self.folder()?, verb }))
    }
}
