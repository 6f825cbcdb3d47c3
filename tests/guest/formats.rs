//! What a release stored opens in every later one. A fixture is never changed: a new format adds its own.

use microagent_tests::Sandbox;
use serde_json::json;

/// A state directory with a small image, and a workspace made from it. That had a bundle, an
/// output, a health check and a command that was not found. A file of the image was then replaced.
const FORMAT_1: &[u8] = include_bytes!("../formats/1.tar.gz");

/// The same workspace later on. It wrote `/note`, was saved as `a`, wrote that again, was saved as `b`,
/// and was quarantined.
const SNAPSHOTS_1: &[u8] = include_bytes!("../formats/1-snapshots.tar.gz");

/// Another workspace of that image, with a copy of a folder that is gone. Its `a` was synced, and then both
/// `a` and `b` were edited, and an excluded file was made.
const FOLDERS_1: &[u8] = include_bytes!("../formats/1-folders.tar.gz");

/// Files to lay over that workspace. It was given two ports, and then `b` was synced, while `a` was in conflict.
const PORTS_AND_MERGES_1: &[u8] = include_bytes!("../formats/1-ports-and-merges.tar.gz");

/// An export of its snapshot `a`, which was taken then.
const EXPORT_1: &[u8] = include_bytes!("../formats/1.export");

fn unpack(archives: &[&[u8]]) -> Sandbox {
    let sandbox = Sandbox::with_only_a_kernel();
    for archive in archives {
        let _ = std::fs::remove_dir_all(sandbox.state().join("workspaces"));
        tar::Archive::new(flate2::read::GzDecoder::new(*archive)).unpack(sandbox.state()).unwrap();
    }
    sandbox
}

#[test]
fn snapshots_layers_and_a_quarantine_of_format_1_open_whole() {
    let sandbox = unpack(&[FORMAT_1, SNAPSHOTS_1]);
    assert_eq!(sandbox.status()["event"]["detail"], "it was quarantined: suspect");
    sandbox.cli("cp w:/note now").json(0);
    sandbox.cli("quarantine w --release").json(0);
    assert_eq!(sandbox.cli("snapshot list w").json(0)["snapshots"][1]["tag"], "b");
    sandbox.cli("create c --from-snapshot w:a").json(0);
    sandbox.cli("cp c:/note then").json(0);
    assert_eq!([sandbox.read("then"), sandbox.read("now")], ["before\n", "after\n"]);
}

#[test]
fn a_workspace_of_format_1_opens_whole() {
    let sandbox = unpack(&[FORMAT_1]);
    let status = sandbox.status();
    let fields = [
        "/state",
        "/labels/team",
        "/restartPolicy",
        "/result/exitCode",
        "/verification/ok",
        "/event/identity/role",
        "/network/mode",
    ];
    assert_eq!(
        json!(fields.map(|field| status.pointer(field))),
        json!(["failed", "blue", "on-failure", 127, true, "keeper", "isolated"])
    );
    assert_eq!(sandbox.history("w", "/state"), ["prepared", "starting", "running", "stopping", "failed"]);
    assert_eq!(sandbox.cli("images list").json(0)["images"][0]["image_ref"], "local/fixture:latest");
    sandbox.cli("gc").json(0);

    sandbox.write("sh", microagent_tests::image::busybox());
    std::fs::set_permissions(sandbox.path("sh"), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    sandbox.cli("cp sh w:/bin/sh").json(0);
    sandbox.cli("start w").json(0);
    assert_eq!(sandbox.cli("wait w").json(0)["result"]["stdout"], "image\nchanged\nbundle\nvalue\n");
    assert!(sandbox.history("w", "/detail").iter().any(|detail| detail.starts_with("its init is now")));
}

#[test]
fn a_copied_folder_and_a_security_profile_of_format_1_open_whole() {
    let sandbox = unpack(&[FORMAT_1, FOLDERS_1]);
    let security = json!({ "profile": "moderate", "readOnly": true, "capabilities": ["CHOWN", "SETGID", "SETUID"], "noNewPrivileges": true });
    assert_eq!(sandbox.status()["security"], security);
    let diff = sandbox.cli("diff w --patch --json").json(0);
    let lines = diff["patch"]
        .as_str()
        .unwrap()
        .lines()
        .filter(|line| line.starts_with(['-', '+']) && !line.contains('/'));
    assert_eq!(Vec::from_iter(lines), ["-synced", "+edited", "-copied", "+edited"]);
    assert_eq!(diff["folders"][0]["skipped"], json!([{ "path": "c.key", "reason": "excluded" }]));
}

#[test]
fn ports_a_baselines_log_and_an_export_of_format_1_open_whole() {
    let (stored, imported) = (unpack(&[FORMAT_1, FOLDERS_1]), Sandbox::with_only_a_kernel());
    tar::Archive::new(flate2::read::GzDecoder::new(PORTS_AND_MERGES_1)).unpack(stored.state()).unwrap();
    imported.write("file", EXPORT_1);
    assert_eq!(imported.cli("import file --trust").json(0)["tag"], "a");
    for sandbox in [stored, imported] {
        let ports = &sandbox.cli("port list w").json(0)["published"];
        assert_eq!(
            json!([ports[0]["hostPort"], ports[0]["guestPort"], ports[1]["hostPort"]]),
            json!([0, 80, 8443])
        );
        assert_eq!(crate::folders::diff(&sandbox, "w"), ["modified! a"]);
    }
}
