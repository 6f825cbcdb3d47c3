//! Times microagent beside crun, as whole commands with default flags, on the same roots.
//!
//! It measures this machine if its KVM can run Linux, and needs root there. Otherwise it uses a nested host whose clock
//! counts instructions. Run it with `make bench`, or as `container CASE...` for only some of the cases.

mod cases;
mod counts;
mod inputs;
mod living;
mod tools;

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use microagent_tests::nested::NestedHost;
use microagent_tests::packages::GIT;
use microagent_tests::{fixtures, program};

use self::cases::CASES;
use self::tools::Tools;

/// No one command takes this long unless the host has stalled.
const TIMEOUT: Duration = Duration::from_secs(600);

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    if let [mode, folder, wanted @ ..] = &args[..]
        && mode == "--inside"
    {
        return measure(&Tools::open(folder.as_ref(), true)?, wanted);
    }

    let names = Vec::from_iter(
        CASES.iter().map(|case| case.name).chain(living::CASES.map(|(name, _)| name)).chain([counts::NAME]),
    );
    ensure!(args.iter().all(|arg| names.contains(&arg.as_str())), "the cases are {}", names.join(", "));
    let mut wanted = if args.is_empty() { names.into_iter().map(String::from).collect() } else { args };

    ensure!(Path::new(inputs::CRUN).exists(), "crun is not installed: run `make bench-container`");
    let scratch = tempfile::tempdir_in(fixtures().parent().unwrap_or(Path::new(".")))?;
    let needs_debian =
        CASES.iter().any(|case| case.image == inputs::DEBIAN && wanted.iter().any(|name| name == case.name));
    inputs::prepare(scratch.path(), needs_debian)?;
    if vmm::Native::open().is_ok() {
        return measure(&Tools::open(scratch.path(), false)?, &wanted);
    }

    println!("This is model time, and not hardware time, so only the ratios and the counts mean anything.");
    let ourselves = std::env::current_exe()?;
    let mut host = NestedHost::default().counting_instructions().with(scratch.path());
    for path in [&program(), &ourselves, Path::new(inputs::CRUN), Path::new(GIT)] {
        host = host.with_program(path)?;
    }
    let script = |wanted: &Vec<String>| {
        format!(
            "mount -t cgroup2 none /sys/fs/cgroup; mount -t tracefs none /sys/kernel/tracing
             MICROAGENT_UNDER_TEST={:?} {ourselves:?} --inside {:?} {}",
            program(),
            scratch.path(),
            wanted.join(" ")
        )
    };
    host.run_through_stalls(&mut wanted, TIMEOUT, script, |wanted, line| {
        let done = CASES.iter().find(|case| line.starts_with(case.title)).map(|case| case.name);
        wanted.retain(|name| Some(name.as_str()) != done.or(line.split(':').next()));
        // These only show that the host has not stalled.
        if !line.starts_with(cases::SAMPLE_PREFIX) {
            println!("{line}");
        }
    })
}

fn measure(tools: &Tools, wanted: &[String]) -> Result<()> {
    let is_wanted = |name: &str| wanted.iter().any(|wanted| wanted == name);
    println!("\n{:44}{:>12}{:>12}{:>8}", "Medians, in ms", "microagent", "crun", "ratio");
    for case in CASES.iter().filter(|case| is_wanted(case.name)) {
        let (ours, theirs) = case.measure(tools)?;
        println!("{:44}{ours:>12.1}{theirs:>12.1}{:>8.2}", case.title, ours / theirs);
    }
    for (name, case) in living::CASES.into_iter().filter(|(name, _)| is_wanted(name)) {
        println!("{name}: {}", case(tools)?);
    }
    if is_wanted(counts::NAME) { counts::report(tools) } else { Ok(()) }
}
