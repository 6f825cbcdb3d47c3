//! Copying a workspace that is not live.

use crate::error::Cannot;
use crate::process::open_quiet_disk;
use crate::state::{Base, Folder, Journal, Record, copy_sparse, link};
use crate::{Event, Result, State, Workspace};

impl Workspace {
    /// Makes a workspace called `name`, with the same settings and copies of this one's own disks. It
    /// is `Prepared`, with no history. A disk that was attached from the host is shared, not copied.
    pub fn clone_as(&self, name: &str) -> Result<Workspace> {
        let (clone, source) = (self.host.workspace(name)?.caller(self.caller.clone()), self.folder()?);
        source.check_not_quarantined("clone")?;
        let _owner = source.own("clone")?;
        let (Journal { record, .. }, mut definition) = (Journal::open(&source)?, source.definition()?);
        definition.connectivity.rules = source.rules(&definition.connectivity.rules)?;
        let definition = self.host.bound(definition)?;
        let identity = clone.identify(&definition, record.event.identity.backend)?;
        let _image = match &definition.base {
            Base::Image { .. } => Some(open_quiet_disk(&self.host.base_path(&definition))?),
            Base::File(_) => None,
        };

        let scratch = self.host.claim(name)?;
        let target = Folder::at(scratch.path());
        let disks = source.disks(&definition)?;
        for stack in &disks {
            let (from, to) = (source.path().join(stack.top()), target.path().join(stack.top()));
            copy_sparse(&open_quiet_disk(&from)?, &to).cannot(format_args!("copy {}", from.display()))?;
            link(stack.names().filter(|name| *name != stack.top()), source.path(), target.path())?;
        }
        target.write_disks(&disks)?;
        crate::folders::share_baselines(&definition, source.path(), target.path())?;
        for volume in definition.volumes.iter().filter(|volume| volume.is_written_disk()) {
            let notice =
                format!("{name} shares the writable disk {} with {}", volume.source.display(), self.name);
            self.host.progress.notice(&base::text::printable(&notice));
        }
        target.write_definition(&definition)?;
        let event = Event::new(
            &identity,
            State::Prepared,
            &self.caller.detail(&format!("cloned from {}", self.name)),
        );
        self.host.keep(scratch, Record { event, ended_on_request: false, resumes: false, ..record })?;
        self.host.workspace(name)
    }
}
