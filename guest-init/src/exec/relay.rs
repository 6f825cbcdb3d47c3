//! Carries a running command's streams and signals over its connection.
//!
//! Nothing here blocks except `poll`. A host that is slow to take output slows the command, but
//! signals and the timeout still get through.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use protocol::exec::{Event, Input, Outcome, STDIN_WINDOW};
use protocol::frame::{self, CHUNK, Frame, HEADER_LEN, Receiver, Stream};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use rustix::process::Signal;
use socket2::Socket;

use super::launch::Process;
use super::stdio::{self, END_OF_INPUT, OUTPUTS};

/// The initial size of the output buffer. Most commands print little, and it grows once a read fills it.
const FIRST_CHUNK: usize = 4096;

struct Relay<'a> {
    connection: &'a Socket,
    process: &'a mut Process,
    detached: bool,
    becomes_job: &'a mut bool,
    /// Stdin that has not been written to the command yet. The host keeps it within `STDIN_WINDOW`.
    input: VecDeque<u8>,
    input_ended: bool,
    input_taken: usize,
    /// One frame for the host, and the part of it that is still to go.
    frame: Vec<u8>,
    unsent: Range<usize>,
    /// Which output is read first, so that a flood on one cannot starve the other.
    first_output: usize,
}

/// Returns once the command has ended and all that it wrote has been sent, or the host detaches. If the host asks for a job,
/// that sets `becomes_job`.
pub fn relay(
    connection: &Socket,
    frames: &mut Receiver<&Socket>,
    process: &mut Process,
    becomes_job: &mut bool,
) -> io::Result<Outcome> {
    let replay = process.shell.as_ref().map(|shell| shell.history.replay()).unwrap_or_default();
    if !replay.is_empty() {
        frame::send_data(connection, Stream::Stdout, &replay)?;
    }

    let mut relay = Relay {
        connection,
        process,
        detached: false,
        becomes_job,
        input: VecDeque::new(),
        input_ended: false,
        input_taken: 0,
        frame: vec![0; HEADER_LEN + FIRST_CHUNK],
        unsent: 0..0,
        first_output: 0,
    };
    let mut timed_out = false;
    loop {
        let time_left =
            relay.process.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = if frames.has_read_ahead() { Some(Duration::ZERO) } else { time_left };
        let [ended, from_host, outputs @ ..] = relay.wait(timeout)?;
        if ended {
            break;
        }

        timed_out |= relay.process.enforce_deadline()?;
        if from_host || frames.has_read_ahead() {
            relay.receive(frames)?;
        }
        relay.feed_input();
        if relay.detached || *relay.becomes_job && relay.input.is_empty() && !timed_out {
            return relay.connection.write_all(&relay.frame[relay.unsent]).map(|()| Outcome::Detached);
        }
        relay.send_output(outputs)?;
    }

    let outcome = relay.process.outcome(timed_out)?;
    relay.send_last_output()?;
    Ok(outcome)
}

