//! Joins this process's streams, signals and terminal to a command in a guest.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::thread;
use std::time::{Duration, Instant};

use microagent::{Controller, Error, Process, Result, Signal, Stdin, Stream, TerminalSize};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use signal_hook::consts::signal::*;
use signal_hook::iterator::Signals;

use crate::render::write_error;

const FORWARDED: [(i32, Signal); 6] = [
    (SIGHUP, Signal::Hangup),
    (SIGINT, Signal::Interrupt),
    (SIGQUIT, Signal::Quit),
    (SIGTERM, Signal::Terminate),
    (SIGUSR1, Signal::User1),
    (SIGUSR2, Signal::User2),
];

/// Three interrupts within this time end a command that ignores them.
const INTERRUPT_WINDOW: Duration = Duration::from_secs(2);

/// The size of our terminal, or 24 by 80 if there is none.
pub fn terminal_size() -> TerminalSize {
    match tcgetwinsize(io::stdout()).or_else(|_| tcgetwinsize(io::stdin())) {
        Ok(size) if size.ws_row > 0 => TerminalSize::new(size.ws_row, size.ws_col),
        _ => TerminalSize::new(24, 80),
    }
}

/// Holds our terminal in raw mode, so that the guest's own does the editing and echoing.
#[derive(Clone)]
pub struct RawMode(Option<Termios>);

impl RawMode {
    pub fn enter(wanted: bool) -> Self {
        let saved = if wanted && io::stdin().is_terminal() { tcgetattr(io::stdin()).ok() } else { None };
        if let Some(mut raw) = saved.clone() {
            raw.make_raw();
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, &raw);
        }
        Self(saved)
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        if let Some(saved) = &self.0 {
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, saved);
        }
    }
}

/// What a command reads.
pub enum Input {
    /// Our stdin, byte for byte.
    Stdin,
    /// Our stdin, until Ctrl-] or Ctrl-P Ctrl-Q detaches.
    Keys,
    File(File),
}

/// Starts passing signals, and input if the command takes it.
pub fn forward_input(process: &mut Process, input: Input, raw: bool) -> Result<RawMode> {
    let failed = |error| Error::io("cannot attach to the command", &error);
    let signals =
        Signals::new(FORWARDED.map(|(number, _)| number).into_iter().chain([SIGWINCH])).map_err(failed)?;
    let mode = RawMode::enter(raw);
    let controller = process.controller();
    let saved = mode.0.clone();
    let shell = raw.then(|| controller.clone());

    thread::Builder::new().spawn(move || forward_signals(signals, &controller, saved)).map_err(failed)?;
    // Neither thread is joined: a stdin that stays open must not delay our exit.
    if let Some(stdin) = process.take_stdin() {
        thread::Builder::new().spawn(move || forward_stdin(&input, stdin, shell)).map_err(failed)?;
    }
    Ok(mode)
}

fn forward_signals(mut signals: Signals, controller: &Controller, saved: Option<Termios>) {
    let mut interrupts: Vec<Instant> = Vec::new();
    for number in signals.forever() {
        if number == SIGINT {
            interrupts.retain(|at| at.elapsed() < INTERRUPT_WINDOW);
            interrupts.push(Instant::now());
            if interrupts.len() == 3 {
                drop(RawMode(saved));
                std::process::exit(128 + SIGINT);
            }
        }
        // A hostile guest can make a send block, and this thread must stay free to handle three interrupts.
        let controller = controller.clone();
        let _ = thread::Builder::new().spawn(move || {
            match FORWARDED.iter().find(|(forwarded, _)| *forwarded == number) {
                Some((_, signal)) => controller.signal(*signal),
                None => controller.resize(terminal_size()),
            }
        });
    }
}

/// Copies `input` to the command. With no `shell` to detach from, the detach keys only end the input.
fn forward_stdin(input: &Input, mut stdin: Stdin, shell: Option<Controller>) {
    if copy_input(input, |bytes| stdin.write_all(bytes).is_ok())
        && let Some(shell) = &shell
    {
        shell.detach();
    }
}

