//! A folder's new commits, as a git bundle (`gitformat-bundle(5)`).

use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;

use super::commits::{GuestGit, TRANSFER_TIMEOUT, host_tips, is_object_id, range_beyond};
use crate::error::Cannot;
use crate::state::WorkspaceDir;
use crate::{Error, Result};

const MAX_HEADER: u64 = 16 << 20;

/// Returns the number of commits. With none, it writes no file.
pub fn write_bundle(git: &GuestGit<'_>, folder: &WorkspaceDir, target: &Path) -> Result<u64> {
    let tips = host_tips(git.baseline)?;
    let stashes = &git.stashes()? - &tips;
    let range = range_beyond(&stashes, &tips)?;
    let count = git.list_commits(&range)?.len() as u64;
    if count == 0 {
        return Ok(0);
    }

    let mut spool = tempfile::tempfile_in(folder.path()).cannot("make a scratch file")?;
    git.run(
        &[&["bundle", "create", "-"], &range[..]].concat(),
        "",
        TRANSFER_TIMEOUT,
        &mut spool,
        git.baseline.capacity,
    )?;
    spool.rewind().cannot("read the bundle")?;
    let mut pack = BufReader::new(spool);
    let mut header = read_header(&mut pack)?;
    let mut references = references(&header);
    references.extend(stashes.iter().map(|id| (id.clone(), "refs/stash".into())));
    header.extend(extra_branches(&references).into_bytes());
    header.push(b'\n');

    let mut write = || {
        let mut file = AtomicWriteFile::open(target)?;
        file.write_all(&header)?;
        io::copy(&mut pack, &mut file)?;
        file.commit()
    };
    write().map_err(|error| {
        Error::users_file(format_args!("cannot write {}", target.display()), target, &error)
    })?;
    git.baseline.record_bundled(references.into_iter().map(|(id, _)| id))?;
    Ok(count)
}

/// The lines before the empty one at which the pack starts.
fn read_header(bundle: &mut impl BufRead) -> Result<Vec<u8>> {
    let mut header = Vec::new();
    let mut bundle = bundle.take(MAX_HEADER);
    while !header.ends_with(b"\n\n") {
        if bundle.read_until(b'\n', &mut header).cannot("read the bundle")? == 0 {
            return Err(Error::invalid("the guest's git gave no bundle", "Check that it is git."));
        }
    }
    header.pop();
    Ok(header)
}

/// The object ID and the name of each reference in a bundle's header.
fn references(header: &[u8]) -> Vec<(String, String)> {
    let header = String::from_utf8_lossy(header);
    let pairs = header.lines().filter_map(|line| line.split_once(' '));
    pairs.filter(|(id, _)| is_object_id(id)).map(|(id, name)| (id.into(), name.into())).collect()
}

/// Lines that make a branch of a detached `HEAD` and of each stash, since people fetch `refs/heads/*`.
fn extra_branches(references: &[(String, String)]) -> String {
    let branches = references.iter().filter(|(_, name)| name.starts_with("refs/heads/"));
    let mut covered: std::collections::HashSet<_> = branches.map(|(id, _)| id).collect();
    let mut lines = String::new();
    for (id, name) in references {
        let kind = match name.as_str() {
            "refs/stash" => "stash",
            name if name.ends_with("HEAD") && !name.starts_with("refs/") => "detached",
            _ => continue,
        };
        if covered.insert(id) {
            lines += &format!("{id} refs/heads/{kind}-{id:.7}\n");
        }
    }
    lines
}
