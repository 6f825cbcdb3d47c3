//! Commands in the background, and `run -d`.

use std::io::Write;
use std::process::Stdio;

use microagent_tests::{Sandbox, eventually, read_until};
use serde_json::json;

/// Starts `script` as a job of `w`, and returns its ID.
pub fn start(sandbox: &Sandbox, flags: &str, script: &str) -> String {
    sandbox
        .cli(&format!("exec -d {flags} w -- sh -c {}", shlex::try_quote(script).unwrap()))
        .ok()
        .trim_end()
        .into()
}

#[test]
fn a_job_is_listed_followed_written_to_waited_for_and_killed() {
    let sandbox = Sandbox::with_workspace("");
    let id = start(&sandbox, "-i", "echo one; read word; echo $word >&2; cat; exit 3");
    let mut follower = sandbox.launch(&format!("jobs logs w {id} -f"));
    follower.expect_line("one");
    assert_eq!(sandbox.cli(&format!("jobs wait w {id} --timeout 100ms")).json(124)["status"], "running");

    let mut attached =
        sandbox.start(sandbox.command(&["jobs", "attach", "w", &id, "--offset", "4"]).stdin(Stdio::piped()));
    attached.child.stdin.take().unwrap().write_all(b"two\nthree\n").unwrap();
    let attached = attached.finish();
    assert_eq!((attached.exited(3), &*attached.stderr), ("three\n", "two\n"));
    assert_eq!(follower.finish().exited(0), "three\n");
    assert_eq!(sandbox.cli(&format!("jobs wait w {id}")).json(3)["exit_code"], 3);
    let log = sandbox.cli(&format!("jobs logs w {id} --json")).json(0);
    assert_eq!(json!([log["stderr"], log["next_offset"], log["dropped"]]), json!(["dHdvCg==", 14, 0]));

    let parent = start(
        &sandbox,
        "",
        "setsid sleep 1234 & trap 'echo term' TERM; echo ready; while :; do sleep 1; done",
    );
    let has_printed = |text: &str| sandbox.cli(&format!("jobs logs w {parent}")).exited(0) == text;
    eventually("it has started", || has_printed("ready\n"));
    assert_eq!(sandbox.cli(&format!("jobs kill w {parent} -s term")).json(0)["status"], "running");
    eventually("it has had the signal", || has_printed("ready\nterm\n"));
    assert_eq!(sandbox.cli(&format!("jobs kill w {parent}")).json(0)["exit_code"], 137);
    assert_eq!(sandbox.ask("w", "ps | grep -c 'slee[p] 1234' || true"), "0");

    let timed = start(&sandbox, "--timeout 200ms", "sleep 600");
    sandbox.cli(&format!("jobs wait w {timed}")).json(124);
    let jobs = sandbox.cli("jobs list w").json(0);
    let listed = jobs["jobs"].as_array().unwrap().iter().map(|job| json!([job["id"], job["status"]]));
    assert_eq!(
        json!(Vec::from_iter(listed)),
        json!([[id, "exited"], [parent, "signaled"], [timed, "timed_out"]])
    );

    sandbox.cli("exec -d w -- nothing").failed(127, &["nothing"]);
    sandbox.cli("jobs logs w 0").failed(1, &["there is no job", "jobs list"]);
    sandbox.cli(&format!("jobs kill w {id} -s STOP")).failed(1, &["cannot be sent"]);
}

#[test]
fn a_jobs_terminal_is_resized_and_detached_from() {
    let sandbox = Sandbox::with_workspace("");
    let id = start(&sandbox, "-it", "while read word; do echo $word $(stty size); done");
    for word in ["first", "second"] {
        let (attached, mut terminal) = sandbox.launch_on_terminal(&format!("jobs attach w {id}"));
        writeln!(terminal, "{word}").unwrap();
        assert!(read_until(&mut terminal, &format!("{word} 30 100")).contains("first 30 100"));
        terminal.write_all(b"\x1d").unwrap();
        assert!(attached.finish().stderr.contains("detached"));
    }
    assert_eq!(sandbox.cli("jobs list w").json(0)["jobs"][0]["status"], "running");
}

#[test]
fn a_job_that_prints_for_ever_keeps_only_its_newest_output_and_carries_on_in_a_fork() {
    let sandbox = Sandbox::with_workspace("--size-mib 16");
    let id = start(
        &sandbox,
        "",
        "yes $(seq -s , 999) | head -c 20000000; echo last; until [ -e /go ]; do sleep 0.2; done; hostname",
    );
    eventually("it has printed more than its disk holds", || {
        sandbox.cli("jobs list w").json(0)["jobs"][0]["output_bytes"] == 20_000_005
    });
    let log = sandbox.cli(&format!("jobs logs w {id}"));
    assert!(log.exited(0).ends_with("last\n") && log.stdout.len() <= 1 << 20 && log.stdout.len() > 900_000);
    assert!(
        log.stderr
            .contains(&format!("{} bytes of its output are no longer kept", 20_000_005 - log.stdout.len()))
    );

    sandbox.cli("fork w child").json(0);
    if Sandbox::saves_memory() {
        sandbox.ask("child", "touch /go");
        assert_eq!(sandbox.cli(&format!("jobs logs child {id} -f --offset 20000000")).ok(), "last\nchild\n");
    } else {
        assert_eq!(sandbox.cli("jobs list child").json(0)["jobs"], json!([]));
    }
    assert_eq!(sandbox.cli("jobs list w").json(0)["jobs"][0]["status"], "running");
}

#[test]
fn a_detached_run_prints_its_name_and_stays_unless_it_has_rm() {
    let sandbox = Sandbox::ready();
    let script = "echo $WORD; until [ -e /go ]; do sleep 0.2; done; exit 4";
    let name = sandbox.sh(&["-d", "-e", "WORD=hello"], script).ok().trim_end().to_owned();
    assert_eq!(sandbox.sh(&["-d", "--rm", "--name", "w"], script).ok(), "w\n");
    for name in [&name, "w"] {
        sandbox.cli(&format!("exec -d {name} -- touch /go"));
    }
    assert_eq!(sandbox.cli(&format!("wait {name}")).json(4)["result"]["stdout"], "hello\n");
    eventually("the other is gone", || !sandbox.state().join("workspaces/w").exists());
}
