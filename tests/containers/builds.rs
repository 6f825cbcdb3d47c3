//! `microagent build`.

use std::os::unix::fs::symlink;
use std::time::Duration;

use microagent_tests::lab::in_lab;
use microagent_tests::{Finished, Sandbox, eventually, read_until};
use rustix::process::Signal;

fn names(sandbox: &Sandbox) -> String {
    let images = sandbox.cli("images list").json(0);
    Vec::from_iter(images["images"].as_array().unwrap().iter().map(|image| image["image_ref"].to_string()))
        .join(" ")
}

/// The message of a build that failed, which follows the builder's output.
fn error_of(build: &Finished) -> String {
    build.exited(1);
    let report: serde_json::Value = serde_json::from_str(build.stderr.lines().last().unwrap()).unwrap();
    report["error"]["message"].as_str().unwrap().into()
}

fn cached_steps(build: &Finished) -> usize {
    build.exited(0);
    build.stderr.matches(" CACHED\n").count()
}

#[test]
fn a_build_keeps_to_its_context_and_its_rules_and_is_cached() {
    in_lab(|lab| {
        let sandbox = &lab.sandbox;
        sandbox.write("private", "the host's");
        sandbox.write("app/token", "s3cret");
        sandbox.write("app/notes.log", "ignored");
        sandbox.write("app/main", "one\n");
        sandbox.write("app/.dockerignore", "\u{feff}*.log\r\n\r\nDockerfile\r\n");
        symlink(sandbox.path("private"), sandbox.path("app/link")).unwrap();
        let steps = "FROM local/busybox\r\nARG WHO\r\n\
            RUN --mount=type=secret,id=token <<END\r\n\
            echo $WHO $(wc -c < /run/secrets/token) $(wget -qO- http://www.example/hello) > /made\r\n\
            wget -qO- http://other.example/hello || echo denied >> /made\r\n\
            END\r\nCOPY . /app\r\nCMD cat /made /app/main; ls -A /app; cat /app/link\r\n";
        sandbox.write("app/Dockerfile", steps);
        // A file that has only just changed could change again unnoticed, so it would be given to the builder again.
        std::thread::sleep(Duration::from_secs(3));

        let flags = "-t local/app --build-arg WHO=me --secret id=token,src=app/token --egress-deny other.example --cpus 1";
        let build = || sandbox.cli(&format!("build {flags} app"));
        let first = build();
        assert!(first.stderr.contains("FROM local/busybox:latest"), "{}", first.stderr);
        assert_eq!(first.json(0)["images"][0]["image_ref"], "local/app:latest");
        assert_eq!(
            sandbox.cli("run local/app").exited(1),
            "me 6 hello\ndenied\none\n.dockerignore\nlink\nmain\n"
        );

        let unchanged = build();
        assert!(unchanged.stderr.contains("Nothing has changed"), "{}", unchanged.stderr);
        assert_eq!(unchanged.json(0)["images"][0]["digest"], first.json(0)["images"][0]["digest"]);

        lab.seen();
        sandbox.write("app/Dockerfile", format!("{steps}RUN cat /app/main && false\r\n"));
        sandbox.write("app/main", "two\n");
        let error = error_of(&build());
        assert!(error.starts_with("Dockerfile:9: process") && error.ends_with(" two"), "{error}");
        assert_eq!(lab.seen(), [""; 0], "the step that fetches was not cached");
        assert_eq!(sandbox.cli("run local/app cat /app/main").ok(), "one\n");

        sandbox.cli("gc").json(0);
        assert_eq!(sandbox.files("build-cache").len(), 0);
    });
}

#[test]
fn bad_input_is_refused_before_any_guest_boots() {
    let sandbox = Sandbox::ready();
    sandbox.write("private", "FROM local/busybox");
    sandbox.write("app/file", "");
    sandbox.cli("build nowhere").failed(1, &["cannot open the context nowhere"]);
    sandbox.cli("build app/file").failed(1, &["not a folder"]);
    sandbox.cli("build app").failed(1, &["no Dockerfile", "--file"]);

    symlink("../private", sandbox.path("app/Dockerfile")).unwrap();
    sandbox.cli("build app").failed(1, &["leads out of the context"]);
    sandbox.write("app/.dockerignore", "a\n[b\n");
    sandbox.cli("build -f private app").failed(1, &[".dockerignore:2"]);
    sandbox.cli("build -f private --secret id=a,src=b,env=C app").failed(1, &["exactly one source"]);
    sandbox
        .cli("build -f private --secret id=a,src=app/.dockerignore app")
        .failed(1, &["is a secret's file"]);
    let secret = "--secret KEY=env:PATH --secret-host KEY=a.example";
    let leak = format!("create w --build '{{context: app, dockerfile: file, args: [PATH]}}' {secret}");
    sandbox.cli(&leak).failed(1, &["both a secret and a variable"]);
    sandbox.cli("create w --build app --image local/busybox").failed(1, &["both --build and --image"]);
}

