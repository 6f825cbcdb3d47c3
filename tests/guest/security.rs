//! The security profiles, from inside a guest.

use microagent_tests::Sandbox;
use serde_json::json;

const POWERS: &str =
    "awk '/^(CapEff|CapBnd|NoNewPrivs)/ { print $2 }' /proc/self/status | sed 's/^0*\\(.\\)/\\1/' | xargs";

/// Prints those of the commands that succeed.
fn attempts(commands: &[&str]) -> String {
    commands
        .iter()
        .map(|command| format!("({command}) > /dev/null 2>&1 && echo '{command}'; "))
        .collect::<String>()
        + "true"
}

/// Each is a way for root to get back what was taken from it.
const ESCAPES: [&str; 9] = [
    "mount -o remount,rw /",
    "echo x > /proc/sys/kernel/core_pattern",
    "echo h > /proc/sysrq-trigger",
    "mkdir /sys/fs/cgroup/own && echo $$ > /sys/fs/cgroup/own/cgroup.procs",
    "ls /proc/1/root/",
    "head -c 1 /dev/vdb",
    "head -c 1 /node",
    "ln -s /proc /dev/planted",
    "unshare -U true",
];

#[test]
fn with_no_profile_root_keeps_its_powers_and_nothing_comes_from_the_host() {
    let sandbox = Sandbox::ready();
    let script = format!(
        "{POWERS}; echo \"[$TZ]\"; ls /workspace 2>&1 | grep -c No; mknod /node b $(tr : ' ' < /sys/block/vdb/dev); {}",
        attempts(&ESCAPES)
    );
    let output = sandbox.start(sandbox.script(&[], &script).env("TZ", "UTC0")).finish();
    // An attempt that failed here too would prove nothing in the other tests.
    assert_eq!(output.ok(), format!("1ffffffffff 1ffffffffff 0\n[]\n1\n{}\n", ESCAPES.join("\n")));
}

#[test]
fn restrictive_holds_for_every_command_and_in_forks() {
    let sandbox = Sandbox::ready();
    // An image may hold a disk's node.
    sandbox.create("base", "--setup 'mknod /node b $(tr : \" \" < /sys/block/vdb/dev) && head -c 1 /node'");
    sandbox.cli("commit base local/noded").json(0);
    let flags = "--security Restrictive -e GIVEN=1 -w /tmp --setup 'echo set > /etc/made'";
    sandbox.cli(&format!("create w --image local/noded --profile tiny {flags} --service '{{ touch /x || grep CapBnd /proc/self/status; }} > /tmp/own 2>&1; exec sleep 9999'")).json(0);
    let started = sandbox.cli("start w").json(0);
    let security =
        json!({ "profile": "restrictive", "readOnly": true, "capabilities": [], "noNewPrivileges": true });
    assert_eq!((&started["security"], &started["network"]["mode"]), (&security, &json!("isolated")));
    sandbox.ask("w", "echo kept > here; until grep -q 'CapBnd..0*$' own; do sleep 0.1; done");
    sandbox.cli("fork w child").json(0);
    for name in ["w", "child"] {
        let tries = attempts(
            &[&ESCAPES[..], &["touch /x", "touch /etc/made", "chown 1 /tmp/here", "touch /dev/shm/x"]]
                .concat(),
        );
        let seen = sandbox.ask(
            name,
            &format!(
                "{POWERS}; ls /sys/class/net; cat /etc/made /tmp/here /etc/hostname; echo $GIVEN; {tries}"
            ),
        );
        assert_eq!(seen, format!("0 0 1\nlo\nset\nkept\n{name}\n1\ntouch /dev/shm/x"));
    }
    assert_eq!(sandbox.cli("connect w --send 'grep -c CapBnd..0*$ /proc/self/status'").ok(), "1\n");
    assert_eq!(sandbox.cli("exec w -t -- sh -c 'test -t 0 && echo > $(tty)'").ok(), "\r\n");
    sandbox.cli("exec w -e HOME -- true").failed(125, &["restrictive does not allow a variable"]);
    sandbox.cli("fork w other -e HOME").failed(1, &["restrictive does not allow a variable"]);
}

#[test]
fn moderate_has_a_network_and_only_what_changing_owners_takes() {
    let sandbox = Sandbox::ready();
    let allowed = ["touch /x", "chown 7:7 /x", "su -s /bin/sh nobody -c true"];
    let script = format!(
        "{POWERS}; ls /sys/class/net | xargs; echo \"[$TZ]\"; {}",
        attempts(&[&ESCAPES[..], &allowed, &["chmod 600 /x", "ip link set lo down"]].concat())
    );
    let expected = format!("c1 c1 1\neth0 lo\n[]\n{}", allowed.join("\n"));
    let output =
        sandbox.start(sandbox.script(&["--security", "moderate"], &script).env("TZ", "UTC0")).finish();
    assert_eq!(output.ok().trim_end(), expected);

    sandbox.write("microagent.yaml", "name: w\nimage: local/busybox\nprofile: tiny\nsecurity: moderate\n");
    sandbox.cli("create").json(0);
    sandbox.cli("start w").json(0);
    assert_eq!(sandbox.ask("w", &script), expected);
}

#[test]
fn permissive_brings_the_current_folder_and_a_few_variables() {
    let sandbox = Sandbox::ready();
    sandbox.write("file", "here");
    let mut create = sandbox.command(&[
        "create",
        "w",
        "--image",
        "local/busybox",
        "--profile",
        "tiny",
        "--security",
        "permissive",
    ]);
    sandbox.start(create.envs([("TZ", "UTC0"), ("API_KEY", "hidden")])).finish().json(0);
    sandbox.cli("start w").json(0);
    // The state directory is in that folder.
    let seen =
        sandbox.ask("w", &format!("{POWERS}; pwd; ls; ls /sys/class/net | xargs; echo \"[$TZ$API_KEY]\""));
    assert_eq!(seen, "1ffffffffff 1ffffffffff 0\n/workspace\nfile\neth0 lo\n[UTC0]");
}

#[test]
fn each_flag_works_alone() {
    let sandbox = Sandbox::ready();
    let writes = attempts(&["touch /x", "touch /tmp/x", "touch /p/x"]);
    sandbox.write("p/file", "");
    assert_eq!(
        sandbox.sh(&["--read-only", "--rm", "-v", "p:/p"], &writes).ok(),
        "touch /tmp/x\ntouch /p/x\n"
    );
    assert_eq!(
        sandbox
            .sh(&["--read-only"], "exec 2> /dev/null; mount -o remount,bind,rw /; touch /x || echo refused")
            .ok(),
        "refused\n"
    );
    let flags = ["--cap-drop", "ALL", "--cap-add", "net_admin,CAP_KILL"];
    assert_eq!(sandbox.sh(&flags, &format!("{POWERS}; ip link set lo down")).ok(), "1020 1020 0\n");
    assert_eq!(
        sandbox.sh(&["--no-new-privileges", "--cap-drop", "CHOWN", "-u", "5"], POWERS).ok(),
        "0 1fffffffffe 1\n"
    );
}
