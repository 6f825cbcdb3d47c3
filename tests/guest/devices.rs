//! `--device`, in a program that has registered a model of its own.

use microagent_tests::{Finished, Sandbox, example};

/// Prints the device's answer, or `silence`.
const TALK: &str =
    "exec 3<> /dev/hvc0; stty raw -echo <&3; echo hi >&3; read -t 5 answer <&3; echo ${answer:-silence}";

fn shout(sandbox: &Sandbox, line: &str) -> Finished {
    sandbox.start(sandbox.program(example("shout")).args(shlex::split(line).unwrap())).finish()
}

#[test]
fn a_device_that_cannot_be_made_is_refused_before_anything_is_created() {
    let sandbox = Sandbox::ready();
    let create = "create w --image local/busybox --device";
    sandbox.cli(&format!("{create} shout")).failed(1, &["unsupported", "device models are: none"]);
    shout(&sandbox, &format!("{create} whisper")).failed(1, &["whisper", "device models are: shout"]);
    shout(&sandbox, &format!("{create} shout:answers=many")).failed(1, &["answers: invalid digit"]);
    shout(&sandbox, &format!("{create} shout:volume=11")).failed(1, &["it has no `volume`"]);
    assert!(sandbox.files("workspaces").is_empty());
}

/// The emulated back end cannot carry a console, and must say so.
#[test]
fn a_registered_device_is_confined_and_keeps_its_state_in_a_fork() {
    let sandbox = Sandbox::ready();
    shout(&sandbox, "create w --image local/busybox --profile tiny --device shout:answers=2").json(0);
    sandbox.cli("start w").failed(1, &["unsupported", "device models are: none"]);
    // Its files can still be reached by a program that lacks the model.
    sandbox.cli("cp w:/bin/busybox copy").json(0);

    let started = shout(&sandbox, "start w");
    if !Sandbox::saves_memory() {
        return started.failed(1, &["unsupported", "emulated back end"]);
    }
    assert_eq!(started.json(0)["confinement"], sandbox.cli("doctor").json(0)["confinement"]);
    assert_eq!(sandbox.ask("w", TALK), "HI");
    shout(&sandbox, "fork w child").json(0);
    assert_eq!([sandbox.ask("child", TALK), sandbox.ask("child", TALK)], ["HI", "silence"]);
    assert_eq!(sandbox.ask("w", TALK), "HI");

    // Other options have a warm start of their own.
    let run = format!("run --profile tiny --device shout:answers=0 local/busybox sh -c '{TALK}'");
    assert_eq!(shout(&sandbox, &run).ok(), "silence\n");
}
