//! The archives that callers send for a template's COPY steps. They are unpacked only in the builder's guest.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::http::StatusCode;
use microagent::Error;
use parking_lot::Mutex;

use crate::e2b::error::{ApiError, Result};
use crate::e2b::{is_same_secret, new_token};

const MAX_OFFERS: usize = 1024;

/// The most that the archives may take together.
const MAX_BYTES: u64 = 8 << 30;

/// An archive is removed once it is this old.
const KEPT_FOR: Duration = Duration::from_secs(2 * 3600);

pub struct Uploads {
    folder: PathBuf,
    /// The token of each URL that may still be used, and the hash of its files. Oldest first.
    offers: Mutex<VecDeque<(String, String)>>,
    /// Held during an upload, so that two cannot both take the room that is left.
    turn: Mutex<()>,
}

fn cannot_store(error: io::Error) -> ApiError {
    Error::io("cannot store the template's files", &error).into()
}

impl Uploads {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, offers: Mutex::default(), turn: Mutex::default() }
    }

    /// Whether the archive is here already, and the token with which it can be sent once.
    pub fn offer(&self, hash: &str) -> Result<(bool, String)> {
        let path = self.path(hash)?;
        let is_present =
            fs::File::open(path).and_then(|file| file.set_modified(std::time::SystemTime::now())).is_ok();
        let (token, mut offers) = (new_token(), self.offers.lock());
        if offers.len() == MAX_OFFERS {
            offers.pop_front();
        }
        offers.push_back((token.clone(), hash.into()));
        Ok((is_present, token))
    }

    pub fn receive(&self, token: &str, body: impl Read) -> Result<()> {
        let mut offers = self.offers.lock();
        let index = offers.iter().position(|(offered, _)| is_same_secret(token, offered));
        let (_, hash) = index
            .and_then(|index| offers.remove(index))
            .ok_or(ApiError::unauthorized("the upload's token"))?;
        drop(offers);

        let _turn = self.turn.lock();
        fs::create_dir_all(&self.folder).map_err(cannot_store)?;
        let room = MAX_BYTES.saturating_sub(self.remove_old());
        let mut file = tempfile::NamedTempFile::new_in(&self.folder).map_err(cannot_store)?;
        if io::copy(&mut body.take(room + 1), &mut file).map_err(cannot_store)? > room {
            let message = format_args!("the files of recent builds come to over {} GiB", MAX_BYTES >> 30);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        file.persist(self.path(&hash)?).map(drop).map_err(|failure| cannot_store(failure.error))
    }

    /// Puts an archive in a build's context, as `HASH.tar`.
    pub fn link(&self, hash: &str, context: &Path) -> Result<()> {
        match fs::hard_link(self.path(hash)?, context.join(format!("{hash}.tar"))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(ApiError::invalid("a COPY step's files were not uploaded"))
            }
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(cannot_store(error)),
            _ => Ok(()),
        }
    }

    fn path(&self, hash: &str) -> Result<PathBuf> {
        check_hash(hash).map(|()| self.folder.join(hash))
    }

    /// Returns the bytes that are left.
    fn remove_old(&self) -> u64 {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let kept_len = |file: fs::DirEntry| {
            let found = file.metadata().ok()?;
            let is_old = found.modified().ok()?.elapsed().is_ok_and(|age| age > KEPT_FOR);
            (!(is_old && fs::remove_file(file.path()).is_ok())).then_some(found.len())
        };
        files.filter_map(kept_len).sum()
    }
}

pub fn check_hash(hash: &str) -> Result<()> {
    if (1..=128).contains(&hash.len()) && hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Ok(());
    }
    Err(ApiError::invalid("the hash of a COPY step's files is not in hex digits"))
}
