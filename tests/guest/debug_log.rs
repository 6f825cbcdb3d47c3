//! `--debug` and `MICROAGENT_LOG`.

use std::os::unix::fs::PermissionsExt;

use microagent_tests::Sandbox;

const PROCESSES: [&str; 4] = [" caller: ", " supervisor: ", " machine: ", " init: "];

#[test]
fn every_process_logs_and_no_secret_is_in_the_log() {
    let sandbox = Sandbox::ready();
    let flags = "--debug --secret A=env:REAL --secret-deliver A -e B=hunter-variable".split(' ');
    let mut run = sandbox.script(&Vec::from_iter(flags), "cat /run/secrets/A # hunter-argument");
    run.env("REAL", "hunter-secret").env("HTTPS_PROXY", "http://user:hunter-proxy@127.0.0.1:9");
    let run = sandbox.start(&mut run).finish();

    assert_eq!(run.exited(0), "hunter-secret");
    for part in PROCESSES.iter().chain(&["setting the host name", "the command ended"]) {
        assert!(run.stderr.contains(part), "{part:?} is not in: {}", run.stderr);
    }
    assert!(!run.stderr.contains("hunter"), "{}", run.stderr);

    let mut run = sandbox.command(&["run", "--profile", "tiny", "local/busybox", "curl -u hunter"]);
    sandbox.start(run.env("MICROAGENT_LOG", "run.log")).finish().exited(127);
    assert!(sandbox.read("run.log").contains("status 127") && !sandbox.read("run.log").contains("hunter"));
}

#[test]
fn a_started_workspace_lets_go_of_stderr_but_goes_on_logging_to_a_file() {
    let sandbox = Sandbox::ready();
    sandbox.create("w", "");
    // This returns only once every process has closed the pipe.
    let started = sandbox.cli("start w --debug");
    assert!(
        started.json(0)["state"] == "running" && started.stderr.contains(" init: "),
        "{}",
        started.stderr
    );
    sandbox.cli("kill w").ok();

    let start = |log| sandbox.start(sandbox.command(&["start", "w"]).env("MICROAGENT_LOG", log)).finish();
    start("verbose").failed(1, &["MICROAGENT_LOG", "neither a switch nor a path"]);
    start("start.log").ok();
    sandbox.cli("halt w").ok();
    let log = sandbox.read("start.log");
    assert!(
        PROCESSES.iter().all(|name| log.contains(name)) && log.contains("init: writing out the disks"),
        "{log}"
    );
    assert_eq!(sandbox.path("start.log").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
