//! Docker inside a workspace.

use microagent_tests::Sandbox;
use microagent_tests::lab::{OTHER, TOKEN, WEB, in_lab};

/// Gives `engine` in the workspace `w` the image local/busybox.
pub fn load_busybox(sandbox: &Sandbox, engine: &str) {
    sandbox.cli("images save local/busybox --out busybox.tar").exited(0);
    sandbox.cli("cp busybox.tar w:/").exited(0);
    sandbox.inside(&format!("{engine} load --quiet --input /busybox.tar")).exited(0);
}

#[test]
fn containers_obey_the_workspaces_rules_and_use_its_secrets() {
    in_lab(|lab| {
        let sandbox = &lab.sandbox;
        sandbox.write("token", TOKEN);
        let rules = "--egress-only api.example --ca-cert ca.pem --secret KEY=file:token --secret-host KEY=api.example";
        sandbox.cli(&format!("create w --image local/docker --docker --user 1000 {rules}")).json(0);
        sandbox.cli("start w").json(0);
        load_busybox(sandbox, "docker");

        // BusyBox cannot check a certificate, so the container borrows the guest's curl, and none of its /etc.
        let script = format!(
            r#"docker info --format '{{{{.Driver}}}}'
               docker run --rm -e KEY -v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro local/busybox /bin/sh -c '
                   curl -sS -H "Authorization: $KEY" https://api.example/hello
                   for denied in other.example {OTHER} {WEB}:81; do curl -s http://$denied/hello || echo denied; done'"#
        );
        assert_eq!(sandbox.inside(&script).exited(0), "overlay2\nhello\ndenied\ndenied\ndenied\n");
        let seen = lab.seen();
        assert!(seen.contains(&format!("GET api.example/hello {TOKEN}")), "{seen:#?}");
        assert!(!seen.iter().any(|note| note.starts_with(&format!("tcp {OTHER}"))), "{seen:#?}");
    });
}

#[test]
#[ignore = "slow"]
fn plain_dockerd_works_and_its_containers_outlast_a_restart_but_not_a_commit() {
    let sandbox = Sandbox::ready();
    // dockerd gives up if containerd takes 15 s to start, as it can on a busy emulator.
    sandbox.cli("create w --image local/docker --service 'until dockerd; do :; done'").json(0);
    sandbox.cli("start w").json(0);
    let wait = "until curl -s --unix-socket /run/docker.sock docker/_ping > /dev/null; do sleep 1; done";
    sandbox.ask("w", wait);
    load_busybox(&sandbox, "docker");
    let limits = "--memory 64m --cpus 0.5 --cpuset-cpus 0 --pids-limit 50";
    // Docker warns that it cannot limit swap, of which a guest has none.
    sandbox
        .inside(&format!("docker run -d --name one --restart always {limits} local/busybox sleep 9999"))
        .exited(0);

    sandbox.cli("restart w").json(0);
    let limits =
        "docker exec one cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max /sys/fs/cgroup/pids.max";
    assert_eq!(sandbox.ask("w", &format!("{wait}; {limits}")), "67108864\n50000 100000\n50");

    sandbox.cli("halt w").json(0);
    sandbox.cli("commit w local/later").json(0);
    assert_eq!(sandbox.cli("run --docker local/later docker ps --all --quiet").exited(0), "");
}
