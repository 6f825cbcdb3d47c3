//! Times `microagent build` beside the same builder run directly, on KVM in a nested host.
//!
//! The peer is `docker build` in a workspace whose daemon is already running. The host has the real clock, since
//! one that counts instructions stalls as dockerd starts. It needs local/docker, so run it with
//! `make bench`, or with `MICROAGENT_FIXTURES=container-fixtures`.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use microagent_tests::nested::NestedHost;
use microagent_tests::packages::output_of;
use microagent_tests::{fixtures, program};

const DOCKERFILE: &str = "FROM local/busybox
COPY library /library
RUN cat /library/* | sha256sum > /sum
COPY main /main
";

const SAMPLES: usize = 3;
const SIZE: &str = "--cpus 1 --memory 1g";

/// Lets the last command's teardown finish, and the context's files become old enough to be trusted by their times.
const SETTLING_TIME: Duration = Duration::from_secs(4);

/// No one build takes this long unless the host has stalled.
const TIMEOUT: Duration = Duration::from_secs(900);

fn main() -> Result<()> {
    if std::env::args().nth(1).is_some_and(|mode| mode == "--inside") {
        return measure();
    }
    let (ours, state, ourselves) = (program(), fixtures(), std::env::current_exe()?);
    let host = NestedHost::default().with_ext4().with(&state);
    let host = host.with_program(&ours)?.with_program(&ourselves)?;
    let script = format!(
        "cd /root; MICROAGENT_UNDER_TEST={ours:?} MICROAGENT_STATE_DIR={state:?} MICROAGENT_BACKEND=kvm {ourselves:?} --inside"
    );
    let status = host.run(&script, TIMEOUT, |line| println!("{line}"))?;
    ensure!(status == Some(0), "the nested host stalled or the benchmark failed: {status:?}");
    Ok(())
}

/// Runs `microagent LINE`, and returns its time in ms.
fn time(line: &str) -> Result<f64> {
    let started = Instant::now();
    output_of(Command::new(program()).args(line.split(' ')))?;
    Ok(started.elapsed().as_secs_f64() * 1e3)
}

/// The median time of `line`, with `prepare` done before each sample.
fn median(line: &str, prepare: impl Fn(usize) -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for sample in 0..SAMPLES {
        prepare(sample)?;
        thread::sleep(SETTLING_TIME);
        times.push(time(line)?);
        println!("{line}: {:.0} ms", times[sample]);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[SAMPLES / 2])
}

fn measure() -> Result<()> {
    fs::create_dir_all("app/library")?;
    fs::write("app/Dockerfile", DOCKERFILE)?;
    fs::write("app/main", "")?;
    for number in 0..200 {
        fs::write(format!("app/library/{number}"), number.to_string().repeat(1000))?;
    }
    thread::sleep(SETTLING_TIME);
    let edit = |sample: usize| Ok(fs::write("app/main", sample.to_string())?);

    let build = format!("build {SIZE} -t local/app app");
    println!("our first build: {:.0} ms", time(&build)?);
    let ours = [median(&build, |_| Ok(()))?, median(&build, edit)?];

    fs::write("app/main", "")?;
    time("images save local/busybox --out busybox.tar")?;
    time(&format!(
        "create w --image local/docker --docker {SIZE} --copy app:/app --copy busybox.tar:/base.tar"
    ))?;
    println!("starting a workspace with --docker: {:.0} ms", time("start w")?);
    time("exec w -- docker load --input /base.tar")?;
    let build = "exec w -- docker build -t local/app /app";
    println!("Docker's first build: {:.0} ms", time(build)?);
    let edit_inside = |sample| edit(sample).and_then(|()| time("cp app/main w:/app").map(drop));
    let direct = [median(build, |_| Ok(()))?, median(build, edit_inside)?];
    time("delete --force w")?;

    println!(
        "\nMedians on an emulated processor, so only the ratios mean anything\n\n{:28}{:>12}{:>12}{:>8}",
        "", "microagent", "docker", "ratio"
    );
    for ((title, ours), direct) in
        ["nothing changed (ms)", "the last COPY changed (ms)"].iter().zip(ours).zip(direct)
    {
        println!("{title:28}{ours:>12.0}{direct:>12.0}{:>8.2}", ours / direct);
    }
    Ok(())
}
