//! Reading only what was added to a log after a certain moment.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;

use super::{Log, LogReader};

/// The position of a log's end at some moment. It holds no file descriptor.
pub struct Bookmark {
    log: Log,
    /// The inode and the length of the newer file, if there was one.
    end: Option<(u64, u64)>,
}

impl Log {
    pub fn bookmark(self) -> Bookmark {
        let end = self.path.metadata().ok().map(|file| (file.ino(), file.len()));
        Bookmark { log: self, end }
    }
}

impl Bookmark {
    /// Reads what was added after the bookmark. If the marked file has been rotated away, it reads the whole log.
    pub fn reader(self) -> LogReader {
        let marked = self.end.and_then(|(inode, len)| {
            let mut files = [self.log.path.clone(), self.log.rotated_path()].into_iter().flat_map(File::open);
            let mut file = files.find(|file| file.metadata().is_ok_and(|file| file.ino() == inode))?;
            file.seek(SeekFrom::Start(len)).ok()?;
            Some(file)
        });
        let mut reader = self.log.reader(|| false);
        reader.file = marked.or(reader.file);
        reader
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_later_lines_are_read_even_after_the_log_has_turned_over() {
        let folder = tempfile::tempdir().unwrap();
        let log = || Log::new(folder.path().join("log"), 20);
        let read = |bookmark: Bookmark| std::io::read_to_string(bookmark.reader()).unwrap();
        let at_start = log().bookmark();
        log().append(b"one\n").unwrap();
        let [soon_read, late_read] = [log().bookmark(), log().bookmark()];
        log().append(b"two\n").unwrap();
        assert_eq!(read(soon_read), "two\n");
        log().append(b"three\n").unwrap();
        assert_eq!([read(at_start), read(late_read)], ["one\ntwo\nthree\n", "two\nthree\n"]);
    }
}
