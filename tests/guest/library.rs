//! The library, without the command line.

use std::io::Write;

use microagent::{Exec, ExitStatus, Host, Profile, Spec};
use microagent_tests::{Sandbox, program};

#[test]
fn a_program_can_feed_a_guest_and_collect_its_output_within_the_limit() {
    let sandbox = Sandbox::ready();
    let host = Host::builder().state_dir(sandbox.state()).supervisor(program());
    let host = host.backend(Sandbox::backend().parse().unwrap()).build().unwrap();
    let spec = Spec::new("local/busybox").profile(Profile::Tiny).env("WHO", "world");
    let exec =
        Exec::new(["sh", "-c", "echo $(cat) $WHO; head -c 10500000 /dev/zero >&2; exit 4"]).stdin(true);

    let mut run = host.spawn(&spec, &exec).unwrap();
    run.take_stdin().unwrap().write_all(b"hello").unwrap();
    let output = run.collect().unwrap();
    assert_eq!(output.summary.exit.status, ExitStatus::Exited(4));
    assert_eq!((output.stdout.bytes.as_slice(), output.stdout.truncated), (&b"hello world\n"[..], false));
    assert_eq!((output.stderr.bytes.len(), output.stderr.truncated), (10 << 20, true));

    // The sandbox checks that dropping a run removes its files.
    drop(host.spawn(&spec, &Exec::new(["sleep", "1000"])).unwrap());
}

#[test]
fn the_example_keeps_a_workspace_with_no_microagent_installed() {
    let sandbox = Sandbox::ready();
    let example = sandbox.start(&mut sandbox.program(microagent_tests::example())).finish();
    assert_eq!(example.ok(), "streamed: two\nhalted\none\ntwo\n");
}

#[test]
fn a_kept_run_that_was_deleted_under_its_caller_stays_deleted() {
    let sandbox = Sandbox::ready();
    let host = Host::builder().state_dir(sandbox.state()).supervisor(program());
    let host = host.backend(Sandbox::backend().parse().unwrap()).build().unwrap();
    let spec = Spec::new("local/busybox").profile(Profile::Tiny).name("w").keep(true);
    let run = host.spawn(&spec, &Exec::new(["sleep", "1000"])).unwrap();
    assert!(host.workspace("w").unwrap().delete(true).unwrap());
    assert_eq!(run.wait().unwrap_err().kind(), microagent::ErrorKind::Conflict);
    assert!(sandbox.files("workspaces").is_empty());
}
