//! A workspace's disks from before a rollback to a snapshot, which are kept until its guest is running.
//!
//! [`Record::is_rolling_back`] is set from before the disks are replaced until the write that records `Running`.
//! An owner that finds it set puts the earlier disks back, so a start that fails or is killed loses nothing.

use std::fs::{self, File};

use super::baselines::share_baselines;
use super::{Definition, Record, WorkspaceDir};
use crate::Result;
use crate::error::Cannot;

impl WorkspaceDir {
    /// The `undo/` folder, which holds links to the earlier disks, baselines and record.
    fn undo(&self) -> Self {
        Self::at(self.path().join("undo"))
    }

    /// Links the current disks into `undo/`, and then sets [`Record::is_rolling_back`].
    pub fn begin_rollback(&self, definition: &Definition, record: &mut Record) -> Result<()> {
        let undo = self.undo();
        self.remove_undo_dir();
        fs::create_dir(undo.path()).cannot(format_args!("create {}", undo.path().display()))?;
        self.disks().set_aside(&self.disks().list(definition)?, undo.path())?;
        share_baselines(definition, self.path(), undo.path())?;
        undo.write_record(record)?;
        File::open(self.path()).and_then(|folder| folder.sync_all()).cannot("sync a disk")?;

        record.is_rolling_back = true;
        self.write_record(record)
    }

    /// Restores the earlier disks, and returns their record, with the last event of `interrupted`.
    pub(crate) fn undo_rollback(&self, interrupted: Record) -> Result<Record> {
        let undo = self.undo();
        let definition = self.definition()?;
        let Record { event, boot, ended_on_request, .. } = interrupted;
        let record = Record { event, boot, ended_on_request, ..undo.record()? };

        self.disks().restore(&undo.disks().list(&definition)?, undo.path())?;
        share_baselines(&definition, undo.path(), self.path())?;
        self.write_record(&record)?;
        self.remove_undo_dir();
        Ok(record)
    }

    /// Removes `undo/`. Call it only when the stored record does not have `is_rolling_back` set.
    pub fn remove_undo_dir(&self) {
        let _ = fs::remove_dir_all(self.undo().path());
    }
}
