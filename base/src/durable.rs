//! Makes several files durable in the time of one.

use std::fs::File;
use std::io;
use std::thread;

const STACK_LEN: usize = 64 << 10;

/// Syncs all of `files` at once, so that a filesystem can serve them with one commit and one flush of its disk.
pub fn sync_together<'a>(files: impl IntoIterator<Item = &'a File>) -> io::Result<()> {
    let mut files = files.into_iter();
    let Some(first) = files.next() else { return Ok(()) };
    let (first, others) = sync_beside(first, files);
    first.and(others)
}

/// The same, with one outcome for `first` and one for the `others`.
pub fn sync_beside<'a>(
    first: &File,
    others: impl Iterator<Item = &'a File>,
) -> (io::Result<()>, io::Result<()>) {
    thread::scope(|scope| {
        let (mut threads, mut outcome) = (Vec::new(), Ok(()));
        for file in others {
            match thread::Builder::new().stack_size(STACK_LEN).spawn_scoped(scope, || file.sync_all()) {
                Ok(thread) => threads.push(thread),
                // A host that is out of threads must still record how a workspace ended.
                Err(_) => outcome = outcome.and(file.sync_all()),
            }
        }
        let first = first.sync_all();
        for thread in threads {
            outcome = outcome.and(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        (first, outcome)
    })
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn a_failure_to_sync_any_one_is_an_error() {
        let (file, pipe) = (tempfile::tempfile().unwrap(), File::from(OwnedFd::from(io::pipe().unwrap().0)));
        assert!(sync_together([&file, &file, &file]).is_ok());
        assert!(sync_together([&pipe, &file]).is_err() && sync_together([&file, &file, &pipe]).is_err());
    }
}
