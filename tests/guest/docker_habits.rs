//! What people type from habit with Docker and compose.

use std::net::TcpListener;

use microagent_tests::{Sandbox, eventually};

#[test]
fn dockers_verbs_and_flags_work() {
    let sandbox = Sandbox::ready();
    let platform = if cfg!(target_arch = "aarch64") { "linux/arm64/v8" } else { "linux/amd64" };
    let flags = format!(
        "-m 128m --cpus 1.5 --size-mib 16 --init --platform {platform} --service 'seq 5; exec sleep 999'"
    );
    let created = sandbox.cli(&format!("create local/busybox --name a {flags}")).json(0);
    assert_eq!(created["resources"], serde_json::json!({ "memoryMiB": 128, "cpuCount": 2, "sizeMiB": 16 }));
    sandbox.create("b", "");

    assert_eq!(sandbox.cli("restart a").json(0)["state"], "running");
    assert_eq!([sandbox.cli("ps -q").ok(), sandbox.cli("ps -aq").ok()], ["a\n", "a\nb\n"]);
    eventually("the service has printed", || sandbox.cli("logs a").ok().ends_with("5\n"));
    assert_eq!(sandbox.cli("logs --tail 2 a").ok(), "4\n5\n");
    let stopped = sandbox.cli("stop b a").json(0);
    assert_eq!(
        [&stopped["workspaces"][0]["state"], &stopped["workspaces"][1]["state"]],
        ["prepared", "stopped"]
    );
    sandbox.cli("pull local/absent").failed(1, &["local/absent"]);
}

#[test]
fn what_docker_has_and_microagent_lacks_says_what_to_use() {
    let sandbox = Sandbox::ready();
    for (line, code, remedy) in [
        ("create -d local/busybox", 1, "microagent run -d"),
        ("run --privileged local/busybox", 125, "Leave it out"),
        ("run --mount type=bind,src=.,dst=/p local/busybox", 125, "-v SOURCE"),
        ("run --platform linux/s390x local/busybox", 125, "a host of that architecture"),
        ("create --name a local/busybox sleep 9", 1, "--service"),
        ("start", 1, "microagent.yaml"),
    ] {
        sandbox.cli(line).failed(code, &[remedy]);
    }
}

#[test]
fn a_spec_file_is_started_without_a_name_and_run_beside_its_workspace() {
    let sandbox = Sandbox::ready();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let network = format!("network:\n  forwards:\n  - {{hostPort: {port}, guestPort: 80}}\n");
    sandbox.write("microagent.yaml", format!("name: app\nimage: local/busybox\nprofile: tiny\n{network}"));
    assert_eq!(sandbox.cli("start").json(0)["name"], "app");
    let run = sandbox.cli("run -f microagent.yaml -- echo hi");
    assert_eq!(run.exited(0), "hi\n");
    assert!(run.stderr.contains("app has the file's ports"), "{}", run.stderr);
}
