//! Guests, pulls and kernel downloads behind a real Squid and a real SOCKS proxy.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::time::Duration;

use base::Digest;
use microagent_tests::lab::real_proxies::{RealProxy, unpack};
use microagent_tests::lab::{Lab, OTHER, PROXY, TOKEN, WEB, in_lab};
use microagent_tests::{Finished, Sandbox};

use crate::credentials::pull_as_caller;
use crate::images::greeter;
use crate::servers::{Front, Registry, response};

#[test]
fn a_guest_fetches_through_a_squid_that_allows_only_by_domain() {
    unpack();
    in_lab(|lab| {
        let squid = RealProxy::squid(lab, "api.example www.example");
        let proxy = format!("http://{}", squid.address);
        lab.create("--ca-cert ca.pem --secret KEY=env:REAL --secret-host KEY=api.example --egress-allow db.corp.example");
        let exceptions = "*.corp.example git.example:443";
        lab.start(&[
            ("REAL", TOKEN),
            ("https_proxy", &proxy),
            ("http_proxy", &proxy),
            ("no_proxy", exceptions),
        ]);

        // All but two of these names have one address, so only what a connection shows can tell them apart.
        let printed = lab.python(
            r#"
            for name in "www api git packages".split():
                socket.gethostbyname(name + ".example")
            print(get(https("www.example", WEB), "www.example"), get(dial("www.example", 80), "www.example"))
            print(get(https("api.example"), "api.example", "/hello", "Authorization: " + KEY))
            print(get(https("git.example"), "git.example"), get(https("db.corp.example"), "db.corp.example"))
            fails(https, "other.example")
            fails(talk, "git.example")
            "#,
        );
        assert_eq!(printed.ok(), "hello hello\nhello\nhello hello\ncut\nrefused\n");
        assert!(lab.seen().contains(&format!("GET api.example/hello {TOKEN}")));
        for line in
            ["CONNECT www.example:443 200", "CONNECT api.example:443 200", "GET http://www.example/hello 200"]
        {
            squid.expect(line);
        }
        assert!(
            ![&format!("{WEB}:443"), "git.example:443", "corp"].iter().any(|text| squid.log().contains(text))
        );
        squid.expect(&format!("CONNECT {OTHER}:443 403"));
        assert_eq!(
            lab.denials()[0],
            "tcp other.example:443 the proxy in https_proxy does not allow other.example:443 (status 403). \
             Ask the proxy's administrator to allow it, or add the host to NO_PROXY. Variables are read at each start."
        );
    });
}

#[test]
fn a_guest_fetches_through_a_socks_proxy() {
    unpack();
    in_lab(|lab| {
        let socks = RealProxy::socks(lab);
        lab.create("-e DENO_CERT=mine");
        let definition = lab.sandbox.read("state/workspaces/w/workspace.json");
        lab.sandbox.cli("egress add w --ca-cert ca.pem").json(0);
        let fetch = r#"
            assert os.path.getsize(os.environ["NODE_EXTRA_CA_CERTS"]) and os.environ["DENO_CERT"] == "mine"
            print(get(https("api.example"), "api.example"), get(dial("www.example", 80), "www.example"), dial("www.example", 25).recv(3))
            fails(talk, "rebind.example")
        "#;
        for (scheme, asked) in [("socks5", WEB), ("socks", "api.example")] {
            lab.start(&[("ALL_PROXY", &format!("{scheme}://me:p%40ss@{}", socks.address))]);
            assert_eq!(lab.python(fetch).ok(), "hello hello b'220'\nrefused\n");
            [&format!("{asked}:443"), &format!("{WEB}:80"), &format!("{WEB}:25")]
                .iter()
                .for_each(|to| socks.expect(to));
            lab.sandbox.cli("kill w").json(0);
        }

        assert_eq!(lab.sandbox.read("state/workspaces/w/workspace.json"), definition);
        lab.sandbox.cli("snapshot create w --tag one").json(0);
        lab.sandbox.cli("create child --from-snapshot w:one --egress-only a.example").json(0);
        let child = lab.sandbox.read("state/workspaces/child/workspace.json");
        assert!(
            child.contains(lab.sandbox.read("ca.pem").lines().nth(1).unwrap()) && child.contains("a.example")
        );

        let mut start = lab.sandbox.command(&["start", "w"]);
        let refused = lab.sandbox.start(start.env("ALL_PROXY", "ss://secret@proxy.example")).finish();
        refused.failed(1, &["the proxy in ALL_PROXY has an unknown scheme", "socks5://"]);
    });
}

