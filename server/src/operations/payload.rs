//! How bytes travel between a caller and an operation.

use std::io::{self, Read, Write};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use microagent::{Result, Stream};
use tokio::sync::mpsc;

use crate::invalid;

/// The limits and streams that a protocol gives to one call.
pub struct Transport {
    /// The bytes of output in a result, unless its caller asks for more.
    pub default_limit: u64,
    /// The largest limit that a caller can ask for.
    pub max_limit: u64,
    /// The default encoding of `exec`'s output.
    pub encoding: Encoding,
    /// Whether a model reads the result. Long output then keeps both its ends.
    pub is_for_model: bool,
    /// How long a call may wait. A command that outlasts this carries on as a job.
    pub job_after: Option<Duration>,
    /// Where output is streamed, if the caller asked for streaming.
    pub live: Option<mpsc::Sender<Chunk>>,
    pub upload: Option<Box<dyn Read + Send>>,
}

pub enum Chunk {
    /// The command has started, so the response's status can be sent.
    Started,
    Output(Stream, Vec<u8>),
}

#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String")]
pub enum Encoding {
    #[serde(rename = "utf-8")]
    Utf8,
    #[serde(rename = "base64")]
    Base64,
}

impl TryFrom<String> for Encoding {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, &'static str> {
        match name.to_ascii_lowercase().as_str() {
            "utf-8" | "utf8" | "text" => Ok(Self::Utf8),
            "base64" => Ok(Self::Base64),
            _ => Err("the encodings are utf-8 and base64"),
        }
    }
}

impl Encoding {
    pub fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Utf8 => String::from_utf8_lossy(bytes).into(),
            Self::Base64 => BASE64_STANDARD.encode(bytes),
        }
    }

    pub fn decode(self, field: &str, mut text: String) -> Result<Vec<u8>> {
        if self == Self::Utf8 {
            return Ok(text.into());
        }
        text.retain(|c| !c.is_ascii_whitespace());
        let refused = |error| {
            invalid(format!("{field} is not base64: {error}"), "Use the standard alphabet, with padding.")
        };
        BASE64_STANDARD.decode(text).map_err(refused)
    }
}

impl Transport {
    /// The byte limit for a result. `asked` is the value of the request's `field`, if it was given.
    pub fn limit(&self, field: &str, asked: Option<u64>) -> Result<usize> {
        match asked.unwrap_or(self.default_limit) {
            limit if limit <= self.max_limit => Ok(limit as usize),
            _ => Err(invalid(format!("{field} is over {} bytes", self.max_limit), "Ask for less at a time.")),
        }
    }

    /// Shortens a wait to what the caller's client allows.
    pub fn wait(&self, asked: Duration) -> Duration {
        self.job_after.map_or(asked, |limit| asked.min(limit))
    }

    /// Streams a chunk to the caller. It blocks while the caller is slow, and fails once the caller has gone.
    pub fn send(&self, chunk: Chunk) -> io::Result<()> {
        let Some(live) = &self.live else { return Err(io::ErrorKind::BrokenPipe.into()) };
        live.blocking_send(chunk).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Write for &Transport {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(Chunk::Output(Stream::Stdout, bytes.into())).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
