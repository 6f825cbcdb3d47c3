//! The host's own programs, which build the kernel and the starter images, and its package manager.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use base::text::printable;
use base::{Amount, Progress};

use super::distribution::Distribution;
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

/// A program or file that a build needs, and the Debian package that has it. [`Distribution`] has other
/// systems' names.
#[derive(Debug, Clone, Copy)]
pub struct Tool {
    /// A program on `PATH`, or the absolute path of a file.
    pub sign: &'static str,
    pub package: &'static str,
}

#[cfg(target_os = "linux")]
pub const QEMU: Tool = Tool {
    sign: vmm::emulated::PROGRAM,
    package: if cfg!(target_arch = "x86_64") { "qemu-system-x86" } else { "qemu-system-arm" },
};

fn missing(tools: &[Tool]) -> Vec<Tool> {
    let present = |name: &str| {
        if name.starts_with('/') { Path::new(name).exists() } else { which::which(name).is_ok() }
    };
    tools.iter().copied().filter(|tool| !present(tool.sign)).collect()
}

/// Fails, saying what to install, if any of `tools` is missing. `purpose` says what needs them.
pub fn require_tools(tools: &[Tool], purpose: &str) -> Result<()> {
    let (names, packages): (Vec<_>, Vec<_>) =
        missing(tools).iter().map(|tool| (tool.sign, tool.package)).unzip();
    if names.is_empty() {
        return Ok(());
    }
    let message = format!("{purpose} needs {}, which this host lacks", names.join(", "));
    Err(Error::new(ErrorKind::Unsupported, message, Distribution::of_this_host().remedy(&packages)))
}

/// Runs `command` as a progress task, which advances with each line that it prints.
pub fn run_step(progress: &dyn Progress, label: &str, amount: Amount, mut command: Command) -> Result<()> {
    const KEPT_LINES: usize = 20;
    let task = progress.begin(label, amount);
    let program = command.get_program().display().to_string();
    let run = || -> io::Result<_> {
        let (output, writer) = io::pipe()?;
        let mut child = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        // Close our copies of the pipe's write end, so that the reader sees EOF.
        drop(command);

        let mut tail = VecDeque::new();
        for line in BufReader::new(output).split(b'\n') {
            tail.push_back(format!("\n  {}", printable(String::from_utf8_lossy(&line?).trim_end())));
            tail.drain(..tail.len().saturating_sub(KEPT_LINES));
            task.advance(1);
        }
        Ok((child.wait()?, tail))
    };

    let (status, tail) = run().cannot(format_args!("run {program}"))?;
    if status.success() {
        return Ok(());
    }
    let message = format!("{label} failed: {program} ended with {status}{}", String::from_iter(tail));
    Err(Error::invalid(
        message,
        "Correct what it reports, and check for free disk space, then run the command again.",
    ))
}

/// The distribution's packages.
pub struct Packages<'a> {
    progress: &'a dyn Progress,
    /// Whether the user lets us change the system.
    may_install: bool,
    refreshed: OnceCell<Result<()>>,
}

impl<'a> Packages<'a> {
    pub fn new(progress: &'a dyn Progress, may_install: bool) -> Self {
        Self {
            progress,
            may_install: may_install && which::which("apt-get").is_ok(),
            refreshed: OnceCell::new(),
        }
    }

    /// Installs what is missing of `tools` if that is allowed, and otherwise says what to install.
    pub fn provide(&self, tools: &[Tool], purpose: &str) -> Result<()> {
        let packages: Vec<_> = missing(tools).iter().map(|tool| tool.package).collect();
        if self.may_install && !packages.is_empty() {
            self.refresh()?;
            let mut install = apt_get_as_root()?;
            install.args(["install", "--yes", "--no-install-recommends"]).args(&packages);
            run_step(
                self.progress,
                &format!("Installing {}", packages.join(", ")),
                Amount::Unknown,
                install,
            )?;
        }
        require_tools(tools, purpose)
    }

    /// The version of `package` that apt offers, if it does.
    pub fn offered(&self, package: &str) -> Result<Option<String>> {
        self.refresh()?;
        let shown = Command::new("apt-cache")
            .args(["show", "--no-all-versions", package])
            .env("LC_ALL", "C")
            .output();
        let text = shown.map(|shown| String::from_utf8_lossy(&shown.stdout).into_owned()).unwrap_or_default();
        Ok(text.lines().find_map(|line| line.strip_prefix("Version: ")).map(str::to_owned))
    }

    /// Unpacks `package` under `scratch` without installing it, and returns the root of its files.
    pub fn unpack(&self, package: &str, version: &str, scratch: &Path) -> Result<PathBuf> {
        let downloads = tempfile::tempdir_in(scratch).cannot("make a scratch folder")?;
        let mut download = Command::new("apt-get");
        download.args(["download", &format!("{package}={version}")]).current_dir(&downloads);
        run_step(self.progress, &format!("Downloading {package}"), Amount::Unknown, download)?;

        let files = scratch.join(package);
        let mut extract = Command::new("dpkg-deb");
        let debs =
            std::fs::read_dir(&downloads).cannot("find the package")?.flatten().map(|entry| entry.path());
        extract.arg("--extract").args(debs).arg(&files);
        run_step(self.progress, &format!("Unpacking {package}"), Amount::Unknown, extract)?;
        Ok(files)
    }

    fn refresh(&self) -> Result<()> {
        let update = || {
            let mut update = apt_get_as_root()?;
            update.arg("update");
            run_step(self.progress, "Updating the package lists", Amount::Unknown, update)
        };
        if self.may_install { self.refreshed.get_or_init(update).clone() } else { Ok(()) }
    }
}

fn apt_get_as_root() -> Result<Command> {
    let mut command = Command::new("env");
    if !rustix::process::geteuid().is_root() {
        // Ask for the password now, before a progress bar can draw over the prompt.
        if !Command::new("sudo").arg("true").status().is_ok_and(|status| status.success()) {
            let remedy =
                "Install them as root, then run `microagent setup` without --yes. It names what is missing.";
            return Err(Error::new(
                ErrorKind::PolicyDenied,
                "sudo is needed to install packages, and failed",
                remedy,
            ));
        }
        command = Command::new("sudo");
        command.arg("env");
    }
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-o", "DPkg::Lock::Timeout=300"]);
    Ok(command)
}
