//! Reports on slow work. `microagent` makes these traits public, so a new method needs a default.

use std::io::{self, Read};

/// Receives news of slow work. Its text may quote an image or a guest.
pub trait Progress: Send + Sync {
    /// Something that the user should know, in one line.
    fn notice(&self, _message: &str) {}

    /// A line that the builder of an image has printed.
    fn output(&self, _line: &str) {}

    /// A step begins. It ends when the task is dropped.
    fn begin(&self, _label: &str, _amount: Amount) -> Box<dyn Task> {
        Box::new(Silent)
    }
}

/// One step of slow work.
pub trait Task: Send + Sync {
    /// This much more of it is done.
    fn advance(&self, _by: u64) {}
}

/// How much work a step is.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Amount {
    /// It is not known.
    Unknown,
    /// This many bytes.
    Bytes(u64),
    /// About this many items.
    Items(u64),
}

/// Ignores all progress.
#[derive(Debug, Clone, Copy, Default)]
pub struct Silent;

impl Progress for Silent {}
impl Task for Silent {}

/// A reader that advances a task by each byte read.
pub struct Tracked<'a, R>(pub R, pub &'a dyn Task);

impl<R: Read> Read for Tracked<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|len| self.1.advance(*len as u64))
    }
}
