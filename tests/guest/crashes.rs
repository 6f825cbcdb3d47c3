//! Whatever dies, and whenever, the state is true and the disk is sound.

use microagent_tests::{Sandbox, eventually, program, scaled, stress};
use rustix::process::{Signal, kill_process};

/// Runs a shell script in namespaces of its own, with `m` for microagent.
fn apart(sandbox: &Sandbox, script: &str) -> String {
    let mut command = sandbox.program("unshare");
    let script = format!("m() {{ \"$0\" --output text \"$@\"; }}; set -e; {script}");
    command.args(["-r", "-m", "-p", "-f", "--mount-proc", "sh", "-c", &script]).arg(program());
    sandbox.start(&mut command).finish().exited(0).to_owned()
}

#[test]
fn kills_at_random_points_lose_no_synced_write() {
    let stress::Outcome { synced, found, .. } = stress::run(scaled(8, 1000), 1);
    assert_eq!(Vec::from_iter(synced.difference(&found)), [] as [&String; 0]);
}

#[test]
fn the_death_of_either_process_is_a_failure_with_its_reason() {
    let sandbox = Sandbox::ready();
    sandbox.create("w", "--service 'sleep 1000'");
    for (helper, reason) in
        [("__machine", "the machine's process died"), ("__supervisor", "its supervisor died")]
    {
        sandbox.cli("start w").json(0);
        let (waiting, mut running) =
            (sandbox.launch("wait w"), sandbox.launch("exec w -- sh -c 'echo up; sleep 1000'"));
        running.expect_line("up");
        kill_process(sandbox.process(helper), Signal::KILL).unwrap();
        running.finish().failed(125, &["while it was in use, and is failed", reason]);
        assert!(waiting.finish().json(1)["event"]["detail"].as_str().unwrap().starts_with(reason));
        eventually("no process is left", || sandbox.processes().is_empty());
    }
}

#[test]
fn a_supervisor_halts_on_sigterm_and_is_killed_if_it_cannot_be_reached() {
    let sandbox = Sandbox::with_workspace("");
    sandbox.inside("echo unsynced > /file").ok();
    kill_process(sandbox.process("__supervisor"), Signal::TERM).unwrap();
    assert_eq!(sandbox.cli("wait w").json(0)["state"], "halted");
    sandbox.cli("start w").json(0);
    assert_eq!(sandbox.inside("cat /file").ok(), "unsynced\n");
    kill_process(sandbox.process("__supervisor"), Signal::STOP).unwrap();
    let others = ["wait w", "halt w"].map(|line| sandbox.launch(line));
    assert_eq!(sandbox.cli("kill w").json(0)["state"], "stopped");
    assert_eq!(others.map(|other| other.finish().json(0)["state"].clone()), ["stopped"; 2]);
    sandbox.cli("start w").json(0);
    std::fs::remove_file(sandbox.state().join("workspaces/w/control.sock")).unwrap();
    sandbox.cli("wait w --timeout 100ms").json(124);
    assert_eq!(sandbox.cli("kill w").json(0)["state"], "stopped");
    eventually("no process is left", || sandbox.processes().is_empty());
}

#[test]
fn a_request_that_no_supervisor_takes_is_told_how_the_workspace_ended() {
    let sandbox = Sandbox::with_workspace("");
    // This is how a workspace looks just before its supervisor records the end.
    std::fs::remove_file(sandbox.state().join("workspaces/w/control.sock")).unwrap();
    let requests = || ["exec w -- true", "pause w"].map(|line| sandbox.launch(line));
    for (request, code) in requests().into_iter().zip([125, 75]) {
        request.finish().failed(code, &["is not listening", "microagent kill w"]);
    }

    let waiting = requests();
    kill_process(sandbox.process("__supervisor"), Signal::KILL).unwrap();
    for (request, code) in waiting.into_iter().zip([125, 1]) {
        request.finish().failed(code, &["it is failed", "microagent start w"]);
    }
}

