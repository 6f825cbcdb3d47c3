//! The last release's own program makes state, and this build goes on with it. `make test-last-release` runs these.
//!
//! Saved memory holds a kernel and suits only one processor, so it cannot be kept as a fixture.

use microagent_tests::image::{Image, Layer};
use microagent_tests::manual::blocks;
use microagent_tests::{Sandbox, last_release, program};
use serde_json::json;

#[test]
#[ignore = "it needs a build of the last release"]
fn its_workspaces_snapshots_and_saved_memory_go_on() {
    let sandbox = Sandbox::ready();
    let old = |line: &str| {
        let mut command = sandbox.program(last_release("microagent"));
        sandbox.start(command.args(shlex::split(line).unwrap())).finish().exited(0).to_owned()
    };
    let programs = Layer::with_programs(&["sh", "cat", "sleep", "pidof"]);
    Image::new([programs], json!({})).write_layout(&sandbox.path("image"));
    sandbox.write("project/file", "copied\n");
    old("create w --image oci:image --profile tiny -v project:/p --service 'exec sleep 9999'");
    old("start w");
    let service = old("exec w -- sh -c 'echo memory > /dev/shm/note; echo edited > /p/file; pidof sleep'");
    old("snapshot create w --tag a");

    // The old supervisor still runs it.
    assert_eq!(sandbox.ask("w", "cat /dev/shm/note"), "memory");
    sandbox.cli("halt w").json(0);

    sandbox.cli("create c --from-snapshot w:a").json(0);
    let started = sandbox.cli("start c --debug");
    started.json(0);
    assert_eq!(started.stderr.contains("init is from an earlier release"), Sandbox::saves_memory());
    sandbox.cli("fork c d").json(0);
    for name in ["c", "d"] {
        assert_eq!(sandbox.ask(name, "cat /p/file"), "edited");
        if Sandbox::saves_memory() {
            assert_eq!(
                sandbox.ask(name, "cat /dev/shm/note; pidof sleep"),
                format!("memory\n{}", service.trim())
            );
        }
    }
    sandbox.cli("sync d").json(0);
    assert_eq!(sandbox.read("project/file"), "edited\n");

    // A kill asks init to write out the disks, which the old one cannot do. A new start replaces it.
    let kill_is_unsupported = || {
        let killed = sandbox.cli("kill d --debug");
        killed.json(0);
        killed.stderr.contains("(Unsupported): the guest's init is from an earlier release")
    };
    assert_eq!(kill_is_unsupported(), Sandbox::saves_memory());
    sandbox.cli("start d").json(0);
    assert!(!kill_is_unsupported());
}

#[test]
#[ignore = "it needs the source of the last release"]
fn the_examples_of_its_manual_still_run() {
    let page = |name| std::fs::read_to_string(last_release("source").join(name)).unwrap();
    let sandbox = Sandbox::ready();
    assert!(
        sandbox.follow(&program(), &blocks(&page("README.md"), "A tour", "sh")).exited(0).starts_with("hi\n")
    );

    let [one, workspace, job] = ["One command", "A workspace", "A job"]
        .map(|part| blocks(&page("docs/getting-started.md"), part, "sh"));
    let (snapshots, last) = (blocks(&page("docs/snapshots.md"), "# ", "sh"), "microagent delete research");
    let script = [one, workspace.replace(last, &format!("{snapshots}{last}")), job].concat();
    assert!(Sandbox::ready().follow(&program(), &script).exited(0).starts_with("42\n"));
}
