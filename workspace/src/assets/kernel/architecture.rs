//! The processors that a kernel can be built for.

use crate::assets::packages::Tool;
use crate::{Error, Result};

macro_rules! configuration {
    ($own:literal) => {
        concat!(
            include_str!("../../../../kernel/common.config"),
            include_str!(concat!("../../../../kernel/", $own))
        )
    };
}

pub struct Architecture {
    /// Rust's name for it, and then Debian's.
    names: [&'static str; 2],
    /// The Kconfig options to apply on top of `tinyconfig`.
    pub configuration: &'static str,
    /// The value of `ARCH` for Linux's `make`.
    pub make_name: &'static str,
    /// The `make` target that builds the kernel.
    pub make_target: &'static str,
    /// The built kernel's path in the source tree.
    pub product: &'static str,
    cross_compiler: Tool,
}

pub const ALL: [Architecture; 2] = [
    Architecture {
        names: ["x86_64", "amd64"],
        configuration: configuration!("x86_64.config"),
        make_name: "x86",
        make_target: "vmlinux",
        product: "vmlinux",
        cross_compiler: Tool { sign: "x86_64-linux-gnu-gcc", package: "gcc-x86-64-linux-gnu" },
    },
    Architecture {
        names: ["aarch64", "arm64"],
        configuration: configuration!("aarch64.config"),
        make_name: "arm64",
        make_target: "Image",
        product: "arch/arm64/boot/Image",
        cross_compiler: Tool { sign: "aarch64-linux-gnu-gcc", package: "gcc-aarch64-linux-gnu" },
    },
];

pub const OWN: &Architecture = &ALL[cfg!(target_arch = "aarch64") as usize];

impl Architecture {
    pub fn named(name: &str) -> Result<&'static Self> {
        let name = name.trim().to_ascii_lowercase();
        let found = ALL.iter().find(|architecture| architecture.names.contains(&name.as_str()));
        found.ok_or_else(|| Error::invalid("a kernel can be built for amd64 or arm64", "Name one of them."))
    }

    /// The cross compiler to use, unless this is the host's architecture.
    pub fn cross_compiler(&self) -> Option<Tool> {
        (self.names != OWN.names).then_some(self.cross_compiler)
    }
}