impl Relay<'_> {
    /// Polls, and returns whether the command has ended, the host has sent something, and stdout and stderr have data.
    fn wait(&self, timeout: Option<Duration>) -> io::Result<[bool; 4]> {
        let streams = &self.process.streams;
        let sending = !self.unsent.is_empty() || self.input_taken > 0;
        let [stdout, stderr] = streams.outputs.each_ref().map(|file| file.as_ref().filter(|_| !sending));
        let interests = [
            (Some(self.process.child.as_fd()), PollFlags::IN),
            (Some(self.connection.as_fd()), PollFlags::IN),
            (stdout.map(File::as_fd), PollFlags::IN),
            (stderr.map(File::as_fd), PollFlags::IN),
            (streams.stdin.as_ref().filter(|_| !self.input.is_empty()).map(File::as_fd), PollFlags::OUT),
            (sending.then_some(self.connection.as_fd()), PollFlags::OUT),
        ];
        let mut fds: Vec<_> = interests
            .iter()
            .filter_map(|(fd, flags)| Some(PollFd::from_borrowed_fd((*fd)?, *flags)))
            .collect();

        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match poll(&mut fds, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(Errno::NOMEM) => crate::system::wait_for_memory(),
            Err(error) => return Err(error.into()),
        }

        let mut ready = fds.iter().map(|fd| !fd.revents().is_empty());
        Ok(std::array::from_fn(|index| interests[index].0.is_some() && ready.next() == Some(true)))
    }

    fn receive(&mut self, frames: &mut Receiver<&Socket>) -> io::Result<()> {
        let streams = &mut self.process.streams;
        match frames.receive()?.ok_or(ErrorKind::UnexpectedEof)? {
            Frame::Data(_) => self.take_input(frames.data()),
            Frame::Message(Input::Close(Stream::Stdin)) if streams.is_terminal => {
                self.input.extend(END_OF_INPUT)
            }
            Frame::Message(Input::Close(Stream::Stdin)) => self.input_ended = true,
            Frame::Message(Input::Close(Stream::Stderr)) => streams.outputs[1] = None,
            Frame::Message(Input::Close(Stream::Stdout)) => {
                streams.outputs[0] = None;
                // A terminal hangs up when the last copy of its master closes.
                if streams.is_terminal {
                    streams.stdin = None;
                }
            }
            Frame::Message(Input::Signal(number)) => {
                if let Some(signal) = Signal::from_named_raw(number) {
                    self.process.child.signal(signal);
                }
            }
            Frame::Message(Input::Detach) => self.detached = true,
            Frame::Message(Input::BecomeJob) => *self.becomes_job = true,
            Frame::Message(Input::Resize(size)) => {
                if let Some(terminal) = &streams.outputs[0] {
                    stdio::resize(terminal, size);
                }
            }
        }
        Ok(())
    }

    /// Writes `data` to the command's stdin, and queues what does not fit.
    fn take_input(&mut self, mut data: &[u8]) {
        if let Some(file) = &mut self.process.streams.stdin
            && self.input.is_empty()
        {
            if data.len() > FIRST_CHUNK {
                let _ = rustix::pipe::fcntl_setpipe_size(&*file, STDIN_WINDOW);
            }
            let written = file.write(data).unwrap_or(0);
            data = &data[written..];
            self.input_taken += written;
        }
        self.input.extend(data);
    }

    /// Writes queued input to the command's stdin. If the command has closed it, nothing more is acknowledged, so
    /// the host stops reading its own stdin.
    fn feed_input(&mut self) {
        let stdin = &mut self.process.streams.stdin;
        if let Some(file) = stdin
            && !self.input.is_empty()
        {
            match file.write(self.input.as_slices().0) {
                Ok(len) => self.input_taken += self.input.drain(..len).len(),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => *stdin = None,
            }
        }
        if self.input_ended && self.input.is_empty() {
            *stdin = None;
        }
    }

    fn send_output(&mut self, ready: [bool; 2]) -> io::Result<()> {
        self.flush()?;
        if self.unsent.is_empty() && self.input_taken > 0 {
            let taken = Event::StdinTaken(std::mem::take(&mut self.input_taken) as u32);
            let mut frame = io::Cursor::new(&mut self.frame[..]);
            frame::send(&mut frame, &taken)?;
            self.unsent = 0..frame.position() as usize;
            self.flush()?;
        }

        for index in [self.first_output, 1 - self.first_output] {
            if ready[index] && self.unsent.is_empty() && self.read_output(index, CHUNK)? > 0 {
                self.first_output = 1 - index;
                self.flush()?;
            }
        }
        Ok(())
    }

    /// Sends what the outputs hold now. Waiting for EOF would wait for background children.
    fn send_last_output(&mut self) -> io::Result<()> {
        for index in 0..OUTPUTS.len() {
            let mut left = self.process.streams.outputs[index].as_ref().map_or(0, stdio::capacity);
            loop {
                self.connection.write_all(&self.frame[std::mem::take(&mut self.unsent)])?;
                match self.read_output(index, left.min(CHUNK))? {
                    0 => break,
                    len => left -= len,
                }
            }
        }
        Ok(())
    }

    /// Makes a frame of up to `limit` bytes of one output, and returns how many.
    fn read_output(&mut self, index: usize, limit: usize) -> io::Result<usize> {
        let output = &mut self.process.streams.outputs[index];
        let (Some(file), 1..) = (&mut *output, limit) else { return Ok(0) };
        let (header, data) = self.frame.split_at_mut(HEADER_LEN);
        let room = data.len();
        match file.read(&mut data[..limit.min(room)]) {
            Ok(len @ 1..) => {
                header.copy_from_slice(&frame::data_header(OUTPUTS[index], len)?);
                if let Some(shell) = &mut self.process.shell {
                    shell.history.push(&data[..len]);
                }
                if OUTPUTS[index] == Stream::Stderr && self.process.full_disk.is_none() {
                    self.process.full_disk = crate::space::full_disk();
                }
                if len == room {
                    self.frame.resize(HEADER_LEN + CHUNK, 0);
                }
                self.unsent = 0..HEADER_LEN + len;
                return Ok(len);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // A terminal reports EOF as an error.
            Ok(0) | Err(_) => *output = None,
        }
        Ok(0)
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.unsent.is_empty() {
            match send(self.connection, &self.frame[self.unsent.clone()], SendFlags::DONTWAIT) {
                Ok(len) => self.unsent.start += len,
                Err(Errno::AGAIN | Errno::NOMEM) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
