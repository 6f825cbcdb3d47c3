//! The one host key of a state directory's workspaces. No guest ever sees it.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use base::versioned;
use russh::keys::PrivateKey;
use russh::keys::ssh_key::private::Ed25519Keypair;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::Cannot;
use crate::state::StateDir;

/// The name under which a client looks the key up.
pub const KEY_ALIAS: &str = "microagent";

/// This is a stored format.
#[derive(Serialize, Deserialize)]
struct Stored {
    ed25519_seed: [u8; 32],
}

pub struct HostKey {
    pub key: PrivateKey,
    /// A file in OpenSSH's format, which holds only this key.
    pub known_hosts: PathBuf,
}

impl HostKey {
    /// Makes the key if there is none.
    pub fn open(state: &StateDir) -> Result<Self> {
        let folder = state.path().join("ssh");
        let lock = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            File::open(&folder).and_then(|lock| lock.lock().map(|()| lock))
        };
        let _lock = lock().cannot(format_args!("open {}", folder.display()))?;

        let path = folder.join("host_key.json");
        let stored = match versioned::read(&path)? {
            Some(stored) => stored,
            None => {
                let mut stored = Stored { ed25519_seed: [0; 32] };
                getrandom::fill(&mut stored.ed25519_seed)
                    .map_err(std::io::Error::other)
                    .cannot("make a host key")?;
                versioned::replace(&path, &stored).map(|()| stored)?
            }
        };

        let key = PrivateKey::from(Ed25519Keypair::from_seed(&stored.ed25519_seed));
        let known_hosts = folder.join("known_hosts");
        let line = format!("{KEY_ALIAS} {}\n", key.public_key().to_string());
        if fs::read_to_string(&known_hosts).ok().as_ref() != Some(&line) {
            fs::write(&known_hosts, line).cannot(format_args!("write {}", known_hosts.display()))?;
        }
        Ok(Self { key, known_hosts })
    }
}