#[test]
#[ignore = "slow"]
fn a_failed_build_names_its_line_and_leaves_no_image() {
    let sandbox = Sandbox::ready();
    let before = names(&sandbox);
    sandbox.write("private", "the host's");
    sandbox.write("app/file", "");
    symlink("../private", sandbox.path("app/relative")).unwrap();
    symlink(sandbox.path(""), sandbox.path("app/absolute")).unwrap();
    for (dockerfile, words) in [
        ("FROM local/busybox\n\nFORM x\n", ["Dockerfile:3: ", "unknown instruction"]),
        ("# base\nFROM local/absent\n", ["Dockerfile:2: ", "local/absent:latest is not in the image store"]),
        ("FROM --platform=linux/riscv64 local/busybox\n", ["Dockerfile:1: ", "platform"]),
        ("FROM scratch\nCOPY ../private /\n", ["Dockerfile:2: ", "not found"]),
        ("FROM scratch\nCOPY relative /\n", ["Dockerfile:2: ", "not found"]),
        ("FROM scratch\nCOPY absolute/private /\n", ["Dockerfile:2: ", "not found"]),
    ] {
        sandbox.write("app/Dockerfile", dockerfile);
        let error = error_of(&sandbox.cli("build -t local/app --cpus 1 app"));
        assert!(error.starts_with(words[0]) && error.contains(words[1]), "{error}");
    }
    assert_eq!(names(&sandbox), before);
}

#[test]
#[ignore = "slow"]
fn a_killed_build_leaves_no_image_or_guest_and_keeps_its_cache_unless_the_power_was_cut() {
    let sandbox = Sandbox::ready();
    let before = names(&sandbox);
    let first_step = "FROM local/busybox\nRUN echo kept > /kept\n";
    for (victim, cached) in [("build -t", 1), ("__machine", 0)] {
        sandbox.write("app/Dockerfile", format!("{first_step}RUN echo under way; sleep 9999\n"));
        let mut build = sandbox.launch("build -t local/app --cpus 1 app");
        read_until(build.child.stderr.as_mut().unwrap(), " under way\n");
        rustix::process::kill_process(sandbox.process(victim), Signal::KILL).unwrap();
        assert_ne!(build.finish().code, 0);
        eventually("the builder has ended", || sandbox.processes().is_empty());
        assert_eq!(names(&sandbox), before);

        sandbox.write("app/Dockerfile", first_step);
        assert_eq!(cached_steps(&sandbox.cli("build -t local/app --cpus 1 app")), cached, "{victim}");
        sandbox.cli("images rm local/app").json(0);
    }
}

#[test]
#[ignore = "slow"]
fn a_spec_file_builds_its_image_and_a_new_base_image_is_noticed() {
    let sandbox = Sandbox::ready();
    sandbox
        .write("project/microagent.yaml", "build: {context: app, dockerfile: ci/Build, args: {WHO: 1.10}}\n");
    sandbox.write(
        "project/app/ci/Build",
        "# syntax=docker/dockerfile:1\nFROM local/base\nARG WHO\nRUN echo $WHO >> /who\nCOPY . /app\n",
    );
    sandbox.write("project/app/key", "s3cret");
    sandbox.cli("images tag local/busybox local/base").json(0);
    std::thread::sleep(Duration::from_secs(3));
    let flags = "--pull never -f project/microagent.yaml --secret KEY=file:project/app/key --secret-host KEY=a.example";
    let run = || sandbox.cli(&format!("run {flags} sh -c 'cat /who /app/key 2> /dev/null || true'"));
    assert_eq!(run().exited(0), "1.10\n");
    assert!(run().stderr.contains("Nothing has changed"));

    sandbox.create("w", "--setup 'echo base > /who'");
    sandbox.cli("commit w local/base").json(0);
    assert_eq!(run().exited(0), "base\n1.10\n");
}
