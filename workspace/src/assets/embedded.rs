//! The kernel and the BusyBox that `make dist` puts in the program. Any other build has neither.

use std::io::Read;

use super::kernel::Built;
use crate::Result;
use crate::error::Cannot;

macro_rules! embedded {
    ($name:literal) => {
        include_bytes!(concat!(env!("EMBEDDED"), "/", $name))
    };
}

/// Bytes in zstd's format, which ends with a checksum.
pub struct Packed(&'static [u8]);

impl Packed {
    pub fn open(&self) -> Result<impl Read + use<>> {
        zstd::Decoder::with_buffer(self.0).cannot("unpack a part of this program")
    }
}

pub fn embedded_kernel() -> Option<(Built, Packed)> {
    static KERNEL: &[u8] = embedded!("vmlinux.zst");
    Some((serde_json::from_slice(embedded!("build.json")).ok()?, Packed(KERNEL)))
}

/// The embedded BusyBox, and the paths of its applets, one to a line.
pub fn embedded_busybox() -> Option<(Packed, &'static str)> {
    static PROGRAM: &[u8] = embedded!("busybox.zst");
    let applets = str::from_utf8(embedded!("applets")).ok()?;
    (!applets.is_empty()).then_some((Packed(PROGRAM), applets))
}
