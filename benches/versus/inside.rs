//! The measurements, as taken inside the nested host.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use microagent_tests::packages::output_of;
use microagent_tests::{fixtures, program};
use serde_json::{Value, json};

use crate::peer::{IMAGE, LIBRARY, PROGRAM};
use crate::traffic::{self, PORT};

pub const OURS: &str = "microagent";
pub const THEIRS: &str = "microsandbox";

const STREAM_LEN: usize = 8 << 20;
const SAMPLES: usize = 5;
const FORKS: usize = 50;

/// The measurement that has no peer.
pub const SCALE: &str = "scale";

/// Lets the last command's teardown finish, so that no command is charged for another's.
const SETTLING_TIME: Duration = Duration::from_secs(3);

const WRITE: &str = "dd if=/dev/zero of=/file bs=1M count=64 conv=fsync status=none";

#[derive(Clone, Copy)]
enum Work {
    /// A whole `run` of `echo hi`, with these flags of ours.
    Run(&'static str),
    /// A fork, and then `echo hi` in the child. The peer's first forks of a parent are far slower than its later
    /// ones, so it is given its best.
    Fork,
    /// An `exec` of a shell-less command, and how many bytes it prints.
    Exec(&'static [&'static str], usize),
    /// An `exec` that is given 8 MiB on stdin.
    Pipe(&'static [&'static str], usize),
    Copy(&'static str, &'static str),
    /// The client of [`traffic`], doing this.
    Tcp(&'static str),
    /// The resident memory of the tool's processes, in MiB.
    Idle,
}

pub struct Case {
    pub name: &'static str,
    pub title: &'static str,
    work: Work,
    /// A line to run in the guest before each sample.
    before: &'static str,
}

const fn case(name: &'static str, title: &'static str, before: &'static str, work: Work) -> Case {
    Case { name, title, work, before }
}

pub const CASES: [Case; 14] = [
    case("run", "run IMAGE echo hi (ms)", "", Work::Run("")),
    case("cold", "run --cold IMAGE echo hi (ms)", "", Work::Run(" --cold")),
    case("idle", "an idle workspace (MiB)", "true", Work::Idle),
    case("exec", "exec NAME -- echo hi (ms)", "", Work::Exec(&["echo", "hi"], 3)),
    case("fork", "fork, then exec echo hi (ms)", "", Work::Fork),
    case("in", "8 MiB into exec (ms)", "", Work::Pipe(&["dd", "of=/dev/null", "bs=1M", "status=none"], 0)),
    case(
        "out",
        "8 MiB out of exec (ms)",
        "",
        Work::Exec(&["dd", "if=/dev/zero", "bs=1M", "count=8", "status=none"], STREAM_LEN),
    ),
    case("cp-in", "cp 8 MiB in (ms)", "rm -f /copy", Work::Copy("/tmp/stream", "w:/copy")),
    case(
        "cp-out",
        "cp 8 MiB out (ms)",
        "test -e /copy || dd if=/dev/urandom of=/copy bs=1M count=8",
        Work::Copy("w:/copy", "/tmp/copy"),
    ),
    case("write", "write 64 MiB and fsync (ms)", "", Work::Exec(&["sh", "-c", WRITE], 0)),
    case(
        "read",
        "read it with caches dropped (ms)",
        "test -e /file || dd if=/dev/zero of=/file bs=1M count=64 conv=fsync; echo 3 > /proc/sys/vm/drop_caches",
        Work::Exec(&["dd", "if=/file", "of=/dev/null", "bs=1M", "status=none"], 0),
    ),
    case("down", "8 MiB by TCP into the guest (ms)", "", Work::Tcp("down")),
    case("up", "8 MiB by TCP out of it (ms)", "", Work::Tcp("up")),
    case("connect", "200 connections in a row (ms)", "", Work::Tcp("connect")),
];

struct Tool<'a> {
    name: &'static str,
    peer: &'a Path,
    has_workspace: bool,
    has_parent: bool,
}

