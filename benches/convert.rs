//! Times the conversion of layers to ext4: beside umoci and mke2fs, and as images grow. These are
//! this machine's times, but for the last, which is in the nested host's model.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use microagent_tests::image::{Image, Layer};
use microagent_tests::nested::NestedHost;
use microagent_tests::packages::output_of;
use microagent_tests::reference::{as_root, layered_debian};
use microagent_tests::{fixtures, program};
use serde_json::json;

fn main() -> Result<()> {
    let debian = layered_debian()?;
    let ours = median(|| Ok(convert(&debian)?.0))?;
    let theirs = median(|| {
        let scratch = tempfile::tempdir()?;
        let script =
            r#"umoci unpack --image "$1:latest" bundle; mke2fs -q -t ext4 -d bundle/rootfs disk 600M"#;
        let started = Instant::now();
        output_of(as_root(script).arg(&debian).current_dir(&scratch))?;
        let seconds = started.elapsed().as_secs_f64();
        output_of(as_root("rm -r bundle disk").current_dir(&scratch)).map(|_| seconds)
    })?;
    println!(
        "Debian with Python and Node: {ours:.2} s; umoci and mke2fs: {theirs:.2} s; ratio {:.1}x\n",
        theirs / ours
    );

    println!("{:>8} {:>8} {:>10} {:>8} {:>12}", "files", "folders", "MiB", "seconds", "peak memory");
    for (files, folders, len) in [
        (20_000, 200, 100),
        (200_000, 2000, 100),
        (20_000, 1, 100),
        (200_000, 1, 100),
        (200_000, 2000, 10_740),
    ] {
        let scratch = tempfile::tempdir()?;
        let add = |layer: Layer, n: usize| {
            layer.file(
                &format!("folder-{}/file-{n}", n % folders),
                0o644,
                format!("{n:9}\n").repeat(len / 10),
            )
        };
        Image::new([(0..files).fold(Layer::default(), add)], json!({})).write_layout(scratch.path());
        let mut peak_kib = 0;
        let seconds = median(|| {
            convert(scratch.path()).map(|(seconds, peak)| {
                peak_kib = peak.max(peak_kib);
                seconds
            })
        })?;
        println!("{files:8} {folders:8} {:10} {seconds:8.2} {:8} MiB", (files * len) >> 20, peak_kib >> 10);
    }
    compare_runs(&debian)
}

fn median(mut sample: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut samples = [sample()?, sample()?, sample()?];
    samples.sort_by(f64::total_cmp);
    Ok(samples[1])
}

/// The seconds and peak KiB of `rootfs build` with an empty store.
fn convert(layout: &Path) -> Result<(f64, u64)> {
    let scratch = tempfile::tempdir()?;
    let mut command = Command::new("time");
    command.args(["--format=%M", "--output=peak"]).arg(program()).current_dir(&scratch);
    command.args(["--state-dir=state", "rootfs", "build", "--allow-mutable", "--out=disk"]);
    let started = Instant::now();
    output_of(command.arg(format!("--image=oci:{}", layout.display())))?;
    Ok((
        started.elapsed().as_secs_f64(),
        std::fs::read_to_string(scratch.path().join("peak"))?.trim().parse()?,
    ))
}

/// Once an image is cached, its size should not matter to `run`.
fn compare_runs(debian: &Path) -> Result<()> {
    let state = tempfile::tempdir()?;
    let microagent = format!("{:?} --state-dir {:?}", program(), state.path());
    let prepare = format!(
        "cp -r {:?} {:?}; {microagent} setup; {microagent} images load {debian:?} --tag local/big",
        fixtures().join("kernels"),
        state.path()
    );
    output_of(Command::new("sh").args(["-ec", &prepare]))?;

    let measure = format!(
        "sleep 3; {microagent} --backend kvm --json perf boot --profile tiny --iterations 1 --warmups 0"
    );
    let script = format!(
        "for image in busybox busybox big; do {measure} --image local/$image | grep p50 | tail -n 1; done"
    );
    let mut totals = Vec::new();
    let host = NestedHost::default().counting_instructions().with(state.path()).with_program(&program())?;
    let status = host.run(&script, Duration::from_secs(300), |line| totals.push(line.to_owned()))?;
    ensure!(status == Some(0) && totals.len() == 3, "the nested host failed: {totals:?}");
    let ms = |line: &str| {
        line.split([':', ',']).nth(1).context("no time")?.trim().parse::<f64>().map_err(anyhow::Error::from)
    };
    let (small, large) = (ms(&totals[1])?, ms(&totals[2])?);
    println!(
        "\nrun, in model time: busybox {small:.0} ms; Debian {large:.0} ms; {:+.1}%",
        (large / small - 1.0) * 100.0
    );
    Ok(())
}
