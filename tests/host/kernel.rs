//! Installing, checking and building kernels.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::FileExt;

use base::Digest;
use microagent_tests::Sandbox;
use microagent_tests::image::Layer;

fn kernel_and_hash() -> (Vec<u8>, String) {
    let kernel = fs::read(Sandbox::fixture_kernel()).unwrap();
    let hash = Digest::of(&kernel).hex();
    (kernel, hash)
}

#[test]
fn one_changed_byte_stops_the_boot_and_both_hashes_are_given() {
    let (sandbox, (kernel, recorded)) = (Sandbox::ready(), kernel_and_hash());
    fs::write(sandbox.path("vmlinux"), &kernel).unwrap();
    fs::remove_dir_all(sandbox.state().join("kernels")).unwrap();
    let installed = sandbox
        .microagent(&["kernel", "install", "--from", "vmlinux", "--sha256", &recorded.to_uppercase()])
        .json(0);
    assert_eq!(sandbox.microagent(&["kernel", "list"]).json(0)["kernels"][0], installed["kernel"]);
    assert_eq!(sandbox.microagent(&["kernel", "verify"]).json(0)["sha256"], recorded);
    sandbox.microagent(&["kernel", "verify", "--path", "vmlinux"]).ok();

    let path = installed["kernel"]["path"].as_str().unwrap();
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[!kernel[5_000_000]], 5_000_000).unwrap();
    file.set_modified(modified).unwrap();
    let actual = Digest::of(fs::read(path).unwrap()).hex();
    sandbox.sh(&[], "true").failed(125, &[&recorded, &actual, "kernel build"]);
    sandbox.sh(&["--kernel", path], "true").failed(125, &[&recorded, &actual]);
    sandbox.microagent(&["kernel", "verify"]).failed(1, &[&recorded, &actual]);
}

#[test]
fn a_download_is_installed_only_if_it_has_the_hash() {
    let (sandbox, (kernel, hash)) = (Sandbox::empty(), kernel_and_hash());
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/vmlinux?token=secret", server.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            assert!(client.read(&mut [0; 4096]).unwrap() > 0);
            write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", kernel.len()).unwrap();
            client.write_all(&kernel).unwrap();
        }
    });
    let wrong = "0".repeat(64);
    sandbox.microagent(&["kernel", "install", "--url", &url]).failed(2, &["--sha256"]);
    sandbox.microagent(&["kernel", "install", "--url", &url, "--sha256", &wrong]).failed(1, &[&wrong, &hash]);
    assert!(sandbox.files("kernels").is_empty());
    let installed = sandbox.microagent(&["kernel", "install", "--url", &url, "--sha256", &hash]);
    assert!(installed.json(0)["kernel"]["sha256"] == hash && !installed.ok().contains("secret"));
}

#[test]
fn what_is_not_a_kernel_for_this_host_is_refused() {
    let (sandbox, (mut kernel, _)) = (Sandbox::empty(), kernel_and_hash());
    kernel[18] = 183; // EM_AARCH64
    fs::write(sandbox.path("arm"), kernel).unwrap();
    fs::write(sandbox.path("compressed"), [b'M'; 4096]).unwrap();
    for (file, words) in
        [("arm", "another architecture"), ("compressed", "uncompressed"), ("absent", "No such file")]
    {
        sandbox.microagent(&["kernel", "install", "--from", file]).failed(1, &[words]);
    }
    assert!(sandbox.files("kernels").is_empty());
}

#[test]
fn a_build_fails_if_an_option_was_dropped() {
    let sandbox = Sandbox::empty();
    let makefile = "tinyconfig:\n\ttouch .config\nolddefconfig:\n\tsed -i /OVERLAY_FS/d .config\n";
    fs::write(sandbox.path("linux.tar"), Layer::default().file("linux/Makefile", 0o644, makefile).into_tar())
        .unwrap();
    let mut build = sandbox.command(&["kernel", "build", "--source", "linux.tar"]);
    sandbox
        .start(build.env("XDG_CACHE_HOME", sandbox.path("cache")))
        .finish()
        .failed(1, &["dropped CONFIG_OVERLAY_FS=y\""]);
    assert_eq!(fs::read_dir(sandbox.path("cache/microagent/builds")).unwrap().count(), 0);
}
