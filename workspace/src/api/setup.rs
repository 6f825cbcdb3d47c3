//! Gets a new host ready: system packages, the kernel, and starter images. It needs no registry.

use std::path::PathBuf;

use base::Amount;
use clap::Args;
use serde::Serialize;

use super::host::Host;
use super::run::Summary;
use crate::assets::{ImageInfo, KernelInfo, Packages, StarterImage};
use crate::config::{Backend, Exec, Isolation, Profile};
use crate::error::RUN_DOCTOR;
use crate::spec::Spec;
use crate::vm::SelectedBackend;
use crate::{Error, Result};

/// Settings for [`Host::setup`].
#[derive(Debug, Clone, Default, Args)]
#[command(about = None, long_about = None)]
pub struct Setup {
    /// Install missing system packages with apt, through sudo if need be
    #[arg(short, long)]
    yes: bool,

    /// Also make this starter image: debian has Python and git, docker has Docker and compose, and code-interpreter has IPython
    #[arg(long)]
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
    /// What isolated the test guest from the host.
    pub isolation: Isolation,
    /// The default kernel.
    pub kernel: KernelInfo,
    /// The starter images.
    pub images: Vec<ImageInfo>,
}

impl Host {
    /// Installs or builds whatever is missing, and boots a test guest. It is safe to repeat.
    pub fn setup(&self, setup: &Setup) -> Result<SetupReport> {
        self.context.policy.check_trusted("setting the host up")?;
        let packages = Packages::new(&*self.context.progress, setup.yes);
        packages.provide(SelectedBackend::select(self.context.backend)?.needs(), "the emulated back end")?;
        let kernel = self.context.kernels().provide(&packages)?;

        let extra = setup.image.iter().copied().filter(|image| *image != StarterImage::Busybox);
        let wanted = [StarterImage::Busybox].into_iter().chain(extra);
        let images = wanted
            .map(|image| self.context.starter_images().provide(image, &packages))
            .collect::<Result<_>>()?;

        let Summary { backend, isolation, .. } = self.test_boot(None)?;
        Ok(SetupReport { backend, isolation, kernel, images })
    }

    /// Makes a starter image unless it is in the store. It installs no system package.
    #[doc(hidden)]
    pub fn provide_starter_image(&self, image: StarterImage) -> Result<ImageInfo> {
        self.context.policy.check_trusted("setting the host up")?;
        self.context.starter_images().provide(image, &Packages::new(&*self.context.progress, false))
    }

    /// Boots busybox, and checks that a command's output comes back.
    pub(crate) fn test_boot(&self, kernel: Option<PathBuf>) -> Result<Summary> {
        let _task = self.context.progress.begin("Booting a guest", Amount::Unknown);
        let spec = Spec { kernel, ..Spec::new(StarterImage::Busybox.name()).profile(Profile::Tiny) };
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
