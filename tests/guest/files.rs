//! `cp` and declared outputs.

use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use microagent_tests::{Sandbox, eventually};
use serde_json::json;

fn describe(root: &Path) -> Vec<String> {
    let line = |entry: walkdir::DirEntry| {
        let (path, found) = (entry.path(), entry.metadata().unwrap());
        let contents = base::Digest::of(if found.is_file() { fs::read(path).unwrap() } else { Vec::new() });
        let (name, link) = (path.strip_prefix(root).unwrap(), fs::read_link(path).ok());
        format!("{name:?} {:o} {:?} {link:?} {contents}", found.mode(), found.modified().unwrap())
    };
    walkdir::WalkDir::new(root).sort_by_file_name().into_iter().map(|entry| line(entry.unwrap())).collect()
}

#[test]
fn a_tree_comes_back_as_it_went_whether_the_workspace_runs_or_not() {
    let sandbox = Sandbox::ready();
    sandbox.write("tree/deep/er/a b:c\n", "text");
    sandbox.write("tree/empty", "");
    sandbox.write("tree/holes", [vec![0; 1 << 19], vec![1], vec![0; (1 << 19) - 1]].concat());
    sandbox.write("tree/large", Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(1_500_000)));
    fs::write(sandbox.path("tree").join(std::ffi::OsStr::from_bytes(b"caf\xe9")), "latin").unwrap();
    symlink("/nowhere", sandbox.path("tree/dangling")).unwrap();
    symlink("../large", sandbox.path("tree/deep/link")).unwrap();
    File::open(sandbox.path("tree/large"))
        .unwrap()
        .set_modified(UNIX_EPOCH + Duration::new(1_000_000, 123))
        .unwrap();
    for (path, mode) in [("tree/large", 0o751), ("tree/empty", 0o400), ("tree/deep", 0o1770)] {
        fs::set_permissions(sandbox.path(path), Permissions::from_mode(mode)).unwrap();
    }
    let original = describe(&sandbox.path("tree"));

    sandbox.create("w", "-u nobody -w /work");
    sandbox.cli("cp tree w:/dev/shm").failed(1, &["would be lost"]);
    assert_eq!(sandbox.cli("cp tree w:/new/parents/stopped").json(0)["entries"], original.len());
    assert_eq!(sandbox.history("w", "/state"), ["prepared"]);
    sandbox.cli("start w").json(0);
    assert_eq!(
        sandbox.inside("stat -c %U /new /new/parents/stopped/dangling /new/parents/stopped/large").ok(),
        "nobody\n".repeat(3)
    );
    sandbox.cli("cp w:/new/parents/stopped first").json(0);
    sandbox.cli("cp first w:/work").json(0);
    sandbox.cli("cp w:/absent here").failed(1, &[r#""kind":"not_found""#, "in the guest: /absent"]);
    sandbox.cli("cp tree w:/etc/passwd").failed(1, &["in the way"]);
    sandbox.cli("halt w").json(0);
    sandbox.cli("cp w:/work/first second").json(0);
    assert_eq!(
        [describe(&sandbox.path("first")), describe(&sandbox.path("second"))],
        [original.clone(), original]
    );
}

#[cfg(target_os = "linux")]
#[test]
fn nothing_that_a_guest_names_or_links_is_written_outside_the_target() {
    let sandbox = Sandbox::with_workspace("--size-mib 16 --memory 64");
    sandbox.write("outside/file", "mine");
    let outside = sandbox.path("outside").display().to_string();
    let plant = format!(
        "mkdir /o; cd /o; ln -s {outside} folder; ln -s {outside}/file file; echo > suid; chmod 6755 suid; mknod device c 1 1"
    );
    sandbox.inside(&plant).ok();
    assert_eq!(sandbox.cli("cp w:/o target").json(0)["skipped"], 1);
    assert_eq!(sandbox.path("target/suid").metadata().unwrap().mode(), 0o100_755);

    sandbox.inside("cd /o; rm file; echo evil > file").ok();
    sandbox.cli("cp w:/o/file target/file").failed(1, &["is a symlink"]);
    sandbox.cli("cp w:/o/file target/folder").failed(1, &["is a symlink"]);
    sandbox.cli("cp w:/o/. target").json(0);
    sandbox.inside("cd /o; rm folder; mkdir folder; echo evil > folder/file").ok();
    sandbox.cli("cp w:/o/. target").failed(1, &["in the way"]);
    assert_eq!([sandbox.read("outside/file"), sandbox.read("target/file")], ["mine", "evil\n"]);

    sandbox.inside("truncate -s 100G /endless").ok();
    let copying = sandbox.launch("cp w:/endless outside");
    let holds_a_file =
        |fd: fs::DirEntry| fs::read_link(fd.path()).is_ok_and(|file| file.parent() == Some(outside.as_ref()));
    eventually("the copy has begun", || {
        fs::read_dir(format!("/proc/{}/fd", copying.child.id())).unwrap().flatten().any(holds_a_file)
    });
    copying.signal(rustix::process::Signal::KILL);
    copying.finish();
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);

    sandbox.write("big", vec![1; 20 << 20]);
    sandbox.cli("cp big w:/o/file").failed(75, &["No space left", "--size-mib"]);
    assert_eq!(sandbox.inside("cat /o/file; ls -A /o").ok(), "evil\ndevice\nfile\nfolder\nsuid\n");
}

