//! What is timed.

use std::fs;
use std::process::Command;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use microagent_tests::packages::output_of;

use crate::inputs::{BUSYBOX, DEBIAN, PROJECT};
use crate::tools::Tools;

/// The first run of an image starts from a blank guest, and the second saves one that has mounted it.
pub const WARM_UPS: usize = 2;
const SAMPLES: usize = 3;
const MANY: usize = 100;

/// Lets the last command's teardown finish, so that no command is charged for another's.
pub const SETTLING_TIME: Duration = Duration::from_millis(500);

/// How the line for each sample begins.
pub const SAMPLE_PREFIX: &str = "  sample: ";

pub const ECHO: &[&str] = &["echo", "hi"];
const PYTHON: &[&str] = &["python3", "-c", "import asyncio, json, ssl; print('hi')"];
const BUILD: &[&str] = &["sh", "-ec", "cd /project; git status --short; make --silent; echo hi"];
const UNPACK: &[&str] = &["sh", "-ec", "cd /tmp; tar -xf /files.tar; echo hi"];

const VOLUME: &str = "-v project:/project";
const SECRET: &str = "--secret KEY=env:BENCH_KEY --secret-host KEY=api.example.com";

#[derive(Clone, Copy)]
enum Work {
    /// One `run`, with these flags of ours.
    Run(&'static str),
    /// One `run` of an image that has no saved guest.
    FirstRun,
    /// Many runs, two at a time.
    Many,
    /// For us, a fork of a running workspace and then the command in the child.
    Fork,
}

pub struct Case {
    pub name: &'static str,
    pub title: &'static str,
    pub image: &'static str,
    argv: &'static [&'static str],
    work: Work,
}

const fn case(
    name: &'static str,
    title: &'static str,
    image: &'static str,
    argv: &'static [&'static str],
    work: Work,
) -> Case {
    Case { name, title, image, argv, work }
}

pub const CASES: [Case; 9] = [
    case("run", "run IMAGE echo hi", BUSYBOX, ECHO, Work::Run("")),
    case("first", "the same, as an image's first run", BUSYBOX, ECHO, Work::FirstRun),
    case("secret", "the same, with a secret", BUSYBOX, ECHO, Work::Run(SECRET)),
    case("volume", "the same, with a project of 50 files", BUSYBOX, ECHO, Work::Run(VOLUME)),
    case("fork", "fork, then exec echo hi", BUSYBOX, ECHO, Work::Fork),
    case("many", "100 runs, two at a time", BUSYBOX, ECHO, Work::Many),
    case("python", "Python imports asyncio, json and ssl", DEBIAN, PYTHON, Work::Run("")),
    case("project", "git status and a small C build", DEBIAN, BUILD, Work::Run(VOLUME)),
    case("unpack", "unpacking 10,000 files", DEBIAN, UNPACK, Work::Run("")),
];

/// Runs a command that must print `hi`.
pub fn check(command: &mut Command) -> Result<()> {
    let printed = output_of(command)?;
    ensure!(printed == b"hi\n", "{command:?} printed {:?}", String::from_utf8_lossy(&printed));
    Ok(())
}

fn time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    sleep(SETTLING_TIME);
    let started = Instant::now();
    let ms = work().map(|()| started.elapsed().as_secs_f64() * 1e3)?;
    println!("{SAMPLE_PREFIX}{ms:.1} ms");
    Ok(ms)
}

/// `reset` follows each sample, and is not timed.
pub fn median(work: impl Fn() -> Result<()>, reset: impl Fn() -> Result<()>) -> Result<f64> {
    let sample = |_| time(&work).and_then(|ms| reset().map(|()| ms));
    let mut times = (0..WARM_UPS + SAMPLES).map(sample).collect::<Result<Vec<_>>>()?.split_off(WARM_UPS);
    times.sort_by(f64::total_cmp);
    Ok(times[SAMPLES / 2])
}

fn many(work: impl Fn() -> Result<()> + Sync) -> Result<f64> {
    (0..WARM_UPS).try_for_each(|_| work())?;
    let half = || (0..MANY / 2).try_for_each(|_| work());
    time(|| {
        thread::scope(|scope| {
            let other = scope.spawn(half);
            half().and(other.join().map_err(|_| anyhow!("a thread panicked"))?)
        })
    })
}

impl Case {
    /// Our time and crun's, in ms.
    pub fn measure(&self, tools: &Tools) -> Result<(f64, f64)> {
        let image = format!("local/{}", self.image);
        let run = |flags| check(tools.ours(&format!("run {flags} {image}")).args(self.argv));
        let ask = |line: &str| tools.ask(line);
        let ours = match self.work {
            Work::Run(flags) => median(|| run(flags), || Ok(()))?,
            Work::Many => many(|| run(""))?,
            Work::FirstRun => median(|| run(""), || forget_images(tools))?,
            Work::Fork => {
                ask(&format!("create parent --image {image}")).and_then(|()| ask("start parent"))?;
                let fork = || {
                    ask("fork parent child").and_then(|()| check(tools.ours("exec child --").args(self.argv)))
                };
                let ms = median(fork, || ask("delete --force child"));
                ask("delete --force parent").and(ms)?
            }
        };

        let bundle = tools.bundle(self.image, self.argv, matches!(self.work, Work::Run(VOLUME)))?;
        let contain = || check(&mut tools.crun(&bundle));
        let clean = || {
            let _ = fs::remove_dir_all(bundle.join("rootfs/tmp/files"));
            output_of(Command::new("git").args(["clean", "-fxq"]).current_dir(tools.folder.join(PROJECT)))
                .map(drop)
        };
        Ok((ours, if matches!(self.work, Work::Many) { many(contain)? } else { median(contain, clean)? }))
    }
}

/// Leaves only the blank guests in the cache.
fn forget_images(tools: &Tools) -> Result<()> {
    let script = "rm -rf state/warm/*-* state/warm/wanted";
    output_of(Command::new("sh").args(["-c", script]).current_dir(&tools.folder)).map(drop)
}
