//! Reads the files that nearly every command needs, so that they are in memory when the guest is saved.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// No more than this is read of one file.
const MAX_LEN: u64 = 4 << 20;

const FILES: [&str; 5] = ["/bin/sh", "/etc/passwd", "/etc/group", "/etc/hosts", "/etc/ld.so.cache"];

/// Where glibc and musl have their loaders.
#[cfg(target_arch = "x86_64")]
const LOADERS: [&str; 2] = ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-musl-x86_64.so.1"];
#[cfg(target_arch = "aarch64")]
const LOADERS: [&str; 2] = ["/lib/ld-linux-aarch64.so.1", "/lib/ld-musl-aarch64.so.1"];

/// An image may lack any of them.
pub fn read_common_files() {
    for path in FILES {
        let _ = read(path.as_ref());
    }
    for loader in LOADERS.iter().filter_map(|path| fs::canonicalize(path).ok()) {
        let _ = read(&loader);
        let _ = read(&loader.with_file_name("libc.so.6"));
    }
}

/// Only the stated length is read, which is 0 for a device, a pipe and most of `/proc`.
fn read(path: &Path) -> io::Result<u64> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let len = file.metadata()?.len().min(MAX_LEN);
    io::copy(&mut file.take(len), &mut io::sink())
}
