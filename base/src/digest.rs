//! SHA-256 digests.

use std::fmt;
use std::io::{self, Read, Write};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// A SHA-256 digest. It is written `sha256:` and 64 hex digits, and read with or without the prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest([u8; 32]);

impl Digest {
    /// The digest of `bytes`.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Copies `source` to `sink`, and returns the digest and length of what passed.
    pub fn copy(mut source: impl Read, mut sink: impl Write) -> io::Result<(Self, u64)> {
        let (mut hasher, mut len, mut buffer) = (Sha256::new(), 0, vec![0; 256 << 10]);
        loop {
            match source.read(&mut buffer) {
                Ok(0) => return Ok((Self(hasher.finalize().into()), len)),
                Ok(count) => {
                    hasher.update(&buffer[..count]);
                    sink.write_all(&buffer[..count])?;
                    len += count as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Its bytes.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// The 64 hex digits.
    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    /// The first 12, for people to read.
    pub fn short(&self) -> String {
        hex::encode(&self.0[..6])
    }
}

impl FromStr for Digest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; 32];
        let digits = text.trim().to_ascii_lowercase();
        hex::decode_to_slice(digits.strip_prefix("sha256:").unwrap_or(&digits), &mut bytes)
            .map_err(|_| format!("\"{text:.80}\" is not a SHA-256 digest of 64 hex digits"))?;
        Ok(Self(bytes))
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}
