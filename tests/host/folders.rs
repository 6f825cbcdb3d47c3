//! Folders and security settings that are refused before anything boots.

use microagent_tests::Sandbox;

#[test]
fn a_flag_that_contradicts_restrictive_is_an_error() {
    let sandbox = Sandbox::ready();
    sandbox.write("p/inherited.env", "HOME\n");
    for (flags, what) in [
        ("--network user", "a network"),
        ("-p 8080:80", "a network"),
        ("--egress-only example.com", "a network"),
        ("--vsock 9=unix:socket", "--vsock"),
        ("-v p:/p:ro", "a folder"),
        ("--disk d=p/disk.ext4:/d", "a disk"),
        ("-e HOME", "a variable"),
        ("--env-file p/inherited.env", "a variable"),
        ("--cap-add KILL", "--cap-add"),
    ] {
        let refused = sandbox.cli(&format!("create w --image local/busybox --security restrictive {flags}"));
        refused.failed(1, &["policy_denied", &format!("restrictive does not allow {what}")]);
    }
}

#[test]
fn permissive_takes_the_home_folder_only_by_name() {
    let sandbox = Sandbox::ready();
    sandbox.write("home/file", "");
    let create = |flags: &[&str]| {
        let mut command = sandbox.command(&[
            "create",
            "w",
            "--dry-run",
            "--image",
            "local/busybox",
            "--security",
            "permissive",
        ]);
        sandbox.start(command.args(flags).env("HOME", sandbox.path("home"))).finish()
    };
    create(&[]).failed(1, &["holds your home folder", "-v .:/workspace"]);
    assert_eq!(create(&["-v", ".:/mine"]).json(0)["artifacts"]["ingress"].as_array().unwrap().len(), 1);
}

#[test]
fn a_folder_that_cannot_be_copied_is_named_with_the_way_round() {
    let sandbox = Sandbox::ready();
    sandbox.on_host("mkdir odd huge closed big; mkfifo odd/pipe; touch closed/file; truncate -s 2T huge/file; head -c 9000000 /dev/zero > big/file; echo x > closed/file; chmod 0 closed/file");
    sandbox.on_host("git init -q tracked; cd tracked; echo value > key; git add key");
    sandbox.write("spec.yaml", "image: local/busybox\nfiles: [{src: big, dst: /x}]\nsecrets: [{name: A, from: 'file:big/file', deliver: true}]");
    for (flags, code, words) in [
        ("-v huge:/p", 1, &["a disk holds at most", "--exclude"][..]),
        ("-v absent:/p", 1, &["absent", "No such file"]),
        ("-v state:/p", 1, &["is the state directory"]),
        ("-v odd:/p --exclude '[a'", 1, &["--exclude", "unclosed"]),
        ("-v odd/pipe:/p", 1, &["not a folder or a regular file"]),
        (
            "-v tracked:/p --secret A=file:tracked/key --secret-deliver A",
            1,
            &["git tracks it", "--exclude .git"],
        ),
        ("--include x", 1, &["--include", "but no folder"]),
        ("--exclude x", 1, &["but no folder"]),
        ("--cap-drop NETRAW", 1, &["is not a Linux capability"]),
        ("--file spec.yaml", 1, &["holds a secret", "volumes"]),
    ] {
        sandbox.cli(&format!("create w --image local/busybox {flags}")).failed(code, words);
    }
    sandbox.cli("run --sync local/busybox true").failed(125, &["no writable folder"]);
    sandbox
        .with_small_disk("runs", 4096, &["run", "-v", "big:/p", "--size-mib", "16", "local/busybox", "true"])
        .failed(125, &["takes 9 MiB", "MiB free"]);

    // In a user namespace with no mapping, even root is refused.
    let mut unprivileged = sandbox.program("unshare");
    unprivileged.arg("-U").arg(microagent_tests::program()).args([
        "run",
        "-v",
        "closed:/p",
        "local/busybox",
        "true",
    ]);
    sandbox.start(&mut unprivileged).finish().failed(125, &["closed/file", "Permission denied", "--exclude"]);
}
