//! What syncs and pushes have changed in a folder's baseline. This is a stored format: a series of batches, each
//!
//! ```text
//! the length of its contents, and of its index, as 64-bit little-endian numbers | the contents | the index, as JSON
//! ```
//!
//! A batch that is cut short is ignored. Batches are appended, so one edit costs the same however many came before.
//! The file is replaced instead if a snapshot or a fork shares it, or if most of it is out of date.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;

use atomic_write_file::AtomicWriteFile;

use super::item::{Content, Item, Place};
use super::merge::Side;
use crate::config::Text;

const HEADER_LEN: u64 = 16;

/// The out-of-date bytes that a log may hold, besides as many as it has current ones.
const SLACK: u64 = 4 << 20;

/// About what an entry takes in an index.
const ENTRY_LEN: u64 = 128;

/// What is at a path now, and the side that it was written to.
pub type Logged = (Option<Item>, Side);

pub struct BaselineLog {
    path: PathBuf,
    pub entries: BTreeMap<Place, Logged>,
    /// The inode and the length of the file as it was last seen.
    seen: Option<(u64, u64)>,
    /// The end of its last whole batch.
    end: u64,
    current_len: u64,
}

fn len_of((item, _): &Logged) -> u64 {
    ENTRY_LEN + if let Some(Item::File { content, .. }) = item { content.len() } else { 0 }
}

impl BaselineLog {
    pub fn read(path: PathBuf) -> io::Result<Self> {
        let mut log = Self { path, entries: BTreeMap::new(), seen: None, end: 0, current_len: 0 };
        match File::open(&log.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            file => log.read_on(file?)?,
        }
        Ok(log)
    }

    /// Whether nobody else has changed the file since it was read.
    pub fn is_current(&self) -> bool {
        self.path.metadata().ok().map(|found| (found.ino(), found.len())) == self.seen
    }

    fn read_on(&mut self, file: File) -> io::Result<()> {
        let (found, file) = (file.metadata()?, Arc::new(file));
        self.seen = Some((found.ino(), found.len()));
        let mut header = [[0; 8]; 2];
        while self.end + HEADER_LEN <= found.len() {
            file.read_exact_at(header.as_flattened_mut(), self.end)?;
            let [contents_len, index_len] = header.map(u64::from_le_bytes);
            let index_start = (self.end + HEADER_LEN).saturating_add(contents_len);
            let end = index_start.saturating_add(index_len);
            if end > found.len() {
                break;
            }

            (&*file).seek(SeekFrom::Start(index_start))?;
            let index: Vec<(Text, Logged)> =
                match serde_json::from_reader(BufReader::new((&*file).take(index_len))) {
                    Err(error) if !error.is_io() => break,
                    index => index?,
                };
            for (place, (item, side)) in index {
                let logged = (item.map(|item| item.stored_in(&file)), side);
                self.current_len = self.current_len.saturating_add(len_of(&logged));
                let replaced = self.entries.insert(place.bytes(), logged);
                self.current_len = self.current_len.saturating_sub(replaced.as_ref().map_or(0, len_of));
            }
            self.end = end;
        }
        Ok(())
    }

    /// Adds `batch` durably. The caller holds the baseline's lock.
    pub fn append(&mut self, batch: BTreeMap<Place, Logged>) -> io::Result<()> {
        if self.seen.is_some() && self.end <= self.current_len.saturating_mul(2).saturating_add(SLACK) {
            let mut file = File::options().read(true).write(true).open(&self.path)?;
            if file.metadata()?.nlink() == 1 && self.is_current() {
                file.set_len(self.end)?;
                file.seek(SeekFrom::Start(self.end))?;
                write_batch(&mut file, self.end, batch)?;
                file.sync_data()?;
                return self.read_on(file);
            }
        }

        let mut all = self.entries.clone();
        all.extend(batch);
        let mut file = AtomicWriteFile::open(&self.path)?;
        write_batch(&mut file, 0, all)?;
        file.commit()?;
        *self = Self::read(self.path.clone())?;
        Ok(())
    }
}

/// `start` is where `sink` is in its file.
fn write_batch(sink: &mut impl Write, start: u64, batch: BTreeMap<Place, Logged>) -> io::Result<()> {
    let (mut index, mut contents) = (Vec::new(), Vec::new());
    let mut contents_len = 0;
    for (place, (mut item, side)) in batch {
        if let Some(Item::File { content, .. }) = &mut item {
            let stored =
                Content { extents: vec![(start + HEADER_LEN + contents_len, content.len())], store: None };
            contents_len += content.len();
            contents.push(std::mem::replace(content, stored));
        }
        index.push((Text::of(place), (item, side)));
    }
    let index = serde_json::to_vec(&index)?;

    let mut sink = BufWriter::new(sink);
    sink.write_all([contents_len, index.len() as u64].map(u64::to_le_bytes).as_flattened())?;
    for content in contents {
        io::copy(&mut content.reader(), &mut sink)?;
    }
    sink.write_all(&index)?;
    sink.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(log: &mut BaselineLog, place: &str, text: &str) {
        let source = Arc::new(tempfile::tempfile().unwrap());
        (&*source).write_all(text.as_bytes()).unwrap();
        let item = Item::File { mode: 0o644, content: Content::within(&source, 0, text.len() as u64) };
        log.append([(place.into(), (Some(item), Side::Guest))].into()).unwrap();
    }

    fn texts(path: PathBuf) -> Vec<String> {
        let text = |(item, _): Logged| match item {
            Some(Item::File { content, .. }) => io::read_to_string(content.reader()).unwrap(),
            _ => panic!(),
        };
        BaselineLog::read(path).unwrap().entries.into_values().map(text).collect()
    }

    #[test]
    fn a_torn_batch_is_dropped_and_a_shared_log_is_never_written_to() {
        let folder = tempfile::tempdir().unwrap();
        let [path, shared] = ["log", "shared"].map(|name| folder.path().join(name));
        let mut log = BaselineLog::read(path.clone()).unwrap();
        for (place, text) in [("a", "1"), ("b", "2"), ("a", "3"), ("b", "torn")] {
            append(&mut log, place, text);
        }
        File::options().write(true).open(&path).unwrap().set_len(log.end - 1).unwrap();
        assert!(!log.is_current());
        assert_eq!(texts(path.clone()), ["3", "2"]);

        let mut log = BaselineLog::read(path.clone()).unwrap();
        append(&mut log, "c", "4");
        std::fs::hard_link(&path, &shared).unwrap();
        append(&mut log, "a", "5");
        assert_eq!([texts(path), texts(shared)], [["5", "2", "4"], ["3", "2", "4"]]);
    }

    #[test]
    fn rewriting_one_file_does_not_grow_the_log_for_ever() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = BaselineLog::read(folder.path().join("log")).unwrap();
        (0..20).for_each(|_| append(&mut log, "a", &"x".repeat(1 << 20)));
        assert!(log.end < 8 << 20, "{}", log.end);
    }
}
