//! Names, removal and export.

use std::fs;

use base::Digest;
use microagent_tests::reference::disks_tree;
use microagent_tests::{Running, Sandbox, scaled};
use rustix::process::Signal;
use serde_json::json;

use crate::images::{greeter, greeter_saying};
use crate::servers::skopeo_copy;

fn names(sandbox: &Sandbox) -> Vec<String> {
    let listed = sandbox.microagent(&["image", "ls"]).json(0);
    listed["images"]
        .as_array()
        .unwrap()
        .iter()
        .map(|image| image["image_ref"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn blobs_are_shared_and_go_with_the_last_image_that_needs_them() {
    let sandbox = Sandbox::empty();
    let (one, two) = (
        greeter().write_layout(&sandbox.path("one")),
        greeter_saying("hi").write_layout(&sandbox.path("two")),
    );
    let images = |args: &[&str]| sandbox.microagent(&[&["images"], args].concat());
    images(&["load", "one", "--tag", "local/one"]).ok();
    images(&["load", "two", "--tag", "local/two"]).ok();
    images(&["tag", "local/one", "alias:1"]).ok();
    assert_eq!(names(&sandbox), ["docker.io/library/alias:1", "local/one:latest", "local/two:latest"]);
    assert_eq!(sandbox.files("images/blobs").len(), 7);

    images(&["rm", "local/one", "local/absent"])
        .failed(1, &["local/absent:latest is not in the image store"]);
    assert_eq!(images(&["rm", "local/one"]).json(0)["deleted"], json!([]));
    images(&["tag", "local/two", "alias:1"]).ok();
    assert_eq!(names(&sandbox)[2], one.to_string());
    fs::write(sandbox.state().join("images/tags/.half-written"), "").unwrap();
    assert_eq!(sandbox.microagent(&["gc"]).json(0)["deleted"], json!([one]));
    assert_eq!(sandbox.files("images/blobs").len(), 4);

    let removed = images(&["delete", &two.short()]).json(0);
    assert_eq!(removed["untagged"], json!(["docker.io/library/alias:1", "local/two:latest"]));
    assert!(
        removed["reclaimed_bytes"].as_u64().unwrap() > 2 << 20
            && sandbox.files("images").iter().all(|path| path.is_dir())
    );
}

#[test]
fn an_image_in_use_is_never_removed() {
    let sandbox = Sandbox::ready();
    // The fixtures' own disks are in use whenever another test runs a guest.
    for link in sandbox.files("images/disks") {
        let fixture = link.read_link().unwrap();
        std::fs::remove_file(&link).and_then(|()| std::fs::copy(fixture, link)).unwrap();
    }
    let mut running = sandbox.start(&mut sandbox.script(&[], "echo ready; sleep 1000"));
    running.expect_line("ready");
    sandbox
        .microagent(&["images", "rm", "local/debian", "local/busybox"])
        .failed(1, &["local/busybox is in use", "conflict"]);
    assert_eq!(names(&sandbox).len(), 2);
    sandbox.microagent(&["images", "prune", "--all"]).ok();
    assert_eq!(names(&sandbox), ["local/busybox:latest"]);
    running.signal(Signal::TERM);
    running.finish().exited(143);

    // As soon as a run has returned, its image is free.
    sandbox.microagent(&["images", "rm", "local/busybox"]).ok();
    assert!(names(&sandbox).is_empty());
}

#[test]
fn skopeo_reads_what_we_save_as_either_kind_of_archive_and_so_do_we() {
    let (sandbox, other) = (Sandbox::empty(), Sandbox::empty());
    let digest = greeter().write_layout(&sandbox.path("one"));
    greeter_saying("hi").write_layout(&sandbox.path("two"));
    for name in ["one", "two"] {
        sandbox.microagent(&["images", "load", name, "--tag", &format!("example.com/{name}:1")]).ok();
    }
    sandbox
        .microagent(&["images", "save", "example.com/one:1", "example.com/two:1", "--output", "both.tar"])
        .ok();
    skopeo_copy(&sandbox, &["oci-archive:both.tar:example.com/one:1", "oci:reread"]);
    assert!(sandbox.path("reread/blobs/sha256").join(digest.hex()).exists());
    skopeo_copy(&sandbox, &["docker-archive:both.tar:example.com/two:1", "oci:reread"]);
    other.microagent(&["images", "load", sandbox.path("both.tar").to_str().unwrap()]).ok();
    assert_eq!(names(&other), names(&sandbox));
}

#[test]
fn rootfs_build_wants_a_digest_and_says_which() {
    let sandbox = Sandbox::empty();
    let pinned = format!("oci:layout@{}", greeter().write_layout(&sandbox.path("layout")));
    let build = |args: &[&str]| {
        sandbox.microagent(&[&["rootfs", "build", "--out", "disk", "--image"], args].concat())
    };
    build(&["oci:layout:latest"]).failed(1, &[&pinned, "--allow-mutable"]);
    build(&[&format!("oci:layout@{}", Digest::of(""))]).failed(1, &["no image there has the digest"]);
    build(&[&pinned, "--size-mib", "16"]).failed(1, &["do not fit in 16 MiB", "--size-mib"]);
    assert!(!sandbox.path("disk").exists());

    let trees = [&[&*pinned][..], &[&pinned, "--size-mib", "64"]].map(|args| {
        let (built, bytes) = (build(args).json(0), fs::read(sandbox.path("disk")).unwrap());
        assert_eq!([&built["rootfs_sha256"], &built["resolved_ref"]], [&Digest::of(bytes).hex(), &pinned]);
        disks_tree(&sandbox.path("disk")).unwrap()
    });
    assert!(trees[0] == trees[1] && sandbox.path("disk").metadata().unwrap().len() == 64 << 20);
}

#[test]
fn a_lost_disk_is_rebuilt_from_its_blobs() {
    let sandbox = Sandbox::empty();
    greeter().write_layout(&sandbox.path("layout"));
    let loaded =
        sandbox.microagent(&["images", "load", "layout", "--tag", "local/app"]).json(0)["images"][0].take();
    fs::remove_file(loaded["output_path"].as_str().unwrap()).unwrap();
    assert_eq!(
        sandbox.microagent(&["images", "list"]).json(0)["images"][0]["rootfs_sha256"],
        loaded["rootfs_sha256"]
    );
}

#[test]
fn a_damaged_blob_is_never_exported_and_the_remedy_works() {
    let sandbox = Sandbox::empty();
    let images = |args: &[&str]| sandbox.microagent(&[&["images"], args].concat());
    let digest = greeter().write_layout(&sandbox.path("one"));
    greeter_saying("hi").write_layout(&sandbox.path("two"));
    images(&["load", "one", "--tag", "local/one"]).ok();
    let shared_layer =
        sandbox.files("images/blobs").into_iter().max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    fs::write(&shared_layer, vec![0; shared_layer.metadata().unwrap().len() as usize]).unwrap();
    images(&["save", "local/one", "-o", "saved.tar"]).failed(1, &["missing or damaged", "images rm"]);
    images(&["load", "two", "--tag", "local/two"]).ok();
    images(&["save", "local/one", "-o", "saved.tar"]).ok();

    fs::remove_file(sandbox.state().join("images/blobs").join(digest.hex())).unwrap();
    images(&["rm", "local/two"]).failed(1, &[&digest.to_string()]);
    images(&["rm", &digest.to_string()]).ok();
    assert_eq!(names(&sandbox), ["local/two:latest"]);
}

#[test]
fn only_fetching_and_booting_count_as_use() {
    let sandbox = Sandbox::empty();
    greeter().write_layout(&sandbox.path("one"));
    let last_used = |args: &[&str]| sandbox.microagent(args).json(0)["images"][0]["last_used_at"].take();
    let loaded = last_used(&["images", "load", "one", "--tag", "local/one"]);
    sandbox.microagent(&["images", "tag", "local/one", "local/two"]).ok();
    sandbox.microagent(&["images", "save", "local/one", "-o", "one.tar"]).ok();
    assert_eq!(last_used(&["images", "list"]), loaded);
    sandbox.microagent(&["images", "pull", "local/one"]).ok();
    assert!(last_used(&["images", "list"]).as_str().unwrap() > loaded.as_str().unwrap());
}

#[test]
fn a_disk_that_has_changed_is_not_exported() {
    let sandbox = Sandbox::empty();
    greeter().write_layout(&sandbox.path("one"));
    let loaded = sandbox.microagent(&["images", "load", "one", "--tag", "local/one"]).json(0);
    fs::write(loaded["images"][0]["output_path"].as_str().unwrap(), "other").unwrap();
    sandbox
        .microagent(&["rootfs", "build", "--allow-mutable", "--image", "local/one", "--out", "disk"])
        .failed(1, &["changed since it was built"]);
    assert!(!sandbox.path("disk").exists());
}

#[test]
fn a_name_never_outlives_its_image_when_tagging_races_removal() {
    let sandbox = Sandbox::empty();
    greeter().write_layout(&sandbox.path("one"));
    for _ in 0..scaled(10, 200) {
        sandbox.microagent(&["images", "load", "one", "--tag", "local/one"]).ok();
        let racers = [&["images", "tag", "local/one", "local/two"][..], &["images", "prune", "--all"]];
        racers.map(|args| sandbox.start(&mut sandbox.command(args))).map(Running::finish)[1].ok();
        names(&sandbox);
        sandbox.microagent(&["images", "prune", "--all"]).ok();
    }
}
