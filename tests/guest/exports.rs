//! A workspace goes to another state directory in one file, which is as little trusted as an image.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use base::Digest;
use microagent_tests::Sandbox;
use serde_json::{Value, json};

use crate::folders::{diff, with_project};
use crate::suspension::{count, start_counter};

const MAGIC: &[u8] = b"microagent export\n";

fn decompressed(export: &[u8]) -> Vec<u8> {
    zstd::decode_all(&export[MAGIC.len()..export.len() - 64]).unwrap()
}

/// The export with its settings, which are its last file, changed, and a hash that fits.
fn forged(export: &[u8], change: impl FnOnce(&mut Value)) -> Vec<u8> {
    forged_from(decompressed(export), change)
}

fn forged_from(mut stream: Vec<u8>, change: impl FnOnce(&mut Value)) -> Vec<u8> {
    let end = stream.len() - 8;
    let number = |at: usize| u64::from_le_bytes(stream[at..at + 8].try_into().unwrap());
    let start =
        (24..end).rev().find(|at| number(at - 16) == (end - at) as u64 && number(at - 8) == 0).unwrap();
    let mut contents = serde_json::from_slice(&stream[start..end]).unwrap();
    change(&mut contents);

    let (text, space) = (contents.to_string(), number(8) + (1 << 20));
    stream.truncate(start - 24);
    stream[8..16].copy_from_slice(&space.to_le_bytes());
    stream.extend([text.len() as u64, text.len() as u64, 0].map(u64::to_le_bytes).as_flattened());
    stream.extend([text.as_bytes(), &[0; 8]].concat());
    let bytes = [MAGIC, &zstd::encode_all(&stream[..], 1).unwrap()].concat();
    [&bytes, Digest::of(&bytes).hex().as_bytes()].concat()
}

#[test]
fn a_workspace_goes_on_in_another_state_directory_from_whatever_state_it_was_in() {
    let (sandbox, there) =
        (with_project("echo old > file", "--size-mib 16 -e A=b -l team=blue"), Sandbox::with_only_a_kernel());
    let has_memory = Sandbox::saves_memory();
    start_counter(&sandbox);
    sandbox.ask("w", "echo new > file; echo early > /note");
    sandbox.cli("snapshot create w --tag early").json(0);
    sandbox.ask("w", "echo late > /note");
    assert_eq!(count(&sandbox, "w"), 2);

    let carry = |source: &str, flags: &str| {
        let file = there.path("file.export");
        let memory = sandbox.cli(&format!("export {source} -o {}", file.display())).json(0)["memory"].clone();
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        let imported = there.cli(&format!("import file.export {flags}")).json(0);
        assert_eq!((&imported["memory"], &imported["labels"]["team"]), (&memory, &json!("blue")));
        assert_eq!(imported["state"], if memory == true { "suspended" } else { "prepared" });
        there.cli(&format!("start {}", imported["name"].as_str().unwrap())).json(0);
        memory == true
    };
    let check = |name: &str, note: &str, counted: Option<usize>| {
        assert_eq!(there.ask(name, "echo $A $(hostname) $(cat /note file)"), format!("b {name} {note} new"));
        assert_eq!(counted.map(|_| count(&there, name)), counted);
        there.cli(&format!("delete --force {name}")).json(0);
    };

    assert_eq!(carry("w", &format!("--allow-path {}", sandbox.path("p").display())), has_memory);
    there.cli("import file.export").failed(1, &["conflict", "already a workspace named w"]);
    assert_eq!(diff(&there, "w"), ["modified file"]);
    there.cli("gc").json(0);
    check("w", "late", has_memory.then_some(3));

    assert_eq!(carry("w:early", "--name copy"), has_memory);
    there.cli("sync copy").failed(1, &["folder"]);
    assert_eq!(there.cli("run --from-snapshot copy:early -- cat /note").ok(), "early\n");
    check("copy", "early", has_memory.then_some(2));

    if has_memory {
        sandbox.cli("suspend w").json(0);
        assert!(carry("w", ""));
        assert_eq!(sandbox.status()["state"], "suspended");
        check("w", "late", Some(3));
        assert_eq!(count(&sandbox, "w"), 3);
    }
    sandbox.cli("halt w").json(0);
    assert!(!carry("w", ""));
    check("w", "late", None);
}

