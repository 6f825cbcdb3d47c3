//! Counts what the instruction model does not price, from the host's tracepoints.

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;

use anyhow::{Context, Result};
use microagent_tests::packages::output_of;

use crate::cases::{ECHO, SETTLING_TIME, WARM_UPS, check};
use crate::inputs::BUSYBOX;
use crate::tools::Tools;

pub const NAME: &str = "counts";

/// Each column, with its tracepoints and what marks their lines in a trace.
const COLUMNS: [(&str, &[&str], &[&str]); 5] = [
    ("VM exits", &["kvm/kvm_exit"], &[" kvm_exit: "]),
    ("guest faults", &["kvm/kvm_page_fault"], &[" kvm_page_fault: "]),
    ("host faults", &["exceptions/page_fault_user"], &[" page_fault_user: "]),
    ("system calls", &["raw_syscalls/sys_enter"], &[" sys_enter: "]),
    (
        "fsyncs",
        &["syscalls/sys_enter_fsync", "syscalls/sys_enter_fdatasync"],
        &[" sys_fsync(", " sys_fdatasync("],
    ),
];

/// A trace of every process that this one starts from now on.
struct Trace(PathBuf);

impl Trace {
    fn start() -> Result<Self> {
        let folder =
            PathBuf::from(format!("/sys/kernel/tracing/instances/microagent-{}", std::process::id()));
        fs::create_dir(&folder).context("counting needs root, and tracefs on /sys/kernel/tracing")?;
        let trace = Self(folder);
        trace.set("buffer_size_kb", "16384")?;
        trace.set("options/event-fork", "1")?;
        trace.set("set_event_pid", &std::process::id().to_string())?;
        for event in COLUMNS.iter().flat_map(|(_, events, _)| *events) {
            trace.set(&format!("events/{event}/enable"), "1")?;
        }
        Ok(trace)
    }

    fn set(&self, file: &str, value: &str) -> Result<()> {
        fs::write(self.0.join(file), value).with_context(|| format!("cannot set the tracer's {file}"))
    }

    /// Prints the counts from the start of `work` until it returns.
    fn count(&self, title: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
        sleep(SETTLING_TIME);
        self.set("trace", "").and_then(|()| self.set("tracing_on", "1"))?;
        work().and_then(|()| self.set("tracing_on", "0"))?;

        let text = fs::read_to_string(self.0.join("trace"))?;
        let own = format!("-{} ", std::process::id());
        print!("{title:12}");
        for (_, _, marks) in COLUMNS {
            let is_counted =
                |line: &&str| marks.iter().any(|mark| line.contains(mark)) && !line.contains(&own);
            print!("{:>14}", text.lines().filter(is_counted).count());
        }
        println!();
        // New processes are followed only while this is on.
        self.set("tracing_on", "1")
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

pub fn report(tools: &Tools) -> Result<()> {
    let run = || check(tools.ours(&format!("run local/{BUSYBOX}")).args(ECHO));
    let ask = |line: &str| output_of(&mut tools.ours(line)).map(drop);
    (0..WARM_UPS).try_for_each(|_| run())?;
    ask(&format!("create parent --image local/{BUSYBOX}"))?;
    let bundle = tools.bundle(BUSYBOX, ECHO, false)?;

    let trace = Trace::start()?;
    println!("\n{:12}{}", "", COLUMNS.map(|(name, ..)| format!("{name:>14}")).concat());
    let counted = trace
        .count("crun run", || check(&mut tools.crun(&bundle)))
        .and_then(|()| trace.count("run", run))
        .and_then(|()| trace.count("start", || ask("start parent")))
        .and_then(|()| check(tools.ours("exec parent --").args(ECHO)))
        .and_then(|()| trace.count("exec", || check(tools.ours("exec parent --").args(ECHO))))
        .and_then(|()| trace.count("fork", || ask("fork parent child")));
    counted.and(ask("delete --force parent child"))
}
