//! A command in a guest, as its caller sees it: the host's end of one exec connection.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use protocol::exec::{Command, Event, Input, Outcome, STDIN_WINDOW, WindowSize};
use protocol::frame::{self, CHUNK, Frame, Receiver};

/// A command to run, and how it is attached to its caller.
#[derive(Debug, Clone, Default)]
pub struct Exec {
    pub(crate) argv: Vec<OsString>,
    pub(crate) stdin: bool,
    pub(crate) terminal: Option<TerminalSize>,
    pub(crate) timeout: Option<Duration>,
}

impl Exec {
    /// Runs these words, with no shell. With none, as in the default, the image's Cmd runs.
    pub fn new(argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self { argv: argv.into_iter().map(|word| word.as_ref().to_owned()).collect(), ..Self::default() }
    }

    /// Keeps stdin open for [`Run::take_stdin`](crate::Run::take_stdin). By default it is empty.
    pub fn stdin(self, open: bool) -> Self {
        Self { stdin: open, ..self }
    }

    /// Runs the command on a terminal. All its output is then stdout.
    pub fn terminal(self, size: TerminalSize) -> Self {
        Self { terminal: Some(size), ..self }
    }

    /// Kills the command and all its descendants after this long.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

/// The size of a terminal, in characters.
#[derive(Debug, Clone, Copy)]
pub struct TerminalSize(WindowSize);

impl TerminalSize {
    /// A terminal of this height and width.
    pub fn new(rows: u16, columns: u16) -> Self {
        Self(WindowSize { rows, columns })
    }
}

impl From<TerminalSize> for WindowSize {
    fn from(size: TerminalSize) -> Self {
        size.0
    }
}

/// One of a command's outputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// A signal for a command, with its number in the guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names are those of signal(7)")]
pub enum Signal {
    Hangup = 1,
    Interrupt = 2,
    Quit = 3,
    Kill = 9,
    User1 = 10,
    User2 = 12,
    Terminate = 15,
}

/// How a command ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExitStatus {
    /// It exited with this status.
    Exited(u8),
    /// The signal with this number ended it.
    Signaled(u8),
    /// It outlived its timeout.
    TimedOut,
    /// Its program does not exist. The text says more.
    NotFound(String),
    /// Its program cannot be executed. The text says why.
    NotExecutable(String),
}

impl ExitStatus {
    /// The status as a shell would report it: 124 for a timeout, 126 and 127 for a program that
    /// could not start, and 128 plus the number for a signal.
    pub fn code(&self) -> u8 {
        match self {
            Self::Exited(code) => *code,
            Self::Signaled(signal) => signal | 128,
            Self::TimedOut => 124,
            Self::NotExecutable(_) => 126,
            Self::NotFound(_) => 127,
        }
    }
}

struct Shared {
    /// Held while a frame is sent, so that frames never interleave.
    sender: Mutex<UnixStream>,
    /// How much more stdin may be sent, or `None` once the command has ended.
    window: Mutex<Option<usize>>,
    window_changed: Condvar,
}

/// Steers a running command. Once the command has ended, it does nothing.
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

    /// Closes one output, so that the command's next write to it meets a broken pipe.
    pub fn close(&self, stream: Stream) {
        self.send(&Input::Close(if stream == Stream::Stdout {
            frame::Stream::Stdout
        } else {
            frame::Stream::Stderr
        }));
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
pub(crate) struct Connection {
    frames: Receiver<UnixStream>,
    pub controller: Controller,
    pub stdin: Option<Stdin>,
}

/// What a command did next.
pub(crate) enum Step {
    /// It wrote [`Connection::data`].
    Wrote(Stream),
    Ended {
        outcome: Outcome,
        oom_killed: bool,
    },
}

impl Connection {
    pub fn start(stream: UnixStream, command: &Command) -> io::Result<Self> {
        frame::send(&stream, command)?;
        let sender = Mutex::new(stream.try_clone()?);
        let shared =
            Shared { sender, window: Mutex::new(Some(STDIN_WINDOW)), window_changed: Condvar::new() };
        let controller = Controller(Arc::new(shared));
        Ok(Self {
            frames: Receiver::new(stream),
            stdin: command.stdin.then(|| Stdin(controller.clone())),
            controller,
        })
    }

    pub fn step(&mut self) -> io::Result<Step> {
        loop {
            match self.frames.receive()?.ok_or(ErrorKind::UnexpectedEof)? {
                Frame::Data(frame::Stream::Stdout) => return Ok(Step::Wrote(Stream::Stdout)),
                Frame::Data(frame::Stream::Stderr) => return Ok(Step::Wrote(Stream::Stderr)),
                Frame::Data(frame::Stream::Stdin) => return Err(ErrorKind::InvalidData.into()),
                Frame::Message(Event::Ended { outcome, oom_killed }) => {
                    return Ok(Step::Ended { outcome, oom_killed });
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
        let _ = self.frames.source().shutdown(Shutdown::Both);
    }
}
