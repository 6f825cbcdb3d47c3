//! Other names for commands, flags and settings, and the fields of a response. Scripts rely on each.

use microagent_tests::packages::output_of;
use microagent_tests::{Sandbox, program, read_until, terminal};
use serde_json::{Value, json};

#[test]
fn each_alias_is_its_command() {
    let sandbox = Sandbox::empty();
    for (alias, command) in [
        ("inspect", "status"),
        ("ls", "list"),
        ("rm", "delete"),
        ("artifact", "artifacts"),
        ("image", "images"),
        ("images ls", "images list"),
        ("images delete", "images rm"),
    ] {
        let [alias, command] = [alias, command].map(|verb| sandbox.cli(&format!("{verb} --help")));
        assert_eq!(alias.ok(), command.ok());
    }
}

#[test]
fn back_ends_modes_and_supervisors_have_other_names() {
    let sandbox = Sandbox::ready();
    let backend = |name| sandbox.cli(&format!("doctor --backend {name}")).stdout;
    let backend = |name| serde_json::from_slice::<Value>(&backend(name)).unwrap()["findings"][0].clone();
    assert_eq!([backend("linux-kvm"), backend("firecracker")], [backend("kvm"), backend("kvm")]);
    assert_eq!([backend("apple-vf")["message"].clone()], ["the hvf back end needs macOS"]);
    assert_eq!(backend("apple-vf"), backend("hvf"));
    assert!(sandbox.cli("--mode ux --output text version").ok().starts_with("microagent "));

    for name in
        ["MICROAGENT_SUPERVISOR", "MICROAGENT_FIRECRACKER_SUPERVISOR", "MICROAGENT_APPLEVF_SUPERVISOR"]
    {
        sandbox
            .start(sandbox.script(&[], "true").env(name, "/absent/helper"))
            .finish()
            .failed(125, &["/absent/helper"]);
    }
    let request = json!({ "command": "inspect", "identity": { "runtimeID": "w" }, "config": { "stateDir": sandbox.state() } });
    sandbox.create("w", "");
    let answer = sandbox
        .follow(&program(), &format!("echo '{request}' | MICROAGENT_STATE_DIR=other microagent supervisor"));
    assert_eq!(answer.json(0)["event"]["state"], "prepared");
}

#[test]
fn colour_is_for_a_terminal_unless_it_is_refused() {
    let sandbox = Sandbox::empty();
    for (flags, variable, is_coloured) in
        [(None, None, true), (Some("--no-color"), None, false), (None, Some(("NO_COLOR", "1")), false)]
    {
        let ((mut screen, terminal), mut command) =
            (terminal(), sandbox.command(&["--output", "text", "status", "absent"]));
        command.args(flags).env("TERM", "xterm").env_remove("NO_COLOR").envs(variable).stderr(terminal);
        sandbox.start(&mut command).finish().exited(1);
        assert_eq!(read_until(&mut screen, "absent").contains('\x1b'), is_coloured);
    }
}

#[test]
fn long_flags_work_and_the_response_has_every_field() {
    let sandbox = Sandbox::ready();
    sandbox.write("data/file", "packed\n");
    output_of(sandbox.program("tar").args(["-czf", "data.tgz", "-C", "data", "."])).unwrap();
    sandbox.create("w", "--volume data.tgz:/packed:ro --volume data:/copied --shell /bin/ash --service-command 'echo $0; cat /packed/file; rm /copied/file'");
    sandbox.cli("start w").json(0);
    let status = sandbox.cli("wait w").json(0);
    assert_eq!(status["result"]["stdout"], "/bin/ash\npacked\n");
    assert!(sandbox.cli("diff w --stat").ok().contains("file"));

    let keys = |pointer| status.pointer(pointer).unwrap().as_object().unwrap().clone();
    for (pointer, fields) in [
        (
            "",
            "ok backend isolation event readiness verification result artifacts network mediation restartPolicy pid",
        ),
        ("/event", "identity state detail observedAt eventID"),
        ("/event/identity", "requestID runtimeID role backend purpose correlationID"),
        ("/readiness", "guestReady shellReady execReady resultReady mediationReady"),
        ("/readiness/resultReady", "ready observedAt detail error"),
        ("/verification", "ok imageRef resolvedRef imageDigest kernel rootfs init divergence"),
        ("/verification/kernel", "path sha256 recordedSHA256"),
        ("/result", "identity startedAt completedAt exitCode stdout stderr error"),
        ("/artifacts", "ingress egress"),
        ("/artifacts/ingress/0", "name path mountpoint mode kind"),
    ] {
        assert!(
            fields.split(' ').all(|field| keys(pointer).contains_key(field)),
            "{pointer}: {:?}",
            keys(pointer)
        );
    }
    let listed = &sandbox.cli("list").json(0)["workspaces"][0];
    assert!(
        "name state backend profile restart network observed_at"
            .split(' ')
            .all(|field| listed.get(field).is_some())
    );
}

#[test]
fn stderr_has_a_limit_of_its_own() {
    let sandbox = Sandbox::with_workspace("");
    let cut =
        sandbox.cli("exec w --json --stream --stderr-limit 3 -- sh -c 'echo whole; echo part >&2'").json(0);
    assert_eq!(
        json!([cut["stderr"], cut["stderr_truncated"], cut["stdout_truncated"]]),
        json!(["cGFy", true, false])
    );
}
