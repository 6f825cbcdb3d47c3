//! An append-only log file with a size limit.
//!
//! At half the limit it is rotated: renamed to end in `.1`, replacing the previous such file. So at least the
//! newest half is always kept.

mod bookmark;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;

use crate::Result;
use crate::error::Cannot;

pub use self::bookmark::Bookmark;

const CHUNK_LEN: usize = 64 << 10;
const FOLLOW_INTERVAL: Duration = Duration::from_millis(50);

pub struct Log {
    path: PathBuf,
    rotate_at: u64,
    file: Option<File>,
}

impl Log {
    /// Nothing is created until something is written.
    pub fn new(path: PathBuf, limit: u64) -> Self {
        Self { path, rotate_at: limit / 2, file: None }
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        for chunk in bytes.chunks(CHUNK_LEN) {
            self.file_with_room(chunk.len())?.write_all(chunk)?;
        }
        Ok(())
    }

    /// Appends a line in one write. If a killed writer left a partial line, that is terminated first. Returns the
    /// file that has the line, for the caller to sync.
    pub fn append_line(&mut self, line: &[u8]) -> io::Result<&File> {
        let mut file = self.file_with_room(line.len() + 2)?;
        let mut last_byte = [b'\n'];
        if let Some(end) = file.metadata()?.len().checked_sub(1) {
            file.read_exact_at(&mut last_byte, end)?;
        }

        let separator: &[u8] = if last_byte == [b'\n'] { b"" } else { b"\n" };
        file.write_all(&[separator, line, b"\n"].concat())?;
        Ok(file)
    }

    /// Returns the file to append `len` bytes to, rotating it if needed. Other writers may have filled or
    /// rotated it.
    fn file_with_room(&mut self, len: usize) -> io::Result<&File> {
        let is_full = |file: &fs::Metadata| file.len() + len as u64 > self.rotate_at;
        let is_at_path = |file: &File| {
            file.metadata().map(|open| self.path.metadata().is_ok_and(|named| named.ino() == open.ino()))
        };
        let is_current = |file: &File| {
            is_at_path(file).unwrap_or(false) && file.metadata().is_ok_and(|file| !is_full(&file))
        };

        let file = match self.file.take().filter(is_current) {
            Some(file) => file,
            None => {
                if let Ok(full) = File::open(&self.path)
                    && is_full(&full.metadata()?)
                {
                    // Of the writers that find it full, only the first may rename it.
                    full.lock()?;
                    if is_at_path(&full)? {
                        fs::rename(&self.path, self.rotated_path())?;
                    }
                }
                File::options().read(true).append(true).create(true).open(&self.path)?
            }
        };
        Ok(self.file.insert(file))
    }

    fn rotated_path(&self) -> PathBuf {
        self.path.with_added_extension("1")
    }

    /// Reads from the oldest byte. At the end it waits for more, for as long as `more_may_come`.
    pub fn reader(self, more_may_come: impl Fn() -> bool + Send + 'static) -> LogReader {
        let file = File::open(self.rotated_path()).ok();
        LogReader { path: self.path, file, more_may_come: Box::new(more_may_come), is_final: false }
    }
}

/// A workspace's log, from its oldest byte.
pub struct LogReader {
    path: PathBuf,
    file: Option<File>,
    more_may_come: Box<dyn Fn() -> bool + Send>,
    is_final: bool,
}

impl Read for LogReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            // The newer file is found first, so that nothing written before the rename is missed.
            let inode = |file: &File| file.metadata().ok().map(|file| file.ino());
            let newer = File::open(&self.path)
                .ok()
                .filter(|newer| inode(newer) != self.file.as_ref().and_then(inode));
            let len = match &mut self.file {
                Some(file) => file.read(buffer)?,
                None => 0,
            };
            match len {
                0 if buffer.is_empty() => return Ok(0),
                0 if newer.is_some() => self.file = newer,
                0 if self.is_final => return Ok(0),
                0 if (self.more_may_come)() => std::thread::sleep(FOLLOW_INTERVAL),
                0 => self.is_final = true,
                len => return Ok(len),
            }
        }
    }
}

/// Parses each line as JSON. Lines that do not parse, such as one that a killed writer left partial, are skipped.
pub fn json_lines<T: DeserializeOwned>(log: LogReader) -> impl Iterator<Item = Result<T>> + Send {
    let lines = BufReader::new(log).split(b'\n');
    lines.filter_map(|line| match line.cannot("read the log") {
        Ok(line) => serde_json::from_slice(&line).ok().map(Ok),
        Err(error) => Some(Err(error)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_lines_are_kept_within_the_limit_and_a_torn_one_spoils_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let log = || Log::new(folder.path().join("log"), 40);
        let read = || io::read_to_string(log().reader(|| false)).unwrap();
        assert_eq!(read(), "");
        let mut writers = [log(), log()];
        for number in 100..200 {
            writers[number % 2].append(format!("{number}\n").as_bytes()).unwrap();
        }
        assert_eq!(read(), (190..200).map(|number| format!("{number}\n")).collect::<String>());
        log().append(b"tor").unwrap();
        log().append_line(b"whole").unwrap();
        assert!(read().ends_with("199\ntor\nwhole\n"));
    }

    #[test]
    fn racing_writers_never_fail() {
        let folder = tempfile::tempdir().unwrap();
        let write =
            || (0..2000).for_each(|_| Log::new(folder.path().join("log"), 40).append(b"line\n").unwrap());
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(write);
            }
        });
    }
}
