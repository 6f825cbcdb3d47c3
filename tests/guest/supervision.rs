//! `supervise`, and the supervisor's JSON protocol.

use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;

use microagent_tests::{Sandbox, eventually, program};
use rustix::process::Signal;
use serde_json::{Value, json};

fn count(sandbox: &Sandbox, pointer: &str, words: &str) -> usize {
    sandbox.history("w", pointer).iter().filter(|text| text.contains(words)).count()
}

/// A start that falls back from warm to cold records `starting` twice.
fn starts(sandbox: &Sandbox) -> usize {
    count(sandbox, "/state", "starting") - count(sandbox, "/detail", "its warm start failed")
}

#[test]
fn restart_rules_apply_up_to_the_limit() {
    let sandbox = Sandbox::ready();
    sandbox.create("w", "--restart on-failure --exec 'echo >> /tries; test $(wc -l < /tries) -gt 3'");
    assert_eq!(sandbox.cli("supervise w --max-restarts 1").json(1)["state"], "failed");
    assert_eq!(starts(&sandbox), 2);
    let supervised = sandbox.cli("supervise w");
    assert_eq!(supervised.json(0)["state"], "stopped");
    assert_eq!(starts(&sandbox), 4, "{} {:#?}", supervised.stderr, sandbox.history("w", "/detail"));
}

#[test]
fn an_unhealthy_workspace_is_restarted_and_a_halted_one_is_not() {
    let sandbox = Sandbox::ready();
    let spec = "
image: local/busybox
profile: tiny
restart: always
service: mkdir -p /www; echo > /www/up; httpd -f -p 8080 -h /www
health: {httpGet: /up, port: 8080, intervalSeconds: 0.2, timeoutSeconds: 60, retries: 2, startPeriodSeconds: 300}
";
    sandbox.write("microagent.yaml", spec);
    sandbox.cli("create w").json(0);
    let supervising = sandbox.launch("supervise w");
    eventually("it is healthy", || count(&sandbox, "/detail", "it is healthy") == 1);
    sandbox.inside("rm /www/up").ok();
    eventually("it is healthy again", || count(&sandbox, "/detail", "it is healthy") == 2);
    assert_eq!(count(&sandbox, "/detail", "it is unhealthy: /up answered with status 404"), 2);
    sandbox.cli("halt w").json(0);
    assert_eq!(supervising.finish().json(0)["state"], "halted");
}

#[test]
fn with_no_restart_rule_illness_is_only_recorded_and_ctrl_c_halts() {
    let sandbox = Sandbox::ready();
    sandbox.write("microagent.yaml", "image: local/busybox\nprofile: tiny\nhealth: {exec: [test, -e, /well], intervalSeconds: 0.2, timeoutSeconds: 60, retries: 1}");
    sandbox.cli("create w").json(0);
    let supervising = sandbox.launch("supervise w");
    eventually("it is unhealthy", || count(&sandbox, "/detail", "its check ended with status 1") == 1);
    sandbox.inside("touch /well").ok();
    eventually("it is healthy", || count(&sandbox, "/detail", "it is healthy") == 1);
    supervising.signal(Signal::INT);
    assert_eq!(supervising.finish().json(0)["state"], "halted");
}

#[test]
fn the_protocol_drives_a_workspace_through_a_link_and_a_named_supervisor() {
    let sandbox = Sandbox::ready();
    symlink(program(), sandbox.path("microagent-supervisor")).unwrap();
    sandbox.write(
        "wrapper",
        format!("#!/bin/sh\necho >> {:?}\nexec {:?} supervisor \"$@\"\n", sandbox.path("calls"), program()),
    );
    std::fs::set_permissions(sandbox.path("wrapper"), PermissionsExt::from_mode(0o755)).unwrap();
    let ask = |command: &str, config: Value, code| {
        let mut link = sandbox.program(sandbox.path("microagent-supervisor"));
        let mut running =
            sandbox.start(link.stdin(Stdio::piped()).env("MICROAGENT_FIRECRACKER_SUPERVISOR", "./wrapper"));
        let identity = json!({ "requestID": command, "runtimeID": "w", "role": "workload", "backend": Sandbox::backend(), "correlationID": "c" });
        let request = json!({ "command": command, "identity": identity, "config": config });
        running.child.stdin.take().unwrap().write_all(request.to_string().as_bytes()).unwrap();
        running.finish().json(code)
    };
    sandbox.cli("rootfs build --image local/busybox --allow-mutable --out root.ext4").json(0);
    let config = json!({ "rootfsPath": "root.ext4", "kernelPath": "", "memoryMiB": 128, "cpuCount": 1, "hostname": "box", "disks": null });
    assert_eq!(ask("check", config.clone(), 0)["ok"], true);
    assert_eq!(ask("inspect", json!({}), 1)["error"]["kind"], "not_found");
    assert_eq!(ask("prepare", config.clone(), 0)["event"]["state"], "prepared");
    assert_eq!(ask("start", config, 0)["event"]["identity"]["requestID"], "start");
    assert_eq!((sandbox.inside("hostname").ok(), sandbox.read("calls").as_str()), ("box\n", "\n"));
    let error = &ask("start", json!({}), 1)["error"];
    assert_eq!([&error["kind"], &error["correlation_id"]], ["conflict", "c"]);
    assert_eq!(
        [&ask("pause", json!({}), 0)["state"], &ask("resume", json!({}), 0)["state"]],
        ["paused", "running"]
    );
    assert_eq!(ask("snapshot", json!({ "tag": "a" }), 0)["tag"], "a");
    assert_eq!(ask("quarantine", json!({}), 0)["state"], "quarantined");
    assert_eq!(ask("quarantine", json!({ "release": true }), 0)["state"], "paused");
    assert_eq!(ask("stop", json!({}), 0)["event"]["state"], "stopped");
    assert!(
        ask("start", json!({ "cpuCount": "two" }), 1)["error"]["message"]
            .as_str()
            .unwrap()
            .contains("config.cpuCount")
    );
    assert_eq!(ask("polish", json!({}), 1)["error"]["kind"], "unsupported");
    sandbox.cli("start w --supervisor ./absent").failed(1, &["cannot start the supervisor ./absent"]);
    assert_eq!(ask("delete", json!({}), 0)["deleted"], true);
}
