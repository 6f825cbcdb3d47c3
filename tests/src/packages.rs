//! Files from Debian's packages, unpacked into a cache and never installed, because installing
//! these would start a server or replace the host's own kernel and BusyBox.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base::ScratchFolder;

const RETRY_DELAY: Duration = Duration::from_secs(60);

/// The host's git.
pub const GIT: &str = "/usr/bin/git";

/// Runs apt for any architecture.
pub const DEBIAN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/debian");

/// Runs a command with QEMU 10 on `PATH`.
pub const QEMU_10: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/qemu10");

/// Runs `command`, which must succeed, and returns what it printed.
pub fn output_of(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}

/// The cached folder called `name`. The first time, `script` must leave it at `kept`.
pub fn cached(name: &str, script: &str) -> Result<PathBuf> {
    let base = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let folder = base
        .unwrap_or_else(|| std::env::home_dir().unwrap().join(".cache"))
        .join("microagent/tests")
        .join(name);
    let scratch = ScratchFolder::acquire(&folder.with_added_extension("partial"))?;
    if !folder.exists() {
        let attempt = || {
            let work = tempfile::tempdir_in(scratch.path())?;
            output_of(Command::new("sh").args(["-ec", script]).current_dir(&work)).map(|_| work)
        };
        let work = attempt().or_else(|error| {
            eprintln!("Trying once more, since a mirror fails now and then: {error}");
            std::thread::sleep(RETRY_DELAY);
            attempt()
        })?;
        fs::rename(work.path().join("kept"), &folder)?;
    }
    Ok(folder)
}

/// A program from `package`.
pub fn program_from(package: &str, name: &str) -> Result<PathBuf> {
    let script = format!(
        "apt-get download {package}; dpkg-deb --extract *.deb files; mkdir kept; find files -type f -path '*/bin/{name}' -exec mv {{}} kept \\;"
    );
    Ok(cached(package, &script)?.join(name))
}

/// The paths of a program's shared libraries.
pub fn libraries_of(program: &Path) -> Result<Vec<String>> {
    let listing =
        String::from_utf8(Command::new("ldd").arg(program).output().context("cannot run ldd")?.stdout)?;
    Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).map(Into::into).collect())
}

/// A static BusyBox for guests. A nested host has its own and no apt, and on a Mac `make` leaves one.
pub fn busybox() -> PathBuf {
    match which::which("apt-get") {
        Ok(_) => program_from("busybox-static", "busybox").unwrap(),
        Err(_) if cfg!(target_os = "macos") => crate::target_dir().join("busybox"),
        Err(_) => "/bin/busybox".into(),
    }
}
