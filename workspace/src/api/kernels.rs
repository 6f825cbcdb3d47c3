//! Building, installing and checking guest kernels.

use std::path::Path;

use super::host::Host;
use crate::Result;
use crate::assets::{KernelInfo, KernelSource, VerifiedKernel};
use crate::policy::Access;

impl Host {
    /// Builds our kernel, from a Linux 6.12 source tarball if one is given, and makes it the
    /// default. A build of the same source and configuration is reused.
    pub fn build_kernel(&self, source: Option<&Path>) -> Result<KernelInfo> {
        self.context.policy.check_trusted("building kernels")?;
        self.context.kernels().build(source)
    }

    /// Builds our kernel for `amd64` or `arm64`, or else for this host, and installs nothing. `folder` gets it
    /// as `vmlinux`, with its `config`, its source, and its hash in `build.json`.
    pub fn export_kernel(&self, arch: Option<&str>, source: Option<&Path>, folder: &Path) -> Result<()> {
        self.context.policy.check_trusted("building kernels")?;
        self.context.kernels().export(arch, source, folder)
    }

    /// Installs an uncompressed kernel and makes it the default. A URL needs its `sha256`.
    pub fn install_kernel(&self, source: &KernelSource, sha256: Option<&str>) -> Result<KernelInfo> {
        self.context.policy.check_trusted("installing kernels")?;
        self.context.kernels().install_from(source, sha256)
    }

    /// Reads a kernel in full and compares its hash. The path defaults to the default kernel's,
    /// and the hash to the one recorded for that file, or else for the default kernel.
    pub fn verify_kernel(&self, path: Option<&Path>, sha256: Option<&str>) -> Result<VerifiedKernel> {
        if let Some(path) = path {
            self.context.policy.check_path(path, Access::Read)?;
        }
        self.context.kernels().verify(path, sha256)
    }

    /// The installed kernels, oldest first.
    pub fn kernels(&self) -> Result<Vec<KernelInfo>> {
        self.context.kernels().list()
    }
}
