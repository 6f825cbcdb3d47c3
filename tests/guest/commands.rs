//! What a command is given, and what its end looks like.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use microagent_tests::Sandbox;
use serde_json::json;

#[test]
fn stdout_stderr_and_the_exit_status_come_back_apart_and_exact() {
    let run = Sandbox::ready().sh(&[], r"printf 'out\r\n\000\377'; printf err >&2; exit 7");
    assert_eq!((run.code, run.stdout.as_slice(), run.stderr.as_str()), (7, &b"out\r\n\0\xff"[..], "err"));
}

#[test]
fn every_word_after_the_image_reaches_the_guest_as_typed() {
    let typed = [&b""[..], b"--json", b"--", b"-h", b"a b", b"$HOME", b"\xff", b"--state-dir"];
    let start = ["run", "--profile", "tiny", "local/busybox", "printf", "[%s]"].map(OsStr::new);
    let run = Sandbox::ready().microagent(&[&start[..], &typed.map(OsStr::from_bytes)].concat());
    assert_eq!(
        (run.code, run.stdout.as_slice()),
        (0, &b"[][--json][--][-h][a b][$HOME][\xff][--state-dir]"[..])
    );
}

#[test]
fn flags_set_the_environment_user_folder_and_name() {
    let sandbox = Sandbox::ready();
    fs::write(sandbox.path("env"), "\u{feff}# settings\r\n\r\nA=file\r\nB=file\r\n").unwrap();
    let line = "echo $A $B $C ${LEAK-none} $HOME $(id -u) $(pwd) $(hostname) $(hostname -i); touch mine > /dev/stdout";
    let mut command =
        sandbox.command(&["run", "--image", "local/busybox", "--exec", line, "--rm", "--name", "job"]);
    command.args([
        "--env-file",
        "env",
        "-e",
        "B=flag",
        "-e",
        "C",
        "-u",
        "nobody",
        "-w",
        "/new/place",
        "--hostname",
        "box",
    ]);
    let run = sandbox.start(command.env("C", "inherited").env("LEAK", "leaked")).finish();
    assert_eq!(run.ok(), "file flag inherited none /home 65534 /new/place box 127.0.1.1\n");
}

#[test]
fn a_command_that_cannot_start_is_told_apart_from_one_that_fails() {
    let sandbox = Sandbox::ready();
    let run = |words: &[&str]| sandbox.microagent(&[&["run", "--profile", "tiny"], words].concat());
    run(&["local/busybox", "absent"]).failed(127, &["\"absent\" was not found"]);
    run(&["local/busybox", "/etc/passwd"]).failed(126, &["cannot be executed"]);
    run(&["-u", "ghost", "local/busybox", "true"]).failed(125, &["\"ghost\"", "--user"]);
    run(&["-w", "/etc/passwd", "local/busybox", "true"]).failed(125, &["/etc/passwd", "--workdir"]);
}

#[test]
fn json_describes_the_run() {
    let run = Sandbox::ready()
        .sh(&["--json", "--name", "job"], r"printf 'hi\377'; echo oops >&2; kill -TERM $$")
        .json(143);
    let isolation = if Sandbox::saves_memory() { "hardware" } else { "emulated" };
    assert_eq!([&run["workspace"], &run["final_state"]], ["job", "failed"]);
    assert_eq!([&run["backend"], &run["isolation"]], [&Sandbox::backend(), isolation]);
    assert_eq!(run["image"]["image_ref"], "local/busybox:latest");
    assert_eq!(run["resources"], json!({ "memoryMiB": 256, "cpuCount": 1, "sizeMiB": 512 }));
    let result = &run["result"];
    assert_eq!(
        [&result["status"], &result["stdout_base64"], &result["stderr"]],
        ["signaled", "aGn/", "oops\n"]
    );
    assert_eq!([&result["exit_code"], &result["signal"]], [143, 15]);
    assert!(result["oom_killed"] == false && result.get("stderr_base64").is_none());
    assert!(result["started_at"].as_str().unwrap() <= result["exited_at"].as_str().unwrap());
}

#[test]
fn a_timeout_ends_a_command_that_ignores_signals() {
    let run =
        Sandbox::ready().sh(&["--timeout", "500ms"], "trap '' TERM INT; setsid sleep 1000 & sleep 1000");
    run.failed(124, &["--timeout"]);
}

#[test]
fn a_timeout_holds_even_if_the_guest_stops_enforcing_it() {
    let freeze_init =
        "cd /sys/fs/cgroup; mkdir jail; echo 1 > jail/cgroup.procs; echo 1 > jail/cgroup.freeze; sleep 1000";
    Sandbox::ready().sh(&["--timeout", "5"], freeze_init).failed(124, &["--timeout"]);
}

#[test]
fn running_out_of_memory_kills_the_command_and_says_so() {
    let run = Sandbox::ready().sh(&["--memory", "64", "--json"], "dd if=/dev/zero bs=99M").json(137);
    assert_eq!(run["result"]["oom_killed"], true);
}

#[test]
fn orphans_are_reaped_and_workloads_live_apart_from_init() {
    let script = "pid=$(sh -c 'sleep 0.1 > /dev/null & echo $!'); while [ -e /proc/$pid ]; do sleep 0.1; done
                  cat /proc/1/cgroup /proc/self/cgroup; grep -E 'SigBlk|SigIgn' /proc/self/status; ls /proc/self/fd";
    let expected = "0::/..\n0::/1\nSigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n0\n1\n2\n3\n";
    assert_eq!(Sandbox::ready().sh(&[], script).ok(), expected);
}
