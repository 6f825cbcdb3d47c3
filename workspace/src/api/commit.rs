//! Turning a workspace's changes into an image.

use base::Amount;
use rootfs::{ImageName, RunConfig};

use super::workspace::Workspace;
use crate::assets::ImageInfo;
use crate::guest::Agent;
use crate::state::Base;
use crate::{Error, Result};

impl Workspace {
    /// Stores an image called `image`: the workspace's own, with one more layer that holds its changes.
    /// It must not be live. Its volumes, variables and other settings are left out.
    pub fn commit(&self, image: &str) -> Result<ImageInfo> {
        self.context.policy.check_trusted("making images")?;
        let name: ImageName = image.parse()?;
        if name.digest().is_some() {
            return Err(Error::invalid(
                format!("{image} has a digest, and a new image has none yet"),
                "Give a name and a tag.",
            ));
        }

        let scratch = self.context.state.private_scratch()?;
        let layer = scratch.path().join("layer.tar");
        let store = self.context.store();
        let base = self.with_maintenance_vm(("commit", false), |guest, folder, definition| {
            let agent = Agent(&*guest);
            // The layer holds only differences, so the base must be the one that the guest started from.
            self.context.verified_base(folder, definition)?;
            let base = match definition.base {
                Base::Image { digest, .. } => Some(store.by_digest(digest)?),
                Base::File(_) => None,
            };
            let _task = self.context.progress.begin("Reading the changes", Amount::Unknown);
            agent.save_layer(base.is_none(), &layer, self.context.copy_limit(folder, definition))?;
            Ok(base)
        })?;

        Ok(ImageInfo::of(match base {
            Some(base) => store.extend(&base, &layer, &format!("microagent commit {}", self.name), &name)?,
            None => store.import(&layer, RunConfig::default(), &name)?,
        }))
    }
}
