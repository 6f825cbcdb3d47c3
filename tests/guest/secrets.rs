//! Secrets reach the hosts that they are for, and nowhere else.

use std::fs;

use microagent_tests::lab::{TOKEN, in_lab};
use microagent_tests::{Sandbox, eventually};

const FLAGS: &str = "--ca-cert ca.pem --secret KEY=env:REAL --secret-host KEY=api.example,forged.example";

#[test]
fn only_the_named_host_receives_it_and_the_guest_never_does() {
    in_lab(|lab| {
        lab.create(FLAGS);
        lab.start(&[("REAL", TOKEN)]);
        let mut guest = lab.launch_python(
            r#"
            import base64
            bearer, kept = "Authorization: Bearer " + KEY, https("api.example")
            basic = "Authorization: Basic " + base64.b64encode(b"me:" + KEY.encode()).decode()
            send(kept, "api.example", "/echo", bearer, method="HEAD")
            print(head(kept)["X-Echo"])
            print(get(kept, "api.example", "/echo", basic))

            send(kept, "api.example", "/stream", bearer)
            head(kept)
            chunks = kept.makefile("rb")
            def line():
                text = b""
                while not text.endswith(b"\n"):
                    text += chunks.read(int(chunks.readline(), 16) + 2)[:-2]
                return text.decode().strip()
            cue(line())
            print(line())

            live = https("api.example")
            send(live, "api.example", "/socket", bearer, "Connection: Upgrade", "Upgrade: websocket")
            head(live)
            print(exactly(live, exactly(live, 2)[1]).decode())
            live.sendall(b"\x81\x84\0\0\0\0tok-")
            print(exactly(live, 6)[2:].decode())

            last = https("api.example")
            send(last, "api.example", "/close")
            print(rest(last).endswith(b"until it ends.\r\n0\r\n\r\n"))

            for name, connection in [("www.example", https("www.example")), ("api.example", dial("api.example", 80))]:
                print(KEY in get(connection, name, "/echo", bearer))
            print(KEY in get(https("www.example"), "api.example", "/echo", bearer))
            fails(get, https("api.example"), "www.example", "/echo", bearer)
            fails(lambda: get(https("forged.example"), "forged.example", "/echo", bearer))
            print(*(dict(sum(https(name).getpeercert()["issuer"], ()))["commonName"][:10] for name in ["api.example", "www.example"]))
            open("/kept", "w").write(KEY)
            os.sync()
            print(KEY)
            "#,
        );
        let stars = "*".repeat(TOKEN.len());
        guest.expect_line(&format!("Bearer {stars}"));
        guest.expect_line(&format!("me:{stars} in Basic bWU6{}A==", "*".repeat(33)));
        guest.expect_line(&format!("Bearer {stars} in Bearer {stars}"));
        fs::write(lab.www("more"), "").unwrap();
        guest.go_on();
        let finished = guest.finish();
        let (printed, placeholder) = finished.ok().trim_end().rsplit_once('\n').unwrap();
        assert_eq!(
            printed,
            format!("more\nBearer {stars}\ntok-\nTrue\nTrue\nTrue\nTrue\ncut\ncut\nmicroagent lab")
        );

        let seen = lab.seen();
        let with = |text: &str| Vec::from_iter(seen.iter().filter_map(|note| note.strip_suffix(text)));
        let named = [
            "HEAD api.example/echo Bearer ",
            "GET api.example/echo me:",
            "GET api.example/stream Bearer ",
            "GET api.example/socket Bearer ",
        ];
        assert_eq!((with(TOKEN), with(placeholder).len()), (named.into(), 3));
        assert!(
            lab.denials()[1]
                .starts_with("tcp forged.example:443 a secret's host must prove its name: invalid peer")
        );

        assert_eq!(lab.sandbox.places_with(placeholder), ["disk.ext4", "workspace.json", "memory"]);
        assert_eq!(lab.sandbox.places_with(TOKEN), [""; 0]);
        let authority: serde_json::Value =
            serde_json::from_str(&lab.sandbox.read("state/workspaces/w/authority.json")).unwrap();
        let key = authority["key"].as_str().unwrap().lines().nth(1).unwrap();
        assert_eq!(lab.sandbox.places_with(key), ["authority.json"]);
    });
}

