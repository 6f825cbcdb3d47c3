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
const IMTIMEOUT: Duration = Duration::from_secs(2);

/// The size of our terminal, or the usual one if there is none.
pub fn terminal_size() -> TerminalSize {
    let size =
        tcgetwinsize(io::stdout()).or_else(|_| tcgetwinsize(io::stdin())).ok().filter(|size| size.ws_row > 0);
    size.map_or(TerminalSize::new(24, 80), |size| TerminalSize::new(size.ws_row, size.ws_col))
}

/// Holds our terminal in raw mode, so that the guest's own does the editing and echoing.
pub struct RawMode(Option<Termios>);

impl RawMode {
    fn enter(wanted: bool) -> Self {
        let saved = (wanted && io::stdin().is_terminal()).then(|| tcgetattr(io::stdin()).ok()).flatten();
        if let Some(mut raw) = saved.clone() {
            raw.make_raw();
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, &raw);
        }
        Self(saved)
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        self.0.iter().for_each(|saved| _ = tcsetattr(io::stdin(), OptionalActions::Now, saved));
    }
}

/// What a command reads.
pub enum Input {
    /// Our stdin, byte for byte.
    Stdin,
    /// Our stdin, up to the keys that detach.
    Keys,
    File(File),
}

/// Starts passing signals, and input if the command takes it.
pub fn forward_input(process: &mut Process, input: Input, raw: bool) -> Result<RawMode> {
    let failed = |error| Error::io("cannot attach to the command", &error);
    let signals =
        Signals::new(FORWARDED.map(|(number, _)| number).into_iter().chain([SIGWINCH])).map_err(failed)?;
    let (mode, controller) = (RawMode::enter(raw), process.controller());
    let (saved, shell) = (mode.0.clone(), raw.then(|| controller.clone()));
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
            interrupts.retain(|at| at.elapsed() < IMTIMEOUT);
            interrupts.push(Instant::now());
            if interrupts.len() == 3 {
                drop(RawMode(saved));
                std::process::exit(128 + SIGINT);
            }
        }
        // A hostile guest can make a send block, and this thread must stay free to give up on it.
        let controller = controller.clone();
        let _ = thread::Builder::new().spawn(move || {
            match FORWARDED.iter().find(|(forwarded, _)| *forwarded == number) {
                Some((_, signal)) => controller.signal(*signal),
                None => controller.resize(terminal_size()),
            }
        });
    }
}

/// With no `shell` to detach from, the keys only end the input.
fn forward_stdin(input: &Input, mut stdin: Stdin, shell: Option<Controller>) {
    let (ours, mut buffer, mut keys) = (io::stdin(), vec![0; 256 << 10], DetachKeys::default());
    let source = if let Input::File(file) = input { file.as_fd() } else { ours.as_fd() };
    while let Ok(len @ 1..) = blocking(source, PollFlags::IN, |fd| rustix::io::read(fd, &mut buffer[..])) {
        let (bytes, detaches) = match input {
            Input::Keys => keys.sift(&buffer[..len]),
            _ => (buffer[..len].into(), false),
        };
        if stdin.write_all(&bytes).is_err() {
            return;
        }
        if detaches {
            return shell.iter().for_each(Controller::detach);
        }
    }
}

/// Finds Ctrl-] and Ctrl-P Ctrl-Q in what is typed.
#[derive(Default)]
struct DetachKeys {
    holds_ctrl_p: bool,
}

impl DetachKeys {
    /// Returns the bytes to pass on, and whether to detach after them.
    fn sift(&mut self, typed: &[u8]) -> (Cow<'static, [u8]>, bool) {
        const CTRL_P: u8 = 0x10;
        let mut passed = Vec::new();
        for &key in typed {
            match (std::mem::replace(&mut self.holds_ctrl_p, key == CTRL_P), key) {
                (_, 0x1d) | (true, 0x11) => return (passed.into(), true),
                (held, _) => {
                    passed.extend(held.then_some(CTRL_P).into_iter().chain((key != CTRL_P).then_some(key)))
                }
            }
        }
        (passed.into(), false)
    }
}

/// Copies the command's output to ours, unbuffered, until it ends. When a reader goes away, the
/// command meets the broken pipe that it would have met here.
pub fn forward_output(process: &mut Process) -> Result<()> {
    let (controller, stdout, stderr) = (process.controller(), io::stdout(), io::stderr());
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
        let sifted = [&b"a\x10"[..], b"b\x11\x10\x10", b"\x11c"].map(|typed| keys.sift(typed));
        assert_eq!(sifted, [(b"a".into(), false), (b"\x10b\x11\x10".into(), false), (b"".into(), true)]);
        assert_eq!(DetachKeys::default().sift(b"x\x1dy"), (b"x".into(), true));
    }
}