/// Gives `input` to `write` until either ends. Returns whether it was the detach keys that ended it.
pub fn copy_input(input: &Input, mut write: impl FnMut(&[u8]) -> bool) -> bool {
    let our_stdin = io::stdin();
    let source = if let Input::File(file) = input { file.as_fd() } else { our_stdin.as_fd() };
    let mut buffer = vec![0; 256 << 10];
    let mut keys = DetachKeys::default();

    while let Ok(len @ 1..) = blocking(source, PollFlags::IN, |fd| rustix::io::read(fd, &mut buffer[..])) {
        let (bytes, detaches) = match input {
            Input::Keys => keys.filter(&buffer[..len]),
            _ => (buffer[..len].into(), false),
        };
        let is_written = write(&bytes);
        if detaches || !is_written {
            return is_written;
        }
    }
    false
}

/// Finds Ctrl-] and Ctrl-P Ctrl-Q in what is typed.
#[derive(Default)]
struct DetachKeys {
    holds_ctrl_p: bool,
}

impl DetachKeys {
    /// Returns the bytes to pass on, and whether to detach after them.
    fn filter(&mut self, typed: &[u8]) -> (Cow<'static, [u8]>, bool) {
        const CTRL_P: u8 = 0x10;
        const CTRL_Q: u8 = 0x11;
        const CTRL_RIGHT_BRACKET: u8 = 0x1d;

        let mut passed = Vec::new();
        for &key in typed {
            // A Ctrl-P is held back until the next key shows whether it starts the sequence.
            let follows_ctrl_p = std::mem::replace(&mut self.holds_ctrl_p, key == CTRL_P);
            if key == CTRL_RIGHT_BRACKET || (follows_ctrl_p && key == CTRL_Q) {
                return (passed.into(), true);
            }
            if follows_ctrl_p {
                passed.push(CTRL_P);
            }
            if key != CTRL_P {
                passed.push(key);
            }
        }
        (passed.into(), false)
    }
}

/// Copies the command's output to ours, unbuffered, until it ends. When our stdout or stderr is a closed pipe,
/// the command's is closed too, so that it gets a broken pipe.
pub fn forward_output(process: &mut Process) -> Result<()> {
    let controller = process.controller();
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let mut closed = Vec::new();
    while let Some((stream, mut bytes)) = process.read() {
        let sink = if stream == Stream::Stdout { stdout.as_fd() } else { stderr.as_fd() };
        while !bytes.is_empty() && !closed.contains(&stream) {
            match blocking(sink, PollFlags::OUT, |fd| rustix::io::write(fd, bytes)) {
                Ok(len) => bytes = &bytes[len..],
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                    closed.push(stream);
                    // Stdin may hold the connection until more output is read, so do not wait for it.
                    let controller = controller.clone();
                    let closing = thread::Builder::new().spawn(move || controller.close(stream));
                    closing.map_err(|error| Error::io("cannot close the command's output", &error))?;
                }
                Err(error) => return Err(write_error(stream, &error)),
            }
        }
    }
    Ok(())
}

/// Waits for `fd` even if our parent left it non-blocking, as Node does.
fn blocking(
    fd: BorrowedFd<'_>,
    wanted: PollFlags,
    mut transfer: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match transfer(fd) {
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::from_borrowed_fd(fd, wanted)], None),
            Err(Errno::INTR) => {}
            result => return Ok(result?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn detach_keys_are_found_across_reads_and_a_lone_ctrl_p_is_passed_on() {
        let mut keys = DetachKeys::default();
        let filtered = [&b"a\x10"[..], b"b\x11\x10\x10", b"\x11c"].map(|typed| keys.filter(typed));
        assert_eq!(filtered, [(b"a".into(), false), (b"\x10b\x11\x10".into(), false), (b"".into(), true)]);
        assert_eq!(DetachKeys::default().filter(b"x\x1dy"), (b"x".into(), true));
    }
}