/// Other tools have sent the placeholder through a proxy on port 80, and when the secret came later
/// than the workspace.
#[test]
fn it_is_put_in_through_any_proxy_and_whenever_it_came_to_be() {
    in_lab(|lab| {
        lab.create(FLAGS);
        lab.sandbox.cli("start w").failed(1, &["not_found", "the secret KEY: the variable REAL is not set"]);
        let calls = r#"
            tunnel = dial("proxy.example", 80)
            send(tunnel, "api.example:443", "api.example:443", method="CONNECT")
            head(tunnel)
            for connection in [secure(tunnel, "api.example"), https("api.example", WEB)]:
                get(connection, "api.example", "/hello", "Authorization: " + KEY)
        "#;
        for (value, proxy) in [("first-value", ""), ("rotated-value", "http://proxy.example:80")] {
            lab.start(&[("REAL", value), ("HTTPS_PROXY", proxy)]);
            lab.sandbox.cli("egress set w --egress-deny other.example").json(0);
            lab.python(calls).ok();
            let seen = lab.seen();
            assert_eq!(seen.iter().filter(|note| note.ends_with(value)).count(), 2, "{seen:?}");
            assert_eq!(seen.contains(&"proxy CONNECT 198.51.100.10:443".into()), !proxy.is_empty());
            lab.sandbox.cli("halt w").json(0);
        }

        lab.sandbox.cli("commit w local/kept").json(0);
        let look = "md5sum /etc/ssl/certs/ca-certificates.crt; ls /etc/resolv.conf /usr/local/share/ca-certificates 2>&1; echo $KEY";
        let [kept, original] = ["local/kept", "local/debian"].map(|image| {
            lab.sandbox
                .cli(&format!("run --no-network --profile tiny {image} sh -c '{look}'"))
                .ok()
                .to_owned()
        });
        assert_eq!(kept, original);
    });
}

#[test]
fn each_refusal_of_a_certificate_is_listed_with_a_remedy_that_works() {
    in_lab(|lab| {
        lab.create("--secret KEY=env:REAL --secret-host KEY=api.example --secret-prefix KEY=sk-ant-");
        lab.start(&[("REAL", TOKEN)]);
        assert_eq!(lab.python("fails(https, 'api.example')").ok(), "cut\n");
        assert!(lab.denials()[0].contains("run `microagent egress add WORKSPACE --ca-cert FILE`"));

        lab.sandbox.cli("egress add w --ca-cert ca.pem").json(0);
        lab.sandbox.cli("egress set w --egress-deny other.example").json(0);
        let printed = lab.python(
            r#"
            import ssl
            print(KEY[:7], get(https("api.example"), "api.example", "/hello", "Authorization: " + KEY))
            pinned, only_h2 = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            only_h2.set_alpn_protocols(["h2"])
            for context in pinned, only_h2:
                fails(lambda: context.wrap_socket(dial("api.example", 443), server_hostname="api.example"))
            "#,
        );
        assert_eq!(printed.ok(), "sk-ant- hello\ncut\ncut\n");
        assert!(lab.seen().contains(&format!("GET api.example/hello {TOKEN}")));
        eventually("both clients are listed", || lab.denials().len() == 3);
        let denials = lab.denials().join("\n");
        for words in
            ["Have it trust /usr/local/share/ca-certificates/microagent.crt", "Turn off the client's HTTP/2"]
        {
            assert!(denials.contains(words), "{denials}");
        }

        lab.sandbox.cli("halt w").json(0);
        lab.start(&[("REAL", TOKEN)]);
        assert_eq!(lab.python("print(get(https('www.example'), 'www.example'))").ok(), "hello\n");
    });
}

