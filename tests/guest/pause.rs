//! A paused or quarantined guest does nothing, and is none the worse for it.

use std::time::Duration;

#[cfg(target_os = "linux")]
use microagent_tests::lab::in_lab;
use microagent_tests::{Sandbox, eventually};
use rustix::process::{Signal, kill_process};

const TICKER: &str =
    "--service 'trap \"echo bye > /last; exit\" TERM; while :; do echo tick; sleep 0.1; done'";

#[track_caller]
fn assert_still(sandbox: &Sandbox) {
    let logs = || (std::thread::sleep(Duration::from_millis(500)), sandbox.cli("logs w").stdout).1;
    assert_eq!(logs(), logs());
}

/// In other tools the clock has been hours behind after a laptop's sleep.
#[test]
fn a_pause_stops_everything_and_the_clock_recovers() {
    let sandbox = Sandbox::with_workspace(TICKER);
    let mut waiting = sandbox.launch(
        "exec w -- sh -c 'date -s @1000000000 +set; until [ -e /go ]; do sleep 0.1; done; echo done'",
    );
    waiting.expect_line("set");
    (0..2).for_each(|_| assert_eq!(sandbox.cli("pause w").json(0)["state"], "paused"));
    sandbox.inside("true").failed(125, &["paused", "microagent resume w"]);
    sandbox.cli("fork w c").json(0);
    assert_still(&sandbox);
    assert_eq!(sandbox.cli("resume w").json(0)["state"], "running");
    sandbox.assert_on_time("w");
    sandbox.ask("w", "touch /go; date -s @1000000000 > /dev/null");
    assert_eq!(waiting.finish().ok(), "done\n");

    sandbox.cli("delete --force c").json(0);
    let supervisor =
        rustix::process::Pid::from_raw(sandbox.status()["pid"].as_i64().unwrap() as i32).unwrap();
    [Signal::STOP, Signal::CONT].into_iter().for_each(|signal| kill_process(supervisor, signal).unwrap());
    eventually("the clock is set", || sandbox.ask("w", "date +%Y") != "2001");

    sandbox.cli("pause w").json(0);
    assert_eq!(sandbox.cli("halt w").json(0)["state"], "halted");
    sandbox.cli("cp w:/last last").json(0);
    let states = sandbox.history("w", "/state").join(" ");
    assert_eq!(states, "prepared starting running paused paused running paused stopping halted");
    sandbox.cli("resume w").failed(1, &["conflict", "halted"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_quarantine_freezes_cuts_off_and_outlasts_a_crash() {
    in_lab(|lab| {
        let sandbox = &lab.sandbox;
        sandbox.create("w", &format!("-p 8080:80 {TICKER}"));
        sandbox.cli("start w").json(0);
        sandbox.ask("w", "echo synced > /evidence; sync; nc -ll -p 80 -e cat > /dev/null 2>&1 &");
        let mut caller = sandbox.launch("exec w -- sh -c '(echo open; sleep 9999) | nc www.example 7'");
        caller.expect_line("open");
        let echoes = || {
            let (mut stream, mut reply) = (std::net::TcpStream::connect("127.0.0.1:8080")?, [0]);
            std::io::Write::write_all(&mut stream, b"x")?;
            std::io::Read::read_exact(&mut stream, &mut reply)
        };
        let refuses_to_run = || {
            assert_eq!(sandbox.status()["state"], "quarantined");
            for line in [
                "start w",
                "resume w",
                "fork w c",
                "delete w",
                "snapshot create w",
                "clone w c",
                "cp ca.pem w:/",
            ] {
                sandbox.cli(line).failed(1, &["conflict", "--release"]);
            }
            sandbox.inside("true").failed(125, &["quarantined"]);
        };

        sandbox.cli("quarantine w --reason suspect").json(0);
        eventually("its connection is reset", || lab.seen().contains(&"echo connection reset".into()));
        assert!(echoes().is_err());
        refuses_to_run();
        assert_still(sandbox);
        sandbox.cli("cp w:/evidence evidence").json(0);
        assert_eq!(sandbox.read("evidence"), "synced\n");
        assert_eq!(sandbox.cli("quarantine w --release").json(0)["state"], "paused");
        sandbox.cli("snapshot create w").json(0);
        assert!(echoes().is_err());
        sandbox.cli("resume w").json(0);
        eventually("its port answers again", || echoes().is_ok());

        let pid = sandbox.cli("quarantine w").json(0)["pid"].as_i64().unwrap();
        kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
        caller.finish();
        refuses_to_run();
        assert!(sandbox.history("w", "/detail").contains(&"it was quarantined: suspect".into()));
        sandbox.cli("quarantine w --release").json(0);
        sandbox.cli("start w").json(0);

        // Its processes get no last word.
        sandbox.cli("quarantine w").json(0);
        assert_eq!(sandbox.cli("halt w").json(0)["pid"], serde_json::Value::Null);
        sandbox.cli("cp w:/last last").failed(1, &["not_found"]);
    });
}

#[test]
fn a_quarantine_stops_a_delete_that_is_under_way() {
    let sandbox = Sandbox::with_workspace("--service 'trap \"\" TERM; echo deaf; sleep 9999'");
    eventually("it ignores the signal", || sandbox.cli("logs w").ok().contains("deaf"));
    let deleting = sandbox.launch("delete w");
    eventually("it is stopping", || sandbox.read("state/workspaces/w/state.json").contains("stopping"));
    sandbox.cli("quarantine w").json(0);
    deleting.finish().failed(1, &["quarantined"]);
}
