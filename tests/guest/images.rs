//! Images run as their authors meant.

use std::fs;

use microagent_tests::Sandbox;
use microagent_tests::image::{Image, Layer, gzip};
use serde_json::json;

#[test]
fn the_images_configuration_is_followed() {
    let layer = Layer::with_programs(&["sh", "id"])
        .file("etc/passwd", 0o644, "app:x:1001:1001::/home/app:/bin/sh\n")
        .file("etc/group", 0o644, "app:x:1001:\nextra:x:29:app\n")
        .folder("srv", 1001);
    let config = json!({
        "User": "app",
        "WorkingDir": "/srv",
        "Env": ["PATH=/bin", "GREETING=hello=there"],
        "Entrypoint": ["sh", "-c", ": > mine && echo $GREETING $HOME $PWD $(id -G) $0"],
        "Cmd": ["default"],
    });
    let sandbox = Sandbox::ready();
    Image::new([layer], config).write_layout(&sandbox.path("image"));
    let run = |words: &[&str]| sandbox.microagent(&[&["run", "--profile", "tiny"], words].concat());
    assert_eq!(run(&["oci:image"]).ok(), "hello=there /home/app /srv 1001 29 default\n");
    assert_eq!(run(&["--entrypoint", "id", "-u", "0:29", "oci:image:latest", "--", "-G"]).ok(), "29\n");
}

#[test]
fn an_image_of_one_program_runs_whatever_sits_on_the_mount_points() {
    let layer = Layer::default().file("cat", 0o755, microagent_tests::image::busybox());
    let layer = layer.symlink("proc", "/cat").file("dev", 0o644, "").file("etc", 0o644, "");
    let sandbox = Sandbox::ready();
    let archive =
        Image::new([layer], json!({ "Cmd": ["/cat", "/proc/self/comm", "/dev/null"] })).docker_archive("x:1");
    fs::write(sandbox.path("image.tar.gz"), gzip(&archive)).unwrap();
    sandbox.microagent(&["images", "load", "image.tar.gz", "--tag", "local/bare"]).ok();
    assert_eq!(sandbox.microagent(&["run", "--profile", "tiny", "local/bare"]).ok(), "cat\n");
}

#[test]
fn layers_merge_and_the_result_can_be_changed_like_any_disk() {
    let lower = Layer::with_programs(&["sh", "cat", "ls", "mv", "stat"])
        .file("data/gone", 0o644, "")
        .file("data/one", 0o644, "linked\n")
        .hard_link("data/two", "data/one")
        .symlink("alias", "data");
    let upper = Layer::default().file("data/.wh.gone", 0o644, "").file("alias/added", 0o644, "");
    let sandbox = Sandbox::ready();
    Image::new([lower, upper], json!({})).write_layout(&sandbox.path("image"));
    let script = "inode=$(stat -c %i /data/added); mv /data /moved; [ $inode = $(stat -c %i /moved/added) ] && echo renamed
                  echo more >> /moved/one; cat /moved/two; ls /moved";
    let run = sandbox.microagent(&["run", "--profile", "tiny", "--image", "oci:image", "--exec", script]);
    assert_eq!(run.ok(), "renamed\nlinked\nmore\nadded\none\ntwo\n");
}