/// Has the lab's web server serve an image as `app:1`.
fn publish(lab: &Lab) {
    let digest = greeter().write_layout(&lab.sandbox.path("layout"));
    for blob in fs::read_dir(lab.sandbox.path("layout/blobs/sha256")).unwrap().flatten() {
        let name = format!("www/v2/app/blobs/sha256:{}", blob.file_name().display());
        lab.sandbox.write(&name, fs::read(blob.path()).unwrap());
    }
    lab.sandbox
        .write("www/v2/app/manifests/1", lab.sandbox.read(&format!("layout/blobs/sha256/{}", digest.hex())));
}

fn run_with(lab: &Lab, variables: &[(&str, &str)], args: &[&str]) -> Finished {
    let mut command = lab.sandbox.command(args);
    lab.sandbox.start(command.env("SSL_CERT_FILE", "ca.pem").envs(variables.iter().copied())).finish()
}

#[test]
fn pulls_and_kernel_downloads_take_the_same_proxies_and_name_their_faults() {
    unpack();
    in_lab(|lab| {
        let (squid, socks) = (RealProxy::squid(lab, "packages.example"), RealProxy::socks(lab));
        publish(lab);
        let kernel = fs::read(Sandbox::fixture_kernel()).unwrap();
        let hash = Digest::of(&kernel).hex();
        lab.sandbox.write("www/vmlinux", kernel);
        let pull = |host: &str, variables: &[(&str, &str)]| {
            run_with(lab, variables, &["images", "pull", &format!("{host}/app:1")])
        };
        let download = |host: &str, variables: &[(&str, &str)]| {
            let url = format!("https://{host}/vmlinux");
            run_with(lab, variables, &["kernel", "install", "--url", &url, "--sha256", &hash])
        };

        let (by_squid, closed) = (format!("http://{}", squid.address), format!("{PROXY}:1"));
        let by_socks = |scheme: &str| format!("{scheme}://me:p%40ss@{}", socks.address);
        for (host, variables) in [
            ("packages.example", &[("HTTPS_PROXY", &*by_squid)][..]),
            ("www.example", &[("ALL_PROXY", &by_socks("socks5"))]),
            ("git.example", &[("all_proxy", &by_socks("socks"))]),
            ("db.corp.example", &[("ALL_PROXY", &closed), ("NO_PROXY", "*.corp.example")]),
            ("other.example", &[("ALL_PROXY", &closed), ("no_proxy", "other.example:443")]),
        ] {
            pull(host, variables).ok();
            download(host, variables).ok();
        }
        squid.expect("CONNECT packages.example:443 200");
        [&format!("{WEB}:443"), "git.example:443"].iter().for_each(|to| socks.expect(to));

        let ntlm = Front::start(|_, _| response(407, "Proxy-Authenticate: NTLM", ""));
        for (proxy, code, words) in [
            (by_squid, 1, ["does not allow api.example:443 (status 403)", "administrator"]),
            (closed, 75, ["cannot be reached: Connection refused", "Start the proxy"]),
            (format!("{PROXY}:3128"), 1, ["wants a login", "USER:PASSWORD@"]),
            (format!("socks5://{}", socks.address), 1, ["wants a login", "USER:PASSWORD@"]),
            (format!("socks5://me:hunter2@{}", socks.address), 1, ["refused the login", "USER:PASSWORD@"]),
            (format!("http://{}", socks.address), 1, ["does not speak HTTP", "socks5://"]),
            (format!("socks5://{WEB}:25"), 1, ["does not speak SOCKS5", "http://"]),
            (format!("https://{}", squid.address), 1, ["does not speak TLS", "http://"]),
            (ntlm.address.clone(), 1, ["NTLM", "Cntlm"]),
            ("http://me:hunter2/x@a".into(), 1, ["is not a URL", "percent-encoded"]),
        ] {
            let variables = [("HTTPS_PROXY", &*proxy)];
            for refused in [pull("api.example", &variables), download("api.example", &variables)] {
                refused.failed(code, &["the proxy in HTTPS_PROXY", words[0], words[1]]);
                assert!(!refused.stderr.contains("hunter2"));
            }
        }
    });
}

