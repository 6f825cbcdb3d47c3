//! `on-kvm PROGRAM [ARGS]` runs a program with `MICROAGENT_BACKEND=kvm`: on this machine if its KVM
//! can run Linux, and otherwise in a nested host. It is the Cargo runner for the guest tests.

use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use microagent_tests::nested::NestedHost;
use microagent_tests::packages::GIT;
use microagent_tests::{EXAMPLES, example, fixtures, program};

fn main() -> Result<ExitCode> {
    let mut words = std::env::args().skip(1);
    let path = std::path::absolute(which::which(words.next().context("usage: on-kvm PROGRAM [ARGS]")?)?)?;
    let Err(reason) = vmm::Native::open() else {
        let status = Command::new(path).args(words).env("MICROAGENT_BACKEND", "kvm").status()?;
        return Ok(ExitCode::from(status.code().unwrap_or(1) as u8));
    };
    eprintln!("Starting a nested host, because {reason}");
    let host =
        EXAMPLES.map(example).iter().try_fold(NestedHost::default(), |host, path| host.with_program(path))?;
    let host =
        host.with(fixtures()).with_program(&program())?.with_program(GIT.as_ref())?.with_program(&path)?;
    let first = format!("export MICROAGENT_STATE_DIR='{}'", fixtures().display());
    host.show(&first, [path.display().to_string()].into_iter().chain(words))
}
