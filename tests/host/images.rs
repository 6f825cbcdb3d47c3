//! Images from folders and archives.

use std::fs;
use std::process::Command;

use base::Digest;
use microagent_tests::Sandbox;
use microagent_tests::image::{Image, Layer};
use microagent_tests::packages::output_of;
use serde_json::{Value, json};

use crate::servers::skopeo_copy;

pub fn greeter() -> Image {
    greeter_saying("hello\n")
}

pub fn greeter_saying(greeting: &str) -> Image {
    let layers = [Layer::with_programs(&["cat"]), Layer::default().file("greeting", 0o644, greeting)];
    Image::new(layers, json!({ "Cmd": ["cat", "/greeting"] }))
}

#[test]
fn archives_that_skopeo_writes_load_and_run() {
    let sandbox = Sandbox::ready();
    let digest = greeter().write_layout(&sandbox.path("layout"));
    skopeo_copy(&sandbox, &["oci:layout", "oci-archive:oci.tar"]);
    skopeo_copy(&sandbox, &["oci:layout", "docker-archive:docker.tar:team/app:1"]);

    sandbox.microagent(&["images", "load", "oci.tar"]).failed(1, &["has no name", "--tag"]);
    let loaded = sandbox.microagent(&["image", "load", "oci.tar", "--tag", "local/app"]).json(0);
    assert_eq!(loaded["images"][0]["resolved_ref"], format!("local/app@{digest}"));
    let loaded = sandbox.microagent(&["images", "load", "docker.tar"]).json(0);
    assert_eq!(loaded["images"][0]["image_ref"], "docker.io/team/app:1");
    output_of(
        Command::new("/sbin/e2fsck").arg("-fn").arg(loaded["images"][0]["output_path"].as_str().unwrap()),
    )
    .unwrap();

    for image in [&format!("local/app@{digest}"), "oci-archive:oci.tar", "docker-archive:docker.tar"] {
        assert_eq!(sandbox.microagent(&["run", image]).ok(), "hello\n");
    }
}

/// containerd's exporter lists each name and each referrer in `index.json`, and leaves out the platforms that were
/// never pulled. Some builders name architectures as the kernel does.
#[test]
fn what_docker_saves_from_containerds_store_loads() {
    let (sandbox, mut image) = (Sandbox::empty(), greeter());
    image.config["architecture"] = std::env::consts::ARCH.into();
    let digest = image.write_layout(&sandbox.path("saved"));
    let blob = |kind: &str, document: &Value, mut entry: Value| {
        let text = document.to_string();
        sandbox.write(&format!("saved/blobs/sha256/{}", Digest::of(&text).hex()), &text);
        entry["mediaType"] = format!("application/vnd.oci.image.{kind}.v1+json").into();
        (entry["digest"], entry["size"]) = (json!(Digest::of(&text)), text.len().into());
        entry
    };
    let statement = |entry| {
        let layer =
            json!({ "mediaType": "application/vnd.in-toto+json", "digest": Digest::of("a"), "size": 1 });
        blob("manifest", &json!({ "schemaVersion": 2, "config": layer, "layers": [layer] }), entry)
    };
    let mut own =
        serde_json::from_str::<Value>(&sandbox.read("saved/index.json")).unwrap()["manifests"][0].take();
    own["platform"] = json!({ "os": "Linux", "architecture": std::env::consts::ARCH });
    let absent = json!({ "digest": Digest::of("absent"), "size": 1, "platform": { "os": "linux", "architecture": "s390x" } });
    let attestation = statement(json!({ "platform": { "os": "unknown", "architecture": "unknown" } }));
    let index = json!({ "schemaVersion": 2, "manifests": [absent, own, attestation] });
    let named = |tag: &str| {
        let names = json!({ "io.containerd.image.name": format!("docker.io/team/app:{tag}"), "org.opencontainers.image.ref.name": tag });
        blob("index", &index, json!({ "annotations": names }))
    };
    let entries = [
        statement(json!({ "annotations": { "io.containerd.manifest.subject": digest } })),
        named("1"),
        named("2"),
        statement(json!({ "artifactType": "application/vnd.dev.sigstore.bundle.v0.3+json" })),
    ];
    sandbox.write("saved/index.json", json!({ "schemaVersion": 2, "manifests": entries }).to_string());
    sandbox.on_host("tar -cf saved.tar -C saved .");

    let load = |flags: &str| {
        let loaded = sandbox.cli(&format!("images load saved.tar {flags}")).json(0);
        let images = loaded["images"].as_array().unwrap();
        assert!(images.iter().all(|image| image["digest"] == digest.to_string()));
        images.iter().map(|image| image["image_ref"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(load(""), ["docker.io/team/app:1", "docker.io/team/app:2"]);
    assert_eq!(load("--tag local/app"), ["local/app:latest"]);
    assert_eq!(
        sandbox.cli("images pull docker-archive:saved.tar").json(0)["images"][0]["digest"],
        digest.to_string()
    );
}

#[test]
fn each_kind_of_bad_image_has_its_own_error_and_changes_nothing() {
    let sandbox = Sandbox::empty();
    let small = || Image::new([Layer::default().file("file", 0o644, [7; 5000])], json!({ "Cmd": ["x"] }));
    let largest_blob = |layout: &str| {
        let blobs = fs::read_dir(sandbox.path(layout).join("blobs/sha256"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        blobs.max_by_key(|path| path.metadata().unwrap().len()).unwrap()
    };

    let mut arm = small();
    arm.config["architecture"] = "arm64".into();
    arm.write_layout(&sandbox.path("arm"));
    for layout in ["altered", "incomplete"] {
        greeter().write_layout(&sandbox.path(layout));
    }
    let mut bytes = fs::read(largest_blob("altered")).unwrap();
    bytes[1000] ^= 1;
    fs::write(largest_blob("altered"), bytes).unwrap();
    fs::remove_file(largest_blob("incomplete")).unwrap();
    let cut = Layer::default().file("file", 0o644, [7; 5000]).into_tar()[..2000].to_vec();
    Image::from_tars(vec![cut], json!({})).write_layout(&sandbox.path("cut"));
    small().write_layout(&sandbox.path("fine"));
    fs::write(sandbox.path("junk.tar"), [b'x'; 3000]).unwrap();

    for (image, words) in [
        ("local/absent", &["not in the image store", "microagent setup"][..]),
        ("Not An Image", &["not an image reference"]),
        ("oci:absent", &["absent does not exist"]),
        ("oci:fine:v9", &["\"v9\"", "latest"]),
        ("oci:arm", &["linux/arm64", "linux/amd64"]),
        ("oci:altered", &["damaged", "has the digest"]),
        ("oci:incomplete", &["damaged", "is missing"]),
        ("oci:cut", &["damaged", "cut short"]),
        ("docker-archive:junk.tar", &["not a whole tar archive"]),
    ] {
        sandbox.microagent(&["run", image]).failed(125, words);
    }
    assert!(sandbox.files("").iter().all(|path| path.is_dir()));
}