impl Tool<'_> {
    fn program(&self) -> PathBuf {
        if self.name == OURS { program() } else { self.peer.join(PROGRAM) }
    }

    /// The tool with its own one of these sets of words.
    fn command(&self, ours: &str, theirs: &str) -> Command {
        let mut command = Command::new(self.program());
        command
            .env("MICROAGENT_STATE_DIR", fixtures())
            .env("MICROAGENT_BACKEND", "kvm")
            .env("MICROAGENT_MAX_MEMORY_MIB", "65536")
            .env("MSB_HOME", "/root/msb");
        command.env("MSB_PATH", self.peer.join(PROGRAM)).env("MSB_LIBKRUNFW_PATH", self.peer.join(LIBRARY));
        command
            .args(if self.name == OURS { ours } else { theirs }.replace("IMAGE", IMAGE).split(' '))
            .stdin(Stdio::null());
        command
    }

    fn exec(&self, argv: &[&str]) -> Command {
        let mut command = self.command("exec w --", "exec w --");
        command.args(argv);
        command
    }

    fn sample(&mut self, case: &Case) -> Result<f64> {
        if !matches!(case.work, Work::Run(..) | Work::Fork)
            && !std::mem::replace(&mut self.has_workspace, true)
        {
            output_of(&mut self.command(
                &format!("create w --profile tiny --egress-allow 127.0.0.1:{PORT} --image IMAGE"),
                &format!("create --pull never -c 1 -m 256M --net-rule allow@host:tcp:{PORT} --name w IMAGE"),
            ))?;
            output_of(&mut self.command("start w", "status w"))?;
        }
        if !case.before.is_empty() {
            output_of(&mut self.exec(&["sh", "-c", case.before]))?;
        }
        sleep(SETTLING_TIME);
        let (mut command, argv, prints) = match case.work {
            Work::Run(flags) => (
                self.command(
                    &format!("run{flags} --profile tiny IMAGE"),
                    "run --pull never -c 1 -m 256M --no-stdin IMAGE --",
                ),
                &["echo", "hi"][..],
                Some(3),
            ),
            // The peer will not fork a workspace that has a rule for the host.
            Work::Fork => {
                if !std::mem::replace(&mut self.has_parent, true) {
                    output_of(&mut self.command(
                        "create p --profile tiny --image IMAGE",
                        "create --pull never -c 1 -m 256M --name p IMAGE",
                    ))?;
                    output_of(&mut self.command("start p", "status p"))?;
                    output_of(&mut self.command("exec p -- true", "exec p -- true"))?;
                    sleep(SETTLING_TIME);
                }
                return self.fork("p");
            }
            Work::Exec(argv, prints) => (self.exec(&[]), argv, Some(prints)),
            Work::Pipe(argv, prints) => {
                let mut command = self.command("exec -i w --", "exec w --");
                command.stdin(File::open("/tmp/stream")?);
                (command, argv, Some(prints))
            }
            Work::Copy(from, to) => {
                (self.command(&format!("cp {from} {to}"), &format!("cp -q {from} {to}")), &[][..], None)
            }
            Work::Tcp(work) => {
                let printed = output_of(&mut self.exec(&[
                    "/client",
                    "--client",
                    work,
                    &format!("host.{}.internal", self.name),
                ]))?;
                return Ok(String::from_utf8(printed)?.trim().parse()?);
            }
            Work::Idle => return Ok(self.resident_mib()),
        };
        let started = Instant::now();
        let printed = output_of(command.args(argv))?.len();
        let ms = started.elapsed().as_secs_f64() * 1e3;
        ensure!(
            prints.is_none_or(|prints| prints == printed),
            "{} printed {printed} bytes for {}",
            self.name,
            case.name
        );
        Ok(ms)
    }

    fn fork(&self, parent: &str) -> Result<f64> {
        let started = Instant::now();
        output_of(&mut self.command(&format!("fork {parent} c"), &format!("fork {parent} -q --name c")))?;
        let printed = output_of(&mut self.command("exec c -- echo hi", "exec c -- echo hi"))?;
        let ms = started.elapsed().as_secs_f64() * 1e3;
        ensure!(printed == b"hi\n", "the child of {} printed {printed:?}", self.name);
        output_of(&mut self.command("delete --force c", "rm --force c")).map(|_| ms)
    }

    fn ours(&self, line: &str) -> Result<Value> {
        Ok(serde_json::from_slice(&output_of(&mut self.command(line, ""))?)?)
    }

    /// How our forks grow with their number and their size.
    fn scale(&self) -> Result<Value> {
        let mut rows = Vec::new();
        for mib in [2048, 256] {
            self.ours(&format!("create p --profile tiny --memory {mib} --label scale --image IMAGE"))?;
            self.ours("start p")?;
            let times =
                (0..SAMPLES).map(|_| (sleep(SETTLING_TIME), self.fork("p")).1).collect::<Result<_>>()?;
            rows.push((format!("fork of {mib} MiB, then exec (ms)"), rank(times, SAMPLES / 2)));
            if mib == 256 {
                let (names, started) =
                    (Vec::from_iter((0..FORKS).map(|number| format!("c{number}"))), Instant::now());
                self.ours(&format!("fork p {}", names.join(" ")))?;
                rows.push((
                    format!("{FORKS} forks in one command (ms)"),
                    started.elapsed().as_secs_f64() * 1e3,
                ));
                sleep(SETTLING_TIME);
                let mib = |name| {
                    Ok(self.ours(&format!("stats {name}"))?["proportional_memory_bytes"]
                        .as_f64()
                        .unwrap_or(f64::NAN)
                        / 1048576.0)
                };
                rows.push((
                    "their proportional memory (MiB)".into(),
                    names.iter().map(mib).sum::<Result<f64>>()?,
                ));
            }
            self.ours("delete --force --filter label=scale")?;
        }
        Ok(json!(rows))
    }

    fn resident_mib(&self) -> f64 {
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
        let own = processes
            .filter(|process| fs::read_link(process.join("exe")).is_ok_and(|exe| exe == self.program()));
        let pages = |process: PathBuf| {
            fs::read_to_string(process.join("statm")).ok()?.split(' ').nth(1)?.parse::<f64>().ok()
        };
        own.filter_map(pages).sum::<f64>() / 256.0
    }
}

