//! JSON files that outlive a release. Each carries a `format` number, and is replaced whole or not
//! at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

/// Why a stored record cannot be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It is not the JSON that it should be.
    #[error("{} is damaged: {}", .0.display(), .1)]
    Damaged(PathBuf, String),
    /// It was written by a later release.
    #[error("{} has format {}, which is newer than this release reads", .0.display(), .1)]
    NewerFormat(PathBuf, u32),
    /// A system call failed.
    #[error("{}: {}", .0.display(), .1)]
    Io(PathBuf, io::Error),
}

fn io_error(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Io(path.into(), error)
}

#[derive(Deserialize)]
struct Heading {
    format: u32,
}

#[derive(Serialize)]
struct Envelope<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// Reads the file at `path`, if there is one. Every stored record is decoded here.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result.map_err(io_error(path))?,
    };
    let damaged = |error: serde_json::Error| Error::Damaged(path.to_owned(), error.to_string());
    let Heading { format } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if format > FORMAT {
        return Err(Error::NewerFormat(path.to_owned(), format));
    }
    serde_json::from_slice(&bytes).map(Some).map_err(damaged)
}

/// Replaces the file at `path` durably, creating its folder if need be.
pub fn write(path: &Path, content: &impl Serialize) -> Result<(), Error> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(io_error(path))?;
    replace(path, content)
}

/// The same, in a folder that must not come back if it has been removed.
pub fn replace(path: &Path, content: &impl Serialize) -> Result<(), Error> {
    let replace = || {
        let mut file = AtomicWriteFile::open(path)?;
        file.write_all(&encode(content)?)?;
        file.commit()
    };
    replace().map_err(io_error(path))
}

/// Replaces a file that has one writer, and makes `others` durable in the same wait. A power cut leaves the old file or
/// the new one whole, and may leave the old one until its folder is synced. If only one of `others` fails, the file is
/// still replaced.
pub fn replace_beside(path: &Path, content: &impl Serialize, others: &[&File]) -> Result<(), Error> {
    through_draft(path, content, |file, rename| {
        let (own, others) = crate::durable::sync_beside(file, others.iter().copied());
        own.and_then(|()| rename()).and(others)
    })
}

/// Durably replaces a file that has one writer. `needed` become durable first, in the same wait as its contents.
pub fn replace_after(path: &Path, content: &impl Serialize, needed: &[File]) -> Result<(), Error> {
    through_draft(path, content, |file, rename| {
        crate::durable::sync_together([file].into_iter().chain(needed))?;
        rename()?;
        File::open(path.with_file_name("."))?.sync_all()
    })
}

/// Writes `content` under a hidden name. `finish` is given that file, and what renames it into place.
fn through_draft(
    path: &Path,
    content: &impl Serialize,
    finish: impl FnOnce(&File, &dyn Fn() -> io::Result<()>) -> io::Result<()>,
) -> Result<(), Error> {
    let draft = path.with_file_name(format!(".{}", path.file_name().unwrap_or_default().display()));
    let replace = || {
        let mut file = File::create(&draft)?;
        file.write_all(&encode(content)?)?;
        finish(&file, &|| fs::rename(&draft, path))
    };
    replace().inspect_err(|_| _ = fs::remove_file(&draft)).map_err(io_error(path))
}

/// Replaces a file that has one writer and need not survive a power cut.
pub fn write_lightly(path: &Path, content: &impl Serialize) -> Result<(), Error> {
    let draft = path.with_extension("new");
    encode(content)
        .and_then(|json| fs::write(&draft, json))
        .and_then(|()| fs::rename(&draft, path))
        .map_err(io_error(path))
}

fn encode(content: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec_pretty(&Envelope { format: FORMAT, content })?)
}

/// A file is written under a hidden name and then renamed, and a kill can come between. These are
/// the files in `folder` that have got no further, or have not yet.
pub fn half_written(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b".")).map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_newer_format_is_refused_by_name() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/state.json");
        assert!(read::<Value>(&path).unwrap().is_none());
        write(&path, &json!({ "a": 1 })).unwrap();
        assert_eq!(read::<Value>(&path).unwrap(), Some(json!({ "format": 1, "a": 1 })));
        fs::write(&path, r#"{"format": 2, "a": "changed"}"#).unwrap();
        assert!(matches!(read::<Value>(&path), Err(Error::NewerFormat(_, 2))));
    }
}
