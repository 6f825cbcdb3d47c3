//! Holds a spec to an operator's limits, before anything that it names is opened.

use base::Progress;
use rootfs::ImageRef;

use super::{Environment, Spec};
use crate::bounds::{Access, Fence};
use crate::{Error, ErrorKind, Result};

impl Environment {
    /// Its files are read now and never again, since a caller may be able to change them.
    pub(crate) fn keep_within(&mut self, fence: &Fence, progress: &dyn Progress) -> Result<()> {
        self.env_file.iter().try_for_each(|path| fence.paths.check(path, Access::Read))?;
        let variables = self.resolve(progress)?;
        if variables.inherits {
            let message = "this server does not allow a variable that takes its value from the host";
            return Err(Error::new(ErrorKind::PolicyDenied, message, "Give it as NAME=VALUE."));
        }
        *self = Self::default();
        variables.values.into_iter().for_each(|(name, value)| self.set(name, value));
        Ok(())
    }
}

impl Spec {
    /// This spec with what the operator supplies. One that `has_parent` takes its security from that.
    pub(super) fn within(mut self, fence: &Fence, has_parent: bool, progress: &dyn Progress) -> Result<Self> {
        if !has_parent {
            self.restraints.security = self.restraints.security.or(fence.security);
            self.restraints.checked()?.check_no_looser(fence.security)?;
        }
        self.environment.keep_within(fence, progress)?;
        self.networking.secrets.borrow_from(&fence.secrets)?;

        let image = self.image.as_ref().map(|image| image.parse::<ImageRef>()).transpose()?;
        let placed = self.files.iter().map(|file| &file.source);
        let read = self.rootfs.iter().chain(&self.kernel).chain(&self.networking.ca_cert).chain(placed);
        for path in read.map(AsRef::as_ref).chain(image.as_ref().and_then(ImageRef::path)) {
            fence.paths.check(path, Access::Read)?;
        }
        for path in self.trace_devices.iter().chain(&self.artifacts_dir) {
            fence.paths.check(path, Access::Write)?;
        }
        for volume in self.volume.iter_mut().chain(&mut self.disk).chain(&mut self.bundle) {
            fence.paths.check(&volume.source, Access::Copy)?;
            volume.infer()?;
            fence.check_volume(&volume.source, volume.kind, volume.read_only)?;
        }
        Ok(self)
    }
}
