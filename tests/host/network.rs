//! Network settings, as flags, as a spec file, as a supervisor's request and as they are stored.

use std::io::Write;
use std::process::Stdio;

use microagent_tests::Sandbox;
use microagent_tests::lab::{TOKEN, in_lab};
use microagent_tests::packages::libraries_of;
use microagent_tests::reference::layered_debian;
use serde_json::{Value, json};

const SPEC: &str = "\
image: local/busybox
network:
  mode: user
  dns: 127.0.0.1:5353
  forwards:
    - {protocol: udp, hostPort: 8080, guestPort: 80}
  allow: [a.example:443, 10.0.0.0/8]
  deny: .b.example
  lockAllowlist: true
mediation: {enabled: true, required: false, port: 2048, target: 127.0.0.1:9900}
secrets:
  - {name: A, from: env:A, hosts: [a.example]}
  - {name: B, from: file:b, deliver: true}
";

fn shown(status: &Value) -> Value {
    let secrets = &status["secrets"].as_array().unwrap()[..2];
    let network =
        ["mode", "portForwards", "dns", "allow", "deny", "lockAllowlist"].map(|key| &status["network"][key]);
    json!([network, status["mediation"], secrets])
}

#[test]
fn flags_a_file_a_request_and_format_1_all_say_the_same() {
    let sandbox = Sandbox::ready();
    let forward = json!({ "protocol": "udp", "host": "127.0.0.1", "hostPort": 8080, "guestPort": 80 });
    let mediation = json!({ "enabled": true, "required": false, "port": 2048, "target": "127.0.0.1:9900", "failClosed": false });
    let (dns, allow, deny) = (["127.0.0.1:5353"], ["a.example:443", "10.0.0.0/8"], [".b.example"]);
    let expected = json!([
        ["user", [forward], dns, allow, deny, true],
        mediation,
        [{ "name": "A", "hosts": ["a.example"], "deliver": false }, { "name": "B", "hosts": [], "deliver": true }],
    ]);

    let flags = "-p 8080:80/UDP --dns 127.0.0.1:5353 --egress-only A.example.:443,10.0.0.0/8 --egress-deny '*.b.example' \
                 --mediation 2048=127.0.0.1:9900 --mediation-optional \
                 --secret A=env:A --secret-host A=a.example --secret B=file:b --secret-deliver B";
    assert_eq!(shown(&sandbox.create("w", flags)), expected);

    let shouted = SPEC
        .replace("true", "Yes")
        .replace("udp", "UDP")
        .replace("hostPort", "HOSTPORT")
        .replace("env:", "Env:");
    for text in [SPEC, &format!("\u{feff}{}", SPEC.replace('\n', " # why\r\n\r\n")), &shouted] {
        sandbox.write("microagent.yaml", text);
        assert_eq!(shown(&sandbox.cli("create --dry-run").json(0)), expected);
    }
    let overridden =
        sandbox.cli("create --dry-run -p 8080:81/udp --egress-allow c.example --secret-deliver A").json(0);
    let changed = [
        "/network/portForwards/0/guestPort",
        "/network/portForwards/1",
        "/network/allow/2",
        "/secrets/0/deliver",
    ];
    assert_eq!(json!(changed.map(|field| overridden.pointer(field))), json!([81, null, "c.example", true]));

    let config = json!({
        "rootfsPath": "state/workspaces/w/disk.ext4",
        "network": { "mode": "", "portForwards": [forward], "dns": dns, "allow": allow, "deny": deny, "lockAllowlist": true },
        "mediation": mediation,
        "vsockListeners": [{ "port": 2049, "target": "unix:/run/tool.sock" }],
        "secrets": [{ "name": "A", "from": "env:A", "hosts": ["a.example"], "prefix": "sk-" }, { "name": "B", "from": "file:b", "deliver": true }],
    });
    let ask = |command: &str| {
        let mut supervisor = sandbox.start(sandbox.command(&["supervisor"]).stdin(Stdio::piped()));
        let request = json!({ "command": command, "identity": { "runtimeID": "job" }, "config": config });
        write!(supervisor.child.stdin.take().unwrap(), "{request}").unwrap();
        supervisor.finish().json(0)
    };
    let checked = ask("check");
    ask("prepare");
    assert!(sandbox.read("state/workspaces/job/workspace.json").contains("\"sk-"));
    assert_eq!(
        (shown(&checked), &checked["network"]["vsockListeners"]),
        (expected.clone(), &config["vsockListeners"])
    );

    let path = "state/workspaces/w/workspace.json";
    let mut stored: Value = serde_json::from_str(&sandbox.read(path)).unwrap();
    stored["connectivity"] = serde_json::from_str(include_str!("../formats/1-connectivity.json")).unwrap();
    sandbox.write(path, stored.to_string());
    assert_eq!(shown(&sandbox.status()), expected);
    sandbox.write(
        "state/workspaces/w/egress.json",
        r#"{"format": 1, "allow": [], "deny": ["c.example"], "locked": false}"#,
    );
    assert_eq!(sandbox.status()["network"]["deny"], json!(["c.example"]));
}

