//! `on-kvm [OPTION]… PROGRAM [ARGS]` runs a program with `MICROAGENT_BACKEND=kvm`: on this machine if its KVM
//! can run Linux, and otherwise in a nested host, which the options shape. It is the Cargo runner for the guest tests.

use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use microagent_tests::nested::{Linux, NestedHost};
use microagent_tests::packages::GIT;
use microagent_tests::{EXAMPLES, example, fixtures, program};

/// The programs that the tests reach guests with.
const CLIENTS: [&str; 6] = ["ssh", "scp", "sftp", "ssh-agent", "ssh-add", "rsync"];

const USAGE: &str =
    "usage: on-kvm [--cpus=N] [--linux=6.1] [--ext4] [--slow-clock] [--with=PATH]… PROGRAM [ARGS]";

fn main() -> Result<ExitCode> {
    let mut words = std::env::args().skip(1).peekable();
    let (mut host, mut needed) = (NestedHost::default(), Vec::from(EXAMPLES.map(example)));
    while let Some(option) = words.next_if(|word| word.starts_with("--")) {
        match option.split_once('=').unwrap_or((&option, "")) {
            ("--cpus", count) => host = host.with_cpus(count.parse().context(USAGE)?),
            ("--linux", "6.1") => host = host.with_linux(Linux::V6_1),
            ("--linux", "6.12") => host = host.with_linux(Linux::V6_12),
            ("--ext4", "") => host = host.with_ext4(),
            ("--slow-clock", "") => host = host.with_slow_clock(),
            ("--with", path) => needed.push(std::path::absolute(path)?),
            _ => bail!(USAGE),
        }
    }
    let path = std::path::absolute(which::which(words.next().context(USAGE)?)?)?;
    let Err(reason) = vmm::Native::open() else {
        let status = Command::new(path).args(words).env("MICROAGENT_BACKEND", "kvm").status()?;
        return Ok(ExitCode::from(status.code().unwrap_or(1) as u8));
    };
    eprintln!("Starting a nested host, because {reason}");
    needed.extend([fixtures(), program(), GIT.into(), path.clone()]);
    needed.extend(CLIENTS.map(|name| format!("/usr/bin/{name}").into()));
    let host = needed.iter().try_fold(host, |host, path| host.with_program(path))?;
    let first = format!("export MICROAGENT_STATE_DIR='{}'", fixtures().display());
    host.show(&first, [path.display().to_string()].into_iter().chain(words))
}
