//! `on-kvm PROGRAM [ARGS]` runs a program with `MICROAGENT_BACKEND=kvm`: on this machine if its KVM
//! can run Linux, and otherwise in a nested host. It is the Cargo runner for the guest tests.

use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use microagent_tests::nested::NestedHost;
use microagent_tests::{example, fixtures, program};

fn main() -> Result<ExitCode> {
    let mut words = std::env::args().skip(1);
    let path = std::path::absolute(which::which(words.next().context("usage: on-kvm PROGRAM [ARGS]")?)?)?;
    let Err(reason) = vmm::kvm::Kvm::open() else {
        let status = Command::new(path).args(words).env("MICROAGENT_BACKEND", "kvm").status()?;
        return Ok(ExitCode::from(status.code().unwrap_or(1) as u8));
    };
    eprintln!("Starting a nested host, because {reason}");
    let settings = std::env::vars()
        .filter(|(name, _)| {
            ["MICROAGENT_SOAK", "MICROAGENT_COLD", "MICROAGENT_UNDER_TEST"].contains(&name.as_str())
        })
        .map(|(name, value)| format!("{name}={value}"));
    let start = [
        "MICROAGENT_BACKEND=kvm".into(),
        format!("MICROAGENT_STATE_DIR={}", fixtures().display()),
        path.display().to_string(),
    ];
    let words: Vec<_> = settings.chain(start).chain(words).collect();
    let script = format!("env {}", shlex::try_join(words.iter().map(String::as_str))?);

    let host = NestedHost::default()
        .with(fixtures())
        .with(example())
        .with_program(&program())?
        .with_program(microagent_tests::lab::GIT.as_ref())?
        .with_program(&path)?;
    let status = host.run(&script, Duration::from_secs(1800), |line| println!("{line}"))?;
    Ok(status.context("the nested host stopped printing")?.into())
}
