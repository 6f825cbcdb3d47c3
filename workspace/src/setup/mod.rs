//! Gets a new host ready: system packages, the kernel, and starter images. It needs no registry.

mod busybox;
mod debian;

use std::str::FromStr;

use base::{Amount, LockedFolder};
use rootfs::{ImageRef, Pull};
use serde::Serialize;

use crate::error::{Cannot, RUN_DOCTOR};
use crate::tools::Packages;
use crate::{Backend, Error, Exec, Host, ImageInfo, Isolation, KernelInfo, Profile, Result, Spec, Summary};

/// An image made from the distribution's packages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum StarterImage {
    /// A shell and the common tools, in 2 MiB.
    Busybox,
    /// Debian with apt, Python and git.
    Debian,
}

impl StarterImage {
    /// The name to run it by.
    pub fn name(self) -> &'static str {
        match self {
            Self::Busybox => "local/busybox",
            Self::Debian => "local/debian",
        }
    }
}

impl FromStr for StarterImage {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().trim_start_matches("local/") {
            "busybox" => Ok(Self::Busybox),
            "debian" => Ok(Self::Debian),
            _ => Err(Error::invalid("the starter images are busybox and debian", "Name one of them.")),
        }
    }
}

/// What [`Host::setup`] may do, and should make.
#[derive(Debug, Clone, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct Setup {
    /// Install missing system packages with apt, through sudo if need be
    #[cfg_attr(feature = "clap", arg(short, long))]
    yes: bool,

    /// Also make this starter image: debian has Python and git
    #[cfg_attr(feature = "clap", arg(long))]
    image: Vec<StarterImage>,
}

impl Setup {
    /// Lets setup install missing system packages with apt, through sudo if need be.
    pub fn install_packages(self, allowed: bool) -> Self {
        Self { yes: allowed, ..self }
    }

    /// Makes this image as well as busybox.
    pub fn image(mut self, image: StarterImage) -> Self {
        self.image.push(image);
        self
    }
}

/// What a host has after setup.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct SetupReport {
    /// The back end that booted the test guest.
    pub backend: Backend,
    /// What kept that guest in.
    pub isolation: Isolation,
    /// The default kernel.
    pub kernel: KernelInfo,
    /// The starter images.
    pub images: Vec<ImageInfo>,
}

impl Host {
    /// Provides whatever is missing, and boots a guest to prove it. It is safe to repeat.
    pub fn setup(&self, setup: &Setup) -> Result<SetupReport> {
        self.check_trusted("setting the host up")?;
        let packages = Packages::new(&*self.progress, setup.yes);
        packages.provide(self.backend.select()?.needs(), "the emulated back end")?;
        let kernel = self.provide_kernel(&packages)?;
        let extra = setup.image.iter().copied().filter(|image| *image != StarterImage::Busybox);
        let wanted = [StarterImage::Busybox].into_iter().chain(extra);
        let images = wanted.map(|image| self.provide_image(image, &packages)).collect::<Result<_>>()?;
        let Summary { backend, isolation, .. } = self.test_boot()?;
        Ok(SetupReport { backend, isolation, kernel, images })
    }

    /// If `image` is the one that this program carries, makes sure that it is in the store.
    pub(crate) fn unpack_image(&self, image: &ImageRef) -> Result<()> {
        let busybox = StarterImage::Busybox;
        if let ImageRef::Named(name) = image
            && crate::embedded::busybox().is_some()
            && *name == busybox.name().parse()?
            && !self.store().has(name)?
        {
            self.provide_image(busybox, &Packages::new(&*self.progress, false))?;
        }
        Ok(())
    }

    fn provide_image(&self, image: StarterImage, packages: &Packages<'_>) -> Result<ImageInfo> {
        let (name, progress) = (image.name().parse()?, &*self.progress);
        let scratch =
            LockedFolder::acquire(&self.state_dir().join("setup")).cannot("make a scratch folder")?;
        if self.store().has(&name)? {
            let stored = self.store().get(&ImageRef::Named(name.clone()), Pull::Never)?;
            if !(image == StarterImage::Debian && debian::is_outdated(&stored)) {
                return Ok(ImageInfo::of(stored.listed));
            }
            progress.notice("renewing local/debian; workspaces that were made from the old one keep it");
        }
        let (layer, config) = match image {
            StarterImage::Busybox => busybox::make(scratch.path(), packages)?,
            StarterImage::Debian => debian::make(packages, progress)?,
        };
        Ok(ImageInfo::of(self.store().import(&layer, config, &name)?))
    }

    /// Boots busybox, and checks that a command's output comes back.
    pub(crate) fn test_boot(&self) -> Result<Summary> {
        let _task = self.progress.begin("Booting a guest", Amount::Unknown);
        let spec = Spec::new(StarterImage::Busybox.name()).profile(Profile::Tiny);
        let output =
            self.run(&spec, &Exec::new(["echo", "ready"]).timeout(std::time::Duration::from_secs(120)))?;
        if output.stdout.bytes != b"ready\n" {
            let message =
                format!("a guest booted, but its test command ended as {:?}", output.summary.exit.status);
            return Err(Error::invalid(message, RUN_DOCTOR));
        }
        Ok(output.summary)
    }
}
