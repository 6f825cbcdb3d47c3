//! The measurements, as taken inside the nested host.

use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use microagent_tests::packages::output_of;
use microagent_tests::{fixtures, program};

use crate::peer::{IMAGE, LIBRARY, PROGRAM};

pub const OURS: &str = "microagent";
pub const THEIRS: &str = "microsandbox";

const STREAM_LEN: usize = 8 << 20;

/// Lets the last guest's teardown finish, so that neither tool is charged for the other's.
const SETTLING_TIME: Duration = Duration::from_secs(3);

/// A whole `run` command to time.
pub struct Case {
    pub name: &'static str,
    pub title: &'static str,
    /// How much it moves, for a case that is reported as throughput.
    pub mib: Option<u32>,
    /// The case whose time is taken off this one's.
    pub beyond: Option<&'static str>,
    argv: &'static [&'static str],
    /// How many bytes it must print.
    prints: usize,
    samples: usize,
}

const ECHO: Case = Case {
    name: "echo",
    title: "run IMAGE echo hi",
    mib: None,
    beyond: None,
    argv: &["echo", "hi"],
    prints: 3,
    samples: 5,
};

const TRANSFER: Case = Case { beyond: Some("echo"), samples: 3, prints: 0, ..ECHO };

pub const CASES: [Case; 4] = [
    ECHO,
    Case {
        name: "write",
        title: "disk: write 64 MiB and fsync",
        mib: Some(64),
        argv: &["sh", "-c", "dd if=/dev/zero of=/file bs=1M count=64 conv=fsync status=none"],
        ..TRANSFER
    },
    Case {
        name: "read",
        title: "disk: read it with caches dropped",
        mib: Some(64),
        beyond: Some("write"),
        argv: &[
            "sh",
            "-c",
            "dd if=/dev/zero of=/file bs=1M count=64 conv=fsync status=none && echo 3 > /proc/sys/vm/drop_caches \
             && dd if=/file of=/dev/null bs=1M status=none",
        ],
        ..TRANSFER
    },
    Case {
        name: "out",
        title: "vsock: 8 MiB out of stdout",
        mib: Some(8),
        argv: &["dd", "if=/dev/zero", "bs=1M", "count=8", "status=none"],
        prints: STREAM_LEN,
        ..TRANSFER
    },
];

/// Prints `result KEY JSON` for each measurement whose key is not in `done`.
pub fn measure(peer: &Path, image: &Path, done: &[String]) -> Result<()> {
    let tool = |name: &str| {
        let mut command = Command::new(if name == OURS { program() } else { peer.join(PROGRAM) });
        command
            .env("MICROAGENT_STATE_DIR", fixtures())
            .env("MICROAGENT_BACKEND", "kvm")
            .env("MSB_HOME", "/root/msb");
        command.env("MSB_PATH", peer.join(PROGRAM)).env("MSB_LIBKRUNFW_PATH", peer.join(LIBRARY));
        command
    };
    output_of(tool(OURS).args(["images", "load"]).arg(image))?;
    output_of(tool(THEIRS).args(["load", "-i"]).arg(image))?;

    let time = |name: &str, case: &Case| -> Result<Duration> {
        let mut command = tool(name);
        match name {
            OURS => command.args(["run", "--profile", "tiny", IMAGE]),
            _ => command.args(["run", "--pull", "never", "-c", "1", "-m", "256M", "--no-stdin", IMAGE, "--"]),
        };
        sleep(SETTLING_TIME);
        let started = Instant::now();
        let printed = output_of(command.args(case.argv))?.len();
        let elapsed = started.elapsed();
        ensure!(printed == case.prints, "{name} printed {printed} bytes for {}", case.name);
        println!("{name}: {}: {} ms", case.name, elapsed.as_millis());
        Ok(elapsed)
    };

    println!("Warming up");
    time(OURS, &ECHO).and_then(|_| time(THEIRS, &ECHO))?;
    sleep(SETTLING_TIME);
    let perf = output_of(tool(OURS).args([
        "perf",
        "boot",
        "--profile",
        "tiny",
        "--iterations",
        "1",
        "--warmups",
        "0",
        "--image",
        IMAGE,
    ]))?;
    println!("result phases {}", serde_json::from_slice::<serde_json::Value>(&perf)?["measurements"]);
    for (case, name) in CASES.iter().flat_map(|case| [(case, OURS), (case, THEIRS)]) {
        let key = format!("{}/{name}", case.name);
        if !done.contains(&key) {
            let mut times = (0..case.samples).map(|_| time(name, case)).collect::<Result<Vec<_>>>()?;
            times.sort();
            println!("result {key} {}", times[times.len() / 2].as_secs_f64() * 1e3);
        }
    }
    Ok(())
}
