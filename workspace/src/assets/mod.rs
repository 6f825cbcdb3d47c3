//! What guests boot from: kernels, starter images and the system packages that build them.

mod cache;
mod distribution;
mod embedded;
mod image_info;
mod kernel;
mod packages;
mod starter;

pub use self::cache::{cache_dir, home};
pub use self::embedded::embedded_kernel;
pub use self::image_info::ImageInfo;
pub use self::kernel::{KernelInfo, KernelSource, Kernels, VerifiedKernel};
#[cfg(target_os = "linux")]
pub use self::packages::QEMU;
pub use self::packages::{Packages, Tool, require_tools};
pub use self::starter::{StarterImage, StarterImages};
