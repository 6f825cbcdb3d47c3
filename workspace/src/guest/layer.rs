//! Reads a guest's changes to its root as an OCI layer.

use std::fs::File;
use std::io;
use std::io::Write;
use std::path::Path;

use protocol::agent::{AgentRequest, Answer};
use protocol::frame::Frame;

use super::agent::{AGENT_TIMEOUT, Agent, guest_error};
use crate::Result;
use crate::error::Cannot;

impl Agent<'_> {
    /// Writes the guest's layer to `path`, failing after `limit` bytes. The image store validates it as
    /// untrusted.
    pub fn save_layer(&self, whole: bool, path: &Path, mut limit: u64) -> Result<()> {
        // Comparing a large image with little changed in it sends nothing for a long time.
        let mut frames = self.begin(&AgentRequest::Layer { whole }, 10 * AGENT_TIMEOUT)?;
        let mut file = File::create_new(path).cannot("write the layer")?;
        loop {
            let frame = frames
                .receive::<Answer<()>>()
                .and_then(|frame| frame.ok_or(io::ErrorKind::UnexpectedEof.into()));
            match frame {
                Ok(Frame::Data(_)) => {}
                Ok(Frame::Message(answer)) => return answer.map_err(guest_error),
                Err(error) => return Err(self.connection_error(&error)),
            }

            let too_large = || {
                self.connection_error(&io::Error::new(
                    io::ErrorKind::InvalidData,
                    "it is more than the guest can hold",
                ))
            };
            limit = limit.checked_sub(frames.data().len().max(1) as u64).ok_or_else(too_large)?;
            file.write_all(frames.data()).cannot("write the layer")?;
        }
    }
}
