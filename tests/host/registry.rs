//! Pulls from a real registry, over a network that is not always kind.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use base::Digest;
use microagent_tests::image::{Image, Layer};
use microagent_tests::{Sandbox, eventually, scaled};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::images::greeter;
use crate::servers::{Front, Registry, Request, read_request, response};

/// Two layers of 2 MB that do not compress.
fn noisy() -> Image {
    let noise = |seed: u32| {
        (0..62_500).flat_map(|n| *Digest::of(format!("{seed} {n}")).as_bytes()).collect::<Vec<u8>>()
    };
    Image::new(
        [1, 2].map(|seed| Layer::default().file(&format!("noise-{seed}"), 0o644, noise(seed))),
        json!({}),
    )
}

/// A registry that holds `image` as `app:1`, behind a front that answers as `answer` says.
fn behind(
    sandbox: &Sandbox,
    image: &Image,
    answer: impl Fn(&Request, usize, &str) -> Vec<u8> + Send + Sync + 'static,
) -> (Registry, Front, String) {
    let registry = Registry::open(sandbox);
    registry.publish(sandbox, image, "app:1");
    let upstream = registry.address.clone();
    let front = Front::start(move |request, earlier| answer(request, earlier, &upstream));
    let name = format!("{}/app:1", front.address);
    (registry, front, name)
}

fn pull(sandbox: &Sandbox, name: &str) -> Value {
    sandbox.microagent(&["images", "pull", name]).json(0)["images"][0].take()
}

