//! The two ways to install microagent. `MICROAGENT_UNDER_TEST` names the dist file.

use std::time::Duration;

use microagent_tests::manual::tour;
use microagent_tests::nested::NestedHost;
use microagent_tests::packages::output_of;
use microagent_tests::{Sandbox, program};

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

#[test]
fn the_file_alone_runs_guests_for_root_and_for_a_user() {
    let script = format!(
        r#"set -e
           mv {:?} /bin/microagent
           microagent run local/busybox echo hi
           echo user:x:1000:1000::/home/user:/bin/sh >> /etc/passwd
           printf 'user:x:1000:\nkvm:x:99:user\n' > /etc/group
           mkdir -p /home/user/project && chown -R user /home/user && chgrp kvm /dev/kvm && chmod 660 /dev/kvm
           printf %s {} > /tour
           su - user -c 'cd project; sh -e /tour > ../said 2>&1; head -n 1 ../said; cat notes; microagent kernel verify > /dev/null'
           ls /home/user/.microagent/kernels/*.vmlinux | wc -l"#,
        program(),
        shlex::try_quote(&tour()).unwrap()
    );
    let mut lines = Vec::new();
    let status = NestedHost::default()
        .with(program())
        .run(&script, Duration::from_secs(600), |line| lines.push(line.to_owned()));
    assert_eq!((status.unwrap(), lines.join(" ")), (Some(0), "hi hi done 1".into()));
}

#[test]
fn it_is_installed_with_its_link_and_comes_with_its_papers() {
    let (sandbox, folder) = (Sandbox::empty(), program().with_file_name(""));
    output_of(sandbox.program("sha256sum").args(["--check", "--quiet", "SHA256SUMS"]).current_dir(&folder))
        .unwrap();
    let sums = std::fs::read_to_string(folder.join("SHA256SUMS")).unwrap();
    for part in [
        "NOTICES",
        "man/microagent-run.1",
        "source/linux/config",
        "source/linux/linux-",
        "source/busybox/busybox_",
    ] {
        assert!(sums.contains(part), "{part}");
    }
    let prefix = format!("PREFIX={}", sandbox.path("usr").display());
    output_of(sandbox.program("make").args(["-C", CHECKOUT, "install", &prefix])).unwrap();
    let answer = sandbox
        .follow(&sandbox.path("usr/bin/microagent"), r#"echo '{"command": "host"}' | microagent-supervisor"#);
    assert_eq!(answer.json(0)["ok"], true);
}

#[test]
fn cargo_installs_a_program_that_runs_the_tour() {
    let sandbox = Sandbox::empty();
    let source = format!("file://{}", std::fs::canonicalize(CHECKOUT).unwrap().display());
    output_of(sandbox.program("cargo").args([
        "install",
        "--locked",
        "--git",
        &source,
        "--root",
        "usr",
        "microagent-cli",
    ]))
    .unwrap();
    let run = sandbox
        .follow(&sandbox.path("usr/bin/microagent"), &format!("microagent setup > /dev/null\n{}", tour()));
    assert!(run.exited(0).starts_with("hi\n"));
    assert_eq!(sandbox.read("project/notes"), "done\n");
}
