//! Times microagent beside microsandbox, in one nested host whose clock counts instructions.
//!
//! That clock is a model: it repeats well, but it does not price VM exits or cache misses. Its
//! times mean something only as ratios. Run it with `make bench`, or as `versus CASE...` for only
//! some of the cases.

mod agents;
mod inside;
mod peer;
mod traffic;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use microagent_tests::nested::NestedHost;
use microagent_tests::{fixtures, program};
use serde_json::Value;

use self::inside::{CASES, OURS, SCALE, THEIRS};

/// No one command takes this long unless the host has stalled.
const TIMEOUT: Duration = Duration::from_secs(150);

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args[..] {
        [mode, peer, image, done @ ..] if mode == "--inside" => {
            return inside::measure(peer.as_ref(), image.as_ref(), done);
        }
        [mode, work, host] if mode == "--client" => return traffic::client(work, host),
        _ => {}
    }

    let (peer, scratch, ourselves) = (peer::fetch()?, tempfile::tempdir()?, std::env::current_exe()?);
    let image = peer::export_busybox(scratch.path(), &ourselves)?;
    let host = NestedHost::default()
        .counting_instructions()
        .with(&peer)
        .with(&image)
        .with(fixtures().join("kernels"));
    let host =
        host.with_program(&peer.join(peer::PROGRAM))?.with_program(&program())?.with_program(&ourselves)?;

    // microsandbox will not start without certificate authorities.
    let host = host.with("/etc/ssl/certs/ca-certificates.crt");

    let is_wanted = |name: &str| args.is_empty() || args.iter().any(|arg| arg == name);
    if is_wanted(agents::NAME) {
        agents::measure(host.clone(), &peer, &image)?;
    }
    if args == [agents::NAME] {
        return Ok(());
    }
    let others = CASES.iter().filter(|case| !is_wanted(case.name));
    let unwanted = others.flat_map(|case| [OURS, THEIRS].map(|tool| format!("{}/{tool}", case.name)));
    let unwanted: Vec<_> = unwanted.chain((!is_wanted(SCALE)).then(|| SCALE.into())).collect();
    let mut results = BTreeMap::new();
    let script = |results: &BTreeMap<String, Value>| {
        let done: String = results.keys().chain(&unwanted).map(|key| format!(" {key}")).collect();
        format!("MICROAGENT_UNDER_TEST={:?} {ourselves:?} --inside {peer:?} {image:?}{done}", program())
    };
    host.run_through_stalls(&mut results, TIMEOUT, script, |results, line| {
        match line.strip_prefix("result ").and_then(|rest| rest.split_once(' ')) {
            Some((key, json)) => {
                _ = results.insert(key.to_owned(), serde_json::from_str(json).unwrap_or_default())
            }
            None => eprintln!("{line}"),
        }
    })?;
    report(&results)
}

fn report(results: &BTreeMap<String, Value>) -> Result<()> {
    println!("\nMedians of whole commands, in model time and not hardware time; 1 vCPU, 256 MiB, busybox\n");
    println!("{:40}{OURS:>16}{THEIRS:>16}{:>8}", "", "ratio");
    for case in &CASES {
        let value = |tool| results.get(&format!("{}/{tool}", case.name)).and_then(Value::as_f64);
        if let [Some(ours), Some(theirs)] = [OURS, THEIRS].map(value) {
            println!("{:40}{ours:>16.1}{theirs:>16.1}{:>7.1}x", case.title, theirs / ours);
        }
    }
    let rows = |key: &str| results.get(key).and_then(Value::as_array).into_iter().flatten();
    let (text, number) = (
        |value: &Value| value.as_str().unwrap_or_default().to_owned(),
        |value: &Value| value.as_f64().unwrap_or(f64::NAN),
    );
    rows(SCALE).for_each(|row| println!("{:40}{:>16.1}", text(&row[0]), number(&row[1])));
    println!(
        "\nOur ms for a run, by phase, inside the process that calls the library\n\n{:12}{:>8}{:>8}",
        "", "warm", "cold"
    );
    for (warm, cold) in rows("warm").zip(rows("cold")) {
        println!("{:12}{:8.1}{:8.1}", text(&warm["name"]), number(&warm["p50"]), number(&cold["p50"]));
    }
    Ok(())
}
