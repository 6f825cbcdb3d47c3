//! Copying a workspace that is not live.

use super::workspace::Workspace;
use crate::Result;
use crate::config::Caller;
use crate::error::Cannot;
use crate::state::{Base, Event, Journal, Record, State, WorkspaceDir, copy_sparse, link, share_baselines};
use crate::vm::open_idle_disk;

impl Workspace {
    /// Makes a workspace called `name`, with the same settings and copies of this one's own disks. It
    /// is `Prepared`, with no history. A disk that was attached from the host is shared, not copied.
    pub fn clone_as(&self, name: &str) -> Result<Workspace> {
        let clone = self.sibling(name)?;
        let source = self.folder()?;
        source.quarantine().check_allows("clone")?;
        let _owner = source.locks().own("clone")?;
        let Journal { record, .. } = Journal::open(&source)?;
        let mut definition = source.definition()?;
        definition.connectivity.rules = source.rules(&definition.connectivity.rules)?;
        definition.connectivity.forwards = source.requested_ports(&definition)?;
        definition.removes_itself = false;
        let definition = self.context.policy.restrict_definition(definition)?;
        let identity = clone.identify(&definition, record.event.identity.backend)?;
        let _image = match &definition.base {
            Base::Image { .. } => Some(open_idle_disk(&self.context.base_path(&definition))?),
            Base::File(_) => None,
        };

        let scratch = self.context.claim(name)?;
        let target = WorkspaceDir::at(scratch.path());
        let disks = source.disks().list(&definition)?;
        for stack in &disks {
            let from = source.path().join(stack.top());
            let to = target.path().join(stack.top());
            copy_sparse(&open_idle_disk(&from)?, &to).cannot(format_args!("copy {}", from.display()))?;
            link(stack.names().filter(|name| *name != stack.top()), source.path(), target.path())?;
        }
        target.disks().write(&disks)?;
        share_baselines(&definition, source.path(), target.path())?;
        for volume in definition.volumes.iter().filter(|volume| volume.is_writable_disk()) {
            let notice =
                format!("{name} shares the writable disk {} with {}", volume.source.display(), self.name);
            self.context.progress.notice(&base::text::printable(&notice));
        }

        target.write_definition(&definition)?;
        let event = Event::new(
            &identity,
            State::Prepared,
            &self.caller.detail(&format!("cloned from {}", self.name)),
        );
        self.context.keep(
            scratch,
            Record { event, ended_on_request: false, resumes: false, suspension: None, ..record },
        )?;
        Ok(clone.caller(Caller::default()))
    }
}