#[test]
fn an_export_has_no_secret_and_an_import_names_nothing_of_the_host_unless_it_is_allowed() {
    let (sandbox, there) = (Sandbox::ready(), Sandbox::with_only_a_kernel());
    sandbox.write("kept", "the-intercepted-value");
    sandbox.write("given", "the-delivered-value");
    let flags = "--size-mib 16 --secret KEY=file:kept --secret-host KEY=api.example --secret GIVEN=file:given --secret-deliver GIVEN \
                 -p 0:80 --egress-allow 10.1.2.3:443 --egress-deny bad.example --dns 10.0.0.53 --vsock 5000=127.0.0.1:9";
    sandbox.create("w", flags);
    sandbox.cli("start w").json(0);
    assert_eq!(sandbox.cli("export w -o file").json(0)["memory"], false);
    let export = fs::read(sandbox.path("file")).unwrap();
    let authority: Value = serde_json::from_str(&sandbox.read("state/workspaces/w/authority.json")).unwrap();
    let stream = decompressed(&export);
    for secret in [
        "the-intercepted-value",
        "the-delivered-value",
        authority["key"].as_str().unwrap().lines().nth(1).unwrap(),
    ] {
        assert!(memchr::memmem::find(&stream, secret.as_bytes()).is_none(), "{secret}");
    }

    let (ran, traced) = (there.path("ran"), there.path("traced"));
    let hostile = forged(&export, |contents| {
        let definition = &mut contents["definition"];
        definition["connectivity"]["secrets"][1]["source"] =
            json!({ "helper": { "command": format!("touch {}", ran.display()), "folder": "/" } });
        definition["trace_devices"] = json!(traced);
        definition["kernel"] = json!("/etc/passwd");
        definition["devices"] = json!(["any"]);
        definition["base"]["image"]["disk"] = json!("../../../../../etc/passwd");
    });
    there.write("file", &hostile);
    let imported = there.cli("import file");
    let status = imported.json(0);
    assert_eq!(status["dropped"].as_array().unwrap().len(), 9, "{}", status["dropped"]);
    assert!(imported.stderr.contains("has lost the secret KEY, which --allow-secret would keep"));
    let network = &status["network"];
    let kept = json!([
        status["secrets"],
        network["allow"],
        network["portForwards"],
        network["vsockListeners"],
        network["deny"]
    ]);
    assert_eq!(kept, json!([[], [], [], [], ["bad.example"]]));
    there.cli("start w").json(0);
    assert_eq!(there.ask("w", "echo $KEY$SSL_CERT_FILE; ls /run/secrets 2> /dev/null || true"), "");
    assert!(!ran.exists() && !traced.exists());

    let allowed = format!(
        "--allow-secret KEY=file:{} --secret-host KEY=api.example --allow-publish 127.0.0.1 --egress-allow 10.1.2.3:443",
        sandbox.path("kept").display()
    );
    let status = there.cli(&format!("import file --name allowed {allowed}")).json(0);
    let kept = json!([
        status["secrets"][0]["name"],
        status["network"]["allow"],
        status["network"]["portForwards"][0]["guestPort"]
    ]);
    assert_eq!(
        (kept, status["dropped"].as_array().unwrap().len()),
        (json!(["KEY", ["10.1.2.3:443"], 80]), 6)
    );
    let unpinned = forged(&export, |contents| {
        contents["definition"]["connectivity"]["secrets"][0]["placeholder"] = Value::Null
    });
    there.write("file", unpinned);
    assert_eq!(there.cli(&format!("import file --name unpinned {allowed}")).json(0)["secrets"], json!([]));
    there.write("file", &export);
    assert_eq!(there.cli("import file --name trusted --trust").json(0)["dropped"], json!([]));
    there.cli("start trusted").json(0);
    assert_eq!(there.ask("trusted", "cat /run/secrets/GIVEN"), "the-delivered-value");
}

