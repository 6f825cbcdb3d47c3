//! Specs, stored state and listings, none of which needs a guest.

use std::fs;
use std::os::unix::fs::MetadataExt;

use microagent_tests::Sandbox;
use microagent_tests::image::Layer;
use serde_json::{Value, json};

const SPEC: &str = "\
name: w
image: local/busybox
profile: tiny
restart: on-failure
env:
  A: 1.10
  B: yes
resources:
  memoryMiB: 128
  cpuCount: 2
health:
  exec: test -e /up
bundles:
  - name: input
    path: input.tar
    mountpoint: /in
    mode: ro
outputs:
  - name: report
    path: /out/report
";

fn definition(sandbox: &Sandbox, line: &str) -> Value {
    sandbox.cli(line).json(0);
    let definition = serde_json::from_str(&sandbox.read("state/workspaces/w/workspace.json")).unwrap();
    sandbox.cli("delete w").json(0);
    definition
}

#[test]
fn a_spec_file_means_the_same_however_it_was_saved_and_flags_win_over_it() {
    let sandbox = Sandbox::ready();
    sandbox.write("input.tar", Layer::default().file("file", 0o644, "").into_tar());
    sandbox.write("microagent.yaml", SPEC);
    let clean = definition(&sandbox, "create");
    assert_eq!(
        (&clean["env"], &clean["resources"]["memoryMiB"]),
        (&json!([["A", "1.10"], ["B", "yes"]]), &json!(128))
    );

    let utf16 = format!("\u{feff}{SPEC}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved = [
        format!("\u{feff}{}", SPEC.replace('\n', "\r\n")),
        format!("---\n# naïve\n\n{}", SPEC.replace('\n', "  # why\n\n")),
        SPEC.replace("memoryMiB", "MemoryMib").replace("tiny", "TINY").replace("mode: ro", "Mode: RO"),
        SPEC.trim_end().replace("128", "'128M'"),
    ];
    for bytes in saved.map(String::into_bytes).into_iter().chain([utf16]) {
        sandbox.write("microagent.yaml", bytes);
        assert_eq!(definition(&sandbox, "create"), clean);
    }
    sandbox.write("other.yaml", "name: w\nimage: local/busybox\nentrypoint: echo file");
    assert_eq!(
        definition(&sandbox, "create -f other.yaml --exec flag")["workload"],
        json!(["/bin/sh", "-c", "flag"])
    );
    let overridden = definition(
        &sandbox,
        "create -f microagent.yaml --cpus 1 --restart never -e A=flag --artifact report=/r -v input.tar:/in",
    );
    let fields = [
        "/resources/cpuCount",
        "/resources/memoryMiB",
        "/restart",
        "/env/2/1",
        "/artifacts/report",
        "/volumes/0/read_only",
    ];
    assert_eq!(
        json!(fields.map(|field| overridden.pointer(field))),
        json!([1, 128, "never", "flag", "/r", false])
    );
}