#[test]
fn a_bad_setting_is_refused_by_name_and_no_value_is_shown() {
    let sandbox = Sandbox::ready();
    sandbox.write("text", "hunter2");
    for (flags, words) in [
        (
            "--egress-allow https://a.example/",
            "--egress-allow \"https://a.example/\" is not valid: it is a URL",
        ),
        ("--egress-deny 10.1.2.3/8", "--egress-deny \"10.1.2.3/8\" is not valid: its address has bits set"),
        ("--egress-only a.example:http", "--egress-only \"a.example:http\" is not valid: a port is a number"),
        ("--egress-only ''", "--egress-only \"\" is not valid"),
        ("-p 80", "--publish \"80\" is not valid: it needs a host port"),
        ("-p 80:1 -p 80:2", "the tcp port 127.0.0.1:80 is given twice"),
        ("-p 80:1 -p 0.0.0.0:80:2", "the tcp port 0.0.0.0:80 overlaps another"),
        (&format!("--vsock 9=unix:{}", "a".repeat(108)), "too long for a socket"),
        ("-p 80:80/udp --no-network", "a UDP port needs a network"),
        ("--dns ns.example", "--dns \"ns.example\" is not valid"),
        ("--vsock 1=127.0.0.1:1", "its port is not from 2 to"),
        ("--vsock 9=unix:a --mediation 9=a.example:1", "the vsock port 9 is given twice"),
        ("--mediation 9=a.example", "its target is not HOST:PORT"),
        ("--mediation-optional", "without --mediation"),
        ("--ca-cert text", "it holds no PEM certificate"),
        ("--secret hunter2", "a --secret has no NAME="),
        ("--secret A=hunter2 --secret-deliver A", "the secret A: it does not refer to a source"),
        ("--secret A=env:A", "--secret-host A=HOST"),
        ("--secret A=env:A --secret-host A=a.example --secret-deliver A", "cannot both have hosts"),
        ("--secret A=env:A --secret A=env:B --secret-deliver A", "two secrets are named A"),
        ("--secret A=env:sk-hunter2 --secret-deliver A", "is not a variable's name"),
        ("--secret A=dotenv:text --secret-deliver A", "has no #KEY"),
        ("--secret A=env:A --secret-host A=.example", "the secret's host \".example\" is not valid"),
        ("--secret ../A=env:A --secret-deliver ../A", "a secret's name is not valid"),
        (
            "--secret A=env:A --secret-host A=a.example --secret-prefix A=sk-hunter2-0123456789abcdef",
            "the prefix of the secret A",
        ),
        ("--secret-prefix hunter2", "a --secret-prefix does not start with the NAME="),
        ("--secret-deliver hunter2", "does not start with the NAME of any --secret"),
        ("--secret A=env:B --secret-deliver A -e B=hunter2", "B is both a secret and a variable"),
    ] {
        let refused = sandbox.cli(&format!("--output text run {flags} local/busybox true"));
        refused.failed(125, &[words]);
        assert!(!refused.stderr.contains("hunter2"), "{}", refused.stderr);
    }
    for (from, to, words) in [
        ("mode: user", "mode: nat", "line 3: network.mode: the network modes"),
        ("mode: user", "mode: isolated", "line 2: network: a UDP port needs a network"),
        ("8080", "80800", "line 6: network.forwards[0]: the port"),
        ("10.0.0.0/8", "10.0.0/8", "line 7: network.allow[1] \"10.0.0/8\" is not valid"),
        (
            "lockAllowlist: true",
            "lockAllowlist: 1",
            "line 9: network.lockAllowlist: it should be true or false",
        ),
        ("required: false", "required: true, failClosed: false", "line 10: mediation: a required mediator"),
        ("required: false", "required: false, failClosed: true", "line 10: mediation: a required mediator"),
        ("env:A", "hunter2", "line 12: secrets[0]: the secret A: it does not refer"),
    ] {
        sandbox.write("microagent.yaml", SPEC.replacen(from, to, 1));
        let refused = sandbox.cli("--output text create");
        refused.failed(1, &[words]);
        assert!(!refused.stderr.contains("hunter2"), "{}", refused.stderr);
    }
    sandbox.create("w", "--no-network");
    sandbox.cli("egress set w --egress-allow a.example").failed(1, &["conflict", "w is isolated"]);
    assert_eq!(sandbox.cli("egress w").json(0), json!({ "decisions": [] }));
}

