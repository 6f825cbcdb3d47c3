//! Reads one of a guest's files as a stream.

use std::io::{self, Read};

use protocol::agent::{AgentRequest, Answer};
use protocol::frame::{Frame, Receiver};

use super::agent::{AGENT_TIMEOUT, Agent, guest_error};
use super::timed_reader::TimedReader;
use crate::Result;

/// The guest decides how long the file is, so the caller must bound what it reads.
pub struct FileReader {
    /// Absent after the end of the file.
    frames: Option<Receiver<TimedReader>>,
    /// How much of the last frame's data has not been read.
    unread: usize,
}

impl Agent<'_> {
    pub fn open_file(&self, path: &str) -> Result<FileReader> {
        let request = AgentRequest::ReadFile { path: path.into(), range: 0..u64::MAX };
        Ok(FileReader { frames: Some(self.begin(&request, AGENT_TIMEOUT)?), unread: 0 })
    }
}

impl Read for FileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(frames) = &mut self.frames else { return Ok(0) };
        if self.unread == 0 {
            match frames.receive::<Answer<u64>>()? {
                Some(Frame::Data(_)) if !frames.data().is_empty() => self.unread = frames.data().len(),
                Some(Frame::Message(answer)) => {
                    self.frames = None;
                    return answer.map(|_| 0).map_err(|failure| io::Error::other(guest_error(failure)));
                }
                _ => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
        let data = frames.data();
        let len = (&data[data.len() - self.unread..]).read(buffer)?;
        self.unread -= len;
        Ok(len)
    }
}