#[test]
fn declared_outputs_are_collected_however_the_command_ends() {
    let sandbox = Sandbox::ready();
    let outputs = "--artifact report=/out/report --output all=/out --artifact never=/never";
    let script = "sh -c 'mkdir /out; echo done > /out/real; ln -s real /out/report; sleep 1000'";
    let run = sandbox.cli(&format!(
        "run --profile tiny --keep --name w --timeout 10 {outputs} --artifacts-dir got local/busybox {script}"
    ));
    run.failed(124, &["never was not collected", "kept the workspace w"]);
    assert_eq!([sandbox.read("got/report"), sandbox.read("got/all/real")], ["done\n"; 2]);

    let first = json!({ "name": "all", "path": "/out", "mountpoint": null, "mode": null, "kind": "output" });
    assert_eq!(sandbox.cli("artifact w").json(0)["artifacts"]["egress"][0], first);
    sandbox.cli("artifacts get w report again").json(0);
    assert_eq!(sandbox.read("again"), "done\n");
    sandbox.cli("artifacts get w other again").failed(1, &["no output named"]);
}

#[test]
fn a_spec_file_places_files_and_runs_its_setup_in_order() {
    let sandbox = Sandbox::ready();
    sandbox.write("project/data/one", "one\n");
    sandbox.write("project/tool", "#!/bin/sh\necho tool $VERSION $FLAG\n");
    sandbox.write("project/step.sh", "\u{feff}echo file >> /log\r\n");
    let spec = "
name: w
image: local/busybox
profile: tiny
hostname: box
workdir: /data
entrypoint: tool; cat /log one; hostname
env: {VERSION: 1.10, FLAG: file}
files:
  - {src: tool, dst: /usr/bin/tool, mode: 0755}
  - {src: data, dst: /data}
setup:
  - echo string > /log
  - run: cat one >> /log
setupFiles: step.sh
";
    sandbox.write("project/microagent.yaml", spec);
    sandbox.cli("create --file project/microagent.yaml -e FLAG=flag --setup 'echo flag >> /log'").json(0);
    sandbox.cli("start w").json(0);
    assert_eq!(
        sandbox.cli("wait w").json(0)["result"]["stdout"],
        "tool 1.10 flag\nstring\none\nfile\nflag\none\nbox\n"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_user_who_is_not_root_can_copy_over_read_only_folders() {
    let sandbox = Sandbox::with_workspace("");
    // In a new user namespace the files are still this user's, and root's powers over them are gone.
    let copy = |target: &str| {
        let mut unprivileged = sandbox.program("unshare");
        unprivileged.arg("-U").arg(microagent_tests::program()).args(["cp", "w:/w/.", target]);
        sandbox.start(&mut unprivileged).finish()
    };
    let mode = |path: &str| sandbox.path(path).metadata().unwrap().mode() & 0o777;
    sandbox
        .inside(
            "mkdir -p /w/module/shut; echo one > /w/module/file; chmod 0 /w/module/shut; chmod 555 /w/module",
        )
        .ok();
    copy("out").json(0);
    sandbox.inside("cd /w/module; echo two > file; echo new > shut/new").ok();
    copy("out").json(0);
    assert_eq!([mode("out/module"), mode("out/module/shut")], [0o555, 0]);
    sandbox.on_host("chmod 755 out/module out/module/shut; mkdir -m 555 mine");
    assert_eq!([sandbox.read("out/module/file"), sandbox.read("out/module/shut/new")], ["two\n", "new\n"]);
    copy("mine").failed(1, &["Permission denied"]);
}

#[test]
fn what_was_written_just_before_a_kill_is_kept() {
    let sandbox = Sandbox::with_workspace("");
    sandbox.inside("echo unsynced > /file").ok();
    sandbox.cli("kill w").json(0);
    sandbox.cli("cp w:/file .").json(0);
    assert_eq!(sandbox.read("file"), "unsynced\n");
}