#[test]
fn a_spec_files_helper_runs_only_if_the_caller_names_its_secret() {
    let sandbox = Sandbox::ready();
    let secret = "{name: KEY, from: 'helper:touch ran; echo value', hosts: [a.example], prefix: ghp_}";
    sandbox.write(
        "microagent.yaml",
        format!("image: local/busybox\nprofile: tiny\nsetup: 'true'\nsecrets:\n  - {secret}\n"),
    );
    let words = ["policy_denied", "would run this on the host", "touch ran", "add --secret KEY"];
    sandbox.cli("create w").failed(1, &words);
    sandbox.cli("run -f microagent.yaml --secret-deliver KEY --exec true").failed(125, &words[1..]);
    sandbox.cli("create w --dry-run --secret KEY=env:OTHER").json(0);
    assert!(!sandbox.path("ran").exists());

    let printed = sandbox.cli("run -f microagent.yaml --secret KEY --exec 'echo $KEY'");
    let rest = printed.exited(0).trim_end().strip_prefix("ghp_").unwrap();
    assert!(
        rest.len() == 36 && rest.chars().all(|c| c.is_ascii_alphanumeric()) && sandbox.path("ran").exists()
    );
}

#[test]
#[ignore = "it needs a second Debian, so only `make soak` runs it"]
fn curl_and_node_trust_the_workspaces_authority_with_no_set_up() {
    let image = layered_debian().unwrap();
    in_lab(|lab| {
        lab.sandbox.write("token", TOKEN);
        // That Debian is the host's own release, so the host's curl runs in it.
        for file in
            libraries_of("/usr/bin/curl".as_ref()).unwrap().into_iter().chain(["/usr/bin/curl".into()])
        {
            let copy = lab.sandbox.path("curl").join(std::path::Path::new(&file).file_name().unwrap());
            std::fs::create_dir_all(lab.sandbox.path("curl"))
                .and_then(|()| std::fs::copy(&file, copy))
                .unwrap();
        }
        let flags = "--ca-cert ca.pem --secret KEY=file:token --secret-host KEY=api.example";
        lab.sandbox.cli(&format!("create w --image oci:{} {flags}", image.display())).json(0);
        lab.sandbox.cli("start w").json(0);
        lab.sandbox.cli("cp curl w:/").exited(0);
        let fetch = "fetch('https://api.example/hello', {headers: {authorization: process.env.KEY}}).then(r => r.text())";
        let script = format!(
            r#"LD_LIBRARY_PATH=/curl /curl/curl -sS -u "curl:$KEY" https://api.example/hello https://www.example/hello
               node --no-warnings -e "{fetch}.then(text => process.stdout.write(text))""#
        );
        assert_eq!(lab.sandbox.inside(&script).ok(), "hello\n".repeat(3));
        let with_token: Vec<_> =
            lab.seen().iter().filter_map(|note| Some(note.strip_suffix(TOKEN)?.to_owned())).collect();
        assert_eq!(with_token, ["GET api.example/hello curl:", "GET api.example/hello "]);
    });
}
