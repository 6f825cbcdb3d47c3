//! Starter images, which are made from the distribution's packages and need no registry.

mod busybox;
mod debian;

use std::str::FromStr;

use base::{Progress, ScratchFolder};
use rootfs::{Image, ImageRef, Pull, Store};

use super::embedded::embedded_busybox;
use super::image_info::ImageInfo;
use super::packages::Packages;
use crate::error::Cannot;
use crate::state::StateDir;
use crate::{Error, Result};

/// The same release of Docker as Debian 13 has.
const PULLED_BUILDER: &str = "docker.io/library/docker:26.1.4-dind";

/// An image made from the distribution's packages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum StarterImage {
    /// A shell and the common tools, in 2 MiB.
    Busybox,
    /// Debian with apt, Python and git.
    Debian,
    /// Debian with Docker, compose, buildx and git.
    Docker,
    /// The same as `Debian`, with IPython, matplotlib and pandas.
    CodeInterpreter,
}

impl StarterImage {
    /// The name to run it by.
    pub fn name(self) -> &'static str {
        match self {
            Self::Busybox => "local/busybox",
            Self::Debian => "local/debian",
            Self::Docker => "local/docker",
            Self::CodeInterpreter => "local/code-interpreter",
        }
    }
}

impl FromStr for StarterImage {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().trim_start_matches("local/") {
            "busybox" => Ok(Self::Busybox),
            "debian" => Ok(Self::Debian),
            "docker" => Ok(Self::Docker),
            "code-interpreter" => Ok(Self::CodeInterpreter),
            _ => Err(Error::invalid(
                "the starter images are busybox, debian, docker and code-interpreter",
                "Name one of them.",
            )),
        }
    }
}

/// Puts starter images in the store of one state directory.
pub struct StarterImages<'a> {
    pub state: &'a StateDir,
    pub store: Store<'a>,
    pub progress: &'a dyn Progress,
}

impl StarterImages<'_> {
    /// If `image` is the embedded BusyBox image, ensures that it is in the store.
    pub fn unpack_embedded(&self, image: &ImageRef) -> Result<()> {
        let busybox = StarterImage::Busybox;
        if let ImageRef::Named(name) = image
            && embedded_busybox().is_some()
            && *name == busybox.name().parse()?
            && !self.store.has(name)?
        {
            self.provide(busybox, &Packages::new(self.progress, false))?;
        }
        Ok(())
    }

    /// The image that builds run in: `local/docker`, or Docker's own image on a host that cannot make that.
    pub fn provide_builder(&self) -> Result<Image> {
        let (own, pulled) = (StarterImage::Docker.name().parse()?, PULLED_BUILDER.parse()?);
        if !self.store.has(&own)?
            && !self.store.has(&pulled)?
            && let Err(error) = self.provide(StarterImage::Docker, &Packages::new(self.progress, false))
        {
            self.progress.notice(&format!("pulling {pulled} to build with, since {error}"));
        }
        let name = if self.store.has(&own)? { own } else { pulled };
        Ok(self.store.get(&ImageRef::Named(name), Pull::Missing)?)
    }

    pub fn provide(&self, image: StarterImage, packages: &Packages<'_>) -> Result<ImageInfo> {
        let name = image.name().parse()?;
        let progress = self.progress;
        let scratch =
            ScratchFolder::acquire(&self.state.path().join("setup")).cannot("make a scratch folder")?;
        if self.store.has(&name)? {
            let stored = self.store.get(&ImageRef::Named(name.clone()), Pull::Never)?;
            if !(image == StarterImage::Debian && debian::is_outdated(&stored)) {
                return Ok(ImageInfo::of(stored.listed));
            }
            progress.notice("renewing local/debian; workspaces that were made from the old one keep it");
        }

        let (layer, config) = match image {
            StarterImage::Busybox => busybox::make(scratch.path(), packages)?,
            StarterImage::Debian => debian::make(&debian::general(), packages, progress)?,
            StarterImage::Docker => debian::make(&debian::docker(), packages, progress)?,
            StarterImage::CodeInterpreter => debian::make(&debian::code_interpreter(), packages, progress)?,
        };
        Ok(ImageInfo::of(self.store.import(&layer, config, &name)?))
    }
}
