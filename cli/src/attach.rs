//! Joins this process's streams, signals and terminal to a command in a guest.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::thread;
use std::time::{Duration, Instant};

use microagent::{Controller, Error, Result, Run, Signal, Stdin, Stream, TerminalSize};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use signal_hook::consts::signal::*;
use signal_hook::iterator::Signals;

const FORWARDED: [(i32, Signal); 6] = [
    (SIGHUP, Signal::Hangup),
    (SIGINT, Signal::Interrupt),
    (SIGQUIT, Signal::Quit),
    (SIGTERM, Signal::Terminate),
    (SIGUSR1, Signal::User1),
    (SIGUSR2, Signal::User2),
];

/// Three interrupts within this time end a command that ignores them.
const IMPATIENCE: Duration = Duration::from_secs(2);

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

/// Starts passing signals, and stdin if the command takes it.
pub fn forward_input(run: &mut Run, raw: bool) -> Result<RawMode> {
    let failed = |error| Error::io("cannot attach to the command", &error);
    let signals =
        Signals::new(FORWARDED.map(|(number, _)| number).into_iter().chain([SIGWINCH])).map_err(failed)?;
    let (mode, controller) = (RawMode::enter(raw), run.controller());
    let saved = mode.0.clone();
    thread::Builder::new().spawn(move || forward_signals(signals, &controller, saved)).map_err(failed)?;
    // Neither thread is joined: a stdin that stays open must not delay our exit.
    if let Some(stdin) = run.take_stdin() {
        thread::Builder::new().spawn(move || forward_stdin(stdin)).map_err(failed)?;
    }
    Ok(mode)
}

fn forward_signals(mut signals: Signals, controller: &Controller, saved: Option<Termios>) {
    let mut interrupts: Vec<Instant> = Vec::new();
    for number in signals.forever() {
        if number == SIGINT {
            interrupts.retain(|at| at.elapsed() < IMPATIENCE);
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

fn forward_stdin(mut stdin: Stdin) {
    let (source, mut buffer) = (io::stdin(), vec![0; 256 << 10]);
    while let Ok(len @ 1..) =
        blocking(source.as_fd(), PollFlags::IN, |fd| rustix::io::read(fd, &mut buffer[..]))
    {
        if stdin.write_all(&buffer[..len]).is_err() {
            break;
        }
    }
}

/// Copies the command's output to ours, unbuffered, until it ends. When a reader goes away, the
/// command meets the broken pipe that it would have met here.
pub fn forward_output(run: &mut Run) -> Result<()> {
    let (controller, stdout, stderr) = (run.controller(), io::stdout(), io::stderr());
    let mut closed = Vec::new();
    while let Some((stream, mut bytes)) = run.read() {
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
                Err(error) => return Err(Error::io("cannot write the command's output", &error)),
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
