//! The library, without the command line.

use std::io::Write;
use std::time::Duration;

use microagent::{Bounds, Cancel, ErrorKind, Exec, ExitStatus, Host, Profile, Spec, Start};
use microagent_tests::{Sandbox, program};

fn host_of(sandbox: &Sandbox) -> Host {
    let host = Host::builder().state_dir(sandbox.state()).supervisor(program());
    host.backend(Sandbox::backend().parse().unwrap()).build().unwrap()
}

#[test]
fn a_program_can_feed_a_guest_and_collect_its_output_within_the_limit() {
    let sandbox = Sandbox::ready();
    let host = host_of(&sandbox);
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
    let example = sandbox.start(&mut sandbox.program(microagent_tests::example("workspace"))).finish();
    assert_eq!(example.ok(), "streamed: two\nhalted\none\ntwo\n");
}

#[test]
fn a_kept_run_that_was_deleted_under_its_caller_stays_deleted() {
    let sandbox = Sandbox::ready();
    let host = host_of(&sandbox);
    let spec = Spec::new("local/busybox").profile(Profile::Tiny).name("w").keep(true);
    let run = host.spawn(&spec, &Exec::new(["sleep", "1000"])).unwrap();
    assert!(host.workspace("w").unwrap().delete(true).unwrap());
    assert_eq!(run.wait().unwrap_err().kind(), ErrorKind::Conflict);
    assert!(sandbox.files("workspaces").is_empty());
}

#[test]
fn a_bounded_host_streams_files_running_or_not_and_its_commands_can_be_cancelled() {
    let (sandbox, cancel) = (Sandbox::ready(), Cancel::default());
    let host = host_of(&sandbox).within(&Bounds::default()).unwrap();
    let workspace = host.create(&Spec::new("local/busybox").profile(Profile::Tiny).name("w")).unwrap();
    workspace.write_file("/new/file", &b"0123456789"[..], Some(0o600)).unwrap();
    workspace.start(&Start::default()).unwrap();
    let mut part = Vec::new();
    assert_eq!((workspace.read_file("/new/file", 2..5, &mut part).unwrap(), &part[..]), (10, &b"234"[..]));
    let files = workspace.list_files("/new", 0..10).unwrap();
    assert_eq!((files.total, &*files.entries[0].name, &*files.entries[0].mode), (1, "file", "0600"));

    let cancellable = host.clone().with_cancel(cancel.clone()).workspace("w").unwrap();
    let mut sleeper = cancellable.spawn(&Exec::new(["sh", "-c", "echo; exec sleep 1000"])).unwrap();
    sleeper.read().unwrap();
    let files = cancellable.user_files().unwrap();
    let mut watch = files.watch("/new", false).unwrap();
    cancel.cancel();
    let errors = [sleeper.collect().err(), watch.read(Duration::MAX).err(), files.describe("/new").err()];
    for error in errors.map(Option::unwrap) {
        assert_eq!(error.kind(), ErrorKind::Transient);
        assert!(error.to_string().contains("it was cancelled"), "{error}");
    }
    let has_ended = Exec::new(["sh", "-c", "while pidof sleep; do sleep 0.1; done"]);
    assert_eq!(workspace.exec(&has_ended).unwrap().exit.status, ExitStatus::Exited(0));
}

#[test]
fn a_host_holds_to_its_memory_and_cancelling_ends_supervision() {
    let sandbox = Sandbox::with_workspace("");
    let small = Host::builder().state_dir(sandbox.state()).supervisor(program()).max_memory_mib(300);
    let small = small.backend(Sandbox::backend().parse().unwrap()).build().unwrap();
    let refusal = small.setup(&microagent::Setup::default().install_packages(false)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ResourceExhausted);

    let cancel = Cancel::default();
    let workspace = host_of(&sandbox).with_cancel(cancel.clone()).workspace("w").unwrap();
    cancel.cancel();
    assert_eq!(workspace.supervise(&Default::default()).unwrap().state, microagent::State::Halted);
}
