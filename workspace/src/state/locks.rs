//! Who may change a workspace, and whether it is alive.
//!
//! Its **owner** holds `flock` on its folder, and alone writes its state and disks. The owner is either a
//! command in progress or the supervisor, which is handed the lock so that it is never released in between.
//!
//! The **supervisor** also holds a POSIX record lock. `F_GETLK` tests that without taking it, and returns
//! the holder's PID, so no stored PID is ever trusted.
//!
//! Each **user** of its guest holds a shared `flock`. A supervisor takes that lock to suspend the guest, so an idle
//! workspace is never suspended under a caller, and one who comes meanwhile waits and then wakes it.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::process::{Flock, FlockType, Pid, fcntl_getlk};

use super::transitions::State;
use super::{Journal, Record, WorkspaceDir};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

const SUPERVISOR_LOCK: &str = "supervisor.lock";
const IN_USE_LOCK: &str = "in-use.lock";

/// How long to wait for another command, such as a copy, to unlock a stopped workspace, or for a killed
/// supervisor to exit.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// Locks `file`. Returns `false` if another holder keeps it for all of `timeout`.
pub fn lock_within(file: &File, shared: bool, timeout: Duration) -> io::Result<bool> {
    let started = Instant::now();
    loop {
        let attempt = if shared { file.try_lock_shared() } else { file.try_lock() };
        match attempt {
            Ok(()) => return Ok(true),
            Err(TryLockError::WouldBlock) if started.elapsed() < timeout => {
                std::thread::sleep(RETRY_INTERVAL)
            }
            Err(TryLockError::WouldBlock) => return Ok(false),
            Err(error) => return Err(error.into()),
        }
    }
}

/// The locks on a workspace.
pub struct Locks<'a>(pub(super) &'a WorkspaceDir);

impl WorkspaceDir {
    pub fn locks(&self) -> Locks<'_> {
        Locks(self)
    }

    /// Returns the record, corrected if the supervisor has died, and the supervisor's PID if the workspace is
    /// live.
    pub fn observe(&self) -> Result<(Record, Option<u32>)> {
        let mut record = self.record()?;
        while record.state().is_live() {
            if let Some(pid) = self.locks().supervisor()? {
                return Ok((record, Some(pid.map_or(0, |pid| pid.as_raw_pid() as u32))));
            }

            // A supervisor writes its final state before it unlocks, so an unchanged record means that it died.
            let again = self.record()?;
            if again.event == record.event {
                let recorded = self.locks().try_own()?.and_then(|_owner| Journal::open(self).ok());
                return Ok((recorded.map_or_else(|| record.orphaned(self), |journal| journal.record), None));
            }
            record = again;
        }
        Ok((record, None))
    }

    /// The current state, corrected if the supervisor has died.
    pub fn state(&self) -> Result<State> {
        Ok(self.observe()?.0.state())
    }
}

impl Locks<'_> {
    /// Takes the owner's lock. Fails if the workspace is live. `verb` names the operation in errors.
    pub fn own(&self, verb: &str) -> Result<File> {
        let started = Instant::now();
        loop {
            if let Some(lock) = self.try_own()? {
                // A run's folder with no owner is only waiting to be collected.
                return if self.0.is_temporary() { Err(self.0.absent()) } else { Ok(lock) };
            }
            if let Ok((record, Some(_))) = self.0.observe() {
                return Err(self.0.quarantine().visible_event(&record).state.refuses(verb, self.0.name()));
            }
            if started.elapsed() > LOCK_TIMEOUT {
                let message = format!("cannot {verb} {}, because another command is using it", self.0.name());
                return Err(Error::new(ErrorKind::Conflict, message, "Wait for that command to end."));
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
    }

    fn try_own(&self) -> Result<Option<File>> {
        let attempt = || {
            let folder = File::open(self.0.path())?;
            // The last owner may have deleted it, and another may have taken its name.
            let held = lock_within(&folder, false, Duration::ZERO)?
                && folder.metadata()?.ino() == self.0.path().metadata()?.ino();
            Ok(held.then_some(folder))
        };
        match attempt() {
            Err(error) if io::Error::kind(&error) == io::ErrorKind::NotFound => Err(self.0.absent()),
            result => result.cannot(format_args!("lock {}", self.0.path().display())),
        }
    }

    /// Marks the guest as in use until the file is dropped. Without the mark, as on a full disk, a caller only risks an
    /// error if the guest is suspended at that moment.
    pub fn mark_in_use(&self) -> Option<File> {
        let lock = if self.0.is_temporary() { None } else { self.open_in_use_lock() }?;
        let _ = lock.set_modified(SystemTime::now());
        // A quarantine can stop a suspension for good, and the caller should hear of that at once.
        let is_settled = |timeout| lock_within(&lock, true, timeout).unwrap_or(true);
        let started = Instant::now();
        while !is_settled(RETRY_INTERVAL) && !self.0.quarantine().is_set() && started.elapsed() < LOCK_TIMEOUT
        {
        }
        Some(lock)
    }

    /// When the guest was last marked as in use.
    pub fn last_use(&self) -> Option<SystemTime> {
        self.0.path().join(IN_USE_LOCK).metadata().and_then(|lock| lock.modified()).ok()
    }

    /// Makes new users wait until the file is dropped. Returns `None` if there is a user now.
    pub fn exclude_users(&self) -> Option<File> {
        self.open_in_use_lock().filter(|lock| lock.try_lock().is_ok())
    }

    fn open_in_use_lock(&self) -> Option<File> {
        File::options().append(true).create(true).open(self.0.path().join(IN_USE_LOCK)).ok()
    }

    /// Marks this process as the supervisor, until it ends or closes any descriptor of the lock.
    pub fn become_supervisor(&self) -> Result<File> {
        let lock = |file: File| Ok(fcntl_lock(&file, FlockOperation::LockExclusive).map(|()| file)?);
        let file = File::options().append(true).create(true).open(self.0.path().join(SUPERVISOR_LOCK));
        file.and_then(lock).cannot(format_args!("lock {}", self.0.path().display()))
    }

    /// The live supervisor's PID: `None` if there is no supervisor, and `Some(None)` if it is in another PID
    /// namespace.
    fn supervisor(&self) -> Result<Option<Option<Pid>>> {
        let holder = match File::open(self.0.path().join(SUPERVISOR_LOCK)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => file.and_then(|file| Ok(fcntl_getlk(&file, &Flock::from(FlockType::WriteLock))?)),
        };
        Ok(holder.cannot("ask about the supervisor's lock")?.map(|lock| lock.pid))
    }

    /// Kills a supervisor that does not answer. Its children die with it.
    pub fn kill_supervisor(&self) -> Result<()> {
        let Some(Some(pid)) = self.supervisor()? else { return Ok(()) };
        let process = base::os::process::Handle::open(pid);
        // If that PID still holds the lock, it was not reused, and the handle refers to the supervisor.
        if self.supervisor()? != Some(Some(pid)) {
            return Ok(());
        }
        process.and_then(|process| process.kill(LOCK_TIMEOUT)).cannot("end the supervisor")
    }
}
