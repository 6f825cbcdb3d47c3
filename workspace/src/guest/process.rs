//! A command that is running.

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use protocol::exec::Command;

use super::connection::{Connection, Controller, Ending, Stdin, Step};
use super::init_client::Guest;
use super::output::{Captured, ExecOutput};
use super::transcript::Transcript;
use super::{Exit, ExitStatus};
use crate::config::{Exec, Stream};
use crate::state::{DenialWatch, FullDisk};
use crate::{Error, Result};

/// A command that is running in a guest. If this is dropped, or its process dies, the command and
/// its descendants are killed.
pub struct Process {
    connection: Connection,
    guest: Arc<dyn Guest>,
    started_at: SystemTime,
    limits: [usize; 2],
    ended: Option<io::Result<Ending>>,
    pub(crate) transcript: Option<Transcript>,
    pub(crate) denials: Option<DenialWatch>,
}

impl Process {
    pub(crate) fn start(guest: Arc<dyn Guest>, command: &Command, exec: &Exec) -> Result<Self> {
        // Arguments and variables can hold secrets, so they are only counted.
        log::debug!(
            "starting a command of {} words, with {} variables",
            command.argv.len(),
            command.env.len()
        );
        let stream = Arc::new(guest.open(protocol::EXEC_PORT)?);
        guest.watch(&stream)?;
        let started_at = SystemTime::now();

        let connection = Connection::start(stream, command).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => {
                Error::invalid("the command and its environment are over 4 MiB", "Shorten them.")
            }
            _ => guest.explain(&error),
        })?;
        Ok(Self {
            connection,
            guest,
            started_at,
            limits: exec.limits(),
            ended: None,
            transcript: None,
            denials: None,
        })
    }

    /// Returns a handle that can signal the command, resize its terminal or close its outputs.
    pub fn controller(&self) -> Controller {
        self.connection.controller.clone()
    }

    /// Whether the guest's init keeps jobs. One in memory that the first release saved does not.
    pub fn can_become_job(&self) -> bool {
        self.guest.features().is_ok_and(|features| features.has(protocol::Feature::Jobs))
    }

    /// The command's stdin, once, if [`Exec::stdin`] kept it open.
    pub fn take_stdin(&mut self) -> Option<Stdin> {
        self.connection.stdin.take()
    }

    /// Blocks for the next piece of output. After `None`, [`wait`](Self::wait) says why there is no
    /// more. A command whose output is not read waits, so nothing piles up.
    pub fn read(&mut self) -> Option<(Stream, &[u8])> {
        if self.ended.is_some() {
            return None;
        }
        match self.connection.step() {
            Ok(Step::Wrote(stream)) => {
                if let Some(transcript) = &mut self.transcript {
                    transcript.add(stream, self.connection.data());
                }
                return Some((stream, self.connection.data()));
            }
            Ok(Step::Ended(ending)) => self.ended = Some(Ok(ending)),
            Err(error) => self.ended = Some(Err(error)),
        }
        None
    }

    /// Waits for the command, discarding any output not yet read.
    pub fn wait(mut self) -> Result<Exit> {
        self.finish()
    }

    /// Waits for the command, and keeps its output.
    pub fn collect(mut self) -> Result<ExecOutput> {
        let [stdout, stderr] = self.capture();
        Ok(ExecOutput { exit: self.wait()?, stdout, stderr })
    }

    pub(crate) fn capture(&mut self) -> [Captured; 2] {
        drop(self.take_stdin());
        let mut streams = <[Captured; 2]>::default();
        let limits = self.limits;
        while let Some((stream, bytes)) = self.read() {
            streams[stream as usize].add(bytes, limits[stream as usize]);
        }
        streams
    }

    /// Waits, and stores the result if there is a transcript. The connection stays open.
    pub(crate) fn finish(&mut self) -> Result<Exit> {
        drop(self.take_stdin());
        let ended = loop {
            self.read();
            if let Some(ended) = self.ended.take() {
                break ended;
            }
        };
        let completed_at = SystemTime::now();

        let exit = match ended {
            Ok(ending) => self.build_exit(ending, completed_at),
            Err(error) => Err(self.guest.explain(&error)),
        };
        let stored = match self.transcript.take() {
            Some(transcript) => transcript.store_result(&exit),
            None => Ok(()),
        };

        // The command's own error takes precedence over a failure to store it.
        let exit = exit?;
        stored?;
        Ok(exit)
    }

    fn build_exit(&mut self, ending: Ending, completed_at: SystemTime) -> Result<Exit> {
        let Ending { outcome, oom_killed, full_disk, job } = ending;
        let status = ExitStatus::of(outcome)?;
        let full_disk = full_disk.map(FullDisk::of);
        log::debug!("the command ended with status {}", status.code());
        let denials = self.denials.take().map(DenialWatch::finish).unwrap_or_default();
        let job = job.map(super::jobs::format_id);
        Ok(Exit { status, job, oom_killed, full_disk, denials, started_at: self.started_at, completed_at })
    }
}
