//! Commands and shells in a running workspace.

use std::io::Write;
use std::process::Stdio;

use microagent_tests::{Sandbox, eventually, read_until};
use rustix::process::{Signal, kill_process};
use rustix::termios::{Winsize, tcsetwinsize};
use serde_json::json;

fn sleepers(sandbox: &Sandbox) -> usize {
    sandbox.inside("ps -o args").ok().lines().filter(|line| line.starts_with("sleep")).count()
}

#[test]
fn flags_statuses_and_json_follow_the_contract() {
    let sandbox = Sandbox::with_workspace("-e A=workspace -e B=workspace -w /work -u nobody");
    assert_eq!(sandbox.inside("echo $A $(pwd) $(id -un)").ok(), "workspace /work nobody\n");
    let line =
        "exec -e A=mine w --cwd /tmp -u root --stream -- sh -c 'echo $A $B $(pwd) $(id -un) $0 $1' --json -e";
    assert_eq!(sandbox.cli(line).ok(), "mine workspace /tmp root --json -e\n");
    sandbox.cli("exec w absent").failed(127, &["not found"]);
    sandbox.cli("exec w /etc/passwd").failed(126, &["cannot be executed"]);
    sandbox.cli("exec w --cwd /absent true").failed(125, &["/absent"]);
    sandbox.cli("exec w").failed(125, &["ARGV"]);
    sandbox.cli("exec absent true").failed(125, &["no workspace named absent"]);
    sandbox.inside("kill -SEGV $$").failed(139, &[]);

    let output = sandbox
        .cli("exec --json --stdout-limit 2 w -- sh -c 'printf \"\\377ab\"; printf err >&2; exit 3'")
        .json(3);
    let fields =
        ["status", "exit_code", "signal", "stdout", "stderr", "stdout_truncated", "stderr_truncated"]
            .map(|key| &output[key]);
    assert_eq!(json!(fields), json!(["exited", 3, null, "/2E=", "ZXJy", true, false]));
    assert!(output["started_at"].as_str() <= output["completed_at"].as_str());
    assert_eq!(sandbox.cli("--mode ax exec w absent").json(127)["status"], "failed_to_start");

    sandbox.write("input", "from a file\n");
    assert_eq!(sandbox.cli("exec --stdin input w cat").ok(), "from a file\n");
    sandbox.cli("exec --stdin absent w cat").failed(125, &["--stdin absent"]);
    assert_eq!(sandbox.cli("connect w --send 'echo $A; exit 7'").exited(7), "workspace\n");
    sandbox.cli("connect w --send 'sleep 1000' --timeout 200ms").failed(124, &["--timeout"]);
}

#[test]
fn an_open_stdin_delays_neither_an_exit_nor_a_timeout() {
    let sandbox = Sandbox::with_workspace("");
    let with_open_stdin = |args: &[&str]| sandbox.start(sandbox.command(args).stdin(Stdio::piped()));
    assert_eq!(with_open_stdin(&["exec", "w", "echo", "hi"]).finish().ok(), "hi\n");
    assert_eq!(with_open_stdin(&["exec", "-i", "w", "echo", "hi"]).finish().ok(), "hi\n");
    with_open_stdin(&["exec", "-i", "--timeout", "300ms", "w", "cat"]).finish().exited(124);

    let mut shell = with_open_stdin(&["connect", "w"]);
    shell.child.stdin.as_ref().unwrap().write_all(b"echo one\n").unwrap();
    shell.expect_line("one");
    shell.child.stdin.as_ref().unwrap().write_all(b"echo two\n\x1decho three\n").unwrap();
    assert_eq!(shell.finish().ok(), "two\n");
}

#[test]
fn a_commands_tree_ends_at_its_timeout_or_with_its_caller_and_otherwise_lives_on() {
    let sandbox = Sandbox::with_workspace("");
    let tree = "sh -c 'trap \"\" TERM; (setsid sleep 1000 &); echo up; sleep 1000'";
    sandbox.cli(&format!("exec --timeout 2 w -- {tree}")).exited(124);
    eventually("the tree has gone", || sleepers(&sandbox) == 0);

    let mut running = sandbox.launch(&format!("exec w -- {tree}"));
    running.expect_line("up");
    running.signal(Signal::KILL);
    running.finish();
    eventually("the tree has gone", || sleepers(&sandbox) == 0);

    let mut running = sandbox.launch("exec w -- sh -c 'trap \"exit 9\" INT; echo up; while :; do :; done'");
    running.expect_line("up");
    running.signal(Signal::INT);
    running.finish().exited(9);

    // Neither of these has a reader, and each writes more than a pipe holds.
    sandbox.inside("(sleep 1; head -c 200000 /dev/zero >&2 && touch /orphan) 2>&1 &").ok();
    crate::jobs::start(&sandbox, "", "head -c 200000 /dev/zero && touch /detached; sleep 1000");
    sandbox.cli("exec --detach w absent").failed(127, &["not found"]);
    sandbox.cli("exec --detach --timeout 1 w sleep 1000").ok();
    eventually("both have written", || sandbox.inside("test -e /orphan -a -e /detached").code == 0);
    eventually("only the detached one is left", || sleepers(&sandbox) == 1);
    assert!(
        !sandbox.inside("ps -o stat").ok().contains('Z'),
        "a child that outlived its command is a zombie"
    );
}