#[test]
fn a_cut_altered_or_forged_export_is_refused_and_leaves_nothing() {
    let (sandbox, there) = (Sandbox::ready(), Sandbox::with_only_a_kernel());
    sandbox.write("p/file", "old\n");
    sandbox.create("w", "--size-mib 16 -v p:/p");
    sandbox.cli("export w -o file").json(0);
    let export = fs::read(sandbox.path("file")).unwrap();
    let refused = |bytes: &[u8], why: &str| {
        there.write("file", bytes);
        there.cli("import file").failed(1, &[why]);
        assert_eq!(
            ["workspaces", "runs", "images/blobs", "images/disks"].map(|folder| there.files(folder).len()),
            [0; 4],
            "{why}"
        );
    };

    refused(b"", "is not an exported workspace");
    refused(&export[..export.len() / 2], "cut short");
    let mut altered = export.clone();
    altered[export.len() / 2] ^= 1;
    refused(&altered, "altered");

    let disk = json!({ "name": "x", "kind": "disk", "source": "/etc/passwd", "mountpoint": "/x", "read_only": false, "exclude": [] });
    for (pointer, value, why) in [
        ("/format", json!(2), "format 2"),
        ("/name", json!("../out"), "a name in it"),
        ("/tag", json!("../out"), "a name in it"),
        ("/definition/artifacts", json!({ "../out": "/etc/passwd" }), "a name in it"),
        ("/definition/base", json!({ "file": "/etc/passwd" }), "it has no image"),
        ("/definition/resources/cpuCount", json!(100_000), "--cpus"),
        ("/definition/ttl", json!({ "secs": u64::MAX, "nanos": 0 }), "over a century"),
        ("/definition/volumes/0/source", json!("."), "not an absolute path"),
        ("/definition/volumes/0", disk.clone(), "not those of its volumes"),
        ("/disks/1/base", json!(9999), "a file is missing"),
        ("/disks/1/layers/0/1", json!(u64::MAX), "layer is damaged"),
        ("/image_disk", json!(1), "not the one that its settings name"),
        ("/blobs", json!([]), "is missing"),
    ] {
        refused(&forged(&export, |contents| *contents.pointer_mut(pointer).unwrap() = value), why);
    }
    let with_disk =
        forged(&export, |contents| contents["definition"]["volumes"].as_array_mut().unwrap().push(disk));
    refused(&with_disk, "--allow-path");
    there.write("file", forged(&export, |_| ()));
    there.cli("import file").json(0);
}

/// As when the exporter is a release that converts images differently.
#[test]
fn an_images_filesystem_that_differs_from_ours_serves_only_the_imported_workspace() {
    let (sandbox, there) = (Sandbox::ready(), Sandbox::with_only_a_kernel());
    let path = |status: Value| status["verification"]["rootfs"]["path"].as_str().unwrap().to_owned();
    let mut disk = fs::read(path(sandbox.create("w", "--size-mib 16"))).unwrap();
    sandbox.cli("export w -o file").json(0);

    // The disk is the first file, and ext4 does not use its first byte.
    let mut stream = decompressed(&fs::read(sandbox.path("file")).unwrap());
    assert_eq!(stream[32..40], [0; 8]);
    (disk[0], stream[40]) = (1, 1);
    there.write(
        "file",
        forged_from(stream, |contents| contents["definition"]["base_sha256"] = json!(Digest::of(&disk))),
    );
    let kept = path(there.cli("import file").json(0));
    there.cli("gc").json(0);
    there.cli("start w").json(0);
    assert!(fs::read(&kept).unwrap() == disk);
    assert_ne!(there.cli("images list").json(0)["images"][0]["output_path"], kept);

    there.cli("delete w").json(0);
    there.cli("gc").json(0);
    assert_eq!(there.files("images/disks").len(), 0);
}
