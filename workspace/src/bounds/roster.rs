//! Which workspaces are callers'. The rest are the operator's, and a bounded host does not see them.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;

use base::LockedFolder;

use crate::error::Cannot;
use crate::state::Folder;
use crate::{Error, ErrorKind, Host, Result};

const MARK: &str = "served";

impl Folder {
    /// Whether a caller who is not trusted made it.
    pub fn is_served(&self) -> bool {
        self.path().join(MARK).exists()
    }
}

impl Host {
    /// Marks a new folder as a caller's, if there is room for one more.
    pub(crate) fn enrol(&self, folder: &Folder) -> Result<()> {
        let Some(fence) = &self.fence else { return Ok(()) };
        let census = fence.max_workspaces.map(|_| self.count_served()).transpose();
        let census = census.cannot("count the workspaces")?;
        if let Some(((_, count), limit)) = census.as_ref().zip(fence.max_workspaces)
            && *count >= limit
        {
            let message = format!("this server allows {limit} workspaces, and has {count}");
            let remedy = "Delete one, or ask the server's operator to raise --max-workspaces.";
            return Err(Error::new(ErrorKind::ResourceExhausted, message, remedy));
        }
        File::create(folder.path().join(MARK)).map(drop).cannot("mark the workspace")
    }

    /// The count holds for as long as the file is open.
    fn count_served(&self) -> io::Result<(File, u64)> {
        let (door, mut names) = (File::open(self.runs_dir())?, HashSet::new());
        door.lock()?;
        LockedFolder::collect_abandoned(&self.runs_dir());
        // In this order, one that is moved into place meanwhile is seen at least once.
        for parent in [self.runs_dir(), self.kept_dir()] {
            let entries = fs::read_dir(parent).into_iter().flatten().flatten();
            let served = entries.filter(|entry| Folder::at(entry.path()).is_served());
            names.extend(
                served.map(|entry| entry.file_name()).filter(|name| name.as_encoded_bytes()[0] != b'.'),
            );
        }
        Ok((door, names.len() as u64))
    }

    pub(crate) fn sees(&self, folder: &Folder) -> bool {
        self.fence.is_none() || folder.is_served()
    }

    /// The folder of a workspace that this host may act on.
    pub(crate) fn find(&self, name: &str) -> Result<Folder> {
        let folder = self.locate(name)?;
        match &self.fence {
            Some(_) if !folder.is_served() => Err(folder.absent()),
            Some(fence) => match fence.check_definition(&folder.definition()?) {
                Ok(()) => Ok(folder),
                Err(error) => Err(error.about(format_args!("{name} was made under wider limits"))),
            },
            None => Ok(folder),
        }
    }
}