#[test]
fn a_kill_makes_a_snapshot_that_is_under_way_a_conflict() {
    let sandbox = Sandbox::with_workspace("");
    let disks = || sandbox.files("workspaces/w").len();
    // The snapshot adds a layer, and then waits for the stopped machine.
    kill_process(sandbox.process("__machine"), Signal::STOP).unwrap();
    let (before, saving) = (disks(), sandbox.launch("snapshot create w"));
    eventually("the snapshot has begun", || disks() > before);
    assert_eq!(sandbox.cli("kill w").json(0)["state"], "stopped");
    saving.finish().failed(1, &["conflict", "ended while it was in use, and is stopped"]);
}

#[test]
fn a_slow_boot_is_not_a_failure() {
    let sandbox = Sandbox::ready();
    sandbox.create("w", "");
    let starting = sandbox.launch("start w");
    eventually("it has a machine", || sandbox.processes().iter().any(|(_, line)| line.contains("__machine")));
    let machine = sandbox.process("__machine");
    kill_process(machine, Signal::STOP).unwrap();
    std::thread::sleep(std::time::Duration::from_secs(12));
    kill_process(machine, Signal::CONT).unwrap();
    assert_eq!(starting.finish().json(0)["state"], "running");
}

#[test]
fn a_process_that_takes_over_the_supervisors_id_is_never_signalled() {
    let sandbox = Sandbox::ready();
    sandbox.create("w", "");
    let script = r#"
        m start w > /dev/null
        pid=$(m status w | awk '/^Supervisor/ { print $3 }')
        kill -9 $pid
        until echo $((pid - 1)) > /proc/sys/kernel/ns_last_pid; sleep 1000 & test $! = $pid; do
            kill $!
            sleep 0.1
        done
        m kill w
        m delete --force w
        grep State /proc/$pid/status"#;
    assert_eq!(
        apart(&sandbox, script),
        "w is failed: its supervisor died, and the VM with it\nDeleted w\nState:\tS (sleeping)\n"
    );
}

#[test]
fn a_diff_on_a_full_disk_names_the_place_that_is_full() {
    let sandbox = Sandbox::ready();
    sandbox.write("folder/file", "text");
    let script = r#"
        mkdir small; mount -t tmpfs -o size=64m none small; ln -s ../state/images ../state/kernels small
        export MICROAGENT_STATE_DIR=small MICROAGENT_COLD=1
        m create w --image local/busybox --profile tiny -v ./folder:/folder > /dev/null
        cat /dev/zero > small/rest || true
        m diff w 2>&1 || echo status $?"#;
    let said = apart(&sandbox, script);
    assert!(said.contains("small/workspaces/w is full") && said.ends_with("status 75\n"), "{said}");
}

#[test]
fn a_full_host_disk_corrupts_nothing() {
    let sandbox = Sandbox::ready();
    let script = r#"
        mkdir small; mount -t tmpfs -o size=6m none small; ln -s ../state/images ../state/kernels small
        export MICROAGENT_STATE_DIR=small
        m create w --image local/busybox --profile tiny --setup 'echo safe > /file' > /dev/null
        m start w > /dev/null
        m exec w -- sh -c 'head -c 9000000 /dev/zero > /big; sync' || echo exec $?
        m status w | grep -o 'failed\|No space left'
        cat /dev/zero > small/rest || true
        for verb in 'start w' 'clone w other' 'create other --image local/busybox'; do m $verb || echo $?; done
        m list | wc -l
        mount -o remount,size=64m small
        m start w > /dev/null
        m exec w cat /file
        cat /dev/zero >> small/rest || true
        m delete --force w; ls small/workspaces small/runs"#;
    let expected =
        "exec 125\nfailed\nNo space left\n75\n75\n75\n2\nsafe\nDeleted w\nsmall/runs:\n\nsmall/workspaces:\n";
    assert_eq!(apart(&sandbox, script), expected);
}
