//! A series of sparse files, in one. This is a stored format. Numbers are 64-bit and little-endian.
//!
//! ```text
//! archive   MAGIC | a zstd stream | the SHA-256 of all before it
//! stream    the number of files | the space that they take | each file
//! file      its length | each extent, in order | an extent of no length
//! extent    its length | its offset | its bytes
//! ```
//!
//! Files have numbers and no names, so an archive names no path.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use base::{Amount, Digest, Progress, ScratchFolder, Tracked};

use crate::error::Cannot;
use crate::state::data_extents;
use crate::{Error, ErrorKind, Result};

const MAGIC: &[u8] = b"microagent export\n";

/// The hash is in hexadecimal.
const HASH_LEN: u64 = 64;

const MAX_FILES: u64 = 4096;
const MAX_FILE_LEN: u64 = 1 << 42;
const BLOCK: u64 = 4096;

/// What an import leaves free on the host's disk.
const SPARE_SPACE: u64 = 64 << 20;

fn space_for(extent: &Range<u64>) -> u64 {
    extent.end.next_multiple_of(BLOCK) - extent.start / BLOCK * BLOCK
}

fn write_numbers(sink: &mut impl Write, numbers: &[u64]) -> io::Result<()> {
    numbers.iter().try_for_each(|number| sink.write_all(&number.to_le_bytes()))
}

fn read_number(source: &mut impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    source.read_exact(&mut bytes).map(|()| u64::from_le_bytes(bytes))
}

/// Replaces the file at `path` once the new one is whole. Returns its length.
pub fn write(path: &Path, files: &[File], progress: &dyn Progress) -> Result<u64> {
    let write = || {
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, "it is not a regular file"));
        }
        let extents = files.iter().map(data_extents).collect::<io::Result<Vec<_>>>()?;
        let space = extents.iter().flatten().map(space_for).sum();
        let task = progress.begin("Exporting", Amount::Bytes(space));

        let mut archive = AtomicWriteFile::options().read(true).open(path)?;
        archive.set_permissions(Permissions::from_mode(0o600))?;
        archive.write_all(MAGIC)?;
        let mut stream = zstd::Encoder::new(BufWriter::new(&mut archive), 1)?;
        write_numbers(&mut stream, &[files.len() as u64, space])?;
        for (mut file, extents) in files.iter().zip(extents) {
            write_numbers(&mut stream, &[file.metadata()?.len()])?;
            for Range { start, end } in extents {
                write_numbers(&mut stream, &[end - start, start])?;
                file.seek(SeekFrom::Start(start))?;
                copy_exactly(&mut Tracked(file, &*task), &mut stream, end - start)?;
            }
            write_numbers(&mut stream, &[0])?;
        }
        stream.finish()?.flush()?;

        archive.rewind()?;
        let (hash, len) = Digest::copy(&mut archive, io::sink())?;
        archive.write_all(hash.hex().as_bytes())?;
        archive.commit().map(|()| len + HASH_LEN)
    };
    write().map_err(|error| Error::users_file(format_args!("cannot write {}", path.display()), path, &error))
}

