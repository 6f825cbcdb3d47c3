//! Reads the files of a folder, or of a tar archive in place.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use tar_core::EntryType;

use crate::Error;
use crate::error::{At, Result};
use crate::layers::{Archive, Compression, Limited, decompress};
use crate::limits::MAX_SYMLINKS;

/// An archive holds a few files for each layer.
const MAX_MEMBERS: usize = 100_000;

pub enum Files {
    Folder(PathBuf),
    Archive(File, HashMap<PathBuf, Member>),
}

pub enum Member {
    Data { offset: u64, len: u64 },
    Link(PathBuf),
}

impl Files {
    /// An archive that is compressed, or is a pipe, is first copied to a nameless file in `scratch`.
    pub fn open(path: &Path, scratch: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::NotFound(format!("{} does not exist", path.display())),
            _ => Error::Io(path.to_owned(), error),
        })?;
        let kind = file.metadata().at(path)?.file_type();
        if kind.is_dir() {
            return Ok(Self::Folder(path.to_owned()));
        }

        let mut reader = BufReader::new(file);
        let mut file = if kind.is_file() && Compression::of(reader.fill_buf().at(path)?).is_none() {
            reader.into_inner()
        } else {
            std::fs::create_dir_all(scratch).at(scratch)?;
            let mut copy = tempfile::tempfile_in(scratch).at(scratch)?;
            io::copy(&mut Limited(decompress(reader).at(path)?, &Default::default()), &mut copy).at(path)?;
            copy
        };

        file.rewind().at(path)?;
        let members = list(&file).at(path).map_err(|error| match error {
            Error::Io(..) => Error::Corrupt(format!("{} is not a whole tar archive", path.display())),
            other => other,
        })?;
        Ok(Self::Archive(file, members))
    }

    /// The file with this relative name and its length, if there is one.
    pub fn get(&self, name: &str) -> Result<Option<(Box<dyn Read + '_>, u64)>> {
        let mut name = normalise(Path::new(name));
        match self {
            Self::Folder(folder) => {
                let path = folder.join(name);
                let open = || Ok((Box::new(File::open(&path)?) as _, path.metadata()?.len()));
                path.is_file().then(open).transpose().at(&path)
            }
            Self::Archive(file, members) => {
                for _ in 0..MAX_SYMLINKS {
                    match members.get(&name) {
                        Some(&Member::Data { offset, len }) => {
                            return Ok(Some((Box::new(ReadAt(file, offset).take(len)), len)));
                        }
                        Some(Member::Link(target)) => name.clone_from(target),
                        None => break,
                    }
                }
                Ok(None)
            }
        }
    }
}

fn list(file: &File) -> io::Result<HashMap<PathBuf, Member>> {
    let mut archive = Archive::new(file);
    let mut members = HashMap::new();
    while let Some(entry) = archive.next()? {
        let (name, target) = (normalise(Path::new(&entry.path)), Path::new(&entry.target));
        let offset = archive.seek_past_contents()?;
        let member = match entry.kind {
            EntryType::Regular => Member::Data { offset, len: entry.len },
            EntryType::Symlink => Member::Link(normalise(&name.with_file_name(target))),
            EntryType::Link => Member::Link(normalise(target)),
            _ => continue,
        };

        // No file that an image refers to has a longer name.
        let short = |path: &Path| path.as_os_str().len() <= 512;
        if short(&name) && !matches!(&member, Member::Link(target) if !short(target)) {
            members.insert(name, member);
        }
        if members.len() > MAX_MEMBERS {
            return Err(io::Error::other(Error::TooLarge(format!(
                "its archive has more than {MAX_MEMBERS} files"
            ))));
        }
    }
    Ok(members)
}

/// A relative path with no `.` or `..`, which therefore stays inside the folder.
fn normalise(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut clean, component| {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => _ = clean.pop(),
            _ => {}
        }
        clean
    })
}

/// Reads from its own position, so that threads can share the file.
struct ReadAt<'a>(&'a File, u64);

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|len| self.1 += *len as u64)
    }
}
