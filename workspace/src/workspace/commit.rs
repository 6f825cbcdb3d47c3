//! Turning a workspace's changes into an image.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use base::Amount;
use protocol::agent::{AgentRequest, Answer};
use protocol::frame::Frame;
use rootfs::{ImageName, RunConfig};

use super::agent::{Agent, TIMEOUT, in_guest};
use crate::error::Cannot;
use crate::state::Base;
use crate::{Error, ImageInfo, Result, Workspace};

impl Workspace {
    /// Stores an image called `image`: the workspace's own, with one more layer that holds its changes.
    /// It must not be live. Its volumes, variables and other settings are left out.
    pub fn commit(&self, image: &str) -> Result<ImageInfo> {
        self.host.check_trusted("making images")?;
        let name: ImageName = image.parse()?;
        if name.digest().is_some() {
            return Err(Error::invalid(
                format!("{image} has a digest, and a new image has none yet"),
                "Give a name and a tag.",
            ));
        }
        let scratch = self.host.private_scratch()?;
        let (layer, store) = (scratch.path().join("layer.tar"), self.host.store());
        let base = self.with_maintenance_vm(("commit", false), |guest, folder, definition| {
            let errands = super::Agent(&*guest);
            // A layer of differences means nothing over any other filesystem.
            self.host.verified_base(folder, definition)?;
            let base = match definition.base {
                Base::Image { digest, .. } => Some(store.by_digest(digest)?),
                Base::File(_) => None,
            };
            let _task = self.host.progress.begin("Reading the changes", Amount::Unknown);
            errands
                .save_layer(base.is_none(), &layer, self.host.copy_limit(folder, definition))
                .map(|()| base)
        })?;
        Ok(ImageInfo::of(match base {
            Some(base) => store.extend(&base, &layer, &format!("microagent commit {}", self.name), &name)?,
            None => store.import(&layer, RunConfig::default(), &name)?,
        }))
    }
}

impl Agent<'_> {
    /// The store then checks the layer as it would any stranger's.
    fn save_layer(&self, whole: bool, path: &Path, mut limit: u64) -> Result<()> {
        // Comparing a large image with little changed in it sends nothing for a long time.
        let mut frames = self.begin(&AgentRequest::Layer { whole }, 10 * TIMEOUT)?;
        let mut file = File::create_new(path).cannot("write the layer")?;
        loop {
            match frames
                .receive::<Answer<()>>()
                .and_then(|frame| frame.ok_or(io::ErrorKind::UnexpectedEof.into()))
            {
                Ok(Frame::Data(_)) => {}
                Ok(Frame::Message(answer)) => return answer.map_err(in_guest),
                Err(error) => return Err(self.broke(&error)),
            }
            let too_much = || {
                self.broke(&io::Error::new(io::ErrorKind::InvalidData, "it is more than the guest can hold"))
            };
            limit = limit.checked_sub(frames.data().len().max(1) as u64).ok_or_else(too_much)?;
            file.write_all(frames.data()).cannot("write the layer")?;
        }
    }
}
