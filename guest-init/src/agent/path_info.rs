//! Describes what is at a path.

use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use protocol::user_files::PathInfo;

use crate::user::Names;

/// As much as ext4 holds for one file.
const MAX_ATTRIBUTES_LEN: usize = 4096;

pub fn describe(path: &Path, names: &Names) -> io::Result<PathInfo> {
    let found = path.symlink_metadata()?;
    let link_target = found.is_symlink().then(|| path.read_link()).transpose()?;
    let target = link_target.as_ref().and_then(|_| path.metadata().ok());
    Ok(PathInfo {
        path: path.as_os_str().as_bytes().into(),
        mode: target.as_ref().unwrap_or(&found).mode(),
        link_target: link_target.map(|target| target.into_os_string().into_vec()),
        size: found.len(),
        owner: names.user(found.uid()),
        group: names.group(found.gid()),
        modified: (found.mtime(), found.mtime_nsec() as u32),
        attributes: attributes(path),
    })
}

fn attributes(path: &Path) -> Vec<(String, String)> {
    let (mut names, mut values) = ([0; MAX_ATTRIBUTES_LEN], [0; MAX_ATTRIBUTES_LEN]);
    let names_len = rustix::fs::listxattr(path, &mut names).unwrap_or(0);
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();

    let mut room = MAX_ATTRIBUTES_LEN;
    let read = |name: &[u8]| {
        let len = rustix::fs::getxattr(path, name, &mut values).ok()?;
        room = room.checked_sub(len)?;
        Some((text(name), text(&values[..len])))
    };
    names[..names_len]
        .split(|byte| *byte == 0)
        .filter(|name| name.starts_with(b"user."))
        .filter_map(read)
        .collect()
}