#[test]
fn an_image_with_no_bundle_trusts_the_public_authorities_and_commits_none() {
    let sandbox = Sandbox::ready();
    sandbox.write("key", TOKEN);
    sandbox.create("w", "--secret KEY=file:key --secret-host KEY=api.example");
    // The first release stored neither of these two.
    let path = "state/workspaces/w/workspace.json";
    let mut stored: serde_json::Value = serde_json::from_str(&sandbox.read(path)).unwrap();
    stored["env"]
        .as_array_mut()
        .unwrap()
        .retain(|pair| pair[0] != "DENO_CERT" && pair[0] != "HTTPLIB2_CA_CERTS");
    sandbox.write(path, stored.to_string());
    sandbox.cli("start w").json(0);
    let read =
        |variable: &str| outbound::tls::read_pem(sandbox.inside(&format!("cat ${variable}")).ok()).unwrap();
    let (all, ours) = (read("SSL_CERT_FILE"), read("DENO_CERT"));
    let names =
        |text: &[u8]| all.iter().any(|certificate| certificate.windows(text.len()).any(|part| part == text));
    assert!(names(b"ISRG Root X1") && all.len() > 100 && ours.len() == 1 && all.ends_with(&ours));
    assert_eq!(read("HTTPLIB2_CA_CERTS"), all);

    sandbox.cli("halt w").json(0);
    sandbox.cli("commit w local/kept").json(0);
    let look =
        "run --no-network --profile tiny local/kept sh -c 'grep -rl CERTIFICATE- /etc /usr/local; echo done'";
    assert_eq!(sandbox.cli(look).exited(0), "done\n");
}

#[test]
fn a_delivered_secret_is_in_memory_for_its_user_alone() {
    let sandbox = Sandbox::ready();
    sandbox.write("key", [TOKEN.as_bytes(), b"\r\n\xff"].concat());
    sandbox.write("env", "\u{feff}A='from dotenv'\r\n");
    let secrets = "--secret key.pem=file:key --secret A=dotenv:env#A --secret 'B=helper:echo from helper'";
    let delivery = "--secret-deliver key.pem --secret-deliver A --secret-deliver B";
    sandbox.create(
        "w",
        &format!(
            "--no-network --size-mib 64 -u nobody {secrets} {delivery} --setup 'test -s /run/secrets/B'"
        ),
    );
    sandbox.cli("start w").json(0);
    let printed = sandbox.inside("cd /run/secrets; stat -fc %T .; cat A B key.pem; sync").stdout;
    assert_eq!(printed, [b"tmpfs\nfrom dotenvfrom helper", TOKEN.as_bytes(), b"\r\n\xff"].concat());
    sandbox.cli("exec -u 1000 w cat /run/secrets/A").failed(1, &["Permission denied"]);
    assert_eq!(sandbox.places_with(TOKEN), ["memory"]);
}

#[test]
fn a_refresh_changes_the_value_under_the_same_placeholder_or_else_nothing() {
    in_lab(|lab| {
        let sandbox = &lab.sandbox;
        sandbox.write("key", "first-value");
        sandbox.write("given", "first-given");
        lab.create("--ca-cert ca.pem --secret KEY=file:key --secret-host KEY=api.example --secret GIVEN=file:given --secret-deliver GIVEN");
        lab.start(&[]);
        // One connection lasts through the change.
        let mut guest = lab.launch_python(
            r#"
            kept = https("api.example")
            for _ in range(3):
                echoed = get(kept, "api.example", "/echo", "Authorization: " + KEY)
                cue(open("/run/secrets/GIVEN").read() + " " + str("value" in echoed))
            "#,
        );
        guest.expect_line("first-given False");

        sandbox.write("key", "the-second-value\r\n");
        fs::remove_file(sandbox.path("given")).unwrap();
        sandbox.cli("secret refresh w").failed(1, &["the secret GIVEN"]);
        sandbox.cli("secret refresh w OTHER").failed(1, &["no such secret"]);
        guest.go_on();
        guest.expect_line("first-given False");

        sandbox.write("given", "second-given");
        assert_eq!(sandbox.cli("secret refresh w").json(0)["refreshed"].as_array().unwrap().len(), 2);
        guest.go_on();
        guest.expect_line("second-given False");
        guest.go_on();
        guest.finish().ok();
        let sent = lab
            .seen()
            .into_iter()
            .filter_map(|note| Some(note.strip_prefix("GET api.example/echo ")?.to_owned()));
        assert_eq!(Vec::from_iter(sent), ["first-value", "first-value", "the-second-value"]);
        assert_eq!(sandbox.places_with("the-second-value"), [""; 0]);
    });
}
