//! microsandbox, and an image that both tools load.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use microagent_tests::image::{Image, Layer};
use microagent_tests::packages::{cached, libraries_of};
use serde_json::json;

const RELEASE: &str = "0.7.11";
pub const PROGRAM: &str = "microsandbox/_bundled/bin/msb";
pub const LIBRARY: &str = "microsandbox/_bundled/lib/libkrunfw.so.5.6.1";
pub const MODULE: &str = "microsandbox/_microsandbox.abi3.so";
pub const IMAGE: &str = "local/bench:latest";

/// microsandbox's Python wheel, unpacked. It holds the program and the kernel too.
pub fn fetch() -> Result<PathBuf> {
    let script = format!(
        "python3 -m pip download --no-deps --only-binary :all: microsandbox=={RELEASE}
         python3 -m zipfile --extract *.whl kept; chmod +x kept/{PROGRAM}"
    );
    cached(&format!("microsandbox-{RELEASE}-wheel"), &script)
        .context("fetching microsandbox needs python3 with pip")
}

/// Writes a BusyBox image into `folder` as `docker save` would, with `client` at `/client`.
pub fn export_busybox(folder: &Path, client: &Path) -> Result<PathBuf> {
    let layer = Layer::with_programs(&["sh", "echo", "dd", "true", "rm", "test"]).folder("tmp", 0);
    let layer =
        layer.file("etc/passwd", 0o644, "root:x:0:0::/:/bin/sh\n").file("etc/group", 0o644, "root:x:0:\n");
    let mut layer = layer.file("client", 0o755, fs::read(client)?);
    for library in libraries_of(client)? {
        layer = layer.file(library.trim_start_matches('/'), 0o755, fs::read(&library)?);
    }
    let path = folder.join("busybox.tar");
    fs::write(&path, Image::new([layer], json!({ "Env": ["PATH=/bin"] })).docker_archive(IMAGE))?;
    Ok(path)
}