#[test]
fn the_pull_policy_decides_when_the_registry_is_asked() {
    let sandbox = Sandbox::ready();
    let (registry, front, name) =
        behind(&sandbox, &greeter(), |request, _, upstream| request.forward(upstream));
    let run = |policy| sandbox.microagent(&["run", "--json", "--profile", "tiny", "--pull", policy, &name]);
    run("never").failed(125, &["not in the image store"]);
    assert!(front.requests("").is_empty());
    let first = run("missing").json(0);
    let pinned = first["image"]["resolved_ref"].as_str().unwrap();
    assert_eq!(
        [first["result"]["stdout"].as_str().unwrap(), pinned],
        ["hello\n", &name.replace("app:1", &format!("app@{}", greeter().write_layout(&sandbox.path("x"))))]
    );

    registry.publish(&sandbox, &crate::images::greeter_saying("changed\n"), "app:1");
    let (requests, blobs) = (front.requests("").len(), front.requests("/blobs/").len());
    assert_eq!(run("missing").json(0)["result"]["stdout"], "hello\n");
    assert_eq!(front.requests("").len(), requests);
    assert_eq!(run("always").json(0)["result"]["stdout"], "changed\n");
    assert_eq!(front.requests("/blobs/").len(), blobs + 2, "the shared layer was fetched again");

    let gone = format!("{}/app:1", registry.address);
    drop(registry);
    assert_eq!(sandbox.microagent(&["run", "--profile", "tiny", pinned]).ok(), "hello\n");
    sandbox.microagent(&["images", "pull", &gone]).failed(75, &["Connection refused", r#""retryable":true"#]);
}

#[test]
fn an_index_gives_the_platform_asked_for_in_either_set_of_media_types() {
    let (sandbox, mut arm, mut attestation) = (Sandbox::empty(), greeter(), noisy());
    arm.config["architecture"] = "arm64".into();
    attestation.config["architecture"] = "unknown".into();
    let entry = |image: &Image, os: &str, architecture: &str| {
        image.write_layout(&sandbox.path("multi"));
        let mut entry = serde_json::from_slice::<Value>(&fs::read(sandbox.path("multi/index.json")).unwrap())
            .unwrap()["manifests"][0]
            .take();
        entry["platform"] = json!({ "os": os, "architecture": architecture });
        entry
    };
    let entries = [
        entry(&attestation, "unknown", "unknown"),
        entry(&arm, "linux", "arm64"),
        entry(&greeter(), "linux", "amd64"),
    ];
    let media_type = "application/vnd.oci.image.index.v1+json";
    let index = json!({ "schemaVersion": 2, "mediaType": media_type, "manifests": entries }).to_string();
    fs::write(sandbox.path("multi/blobs/sha256").join(Digest::of(&index).hex()), &index).unwrap();
    let top = json!({ "schemaVersion": 2, "manifests": [{ "mediaType": media_type, "digest": Digest::of(&index), "size": index.len() }] });
    fs::write(sandbox.path("multi/index.json"), top.to_string()).unwrap();
    let registry = Registry::open(&sandbox);
    registry.receive(&sandbox, "multi", "app:oci", &["--all"]);
    registry.receive(&sandbox, "multi", "app:docker", &["--all", "--format=v2s2"]);

    let name = |tag: &str| format!("{}/app{tag}", registry.address);
    assert_eq!(pull(&sandbox, &name(":oci"))["digest"], entries[2]["digest"]);
    assert_eq!(pull(&sandbox, &name(&format!("@{}", Digest::of(&index))))["digest"], entries[2]["digest"]);
    assert_eq!(pull(&sandbox, &name(":docker"))["platform"], "linux/amd64");

    // Docker Hub counts each GET of a manifest as a pull, and no HEAD.
    let upstream = registry.address.clone();
    let front = Front::start(move |request, _| request.forward(&upstream));
    let twice = [(); 2].map(|()| pull(&sandbox, &format!("{}/app:oci", front.address))["digest"].take());
    let methods: Vec<_> = front.requests("").into_iter().map(|request| request.method).collect();
    assert!(methods == ["GET", "GET", "HEAD"] && twice[0] == twice[1], "{methods:?}");

    sandbox.microagent(&["images", "save", &name(":docker"), "-o", "saved.tar"]).ok();
    crate::servers::skopeo_copy(&sandbox, &["oci-archive:saved.tar", "oci:reread"]);

    let build = |arch| {
        sandbox.microagent(&[
            "rootfs",
            "build",
            "--allow-mutable",
            "--out",
            "disk",
            "--arch",
            arch,
            "--image",
            &name(":oci"),
        ])
    };
    assert_eq!(build("aarch64").json(0)["digest"], entries[1]["digest"]);
    build("riscv64").failed(1, &["linux/arm64, linux/amd64, and linux/riscv64 is needed"]);
    let arm_by_digest = name(&format!("@{}", entries[1]["digest"].as_str().unwrap()));
    sandbox.microagent(&["run", &arm_by_digest]).failed(125, &["linux/arm64"]);
}

#[test]
fn a_busy_registry_is_given_the_time_that_it_asks_for() {
    let sandbox = Sandbox::empty();
    let (_registry, front, name) = behind(&sandbox, &greeter(), |request, earlier, upstream| match earlier {
        _ if request.target.ends_with("/manifests/never") => response(429, "Retry-After: 21600", ""),
        0 if request.target.contains("/manifests/") => response(429, "Retry-After: 2", ""),
        0 => response(503, "", ""),
        _ => request.forward(upstream),
    });
    pull(&sandbox, &name);
    let asked = front.requests("/manifests/");
    assert!(asked.len() == 2 && asked[1].at - asked[0].at >= Duration::from_secs(2));
    sandbox
        .microagent(&["images", "pull", &name.replace("app:1", "app:never")])
        .failed(75, &["429", "21600 s", "docker login"]);
}

#[test]
fn a_cut_download_resumes_whether_or_not_the_server_honours_ranges() {
    for honours_ranges in [true, false] {
        let sandbox = Sandbox::empty();
        let (_registry, front, name) = behind(&sandbox, &noisy(), move |request, earlier, upstream| {
            let mut answer = if honours_ranges {
                request.forward(upstream)
            } else {
                request.without("range").forward(upstream)
            };
            answer.truncate(if honours_ranges { 250_000 } else { 700_000 * (earlier + 1) });
            answer
        });
        pull(&sandbox, &name);
        assert!(
            front.requests("/blobs/").iter().filter(|request| request.header("range").is_some()).count() >= 4
        );
    }
}

#[test]
fn layers_are_fetched_in_parallel_and_once_however_many_runs_want_them() {
    let (sandbox, both_layers) = (Sandbox::ready(), Arc::new(Barrier::new(2)));
    let image = Image::new(
        [
            Layer::with_programs(&["true"]),
            Layer::default().file("big", 0o644, microagent_tests::image::busybox()),
        ],
        json!({}),
    );
    let (_registry, front, name) = behind(&sandbox, &image, move |request, _, upstream| {
        let answer = request.forward(upstream);
        if answer.len() > 100_000 {
            both_layers.wait();
        }
        answer
    });
    let start =
        |_| sandbox.start(&mut sandbox.command(&["run", "--json", "--profile", "tiny", &name, "true"]));
    let runs: Vec<_> = (0..8).map(start).collect();
    runs.into_iter().for_each(|run| _ = run.finish().json(0));
    assert_eq!(front.requests("/blobs/").len(), 3);
}

#[test]
fn a_pull_that_is_killed_or_finds_the_disk_full_is_completed_by_the_next() {
    let sandbox = Sandbox::empty();
    let (registry, front, name) =
        behind(&sandbox, &noisy(), |request, _, upstream| request.forward(upstream));
    let expected = pull(&sandbox, &name)["rootfs_sha256"].take();
    let complete = |name: &str| {
        let pulled = pull(&sandbox, name);
        assert_eq!(expected, Digest::of(fs::read(pulled["output_path"].as_str().unwrap()).unwrap()).hex());
        sandbox.microagent(&["images", "prune", "--all"]).ok();
        let left = sandbox.files("images");
        assert!(left.iter().all(|path| path.is_dir()), "{left:?}");
    };
    complete(&name);

    // Killed with half of each layer in hand, which is not asked for again.
    let upstream = registry.address.clone();
    let stalling = Front::raw(move |request, earlier, mut client| {
        let answer = request.forward(&upstream);
        let _ =
            client.write_all(&answer[..answer.len().min(if earlier == 0 { 1_000_000 } else { usize::MAX })]);
        let _ = std::io::Read::read(&mut client, &mut [0]);
    });
    let slow_name = name.replace(&front.address, &stalling.address);
    let running = sandbox.start(&mut sandbox.command(&["images", "pull", &slow_name]));
    let half_done = || {
        sandbox
            .files("images/staging")
            .iter()
            .filter(|path| path.metadata().is_ok_and(|file| file.len() > 999_000))
            .count()
    };
    eventually("both layers are half done", || half_done() == 2);
    running.signal(Signal::KILL);
    running.finish();
    complete(&slow_name);
    assert_eq!(
        stalling
            .requests("/blobs/")
            .iter()
            .filter(|get| get.header("range").is_some_and(|range| range.starts_with("bytes=999")))
            .count(),
        2
    );

    let started = std::time::Instant::now();
    pull(&sandbox, &name);
    let whole = started.elapsed();
    complete(&name);
    for round in 0..scaled(15, 200) {
        let running = sandbox.start(&mut sandbox.command(&["images", "pull", &name]));
        std::thread::sleep(whole * u32::from(Digest::of(round.to_string()).as_bytes()[0]) / 230);
        running.signal(Signal::KILL);
        running.finish();
        sandbox.microagent(&["images", "list"]).ok();
        complete(&name);
    }
    for kib in [1000, 6000] {
        sandbox.with_small_disk("images", kib, &["images", "pull", &name]).failed(75, &["No space left"]);
    }
}

#[test]
fn a_registry_that_lies_changes_nothing() {
    let sandbox = Sandbox::empty();
    let (_registry, front, _) = behind(&sandbox, &noisy(), |request, _, upstream| {
        let (fault, path) = request.target["/v2/".len()..].split_once('/').unwrap();
        let mut answer = Request { target: format!("/v2/app/{path}"), ..request.clone() }.forward(upstream);
        let (is_manifest, is_layer, last) =
            (path.starts_with("manifests"), answer.len() > 100_000, answer.len() - 1);
        match fault {
            "manifest" if is_manifest => answer[last] = b' ',
            "config" if !is_manifest && !is_layer => answer[last] = b' ',
            "layer" if is_layer => answer[last] ^= 1,
            "short" if is_layer => return response(200, "", "short"),
            "long" if is_layer => return response(200, "", &"x".repeat(5_000_000)),
            "lost" if is_layer => return response(404, "", r#"{"errors":[{"code":"BLOB_UNKNOWN"}]}"#),
            "huge" => return response(200, "", &" ".repeat(20 << 20)),
            "portal" => return response(200, "Content-Type: text/html", "<html>"),
            "loop" => return response(307, &format!("Location: {}", request.target), ""),
            _ => {}
        }
        answer
    });
    for (name, words) in [
        ("manifest:1", &["the manifest sha256:", "has the digest"][..]),
        ("config:1", &["the blob sha256:", "has the digest"]),
        ("layer:1", &["the blob sha256:", "has the digest"]),
        ("short:1", &["bytes, and has 5"]),
        ("long:1", &["bytes, and has more"]),
        ("lost:1", &["404", "BLOB_UNKNOWN"]),
        ("huge:1", &["more than 16 MiB"]),
        ("portal:1", &["a web page", "sign in"]),
        ("loop:1", &["redirects without end"]),
        ("app:2", &["app:2 is not in the registry", "not_found"]),
    ] {
        sandbox.microagent(&["images", "pull", &format!("{}/{name}", front.address)]).failed(1, words);
    }
    assert!(sandbox.files("").iter().all(|path| path.is_dir()));
}

/// The name `registry.test` is known only to the proxy.
#[test]
fn plain_http_beyond_loopback_must_be_asked_for() {
    let sandbox = Sandbox::empty();
    let (_registry, proxy, _) = behind(&sandbox, &greeter(), |request, _, upstream| {
        match request.target.strip_prefix("http://registry.test") {
            Some(path) => Request { target: path.into(), ..request.clone() }.forward(upstream),
            None => response(502, "", ""),
        }
    });
    let pull = |flags: &[&str]| {
        let mut command = sandbox.command(&[&["images", "pull", "registry.test/app:1"], flags].concat());
        command.envs(["HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, format!("http://{}", proxy.address))));
        sandbox.start(command.env_remove("NO_PROXY").env_remove("no_proxy")).finish()
    };
    pull(&[]).failed(75, &["could not reach registry.test:443 (status 502)"]);
    assert!(proxy.requests("").iter().all(|request| request.method == "CONNECT"));
    pull(&["--insecure-registry", "registry.test"]).ok();
    pull(&["--insecure-registry", "registry.test:80"]).ok();
}

#[test]
fn plain_http_works_on_a_host_with_no_authorities_or_a_broken_one() {
    let sandbox = Sandbox::empty();
    let (_registry, _proxy, name) =
        behind(&sandbox, &greeter(), |request, _, upstream| request.forward(upstream));
    for bundle in ["", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"] {
        fs::write(sandbox.path("bundle"), bundle).unwrap();
        let mut pull = sandbox.command(&["images", "pull", &name]);
        sandbox.start(pull.env("SSL_CERT_FILE", "bundle").env_remove("SSL_CERT_DIR")).finish().ok();
    }
}

#[test]
fn a_registry_that_restarts_during_a_pull_is_waited_for() {
    let sandbox = Sandbox::empty();
    let registry = Registry::open(&sandbox);
    registry.publish(&sandbox, &greeter(), "app:1");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let running = sandbox.start(&mut sandbox.command(&["images", "pull", &format!("{address}/app:1")]));

    let mut calls = listener.incoming().flatten();
    let (mut client, request) =
        calls.find_map(|client| read_request(&client).map(|sent| (client, sent))).unwrap();
    drop(listener);
    client.write_all(&request.forward(&registry.address)).unwrap();
    drop(client);
    std::thread::sleep(Duration::from_millis(300));
    let upstream = registry.address.clone();
    Front::on(TcpListener::bind(address).unwrap(), move |request, _, mut client| {
        let _ = client.write_all(&request.forward(&upstream));
    });
    running.finish().ok();
}

#[test]
fn a_manifest_padded_to_the_limit_takes_little_memory() {
    let sandbox = Sandbox::empty();
    let front =
        Front::start(|_, _| response(200, "", &format!("{{\"padding\":[{}0]}}", "0,".repeat(8_000_000))));
    let mut pull = sandbox.program("time");
    pull.args(["--quiet", "--format=%M", "--output=peak"]).arg(microagent_tests::program());
    pull.args(["images", "pull", &format!("{}/app:1", front.address)]);
    sandbox.start(&mut pull).finish().failed(1, &["manifest is not valid"]);
    let peak_kib: u32 = fs::read_to_string(sandbox.path("peak")).unwrap().trim().parse().unwrap();
    assert!(peak_kib < 150 << 10, "{peak_kib} KiB");
}