#[test]
fn a_fault_in_a_spec_file_is_named_with_its_field_and_line() {
    let sandbox = Sandbox::empty();
    sandbox.write("input.tar", "");
    let bomb = (1..12).fold("a0: &a0 [x, x]\n".to_owned(), |text, n| {
        format!("{text}a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9))
    });
    for (from, to, words) in [
        ("name: w", "name: ../w", "line 1: name \"../w\" is not a valid name"),
        ("local/busybox", "Not An Image", "line 2: image: "),
        ("tiny", "huge", "line 3: profile: the profiles are"),
        ("restart", "restrat", "line 4: restrat: there is no such field"),
        ("profile: tiny", "profile: tiny\nPROFILE: small", "line 4: PROFILE: it is given twice"),
        ("restart: on-failure", "entrypoint: a\nservice: b", "line 5: service: there is an entrypoint too"),
        ("restart: on-failure", "files: {src: ., dst: /a, mode: 644}", "line 4: files: a folder's files"),
        ("1.10", "[hunter2]", "line 6: env.A: it should be one value"),
        ("128", "lots", "line 9: resources.memoryMiB: it is not a size"),
        ("cpuCount: 2", "cpuCount: 0", "line 10: resources.cpuCount 0 is out of range"),
        ("exec: test -e /up", "httpGet: /up", "line 11: health: it has no `port`"),
        ("input.tar", "absent.tar", "line 14: bundles[0]: cannot open the bundle absent.tar"),
        ("/in", "/a/../in", "line 16: bundles[0].mountpoint \"/a/../in\" is not a guest path"),
        ("mode: ro", "mode: wo", "line 17: bundles[0].mode: the mode"),
        ("  B: yes", "\tB: hunter2", "found a tab at line"),
        (SPEC, "", "the file: it should be a map"),
        (SPEC, &"[".repeat(100_000), "not valid YAML"),
        (SPEC, &bomb, "not valid YAML"),
        (SPEC, &"#".repeat(2 << 20), "is over 1024 KiB"),
    ] {
        sandbox.write("microagent.yaml", SPEC.replacen(from, to, 1));
        let refused = sandbox.cli("--output text create");
        refused.failed(1, &["microagent.yaml", words]);
        assert!(!refused.stderr.contains("hunter2"), "{}", refused.stderr);
    }
    assert!(sandbox.files("").is_empty());
}

#[test]
fn bad_flags_are_refused_before_anything_is_made_and_a_dry_run_makes_nothing() {
    let sandbox = Sandbox::ready();
    sandbox.write("text.img", "text");
    sandbox.write("text.tar", "text".repeat(500));
    for (flags, code, words) in [
        ("a/b", 1, "not a valid name"),
        ("--exec a --service b", 1, "both --exec and --service"),
        ("--restart often", 2, "never, on-failure and always"),
        ("--artifact out=relative", 1, "not a guest path"),
        ("--artifact a=/a --artifact a=/b", 1, "two outputs are named a"),
        ("--dry-run --kernel text.img", 1, "kernel cannot be booted"),
        ("--label =x", 1, "--label"),
        ("-v /dev/null:/in", 1, "not a folder or a regular file"),
        ("-v text.tar", 2, "absolute guest path"),
        ("-v text.tar:/in:wo", 2, "not ro or rw"),
        ("-v text.tar:/proc/x", 1, "cannot be mounted on /proc/x"),
        ("-v text.tar:/in -v text.tar:/in/", 1, "two volumes are mounted on /in"),
        ("-v text.tar:/in", 1, "cannot unpack"),
        ("-v text.img:/in", 1, "not an ext4 filesystem"),
        ("-v absent.img:/in", 1, "absent.img"),
        ("-v text.tar:/a -v text.tar:/b -v text.tar:/c -v text.tar:/d", 1, "at most 3 volumes"),
    ] {
        sandbox.cli(&format!("create --image local/busybox {flags}")).failed(code, &[words]);
    }
    sandbox.cli("create w").failed(1, &["no image was given"]);
    sandbox.cli("create w --image local/absent --dry-run").failed(1, &["not_found"]);
    assert_eq!(sandbox.create("w", "--dry-run --setup false")["setup"], json!(["false"]));
    sandbox.cli("cp a b").failed(1, &["NAME:/path"]);
    sandbox.cli("cp w:/a/../b b").failed(1, &["not a guest path"]);
    sandbox.cli("cp w:/a -").failed(1, &["stdout"]);
    sandbox.cli("delete").failed(2, &[]);
    assert_eq!([sandbox.files("runs"), sandbox.files("workspaces")].concat().len(), 0);
}

#[test]
fn labels_choose_workspaces_and_stay_text() {
    let sandbox = Sandbox::ready();
    for (name, labels) in [("b", "-l team=red -l old"), ("a", "-l team=red=dark"), ("c", "-l 'team=\x1b[2J'")]
    {
        sandbox.create(name, labels);
    }
    assert_eq!(sandbox.state().join("workspaces/a").metadata().unwrap().mode() & 0o777, 0o700);
    let names = |line: &str| {
        String::from_iter(
            sandbox.cli(line).json(0)["workspaces"]
                .as_array()
                .unwrap()
                .iter()
                .map(|one| one["name"].as_str().unwrap()),
        )
    };
    let lines = [
        "ls",
        "ps",
        "ps -a",
        "list --filter label=team",
        "list --filter label=team=red=dark",
        "list --filter label=team --filter label=old",
    ];
    assert_eq!(lines.map(names), ["abc", "", "abc", "abc", "a", "b"]);
    assert!(sandbox.cli("--output text status c").ok().contains(r"team=\u{1b}[2J"));
    assert_eq!((names("rm --filter label=team=red").as_str(), names("list").as_str()), ("b", "ac"));
}

#[test]
fn damaged_state_spoils_only_its_own_workspace_and_a_newer_format_is_left_alone() {
    let sandbox = Sandbox::ready();
    ["damaged", "newer", "torn"].iter().for_each(|name| _ = sandbox.create(name, ""));
    sandbox.write("state/workspaces/damaged/state.json", "{");
    let path = "state/workspaces/newer/workspace.json";
    let (current, events) = (sandbox.read(path), "state/workspaces/torn/events.jsonl");
    sandbox.write(path, current.replace(r#""format": 1"#, r#""format": 99"#));
    sandbox.write(events, sandbox.read(events) + r#"{"identity":{"req"#);

    let listed = sandbox.cli("--mode ax list");
    assert_eq!(
        (
            listed.json(0)["workspaces"].as_array().unwrap().len(),
            listed.stderr.matches(r#"{"notice":"#).count()
        ),
        (1, 2)
    );
    assert_eq!(sandbox.history("torn", "/state"), ["prepared"]);
    for line in ["status newer", "start newer", "delete newer", "images prune --all"] {
        sandbox.cli(line).failed(1, &["format 99", "Upgrade microagent"]);
    }
    sandbox.cli("start damaged").failed(1, &["state.json is damaged", "microagent delete damaged"]);
    assert_eq!(sandbox.cli("delete damaged").json(0)["deleted"], true);
    fs::write(sandbox.path(path), current).unwrap();
}

#[test]
fn completions_know_every_verbs_flags() {
    let sandbox = Sandbox::empty();
    for shell in ["bash", "zsh", "fish"] {
        let script = sandbox.cli(&format!("completions {shell}"));
        assert!(
            ["max-restarts", "stdout-limit", "baseline"].iter().all(|flag| script.ok().contains(flag)),
            "{shell}"
        );
    }
    sandbox.write("completions", sandbox.cli("completions bash").stdout);
    let complete = "source completions; COMP_WORDS=(microagent start --tt); COMP_CWORD=2; _microagent microagent --tt start; echo $COMPREPLY";
    assert_eq!(sandbox.start(sandbox.program("bash").args(["-c", complete])).finish().ok(), "--ttl\n");
}

#[test]
fn a_bad_snapshot_request_is_refused_by_name_and_changes_nothing() {
    let sandbox = Sandbox::ready();
    sandbox.create("w", "--no-network");
    sandbox.cli("snapshot create w --tag a").json(0);
    let before = sandbox.files("workspaces");
    for (line, words) in [
        ("snapshot create w --tag ../a", "the tag"),
        ("snapshot create absent", "no workspace named absent"),
        ("create c --from-snapshot w", "has no tag"),
        ("create c --from-snapshot w:b", "no snapshot tagged b"),
        ("create c --from-snapshot w:a --image local/busybox", "cannot be given with an image"),
        ("create c --from-snapshot w:a --memory 1g", "cannot be given with a size"),
        ("create c --from-snapshot w:a --service true", "cannot be given with a command"),
        ("create c --from-snapshot w:a -p 80:80/udp", "a UDP port needs a network"),
        ("start w --from-snapshot b", "no snapshot tagged b"),
        ("fork w c ../d", "--name"),
        ("fork w c --egress-only a.example", "needs a network"),
        ("pause w", "it is prepared"),
        ("quarantine w --release", "is not quarantined"),
    ] {
        sandbox.cli(line).failed(1, &[words]);
    }
    assert_eq!(sandbox.cli("snapshot delete w --tag b").json(0)["deleted"], false);
    assert_eq!(
        sandbox.cli("create c --from-snapshot w:a --dry-run").json(0)["image"],
        "local/busybox:latest"
    );
    assert_eq!(sandbox.files("workspaces"), before);

    let disk = std::fs::File::options()
        .write(true)
        .open(sandbox.state().join("workspaces/w/snapshots/a/disk.ext4"))
        .unwrap();
    std::io::Write::write_all(&mut &disk, b"altered").unwrap();
    for line in ["start w --from-snapshot a", "create c --from-snapshot w:a"] {
        sandbox.cli(line).failed(1, &["disk.ext4 has changed"]);
    }
    disk.set_len(1 << 20).unwrap();
    sandbox.cli("start w --from-snapshot a --cold").failed(1, &["is cut short"]);
    assert_eq!(sandbox.files("workspaces"), before);
}

#[test]
fn a_spec_file_cannot_undo_the_callers_limits_or_write_outside_its_folder() {
    let sandbox = Sandbox::ready();
    let with_keys = |keys: &str| {
        sandbox.write("project/microagent.yaml", format!("name: w\nimage: local/busybox\n{keys}"))
    };
    let create = "create -f project/microagent.yaml";

    sandbox.write("victim", "whole");
    with_keys("");
    std::os::unix::fs::symlink("../victim", sandbox.path("project/link")).unwrap();
    for path in ["../victim", "link", ".git/config", sandbox.path("victim").to_str().unwrap()] {
        with_keys(&format!("traceDevices: {path}"));
        sandbox.cli(create).failed(1, &["policy_denied", "line 3", "cannot write to"]);
    }

    with_keys("secret: ['KEY=helper:echo value', KEY]\nsecretDeliver: KEY");
    sandbox.cli(create).failed(1, &["would run this on the host"]);

    with_keys("traceDevices: notes");
    sandbox.write("project/notes", "whole");
    sandbox.cli("run -f project/microagent.yaml true").failed(125, &["is not a trace"]);
    assert_eq!(sandbox.read("project/notes"), "whole");

    with_keys(&format!("kernel: {}", Sandbox::fixture_kernel().display()));
    sandbox.cli(&format!("{create} --read-only")).failed(1, &["policy_denied", "`kernel`"]);

    let secret = "--secret KEY=env:KEY --secret-host KEY=api.example";
    sandbox.write("project/ca.pem", rcgen::generate_simple_self_signed([]).unwrap().cert.pem());
    with_keys("caCert: ca.pem");
    sandbox.cli(&format!("{create} {secret}")).failed(1, &["policy_denied", "`caCert`"]);

    sandbox.create("parent", secret);
    sandbox.cli("snapshot create parent --tag a").json(0);
    sandbox.write("project/microagent.yaml", "fromSnapshot: parent:a");
    sandbox.cli(create).failed(1, &["policy_denied", "`fromSnapshot`"]);

    with_keys("capAdd: ALL\nsecretHost: KEY=other.example\ntrace_devices: trace");
    let flags = "--security moderate --secret KEY=env:KEY --secret-host KEY=api.example";
    let stored = definition(&sandbox, &format!("{create} {flags}"));
    assert_eq!(stored["safeguards"]["capabilities"], json!(["CHOWN", "SETGID", "SETUID"]));
    assert_eq!(stored["connectivity"]["secrets"][0]["hosts"], json!(["api.example"]));
    assert!(stored["trace_devices"].as_str().unwrap().ends_with("/project/trace"));
}
