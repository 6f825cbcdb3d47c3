//! `on-kvm [--slow-clock] [--with=PATH]… PROGRAM [ARGS]` runs a program with `MICROAGENT_BACKEND=kvm`: on this
//! machine if its KVM can run Linux, and otherwise in a nested host, which is given each `PATH` too. It is the
//! Cargo runner for the guest tests.

use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use microagent_tests::nested::NestedHost;
use microagent_tests::packages::GIT;
use microagent_tests::{EXAMPLES, example, fixtures, program};

const WITH: &str = "--with=";

fn main() -> Result<ExitCode> {
    let mut words = std::env::args().skip(1).peekable();
    let host = match words.next_if_eq("--slow-clock") {
        Some(_) => NestedHost::default().with_slow_clock(),
        None => NestedHost::default(),
    };
    let mut needed = Vec::from(EXAMPLES.map(example));
    while let Some(flag) = words.next_if(|word| word.starts_with(WITH)) {
        needed.push(std::path::absolute(&flag[WITH.len()..])?);
    }
    let name = words.next().context("usage: on-kvm [--slow-clock] [--with=PATH]… PROGRAM [ARGS]")?;
    let path = std::path::absolute(which::which(name)?)?;
    let Err(reason) = vmm::Native::open() else {
        let status = Command::new(path).args(words).env("MICROAGENT_BACKEND", "kvm").status()?;
        return Ok(ExitCode::from(status.code().unwrap_or(1) as u8));
    };
    eprintln!("Starting a nested host, because {reason}");
    needed.extend([fixtures(), program(), GIT.into(), path.clone()]);
    let host = needed.iter().try_fold(host, |host, path| host.with_program(path))?;
    let first = format!("export MICROAGENT_STATE_DIR='{}'", fixtures().display());
    host.show(&first, [path.display().to_string()].into_iter().chain(words))
}
