//! Times E2B's Python SDK beside our own package, in one nested host whose clock counts instructions. Then reports the
//! server's memory over many sandboxes in a row.
//!
//! `sandboxes.py` takes the measurements, with the tests' Python. Run it with `make bench`, or as `e2b compare` or
//! `e2b row`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use microagent_tests::nested::NestedHost;
use microagent_tests::{fixtures, program};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/e2b/sandboxes.py");

/// The script prints a line more often than this, unless the host has stalled.
const TIMEOUT: Duration = Duration::from_secs(600);

fn main() -> Result<()> {
    let (ours, state) = (program(), fixtures());
    let environment = state.with_file_name("python");
    let python = environment.join("bin/python");
    let sdk = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("sdk/python/src");

    let mut host = NestedHost::default().with(&state).with(&sdk).with(SCRIPT);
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

    // With a clock that counts instructions, about one guest in 40 hangs if it starts just as another ends.
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    for (case, host) in [("compare", host.clone().with_slow_clock()), ("row", host)] {
        if wanted.is_empty() || wanted.iter().any(|name| name == case) {
            let script = format!(
                "export MICROAGENT_PROGRAM={ours:?} MICROAGENT_STATE_DIR={state:?} MICROAGENT_BACKEND=kvm
                 PYTHONPATH={sdk:?} {python:?} -u {SCRIPT:?} {case}"
            );
            let status = host.run(&script, TIMEOUT, |line| println!("{line}"))?;
            ensure!(status == Some(0), "the nested host stalled or the benchmark failed: {status:?}");
        }
    }
    Ok(())
}
