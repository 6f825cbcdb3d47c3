//! Images from folders and archives.

use std::fs;
use std::process::Command;

use microagent_tests::Sandbox;
use microagent_tests::image::{Image, Layer};
use microagent_tests::packages::output_of;
use serde_json::json;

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
