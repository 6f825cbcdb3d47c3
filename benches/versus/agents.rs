//! The servers and the Python package. `agents.py` takes the measurements, with this machine's Python.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use microagent_tests::nested::NestedHost;
use microagent_tests::packages::output_of;
use microagent_tests::{fixtures, program};

use crate::TIMEOUT;
use crate::peer::{IMAGE, LIBRARY, MODULE, PROGRAM};

pub const NAME: &str = "agents";

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/versus/agents.py");
const PYTHON: &str = "/usr/bin/python3";

pub fn measure(host: NestedHost, peer: &Path, image: &Path) -> Result<()> {
    let asked =
        output_of(Command::new(PYTHON).args(["-c", "import os; print(os.path.dirname(os.__file__))"]))?;
    let library = Path::new(str::from_utf8(&asked)?.trim());
    let sdk = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("sdk/python/src");
    let host = host.with(&sdk).with(SCRIPT).with_program(PYTHON.as_ref())?;
    let host = host.with_program(library)?.with_program(&peer.join(MODULE))?;
    let (ours, state, theirs, kernel) = (program(), fixtures(), peer.join(PROGRAM), peer.join(LIBRARY));
    let script = format!(
        "export MICROAGENT_PROGRAM={ours:?} MICROAGENT_STATE_DIR={state:?} MICROAGENT_BACKEND=kvm
         export MSB_HOME=/root/msb MSB_PATH={theirs:?} MSB_LIBKRUNFW_PATH={kernel:?} PYTHONPATH={sdk:?}:{peer:?}
         {ours:?} images load {image:?} > /dev/null && {theirs:?} load -i {image:?} > /dev/null &&
         {PYTHON} -u {SCRIPT:?} {IMAGE}"
    );
    let status = host.run(&script, TIMEOUT, |line| println!("{line}"))?;
    ensure!(status == Some(0), "the nested host stalled or the benchmark failed: {status:?}");
    Ok(())
}
