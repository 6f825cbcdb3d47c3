//! microsandbox, and an image that both tools load.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use microagent_tests::image::{Image, Layer};
use microagent_tests::nested::{cache_dir, output_of};
use serde_json::json;

const RELEASE: &str = "0.7.11";
pub const PROGRAM: &str = "bin/msb";
pub const LIBRARY: &str = "lib/libkrunfw.so.5.6.1";
pub const IMAGE: &str = "local/bench:latest";

/// The folder with microsandbox's program and kernel, taken once from its Python wheel.
pub fn fetch() -> Result<PathBuf> {
    let folder = cache_dir().join(format!("microsandbox-{RELEASE}"));
    if !folder.exists() {
        fs::create_dir_all(cache_dir())?;
        let scratch = tempfile::tempdir_in(cache_dir())?;
        let script = format!(
            "python3 -m pip download --no-deps --only-binary :all: microsandbox=={RELEASE} \
             && python3 -m zipfile --extract *.whl . && chmod +x microsandbox/_bundled/{PROGRAM}"
        );
        output_of(Command::new("sh").args(["-c", &script]).current_dir(&scratch))
            .context("this needs python3 with pip")?;
        fs::rename(scratch.path().join("microsandbox/_bundled"), &folder)?;
    }
    Ok(folder)
}

/// Writes a BusyBox image into `folder` as `docker save` would.
pub fn export_busybox(folder: &Path) -> Result<PathBuf> {
    let layer = Layer::with_programs(&["sh", "echo", "dd", "true"]).folder("etc", 0).folder("tmp", 0);
    let path = folder.join("busybox.tar");
    fs::write(&path, Image::new([layer], json!({ "Env": ["PATH=/bin"] })).docker_archive(IMAGE))?;
    Ok(path)
}