#[test]
fn a_shell_follows_its_terminal_and_survives_a_detach() {
    let sandbox = Sandbox::with_workspace("");
    let (running, mut terminal) = sandbox.launch_on_terminal("connect w");
    read_until(&mut terminal, "# ");
    terminal.write_all(b"KEPT=yes; stty size\r").unwrap();
    read_until(&mut terminal, "30 100");
    tcsetwinsize(&terminal, Winsize { ws_row: 41, ws_col: 111, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    terminal.write_all(b"until stty size | grep ^41; do :; done\r").unwrap();
    read_until(&mut terminal, "41 111");
    terminal.write_all(b"\x1d").unwrap();
    let detached = running.finish();
    assert!(detached.code == 0 && detached.stderr.contains("detached"), "{}", detached.stderr);

    // Another user, folder or variable gets a shell of its own.
    for (flags, expected) in [
        ("-u nobody -w /tmp", "[nobody /tmp]"),
        ("-u nobody", "[nobody /]"),
        ("-w /tmp", "[root /tmp]"),
        ("-e KEPT=no", "[root /no]"),
    ] {
        let (running, mut terminal) = sandbox.launch_on_terminal(&format!("connect w {flags}"));
        terminal.write_all(b"printf '\\133%s %s\\135' $(id -un) $PWD$KEPT; exit\r").unwrap();
        let shown = read_until(&mut terminal, "]");
        assert!(shown.ends_with(expected), "{flags}: {shown}");
        running.finish().exited(0);
    }

    let (running, mut terminal) = sandbox.launch_on_terminal("connect w");
    read_until(&mut terminal, "KEPT=yes; stty size");
    read_until(&mut terminal, "41 111");
    read_until(&mut terminal, "# ");
    terminal.write_all(b"echo $KEPT-$(stty size)\r").unwrap();
    read_until(&mut terminal, "yes-30 100");
    terminal.write_all(b"\x10\x11").unwrap();
    running.finish().exited(0);

    let (running, mut terminal) =
        sandbox.launch_on_terminal("exec -it w -- sh -c 'tty; read line; exit $line'");
    read_until(&mut terminal, "/dev/pts/");
    terminal.write_all(b"6\r").unwrap();
    running.finish().exited(6);
}

#[test]
fn a_terminal_gets_bash_unless_the_workspace_names_a_shell() {
    let sandbox = Sandbox::ready();
    for (flags, expected) in [("", "bash\r\n"), ("--shell /bin/sh", "/bin/sh\r\n")] {
        sandbox.cli(&format!("create w --image local/debian --profile tiny {flags}")).json(0);
        sandbox.cli("start w").json(0);
        let (running, mut terminal) = sandbox.launch_on_terminal("connect w");
        terminal.write_all(b"echo shell''=$0; exit\r").unwrap();
        read_until(&mut terminal, "shell=");
        assert_eq!(read_until(&mut terminal, "\n"), expected);
        running.finish().exited(0);
        assert_eq!(sandbox.cli("connect w --send 'echo $0'").ok(), "/bin/sh\n");
        sandbox.cli("delete --force w").json(0);
    }
}

#[test]
fn a_workspace_is_not_ready_while_one_of_its_processes_is_stopped() {
    let sandbox = Sandbox::with_workspace("");
    let readiness = || sandbox.status()["readiness"]["execReady"].take();
    for (pid, line) in sandbox.processes() {
        kill_process(pid, Signal::STOP).unwrap();
        let stopped = (0..100).map(|_| readiness()).find(|ready| ready["ready"] == false);
        kill_process(pid, Signal::CONT).unwrap();
        let error = stopped.unwrap_or_else(|| panic!("it is ready without {line}"))["error"].to_string();
        assert!(error.contains(&format!("kill -CONT {pid}")), "{error}");
        assert_eq!(readiness()["ready"], true);
    }
}

#[test]
fn a_failed_command_is_told_what_egress_denied_while_it_ran() {
    // With its only rule, no lookup leaves the host.
    let sandbox = Sandbox::with_workspace("--egress-only allowed.invalid");
    sandbox.cli("exec w nc one.invalid 80").failed(1, &["microagent: denied a lookup of one.invalid"]);
    for _ in 0..2 {
        let denials = sandbox.cli("exec --json w nc two.invalid 80").json(1)["denials"].take();
        let hosts: Vec<_> = denials.as_array().unwrap().iter().map(|denial| &denial["host"]).collect();
        assert_eq!(hosts, ["two.invalid"]);
    }
    assert_eq!(sandbox.cli("exec w false").stderr, "");
}

#[test]
fn the_way_in_to_a_workspace_whose_service_crashes_is_named() {
    let sandbox = Sandbox::ready();
    sandbox.create("w", "--service 'cat /settings'");
    sandbox.cli("exec w true").failed(125, &["Start it with `microagent start w`"]);
    sandbox.cli("start w").json(0);
    sandbox.cli("wait w").json(1);
    let words = ["ended with status 1", "microagent logs w", "`microagent start w --no-command`"];
    sandbox.cli("exec w true").failed(125, &words);
    sandbox.cli("connect w").failed(1, &words);
}
