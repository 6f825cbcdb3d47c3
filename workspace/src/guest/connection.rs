//! The host's end of one exec connection.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use protocol::exec::{Command, Event, FullDisk, Input, Outcome, STDIN_WINDOW};
use protocol::frame::{self, CHUNK, Frame, Receiver};
use protocol::job::JobId;

use super::timed_reader::TimedReader;
use crate::config::{Signal, Stream, TerminalSize};

/// How long past a command's timeout the host waits for the guest to enforce it.
const TIMEOUT_GRACE: Duration = Duration::from_secs(3);

struct Shared {
    /// Held while a frame is sent, so that frames never interleave.
    sender: Mutex<UnixStream>,
    /// How much more stdin may be sent, or `None` once the command has ended.
    window: Mutex<Option<usize>>,
    window_changed: Condvar,
}

/// Controls a running command. Once the command has ended, it does nothing.
///
/// While [`Stdin`] is being written, a call may wait for output to be read, so make it from a thread
/// other than the reader's.
#[derive(Clone)]
pub struct Controller(Arc<Shared>);

impl Controller {
    /// Signals the command's process group.
    pub fn signal(&self, signal: Signal) {
        self.send(&Input::Signal(signal as i32));
    }

    /// Resizes the command's terminal.
    pub fn resize(&self, size: TerminalSize) {
        self.send(&Input::Resize(size.0));
    }

    /// Closes one output, so that the command's next write to it fails with a broken pipe.
    pub fn close(&self, stream: Stream) {
        let stream = match stream {
            Stream::Stdout => frame::Stream::Stdout,
            Stream::Stderr => frame::Stream::Stderr,
        };
        self.send(&Input::Close(stream));
    }

    /// Leaves a shell from [`Workspace::connect`](crate::Workspace::connect) running, for the next
    /// connection to attach to. Its status is then [`Detached`](crate::ExitStatus::Detached).
    pub fn detach(&self) {
        self.send(&Input::Detach);
    }

    /// Makes a job of the command, once it has taken all that was written to its stdin. Its status is then
    /// [`Detached`](crate::ExitStatus::Detached), and the job's log has the output that was not read here.
    /// Check [`Process::can_become_job`](crate::Process::can_become_job) first.
    pub fn make_job(&self) {
        self.send(&Input::BecomeJob);
    }

    fn send(&self, input: &Input) {
        // The reader of the connection sees any failure, and reports it.
        let _ = frame::send(&*self.0.sender.lock(), input);
    }
}

/// A command's stdin. Dropping it ends the input.
///
/// A write blocks while the command is 1 MiB behind, and resumes only as its output is read, so
/// write from another thread.
pub struct Stdin(Controller);

impl Write for Stdin {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let shared = &self.0.0;
        let len = {
            let mut window = shared.window.lock();
            shared.window_changed.wait_while(&mut window, |window| *window == Some(0));
            let room = window.as_mut().ok_or(ErrorKind::BrokenPipe)?;
            let len = bytes.len().min(CHUNK).min(*room);
            *room -= len;
            len
        };
        frame::send_data(&*shared.sender.lock(), frame::Stream::Stdin, &bytes[..len])?;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Stdin {
    fn drop(&mut self) {
        self.0.send(&Input::Close(frame::Stream::Stdin));
    }
}

/// The connection that carries one command.
pub struct Connection {
    frames: Receiver<TimedReader>,
    pub controller: Controller,
    pub stdin: Option<Stdin>,
}

/// What a command did next.
pub enum Step {
    /// It wrote [`Connection::data`].
    Wrote(Stream),
    Ended(Ending),
}

/// What init reports when a command ends.
pub struct Ending {
    pub outcome: Outcome,
    pub oom_killed: bool,
    pub full_disk: Option<FullDisk>,
    pub job: Option<JobId>,
}

impl Connection {
    pub fn start(stream: Arc<UnixStream>, command: &Command) -> io::Result<Self> {
        frame::send(&*stream, command)?;
        let sender = Mutex::new(stream.try_clone()?);
        let shared =
            Shared { sender, window: Mutex::new(Some(STDIN_WINDOW)), window_changed: Condvar::new() };
        let timeout = command.timeout.and_then(|timeout| timeout.checked_add(TIMEOUT_GRACE));
        let controller = Controller(Arc::new(shared));
        Ok(Self {
            frames: Receiver::new(TimedReader::with_total_timeout(stream, timeout)),
            stdin: command.stdin.then(|| Stdin(controller.clone())),
            controller,
        })
    }

    pub fn step(&mut self) -> io::Result<Step> {
        loop {
            let frame = match self.frames.receive() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(Step::Ended(Ending {
                        outcome: Outcome::TimedOut,
                        oom_killed: false,
                        full_disk: None,
                        job: None,
                    }));
                }
                frame => frame?.ok_or(ErrorKind::UnexpectedEof)?,
            };
            match frame {
                Frame::Data(frame::Stream::Stdout) => return Ok(Step::Wrote(Stream::Stdout)),
                Frame::Data(frame::Stream::Stderr) => return Ok(Step::Wrote(Stream::Stderr)),
                Frame::Data(frame::Stream::Stdin) => return Err(ErrorKind::InvalidData.into()),
                Frame::Message(Event::Ended { outcome, oom_killed, full_disk, job }) => {
                    return Ok(Step::Ended(Ending { outcome, oom_killed, full_disk, job }));
                }
                Frame::Message(Event::StdinTaken(len)) => {
                    self.change_window(|window| window.map(|room| (room + len as usize).min(STDIN_WINDOW)));
                }
            }
        }
    }

    pub fn data(&self) -> &[u8] {
        self.frames.data()
    }

    fn change_window(&self, change: impl FnOnce(Option<usize>) -> Option<usize>) {
        let shared = &self.controller.0;
        let mut window = shared.window.lock();
        *window = change(*window);
        shared.window_changed.notify_all();
    }
}

impl Drop for Connection {
    /// Releases any thread that is still writing.
    fn drop(&mut self) {
        self.change_window(|_| None);
        base::os::sockets::cut(&self.frames.source().stream);
    }
}
