//! Building images from Dockerfiles.

use super::host::Host;
use crate::Result;
use crate::assets::ImageInfo;
use crate::config::Build;
use crate::spec::BuildPlan;

impl Host {
    /// Builds an image with BuildKit, in a guest, and returns it under each of its names. The first build provides
    /// the builder. Its output goes to [`Progress::output`](crate::Progress::output).
    pub fn build_image(&self, build: &Build) -> Result<Vec<ImageInfo>> {
        let plan = BuildPlan::new(self.context.plan_context(), build)?;
        Ok(self.context.build(plan)?.into_iter().map(ImageInfo::of).collect())
    }
}
