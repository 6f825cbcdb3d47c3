//! A folder's new commits, as a git bundle. The guest's git makes it, since the host's must never run in a
//! repository that a guest has written.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use atomic_write_file::AtomicWriteFile;
use vmm::console::Tail;

use super::baseline::Baseline;
use super::item::Item;
use super::repositories::{is_in_git, is_reference};
use crate::error::Cannot;
use crate::process::Guest;
use crate::state::{Definition, Text};
use crate::{Error, ErrorKind, Exec, ExitStatus, Process, Result, Stream};

const DEADLINE: Duration = Duration::from_secs(600);

/// Returns the number of commits. With none, it writes no file.
pub fn write_bundle(
    guest: Arc<dyn Guest>,
    (name, definition): (&str, &Definition),
    (baseline, place): (&Baseline, &[u8]),
    target: &Path,
) -> Result<u64> {
    let (tips, exec) = (tips(baseline).cannot("read the folder's disk")?, Exec::default().timeout(DEADLINE));
    let repository = format!("{}/{}", baseline.volume.mountpoint, String::from_utf8_lossy(place));
    let git = |verb: &[&str], sink: &mut dyn Write, limit: u64| {
        let start = ["git", "-c", "safe.directory=*", "-C", &repository];
        let range = ["--ignore-missing", "--all", "--not"].into_iter().chain(tips.iter().map(String::as_str));
        let words: Vec<Text> = start.iter().chain(verb).copied().chain(range).map(Into::into).collect();
        let command = definition.command(name, &words, &exec, &rootfs::Silent)?;
        drain(Process::start(guest.clone(), &command, &exec, None)?, sink, limit)
    };
    let mut count = Vec::new();
    git(&["rev-list", "--count"], &mut count, 32)?;
    let count = String::from_utf8_lossy(&count).trim().parse();
    let count = count
        .map_err(|_| Error::invalid("the guest's git gave no count of commits", "Check that it is git."))?;
    if count > 0 {
        let action = format!("write {}", target.display());
        let mut file = AtomicWriteFile::open(target).cannot(&action)?;
        git(&["bundle", "create", "-"], &mut file, baseline.capacity)?;
        file.commit().cannot(action)?;
    }
    Ok(count)
}

/// The commits that the host's branches, tags and `HEAD` were at when it was copied, in any repository.
fn tips(baseline: &Baseline) -> io::Result<BTreeSet<String>> {
    let mut tips = BTreeSet::new();
    for (place, known) in &baseline.known {
        let is_log = place.split(|byte| *byte == b'/').any(|name| name == b"logs");
        let holds_tips = is_reference(place) && is_in_git(place) && !is_log;
        if let (true, Item::File { content, .. }) = (holds_tips, &known.item) {
            let mut bytes = Vec::new();
            io::copy(&mut content.reader(), &mut bytes)?;
            let is_id = |word: &&str| {
                matches!(word.len(), 40 | 64) && word.bytes().all(|byte| byte.is_ascii_hexdigit())
            };
            tips.extend(String::from_utf8_lossy(&bytes).split_whitespace().filter(is_id).map(String::from));
        }
    }
    Ok(tips)
}

fn drain(mut git: Process, sink: &mut dyn Write, mut room: u64) -> Result<()> {
    let (mut complaints, too_long) = (Tail::default(), || {
        Error::new(ErrorKind::PolicyDenied, "the guest's git printed too much", "Check that it is git.")
    });
    let mut patience = 1u64 << 20;
    while let Some((stream, bytes)) = git.read() {
        let left = if stream == Stream::Stdout { &mut room } else { &mut patience };
        *left = left.checked_sub(bytes.len() as u64).ok_or_else(too_long)?;
        match stream {
            Stream::Stdout => sink.write_all(bytes).cannot("write the bundle")?,
            Stream::Stderr => complaints.push(bytes),
        }
    }
    match git.wait()?.status {
        ExitStatus::Exited(0) => Ok(()),
        ExitStatus::NotFound(_) => Err(Error::new(
            ErrorKind::Unsupported,
            "the image has no git",
            "Install it in the workspace, or use --patch.",
        )),
        status => Err(Error::invalid(
            format!(
                "git ended with status {} in the guest: {}",
                status.code(),
                complaints.lines(5).join("; ")
            ),
            "Check that the folder was copied with its .git.",
        )),
    }
}
