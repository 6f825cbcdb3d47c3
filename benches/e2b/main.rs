//! Times E2B's Python SDK beside our own package, in one nested host whose clock counts instructions.
//!
//! `sandboxes.py` takes the measurements, with the tests' Python. Run it with `make bench`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use microagent_tests::nested::NestedHost;
use microagent_tests::{fixtures, program};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/e2b/sandboxes.py");

/// The script prints a line more often than this, unless the host has stalled.
const TIMEOUT: Duration = Duration::from_secs(300);

fn main() -> Result<()> {
    let (ours, state) = (program(), fixtures());
    let environment = state.with_file_name("python");
    let python = environment.join("bin/python");
    let sdk = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("sdk/python/src");

    // Under the other benchmarks' QEMU, a guest that hangs can stall the whole host.
    let mut host = NestedHost::default().with_slow_clock().with(&state).with(&sdk).with(SCRIPT);
    host = host.with(environment.join("pyvenv.cfg")).with("/etc/ssl/certs/ca-certificates.crt");
    let libraries = std::fs::read_dir(environment.join("lib"))?.flatten().map(|entry| entry.file_name());
    for path in
        libraries.flat_map(|name| [environment.join("lib").join(&name), Path::new("/usr/lib").join(name)])
    {
        host = host.with_program(&path)?;
    }
    for path in [&ours, &python, Path::new("/usr/bin/python3")] {
        host = host.with_program(path)?;
    }

    let script = format!(
        "export MICROAGENT_PROGRAM={ours:?} MICROAGENT_STATE_DIR={state:?} MICROAGENT_BACKEND=kvm PYTHONPATH={sdk:?}
         {python:?} -u {SCRIPT:?}"
    );
    let status = host.run(&script, TIMEOUT, |line| println!("{line}"))?;
    ensure!(status == Some(0), "the nested host stalled or the benchmark failed: {status:?}");
    Ok(())
}
