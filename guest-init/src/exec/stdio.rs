//! A command's standard streams: pipes, or one pseudo-terminal.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use protocol::exec::WindowSize;
use protocol::frame::Stream;
use rustix::fs::{Uid, fchown};
use rustix::io::ioctl_fionbio;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

pub const OUTPUTS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

/// A terminal has no EOF, only Ctrl-D: the first ends a partial line, and the second signals EOF.
pub const END_OF_INPUT: &[u8] = b"\x04\x04";

/// More than a terminal's buffers hold.
const TERMINAL_CAPACITY: usize = 128 << 10;

/// Init's ends of the streams. None of them blocks.
pub struct Streams {
    pub stdin: Option<File>,
    /// Stdout and stderr.
    pub outputs: [Option<File>; 2],
    pub is_terminal: bool,
}

/// Returns init's ends of the streams, and the command's. The command's ends belong to `owner`, so that it can
/// open `/dev/stdout` and the like.
pub fn open(stdin: bool, terminal: Option<WindowSize>, owner: Uid) -> io::Result<(Streams, [OwnedFd; 3])> {
    let set_up = |ours: OwnedFd, theirs: OwnedFd| -> io::Result<(File, OwnedFd)> {
        ioctl_fionbio(&ours, true)?;
        fchown(&theirs, Some(owner), None)?;
        Ok((ours.into(), theirs))
    };

    if let Some(size) = terminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags)?;
        unlockpt(&master)?;
        let peer = ioctl_tiocgptpeer(&master, flags)?;
        let (master, peer) = set_up(master, peer)?;
        resize(&master, size);
        let stdin = stdin.then(|| master.try_clone()).transpose()?;
        let streams = Streams { stdin, outputs: [Some(master), None], is_terminal: true };
        return Ok((streams, [peer.try_clone()?, peer.try_clone()?, peer]));
    }

    let output = || io::pipe().and_then(|(reader, writer)| set_up(reader.into(), writer.into()));
    let (stdout, their_stdout) = output()?;
    let (stderr, their_stderr) = output()?;
    let (stdin, their_stdin) = if stdin {
        let (reader, writer) = io::pipe()?;
        let (ours, theirs) = set_up(writer.into(), reader.into())?;
        (Some(ours), theirs)
    } else {
        (None, File::open("/dev/null")?.into())
    };
    let streams = Streams { stdin, outputs: [Some(stdout), Some(stderr)], is_terminal: false };
    Ok((streams, [their_stdin, their_stdout, their_stderr]))
}

/// The most that an output can hold unread.
pub fn capacity(output: &File) -> usize {
    rustix::pipe::fcntl_getpipe_size(output).unwrap_or(TERMINAL_CAPACITY)
}

/// Does nothing to a stream that is not a terminal.
pub fn resize(terminal: &File, size: WindowSize) {
    let _ = tcsetwinsize(
        terminal,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    );
}
