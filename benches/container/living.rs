//! What a workspace that is lived in costs. The peer of each case is a plainer command of our own.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::thread::sleep;

use anyhow::{Context, Result, ensure};
use microagent_tests::packages::output_of;

use crate::cases::{ECHO, SAMPLE_PREFIX, SETTLING_TIME, check, median};
use crate::inputs::{BUSYBOX, STATE};
use crate::tools::Tools;

type Case = fn(&Tools) -> Result<String>;

/// Each returns its line of the report.
pub const CASES: [(&str, Case); 3] = [("wake", wake), ("watch", watch), ("suspended", suspended)];

const FOLDERS: usize = 500;
const FILES_IN_EACH: usize = 100;
const SUSPENDED: usize = 200;

fn exec(tools: &Tools) -> Result<()> {
    check(tools.ours("exec w --").args(ECHO))
}

/// Runs `work` while there is a running workspace called `w`.
fn with_workspace<T>(tools: &Tools, flags: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    tools.ask(&format!("create w --image local/{BUSYBOX} --label bench {flags}"))?;
    let outcome = tools.ask("start w").and_then(|()| work());
    tools.ask("delete --force --filter label=bench").and(outcome)
}

fn wake(tools: &Tools) -> Result<String> {
    let run = median(|| check(tools.ours(&format!("run local/{BUSYBOX}")).args(ECHO)), || Ok(()))?;
    let wake = with_workspace(tools, "", || median(|| exec(tools), || tools.ask("suspend w")))?;
    Ok(format!("exec in a suspended workspace {wake:.1} ms; a warm run {run:.1} ms; ratio {:.2}", wake / run))
}

/// A push is timed from the save until it is reported, by when it is durable on both sides.
fn watch(tools: &Tools) -> Result<String> {
    let project = tools.folder.join("large");
    for folder in 0..FOLDERS {
        fs::create_dir_all(project.join(folder.to_string()))?;
        (0..FILES_IN_EACH)
            .try_for_each(|file| fs::write(project.join(format!("{folder}/{file}")), "text\n"))?;
    }
    let times = with_workspace(tools, "-v large:/large", || {
        let mut watch = tools.ours("push w --watch").stdout(Stdio::piped()).spawn()?;
        let reports =
            std::cell::RefCell::new(BufReader::new(watch.stdout.take().context("no pipe")?).lines());
        let next_report =
            || Ok::<_, anyhow::Error>(reports.borrow_mut().next().context("the watch has ended")??);
        let push = || {
            fs::write(project.join("7/7"), base::text::random_id())?;
            ensure!(next_report()?.contains("7/7"), "another file was pushed");
            Ok(())
        };
        let times =
            next_report().and_then(|_| Ok((median(push, || Ok(()))?, median(|| exec(tools), || Ok(()))?)));
        watch.kill().and_then(|()| watch.wait())?;
        times
    });
    fs::remove_dir_all(project)?;
    let (push, exec) = times?;
    Ok(format!(
        "one edit among {} files {push:.1} ms; an exec {exec:.1} ms; ratio {:.2}",
        FOLDERS * FILES_IN_EACH,
        push / exec
    ))
}

/// Each has a published port, without which it would have no process at all.
fn suspended(tools: &Tools) -> Result<String> {
    with_workspace(tools, "", || {
        for number in 0..SUSPENDED {
            for line in ["fork w NAME", "port add NAME 0:80", "suspend NAME"] {
                tools.ask(&line.replace("NAME", &format!("w{number}")))?;
            }
            println!("{SAMPLE_PREFIX}{number}");
        }
        tools.ask("delete --force w")?;
        sleep(SETTLING_TIME);

        let is_ours = |process: &std::path::PathBuf| {
            fs::read_link(process.join("cwd")).is_ok_and(|folder| folder.starts_with(&tools.folder))
                && fs::read_to_string(process.join("cmdline")).is_ok_and(|line| line.contains("__waker"))
        };
        let wakers: Vec<_> =
            fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(is_ours).collect();
        ensure!(wakers.len() == SUSPENDED, "there are {} wakers", wakers.len());
        let kib = |process: &std::path::PathBuf| {
            let usage = fs::read_to_string(process.join("smaps_rollup")).ok()?;
            usage.split_whitespace().skip_while(|word| *word != "Pss:").nth(1)?.parse::<u64>().ok()
        };
        let memory_mib = wakers.iter().map(kib).sum::<Option<u64>>().context("a waker has gone")? >> 10;
        let disk = output_of(
            std::process::Command::new("du").arg("-sm").arg(tools.folder.join(STATE).join("workspaces")),
        )?;
        let disk_mib = String::from_utf8(disk)?.split_whitespace().next().unwrap_or_default().to_owned();
        Ok(format!(
            "{SUSPENDED} with a port each hold {memory_mib} MiB of proportional memory, and {disk_mib} MiB of disk"
        ))
    })
}
