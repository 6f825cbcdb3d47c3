//! A workspace from its creation to its deletion.

use std::fs;

use microagent_tests::image::{Image, Layer};
use microagent_tests::{Sandbox, eventually, scaled};
use serde_json::json;

#[test]
fn a_workspace_keeps_its_files_across_a_halt() {
    let sandbox = Sandbox::ready();
    let state = |line: &str| sandbox.cli(line).json(0)["event"]["state"].clone();
    assert_eq!(state("create research --image local/debian --profile medium"), "prepared");
    assert_eq!(state("start research"), "running");
    assert!(sandbox.cli("connect research --send 'uname -a'").ok().starts_with("Linux research 6.12"));
    sandbox.write("notes", "copied\n");
    sandbox.cli("cp notes research:/root").json(0);
    sandbox.cli("exec research -- sh -c 'echo written > /root/log'").ok();
    assert_eq!(state("halt research"), "halted");
    eventually("its processes have gone", || sandbox.processes().is_empty());
    assert_eq!(state("start research"), "running");
    assert_eq!(sandbox.cli("exec research cat /root/notes /root/log").ok(), "copied\nwritten\n");
    let states = ["prepared", "starting", "running", "stopping", "halted", "starting", "running"];
    assert_eq!(sandbox.history("research", "/state"), states);
    assert_eq!(sandbox.cli("delete research").json(0)["deleted"], true);
    assert_eq!(sandbox.cli("delete research").json(0)["deleted"], false);
    sandbox.cli("status research").failed(1, &[r#""kind":"not_found""#]);
}

#[test]
fn status_is_true_whatever_else_is_run_and_each_event_names_its_caller() {
    let sandbox = Sandbox::ready().with_own_busybox();
    sandbox.create("w", "--role planner --correlation-id job-7 --id first -l team=a --restart on-failure");
    sandbox.cli("exec w true").failed(125, &["it is prepared", "microagent start w"]);
    sandbox.cli("wait w").failed(1, &["it is prepared"]);
    let started = sandbox.cli("start w --id second --purpose 'try it' --memory 128 --cpus 2").json(0);
    for line in ["list", "gc", "images prune --all", "kernel list", "run --profile tiny local/busybox true"] {
        sandbox.cli(line).exited(0);
    }
    let status = sandbox.status();
    let identity = json!({
        "requestID": "second", "runtimeID": "w", "role": "planner", "backend": Sandbox::backend(),
        "purpose": "try it", "correlationID": "job-7",
    });
    assert_eq!((&status["event"], &status["event"]["identity"]), (&started["event"], &identity));
    assert!(
        sandbox
            .processes()
            .iter()
            .any(|(pid, line)| status["pid"] == pid.as_raw_pid() && line.contains("__supervisor"))
    );
    let ready = ["guestReady", "shellReady", "execReady", "resultReady"]
        .map(|kind| status["readiness"][kind]["ready"] == true);
    assert_eq!((ready, &status["restartPolicy"]), ([true, true, true, false], &json!("on-failure")));
    assert_eq!(sandbox.cli("exec w --id third nproc").ok(), "2\n");
    assert_eq!(sandbox.cli("ps --filter label=team=a").json(0)["workspaces"][0]["state"], "running");
    let stats = sandbox.cli("stats w").json(0);
    assert!(
        stats["memory_bytes"].as_u64() > Some(10 << 20)
            && stats["guest"]["memory_total_bytes"].as_u64() < Some(128 << 20)
    );

    sandbox
        .cli("start w --correlation-id mine")
        .failed(1, &[r#""kind":"conflict""#, "it is running", r#""correlation_id":"mine""#]);
    sandbox.cli("clone w other").failed(1, &["it is running", "microagent halt w"]);
    sandbox.cli("commit w local/other").failed(1, &["it is running"]);
    sandbox.cli("run --name w local/busybox true").failed(125, &["already a workspace named w"]);
    sandbox.cli("images rm local/busybox").failed(1, &["in use"]);
    sandbox.cli("wait w --timeout 100ms").json(124);

    let following = sandbox.launch("events w --follow");
    let killed = sandbox.cli("kill w --yes --id fourth --role operator --reason 'it hung'").json(0);
    assert_eq!((&killed["state"], &killed["pid"]), (&json!("stopped"), &json!(null)));
    assert_eq!(sandbox.history("w", "/identity/requestID"), ["first", "second", "second", "third", "fourth"]);
    assert_eq!(sandbox.history("w", "/detail")[3..], ["exec nproc", "it was killed: it hung"]);
    assert_eq!(following.finish().ok().lines().count(), 5);
    assert_eq!(sandbox.cli("halt w").json(0)["event"], killed["event"]);
    assert_eq!(sandbox.cli("ps").json(0)["workspaces"], json!([]));
    sandbox.cli("images rm local/busybox").failed(1, &["in use"]);
}

#[test]
fn a_start_runs_the_workspaces_command_and_its_result_is_kept() {
    let sandbox = Sandbox::ready();
    let command = "--exec 'echo out $WHO; echo err >&2; test -e /again || { touch /again; exit 3; }'";
    sandbox.create("w", &format!("{command} -e WHO=me --setup 'echo set up'"));
    sandbox.cli("result w").failed(1, &["has no result"]);
    for (code, state) in [(3, "failed"), (0, "stopped")] {
        sandbox.cli("start w --id job").json(0);
        let ended = sandbox.cli("wait w").json(code);
        assert_eq!(sandbox.cli("halt w --id job").json(0)["event"], ended["event"]);
        let result = &sandbox.cli("result w").json(0)["result"];
        assert_eq!((&ended["state"], &ended["result"]), (&json!(state), result));
        assert_eq!(
            [&result["exitCode"], &result["stdout"], &result["stderr"]],
            [&json!(code), &json!("out me\n"), &json!("err\n")]
        );
    }
    let logs = sandbox.cli("logs w");
    assert_eq!(["set up\n", "out me\n", "err\n"].map(|line| logs.ok().matches(line).count()), [1, 2, 2]);
}

#[test]
fn a_halt_sends_the_images_stop_signal_and_kills_what_ignores_it() {
    let sandbox = Sandbox::ready();
    let script = "trap 'echo bye; exit 5' USR1; echo up; while :; do sleep 1; done 2> /dev/null";
    let config = json!({ "Cmd": ["sh", "-c", script], "StopSignal": "SIGUSR1" });
    Image::new([Layer::with_programs(&["sh", "sleep"])], config).write_layout(&sandbox.path("image"));
    sandbox.cli("create w --image oci:image --profile tiny --image-command").json(0);
    sandbox.cli("start w").json(0);
    let mut logs = sandbox.launch("logs --follow w");
    logs.expect_line("up");
    let mut stubborn = sandbox.launch("exec w -- sh -c 'trap \"\" USR1; echo up; sleep 1000'");
    stubborn.expect_line("up");
    let stopped = sandbox.cli("stop w").json(0);
    assert_eq!((&stopped["state"], &stopped["result"]["exitCode"]), (&json!("stopped"), &json!(5)));
    stubborn.finish().exited(137);
    assert_eq!(logs.finish().ok(), "bye\n");
}

#[test]
fn a_time_to_live_halts_and_a_guest_can_switch_itself_off() {
    let sandbox = Sandbox::with_workspace("");
    sandbox.inside("poweroff -f").failed(125, &["while it was in use, and is stopped"]);
    assert_eq!(sandbox.status()["event"]["detail"], "the guest switched itself off");
    sandbox.cli("start w --ttl 1ms").json(0);
    let ended = sandbox.cli("wait w").json(0);
    assert_eq!(
        (&ended["state"], &ended["event"]["detail"]),
        (&json!("halted"), &json!("its time to live ran out"))
    );
}

#[test]
fn a_failed_setup_leaves_nothing() {
    let sandbox = Sandbox::ready();
    let line = "create w --image local/busybox --profile tiny --setup true --setup 'echo why >&2; exit 9'";
    sandbox.cli(line).failed(1, &["status 9", "why"]);
    assert_eq!(sandbox.cli("list").json(0)["workspaces"], json!([]));
}

#[test]
fn a_run_can_be_seen_and_ended_like_any_workspace_and_can_be_kept() {
    let sandbox = Sandbox::ready();
    let mut running = sandbox.launch(
        "run --name w --profile tiny --setup 'echo ready > /s' local/busybox sh -c 'cat /s; sleep 1000'",
    );
    running.expect_line("ready");
    assert_eq!(sandbox.cli("ps").json(0)["workspaces"][0]["name"], "w");
    assert_eq!(sandbox.inside("cat /s").ok(), "ready\n");
    assert_eq!(sandbox.cli("kill w").json(0)["state"], "stopped");
    running.finish().failed(125, &["w was ended: it was killed"]);

    let kept = sandbox
        .cli("run --json --keep --name w --profile tiny local/busybox sh -c 'echo kept | tee /file; exit 2'")
        .json(2);
    let status = sandbox.status();
    assert_eq!(
        [&kept["final_state"], &status["state"], &status["result"]["stdout"]],
        ["failed", "failed", "kept\n"]
    );
    sandbox.cli("start w").json(0);
    assert_eq!(sandbox.inside("cat /file").ok(), "kept\n");
}

#[test]
fn a_clone_and_a_commit_hold_what_the_workspace_changed() {
    let sandbox = Sandbox::ready();
    let base = Layer::with_programs(&[
        "sh", "cat", "mv", "rm", "ln", "mkdir", "stat", "ls", "chown", "chmod", "mkfifo", "readlink",
    ]);
    let base = base
        .file("a/f", 0o644, "a")
        .file("b/f", 0o644, "b")
        .file("gone/f", 0o644, "")
        .file("one", 0o644, "1")
        .hard_link("two", "one");
    Image::new([base.file("same", 0o644, "same")], json!({ "Env": ["FROM=image"] }))
        .write_layout(&sandbox.path("image"));
    let changes = "mv a t; mv b a; mv t b; rm -r gone; mkdir gone; echo -n 2 >> one; echo -n new > new; ln new twin; \
                   chown 7:8 new; chmod 4750 new; ln -s ..//x/ link; mkfifo pipe";
    sandbox
        .cli(&format!("create w --image oci:image --profile tiny -e KEY=secret --setup '{changes}'"))
        .json(0);
    let look = "sh -c 'cat a/f b/f two same twin; echo; ls gone; stat -c \"%h %u:%g %a\" new; readlink link; stat -c %F pipe; echo $FROM $KEY'";
    let expected = |key| format!("ba12samenew\n2 7:8 4750\n..//x/\nfifo\nimage{key}\n");

    assert_eq!(sandbox.cli("clone w copy").json(0)["state"], "prepared");
    sandbox.cli("commit w local/changed:v1").json(0);
    sandbox.cli("delete w").json(0);
    assert_eq!(sandbox.cli(&format!("run --profile tiny local/changed:v1 {look}")).ok(), expected(""));
    sandbox.cli("start copy").json(0);
    assert_eq!(sandbox.cli(&format!("exec copy {look}")).ok(), expected(" secret"));
    assert_eq!(sandbox.cli("exec copy cat /etc/hostname").ok(), "copy\n");

    sandbox.cli("images save local/changed:v1 -o saved.tar").json(0);
    let sizes = tar::Archive::new(fs::File::open(sandbox.path("saved.tar")).unwrap())
        .entries()
        .unwrap()
        .map(|entry| entry.unwrap().size())
        .collect::<Vec<_>>();
    assert_eq!(
        sizes.iter().filter(|size| **size > 10_000).count(),
        1,
        "the new layer repeats the image: {sizes:?}"
    );
}

#[test]
fn racing_verbs_leave_one_winner() {
    let sandbox = Sandbox::ready();
    let race = |lines: &[&str]| {
        Vec::from_iter(
            Vec::from_iter(lines.iter().map(|line| sandbox.launch(line))).into_iter().map(|one| one.finish()),
        )
    };
    for line in ["create w --image local/busybox --profile tiny", "start w"] {
        let (won, lost): (Vec<_>, Vec<_>) = race(&[line; 6]).into_iter().partition(|one| one.code == 0);
        assert_eq!(won.len(), 1, "{line}");
        lost.iter().for_each(|one| one.failed(1, &[r#""kind":"conflict""#]));
    }
    for ended in race(&["halt w", "stop w", "halt w", "kill w"]) {
        assert!(["halted", "stopped"].contains(&ended.json(0)["state"].as_str().unwrap()));
    }
    assert_eq!(
        sandbox
            .history("w", "/state")
            .iter()
            .filter(|state| ["halted", "stopped"].contains(&state.as_str()))
            .count(),
        1
    );
    assert_eq!(race(&["delete w"; 6]).iter().filter(|one| one.json(0)["deleted"] == true).count(), 1);
}

#[test]
fn many_workspaces_run_at_once_within_the_hosts_limits() {
    let (sandbox, count) = (Sandbox::ready(), scaled(3, 20));
    let names = Vec::from_iter((0..count).map(|number| format!("w{number}")));
    names.iter().for_each(|name| _ = sandbox.create(name, "--memory 96 --label batch"));
    Vec::from_iter(names.iter().map(|name| sandbox.launch(&format!("start {name}"))))
        .into_iter()
        .for_each(|one| _ = one.finish().json(0));

    sandbox.create("extra", "");
    for (variable, limit) in
        [("MICROAGENT_MAX_WORKSPACES", count), ("MICROAGENT_MAX_MEMORY_MIB", count * 96 + 255)]
    {
        let refused =
            sandbox.start(sandbox.command(&["start", "extra"]).env(variable, limit.to_string())).finish();
        refused.failed(75, &[r#""kind":"resource_exhausted""#, r#""retryable":true"#, variable]);
    }
    for limit in [8, 12, 16] {
        let mut starved = sandbox.program("sh");
        starved
            .args(["-c", &format!("ulimit -n {limit}; exec \"$0\" start extra")])
            .arg(microagent_tests::program());
        sandbox.start(&mut starved).finish().failed(75, &[r#""retryable":true"#]);
    }
    for name in &names {
        assert_eq!(sandbox.cli(&format!("exec {name} hostname")).ok(), format!("{name}\n"));
    }
    assert_eq!(
        sandbox.cli("delete --filter label=batch").json(0)["workspaces"].as_array().unwrap().len(),
        count
    );
    sandbox
        .start(sandbox.command(&["start", "extra"]).env("MICROAGENT_MAX_WORKSPACES", "1"))
        .finish()
        .json(0);
}

#[test]
fn setup_shares_the_commands_boot_whether_or_not_the_run_is_kept() {
    let sandbox = Sandbox::ready();
    sandbox.write("p/a", "");
    for flags in [&[][..], &["--keep"], &["-v", "p:/p"]] {
        let flags = [&["--setup", "echo left > /dev/shm/s; sleep 500 &"], flags].concat();
        assert_eq!(sandbox.sh(&flags, "cat /dev/shm/s; pidof sleep | wc -w").exited(0), "left\n1\n");
    }
    sandbox
        .sh(&["--name", "failed", "--keep", "--setup", "false"], "true")
        .failed(125, &["Nothing was kept"]);
    assert!(!sandbox.path("state/workspaces/failed").exists());
}

#[test]
fn a_run_from_a_snapshot_uses_its_workspaces_shell() {
    let sandbox = Sandbox::ready();
    sandbox.create("w", "--shell /bin/ash");
    sandbox.cli("snapshot create w --tag t").json(0);
    assert_eq!(sandbox.cli("run --from-snapshot w:t --exec 'echo $0'").ok(), "/bin/ash\n");
}

#[test]
fn a_service_that_crashes_can_be_repaired() {
    let sandbox = Sandbox::ready();
    sandbox.create("w", "--service 'test -e /repaired && exec sleep 999'");
    sandbox.cli("start w");
    sandbox.cli("wait w").json(1);
    sandbox.inside("true").failed(125, &["--no-command"]);
    sandbox.cli("start w --no-command").json(0);
    sandbox.ask("w", "touch /repaired");
    sandbox.cli("restart w").json(0);
    sandbox.ask("w", "until pidof sleep; do usleep 100000; done");
}

#[test]
fn the_default_disk_holds_a_large_installation() {
    assert_eq!(Sandbox::ready().cli("run local/busybox fallocate -l 3G /tmp/f").ok(), "");
}
