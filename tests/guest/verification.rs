//! A workspace boots only what was recorded for it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use microagent_tests::Sandbox;
use microagent_tests::image::{Image, Layer};
use serde_json::json;

/// Changes one byte near the end, and keeps the length and the mtime.
fn flip(path: &Path) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    let found = file.metadata().unwrap();
    file.read_exact_at(&mut byte, found.len() - 2).unwrap();
    file.write_all_at(&[!byte[0]], found.len() - 2).unwrap();
    file.set_modified(found.modified().unwrap()).unwrap();
}

/// A sandbox whose kernel and image are its own, and not links to the fixtures.
fn private() -> Sandbox {
    let sandbox = Sandbox::empty();
    fs::copy(Sandbox::fixture_kernel(), sandbox.path("vmlinux")).unwrap();
    sandbox.cli("kernel install --from vmlinux").json(0);
    Image::new([Layer::with_programs(&["true"])], json!({})).write_layout(&sandbox.path("image"));
    sandbox
}

#[test]
fn one_changed_byte_shows_in_status_and_stops_a_start() {
    let sandbox = private();
    sandbox.cli("rootfs build --image oci:image --allow-mutable --out root.ext4").json(0);
    for flags in ["--image oci:image", "--rootfs root.ext4 --kernel vmlinux"] {
        let recorded =
            sandbox.cli(&format!("create w --profile tiny {flags}")).json(0)["verification"].clone();
        assert_eq!(
            (&recorded["ok"], recorded["imageDigest"].is_string()),
            (&json!(true), flags.contains("--image"))
        );
        for part in ["kernel", "rootfs"] {
            let (path, expected) =
                (Path::new(recorded[part]["path"].as_str().unwrap()), &recorded[part]["recordedSHA256"]);
            flip(path);
            let (now, actual) =
                (&sandbox.status()["verification"], base::Digest::of(fs::read(path).unwrap()).hex());
            let divergence =
                json!([{ "artifact": part, "field": "sha256", "expected": expected, "actual": actual }]);
            assert_eq!((&now["ok"], &now["divergence"]), (&json!(false), &divergence));
            sandbox.cli("start w").failed(1, &[&actual, expected.as_str().unwrap()]);
            flip(path);
        }
        assert_eq!(sandbox.cli("start w").json(0)["verification"], recorded);
        sandbox.cli("exec w /bin/true").ok();
        sandbox.cli("delete w").json(0);
    }
}

#[test]
fn a_kernel_that_was_installed_is_no_divergence_and_is_recorded() {
    let sandbox = private();
    sandbox.cli("create w --profile tiny --image oci:image").json(0);
    flip(&sandbox.path("vmlinux"));
    let installed = sandbox.cli("kernel install --from vmlinux").json(0)["kernel"]["sha256"].clone();
    assert_eq!(sandbox.status()["verification"]["ok"], true);
    assert_eq!(sandbox.cli("start w").json(0)["verification"]["kernel"]["recordedSHA256"], installed);
    assert!(
        sandbox.history("w", "/detail")[1]
            .starts_with(&format!("its kernel is now {}", installed.as_str().unwrap()))
    );
}