fn copy_exactly(source: &mut impl Read, sink: &mut impl Write, len: u64) -> io::Result<()> {
    let copied = io::copy(&mut io::BufReader::with_capacity(256 << 10, source.take(len)), sink)?;
    if copied == len { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// An archive's files, in a folder that is removed with this.
pub struct Extracted {
    folder: ScratchFolder,
    archive: PathBuf,
}

impl Extracted {
    /// Checks the whole of the archive at `path`, and then writes its files into `folder`.
    pub fn open(path: &Path, folder: ScratchFolder, progress: &dyn Progress) -> Result<Self> {
        let extracted = Self { folder, archive: path.into() };
        let unreadable =
            |error| Error::users_file(format_args!("cannot read {}", path.display()), path, &error);
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(Error::invalid(
                format!("{} is not a regular file", path.display()),
                "Save the export in a file first.",
            ));
        }
        let mut file = File::open(path).map_err(unreadable)?;
        let mut magic = [0; MAGIC.len()];
        if file.read_exact_at(&mut magic, 0).is_err() || magic != MAGIC {
            let remedy =
                "Give a file from `microagent export`. `microagent images load` takes an image's archive.";
            return Err(Error::invalid(format!("{} is not an exported workspace", path.display()), remedy));
        }

        let len = file.metadata().map_err(unreadable)?.len().saturating_sub(HASH_LEN);
        let (found, _) = Digest::copy((&file).take(len), io::sink()).map_err(unreadable)?;
        let mut recorded = [0; HASH_LEN as usize];
        if file.read_exact(&mut recorded).is_err() || recorded != found.hex().as_bytes() {
            return Err(extracted.damaged("it is cut short, or has been altered"));
        }

        file.seek(SeekFrom::Start(MAGIC.len() as u64)).map_err(unreadable)?;
        let stream =
            zstd::Decoder::new(file.take(len.saturating_sub(MAGIC.len() as u64))).map_err(unreadable)?;
        extracted.extract(stream, progress).map_err(|error| match error.downcast::<Error>() {
            Ok(error) => error,
            Err(error) if error.raw_os_error().is_some() => Error::io("cannot unpack the export", &error),
            Err(error) => extracted.damaged(error),
        })?;
        Ok(extracted)
    }

    fn extract(&self, mut stream: impl Read, progress: &dyn Progress) -> io::Result<()> {
        let (count, mut space) = (read_number(&mut stream)?, read_number(&mut stream)?);
        if count > MAX_FILES {
            return Err(io::Error::other(format!("it has more than {MAX_FILES} files")));
        }
        self.check_space(space).map_err(io::Error::other)?;
        let task = progress.begin("Importing", Amount::Bytes(space));

        for number in 0..count as usize {
            let (mut file, len) = (File::create_new(self.path(number))?, read_number(&mut stream)?);
            let misplaced = || io::Error::other("a file in it is larger than it says, or than a disk can be");
            file.set_len(Some(len).filter(|len| *len <= MAX_FILE_LEN).ok_or_else(misplaced)?)?;

            let mut last_end = 0;
            while let extent_len @ 1.. = read_number(&mut stream)? {
                let start = read_number(&mut stream)?;
                let end = start
                    .checked_add(extent_len)
                    .filter(|end| start >= last_end && *end <= len)
                    .ok_or_else(misplaced)?;
                space = space.checked_sub(space_for(&(start..end))).ok_or_else(misplaced)?;
                file.seek(SeekFrom::Start(start))?;
                copy_exactly(&mut Tracked(&mut stream, &*task), &mut file, extent_len)?;
                last_end = end;
            }
        }
        Ok(())
    }

    fn check_space(&self, space: u64) -> Result<()> {
        let disk = rustix::fs::statvfs(self.folder.path())
            .map_err(io::Error::from)
            .cannot("measure the free space")?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        if space.saturating_add(SPARE_SPACE) <= free {
            return Ok(());
        }
        let message = format!(
            "the export takes {} MiB, and the state directory has {} MiB free",
            space >> 20,
            free >> 20
        );
        Err(Error::new(
            ErrorKind::ResourceExhausted,
            message,
            "Free some space, or give another --state-dir.",
        ))
    }

    pub fn path(&self, number: usize) -> PathBuf {
        self.folder.path().join(number.to_string())
    }

    /// Moves a file out, so that no two things are made of one.
    pub fn take(&self, number: usize, to: &Path) -> Result<()> {
        match std::fs::rename(self.path(number), to) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(self.damaged("a file is missing from it"))
            }
            moved => moved.cannot("unpack the export"),
        }
    }

    pub fn damaged(&self, why: impl std::fmt::Display) -> Error {
        Error::invalid(
            format!("cannot import {}: {why}", self.archive.display()),
            "Copy it again, or export it again.",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extract(folder: &Path, bytes: &[u8]) -> Result<Extracted> {
        std::fs::write(folder.join("given"), bytes).unwrap();
        Extracted::open(
            &folder.join("given"),
            ScratchFolder::acquire(&folder.join("out")).unwrap(),
            &base::Silent,
        )
    }

    #[test]
    fn holes_are_kept_and_any_cut_or_changed_byte_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let sparse = tempfile::tempfile().unwrap();
        sparse.write_all_at(b"late", 1 << 30).unwrap();
        write(&folder.path().join("made"), &[tempfile::tempfile().unwrap(), sparse], &base::Silent).unwrap();
        let bytes = std::fs::read(folder.path().join("made")).unwrap();

        let extracted = extract(folder.path(), &bytes).unwrap();
        let (file, mut late) = (File::open(extracted.path(1)).unwrap(), [0; 4]);
        file.read_exact_at(&mut late, 1 << 30).unwrap();
        assert_eq!((&late, data_extents(&file).unwrap().len()), (b"late", 1));
        drop(extracted);

        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert!(
                extract(folder.path(), &changed).is_err() && extract(folder.path(), &bytes[..at]).is_err(),
                "{at}"
            );
            assert!(!folder.path().join("out").exists());
        }
    }

    #[test]
    fn a_stream_with_a_true_hash_is_still_held_to_what_it_declares() {
        let folder = tempfile::tempdir().unwrap();
        for (numbers, expected) in [
            (&[MAX_FILES + 1, 0][..], "more than 4096 files"),
            (&[1, u64::MAX], "MiB free"),
            (&[1, 0, u64::MAX], "larger than it says"),
            (&[1, 0, 8, 8, 0, 0, 0], "larger than it says"),
            (&[1, 8192, 8, 8, u64::MAX, 0, 0], "larger than it says"),
            (&[1, 8192, 8, 8, 0, 0, 8, 0, 0, 0], "larger than it says"),
            (&[2, 0, 0, 0], "cannot import"),
        ] {
            let stream: Vec<_> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
            let bytes = [MAGIC, &zstd::encode_all(&stream[..], 1).unwrap()].concat();
            let error = extract(folder.path(), &[&bytes, Digest::of(&bytes).hex().as_bytes()].concat())
                .err()
                .unwrap();
            assert!(error.to_string().contains(expected), "{numbers:?}: {error}");
        }
    }
}