#[test]
fn a_servers_caller_pulls_by_a_name_that_only_the_proxy_knows_if_the_operator_allows_it() {
    in_lab(|lab| {
        publish(lab);
        let proxy = format!("http://me:pass@{PROXY}:3128");
        let pull = |host: &str, flag: &str, trust: &str| {
            let mut server =
                lab.sandbox.command(&["serve", "mcp", "--registry-ca=ca.pem", "--egress-allow", flag]);
            server.env("HTTPS_PROXY", &proxy).env("MICROAGENT_TRUST_PROXY", trust);
            pull_as_caller(&lab.sandbox, server, &format!("{host}/app:1"))["error"]["message"].take()
        };
        let said = |host| pull(host, "www.example", "").to_string();
        assert!(said("a.hidden.example").contains("only the proxy can resolve it"));
        assert!(said("mixed.example").contains("private addresses are denied"));
        assert!(lab.seen().iter().all(|note| note.starts_with("dns ")));
        assert!(pull("a.hidden.example", ".hidden.example", "").is_null());
        assert!(pull("b.hidden.example", "www.example", "1").is_null());
    });
}

#[test]
fn a_silent_server_is_named_and_a_slow_one_is_waited_for() {
    let (sandbox, silent) = (Sandbox::empty(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut proxied = sandbox.command(&["images", "pull", "registry.test/app:1"]);
    proxied.env("https_proxy", silent.local_addr().unwrap().to_string());
    let proxied = sandbox.start(proxied.env_remove("NO_PROXY").env_remove("no_proxy"));

    let mute = Front::raw(|_, _, client| _ = std::io::copy(&mut { client }, &mut std::io::sink()));
    let challenge = format!("WWW-Authenticate: Bearer realm=\"http://{}/token\"", mute.address);
    let guarded = Front::start(move |_, _| response(401, &challenge, ""));
    let mut tokenless = sandbox.launch(&format!("images pull {}/app:1", guarded.address));

    // A pull-through cache fetches a manifest that it lacks before it answers.
    let registry = Registry::open(&sandbox);
    registry.publish(&sandbox, &greeter(), "app:1");
    let upstream = registry.address.clone();
    let cache = Front::start(move |request, earlier| {
        if request.target.contains("/manifests/") && earlier == 0 {
            std::thread::sleep(Duration::from_secs(20));
        }
        request.forward(&upstream)
    });
    let slow = sandbox.microagent(&["images", "pull", &format!("{}/app:1", cache.address)]);
    slow.exited(0);
    assert!(slow.stderr.contains(&format!("no answer in 5 s from {};", cache.address)), "{}", slow.stderr);
    assert_eq!(cache.requests("/manifests/").len(), 1);

    let notice = BufReader::new(tokenless.child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    tokenless.child.kill().unwrap();
    tokenless.child.wait().unwrap();
    assert!(notice.contains("no answer in 5 s from the token service"), "{notice}");
    let words = [
        "no answer in 5 s from registry.test through the proxy in https_proxy",
        "the proxy in https_proxy gave no answer for registry.test:443",
    ];
    proxied.finish().failed(75, &words);
}
