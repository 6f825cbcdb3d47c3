//! The examples of the manual that differ by back end.

use microagent_tests::manual::{blocks, tour};
use microagent_tests::packages::busybox;
use microagent_tests::{Sandbox, program};

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");

#[test]
fn the_tour_runs() {
    let sandbox = Sandbox::ready();
    let run = sandbox.follow(&program(), &tour());
    assert!(run.exited(0).starts_with("hi\n"));
    assert_eq!(sandbox.read("project/notes"), "done\n");
}

/// The emulated back end cannot carry this device, and must say so.
#[test]
fn the_tutorials_device_answers_a_guest_and_is_traced() {
    let sandbox = Sandbox::ready();
    let steps =
        ["Talk", "Trace", "Fork", "Boot"].map(|heading| blocks(TUTORIAL, heading, "console")).concat();
    let (commands, printed): (Vec<_>, Vec<_>) = steps.lines().partition(|line| line.starts_with(['$', '>']));
    let commands: Vec<_> = commands.iter().map(|line| &line[2..]).collect();
    let (kernel, busybox) = (Sandbox::fixture_kernel(), busybox());
    let script = format!("KERNEL={kernel:?} BUSYBOX={busybox:?}\n{}", commands.join("\n"));
    let run = sandbox.follow(&program(), &script);
    if !Sandbox::saves_memory() {
        return run.failed(125, &["the emulated back end does not support virtio device type 3"]);
    }
    let output = run.exited(0);
    assert!(printed.len() == 4 && printed.iter().all(|line| output.contains(line)), "{output}");
}
