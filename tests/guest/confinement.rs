//! What the processes that face a guest can reach.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use microagent_tests::Sandbox;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Signal, getppid, kill_process};
use serde_json::json;
use vmm::confinement;
use vmm::console::Tail;
use vmm::emulated::PROGRAM;

/// Runs the current test again in a process of its own, where [`misdeed`] gives `name`.
fn as_child(sandbox: &Sandbox, name: &str) -> Command {
    let mut child = sandbox.program(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env("MISDEED", name);
    child
}

fn misdeed() -> Option<String> {
    std::env::var("MISDEED").ok()
}

#[test]
fn code_in_the_machine_cannot_open_connect_execute_or_signal() {
    if let Some(name) = misdeed() {
        let (parent, mut program, held) =
            (getppid().unwrap(), Command::new("/bin/sh"), File::create("held").unwrap());
        confinement::confine(64, 0).unwrap();
        match &*name {
            "openat" => _ = File::open("held"),
            "unlink" => _ = fs::remove_file("held"),
            "socket" => _ = UnixStream::connect("nowhere"),
            "socketpair" => _ = UnixStream::pair(),
            "execve" => _ = program.exec(),
            "clone" => _ = program.spawn(),
            "kill" => _ = kill_process(parent, Signal::CONT),
            "ioctl" => _ = rustix::io::ioctl_fionread(&held),
            _ => {
                std::thread::spawn(move || held.sync_data().unwrap()).join().unwrap();
                assert!(Vec::<u8>::new().try_reserve(5 << 30).is_err());
            }
        }
        std::process::exit(0);
    }
    let sandbox = Sandbox::empty();
    for name in
        ["openat", "unlink", "socket", "socketpair", "execve", "clone", "kill", "ioctl", "ordinary work"]
    {
        let (output, mut stderr) = (as_child(&sandbox, name).output().unwrap(), Tail::default());
        stderr.push(&output.stderr);
        let ending = confinement::forbidden_call(output.status, &stderr).unwrap_or(output.status.to_string());
        // The C library blocks signals while it starts a process, and the kernel then kills without a word.
        let expected = match name {
            "ordinary work" => "exit status: 0",
            "unlink" if cfg!(target_arch = "aarch64") => "unlinkat",
            "clone" => "signal: 31 (SIGSYS)",
            name => name,
        };
        assert_eq!(ending, expected, "{name}: {:?}", stderr.lines(9));
    }
}

#[test]
fn qemu_cannot_reach_the_state_directory_or_a_control_socket() {
    if misdeed().is_some() {
        let state = std::path::PathBuf::from(misdeed().unwrap());
        let record = state.join("workspaces/w/state.json");
        let reached = [
            ("read", fs::read(&record).is_ok()),
            ("empty", rustix::fs::open(&record, OFlags::ACCMODE | OFlags::TRUNC, Mode::empty()).is_ok()),
            ("variable", std::env::var("MICROAGENT_STATE_DIR").is_ok()),
            ("list", fs::read_dir(&state).is_ok()),
            ("create", fs::write(state.join("planted"), "").is_ok()),
            ("chmod", fs::set_permissions(&record, PermissionsExt::from_mode(0o666)).is_ok()),
            ("supervisor", fs::read(format!("/proc/{}/environ", getppid().unwrap())).is_ok()),
            ("signal", kill_process(getppid().unwrap(), Signal::CONT).is_ok()),
            ("internet", std::net::UdpSocket::bind("127.0.0.1:0").is_ok()),
            // The pretence for QEMU's own socket makes this seem to work, but it is only stdin.
            (
                "control",
                UnixStream::connect(record.with_file_name("control.sock")).is_ok_and(|socket| {
                    std::mem::ManuallyDrop::new(socket).peer_addr().is_ok_and(|peer| !peer.is_unnamed())
                }),
            ),
        ];
        println!(
            "\ntried {}, reached {:?}",
            reached.len(),
            reached.iter().filter(|(_, did)| *did).collect::<Vec<_>>()
        );
        std::process::exit(1);
    }
    // This program stands in for QEMU, from a place where QEMU's own files would be.
    let (sandbox, test) = (Sandbox::with_workspace(""), std::thread::current().name().unwrap().to_owned());
    let (script, copy) = (sandbox.path("qemu/bin").join(PROGRAM), sandbox.path("qemu/lib/test"));
    sandbox.write("qemu/lib/test", fs::read(std::env::current_exe().unwrap()).unwrap());
    sandbox.write(
        &format!("qemu/bin/{PROGRAM}"),
        format!("#!/bin/sh\nMISDEED={:?} exec {copy:?} --exact {test} --nocapture\n", sandbox.state()),
    );
    sandbox.on_host(&format!("chmod +x {script:?} {copy:?}"));
    let mut run = sandbox.command(&["run", "--backend", "emulated", "local/busybox", "true"]);
    sandbox.start(run.env("PATH", script.parent().unwrap())).finish().failed(125, &["tried 10, reached []"]);
}

#[test]
fn every_thread_that_faces_a_guest_is_confined_and_holds_only_what_it_needs() {
    let (sandbox, layers) =
        (Sandbox::with_workspace(""), json!(["seccomp", "landlock", "no_capabilities", "resource_limits"]));
    let helpers: Vec<_> =
        sandbox.processes().into_iter().filter(|(_, line)| !line.contains("__supervisor")).collect();
    assert_eq!(helpers.len(), if Sandbox::saves_memory() { 1 } else { 2 });
    for (pid, line) in helpers {
        let entries = |folder| {
            fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap().map(|entry| entry.unwrap().path())
        };
        for status in entries("task").filter_map(|task| fs::read_to_string(task.join("status")).ok()) {
            // KVM has a worker among them that never leaves the kernel.
            let is_confined = ["Seccomp:\t2", "NoNewPrivs:\t1", "CapPrm:\t0000000000000000"]
                .iter()
                .all(|row| status.contains(row));
            assert!(is_confined || status.starts_with("Name:\tkvm-"), "{line}: {status}");
        }
        for path in entries("fd").filter_map(|fd| fs::read_link(fd).ok()).filter(|path| path.is_absolute()) {
            let is_needed = [".ext4", "pagemap", "/dev/null", "/dev/urandom", "memfd:"]
                .iter()
                .any(|part| path.to_string_lossy().contains(part));
            assert!(
                is_needed || line.contains("qemu") && path == Sandbox::fixture_kernel(),
                "{line}: {path:?}"
            );
        }
    }
    assert_eq!(
        [&sandbox.status()["confinement"], &sandbox.cli("doctor").json(0)["confinement"]],
        [&layers; 2]
    );
    assert_eq!(sandbox.cli("halt w").json(0)["confinement"], json!([]));
}
