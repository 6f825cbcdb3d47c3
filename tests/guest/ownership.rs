//! A run owns its VM: nothing outlives it, and runs do not disturb each other.

use microagent_tests::{Running, Sandbox, eventually, scaled};
use rustix::process::{Signal, kill_process};

fn start_idle(sandbox: &Sandbox, flags: &[&str]) -> Running {
    let mut running = sandbox.start(&mut sandbox.script(flags, "echo ready; sleep 1000"));
    running.expect_line("ready");
    running
}

#[test]
fn killing_the_cli_ends_the_vm_and_removes_its_files() {
    let sandbox = Sandbox::ready();
    let running = start_idle(&sandbox, &[]);
    assert!(sandbox.processes().len() >= 3 && !sandbox.files("runs").is_empty());
    running.signal(Signal::KILL);
    running.finish().exited(-9);
}

#[test]
fn files_of_a_run_that_was_killed_whole_are_collected_by_the_next_command() {
    let sandbox = Sandbox::ready();
    let running = start_idle(&sandbox, &[]);
    let supervisor = sandbox.process("__supervisor");
    running.signal(Signal::STOP);
    kill_process(supervisor, Signal::KILL).unwrap();
    running.signal(Signal::KILL);
    running.finish().exited(-9);
    eventually("the machine has died with its supervisor", || sandbox.processes().is_empty());
    assert!(!sandbox.files("runs").is_empty());
    sandbox.microagent(&["kernel", "list"]).ok();
}

#[test]
fn the_death_of_a_helper_is_reported() {
    for (helper, words) in
        [("__machine", "the machine's process died"), ("__supervisor", "the supervisor died")]
    {
        let sandbox = Sandbox::ready();
        let running = start_idle(&sandbox, &[]);
        kill_process(sandbox.process(helper), Signal::KILL).unwrap();
        running.finish().failed(125, &[words, "SIGKILL"]);
    }
}

#[test]
fn killing_the_cli_during_boot_leaves_nothing() {
    let sandbox = Sandbox::ready();
    for step in 0..scaled(6, 60) as u64 {
        let running = sandbox.start(&mut sandbox.script(&[], "sleep 1000"));
        std::thread::sleep(std::time::Duration::from_millis(step * step * 7 % 900));
        running.signal(Signal::KILL);
        running.finish().exited(-9);
    }
    // One that was killed before it had a supervisor leaves its files for the next command.
    eventually("no process is left", || sandbox.processes().is_empty());
    sandbox.microagent(&["kernel", "list"]).ok();
}

#[test]
fn a_name_belongs_to_one_run_at_a_time() {
    let sandbox = Sandbox::ready();
    let running = start_idle(&sandbox, &["--name", "job"]);
    sandbox.sh(&["--name", "job", "--json"], "true").failed(125, &[r#""kind":"conflict""#]);
    running.signal(Signal::TERM);
    running.finish().exited(143);
    sandbox.sh(&["--name", "job"], "true").ok();
}

#[test]
fn runs_in_a_row_all_succeed() {
    let sandbox = Sandbox::ready();
    for number in 0..scaled(3, 200) {
        let run =
            sandbox.microagent(&["run", "--name", "again", "local/busybox", "echo", &number.to_string()]);
        assert_eq!(run.ok(), format!("{number}\n"));
    }
}

#[test]
fn eight_runs_at_once_all_succeed() {
    let sandbox = Sandbox::ready();
    let start =
        |number| sandbox.start(&mut sandbox.script(&[], &format!("echo {number} > /mine; cat /mine")));
    for (number, running) in (0..8).map(start).collect::<Vec<_>>().into_iter().enumerate() {
        assert_eq!(running.finish().ok(), format!("{number}\n"));
    }
}