fn rank(mut values: Vec<f64>, index: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[index]
}

/// Prints `result KEY JSON` for each measurement whose key is not in `done`.
pub fn measure(peer: &Path, image: &Path, done: &[String]) -> Result<()> {
    fs::write("/tmp/stream", vec![0x5a; STREAM_LEN])?;
    traffic::serve()?;
    for name in [OURS, THEIRS] {
        let mut tool = Tool { name, peer, has_workspace: false, has_parent: false };
        let key = |case: &Case| format!("{}/{name}", case.name);
        let wants_scale = name == OURS && !done.iter().any(|key| key == SCALE);
        if !wants_scale && CASES.iter().all(|case| done.contains(&key(case))) {
            continue;
        }
        output_of(tool.command("images load", "load -i").arg(image))?;
        // Our second run of an image saves a guest for the later ones.
        (0..2).try_for_each(|_| tool.sample(&CASES[0]).map(drop))?;
        for (start, flag) in [("warm", ""), ("cold", " --cold")].into_iter().filter(|_| name == OURS) {
            sleep(SETTLING_TIME);
            let perf = tool
                .ours(&format!("perf boot{flag} --profile tiny --iterations 1 --warmups 0 --image IMAGE"))?;
            println!("result {start} {}", perf["measurements"]);
        }
        for case in CASES.iter().filter(|case| !done.contains(&key(case))) {
            let sample =
                |_| tool.sample(case).inspect(|value| println!("{name}: {}: {value:.1}", case.title));
            let index = if matches!(case.work, Work::Fork) && name == THEIRS { 0 } else { SAMPLES / 2 };
            println!(
                "result {} {}",
                key(case),
                rank((0..SAMPLES).map(sample).collect::<Result<_>>()?, index)
            );
            if std::mem::take(&mut tool.has_parent) {
                output_of(&mut tool.command("delete --force p", "rm --force p"))?;
            }
        }
        if tool.has_workspace {
            output_of(&mut tool.command("kill w", "stop w"))?;
        }
        if wants_scale {
            println!("result {SCALE} {}", tool.scale()?);
        }
    }
    Ok(())
}
