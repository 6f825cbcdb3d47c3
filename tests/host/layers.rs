//! What a stack of layers comes to, with umoci as the judge.

use std::cell::Cell;
use std::fs;
use std::process::Command;

use microagent_tests::image::{Image, Layer, gzip};
use microagent_tests::packages::output_of;
use microagent_tests::reference::{assert_same_tree, disks_tree, umocis_tree};
use microagent_tests::{Finished, Sandbox, scaled};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::json;
use tar::EntryType::{self, Block, Char, Directory, Fifo, Regular};

fn build(sandbox: &Sandbox) -> Finished {
    sandbox.microagent(&["rootfs", "build", "--allow-mutable", "--image", "oci:image", "--out", "disk"])
}

/// Our tree, which must be umoci's too.
#[track_caller]
fn agreed_tree(image: Image) -> String {
    let sandbox = Sandbox::empty();
    image.write_layout(&sandbox.path("image"));
    build(&sandbox).ok();
    let ours = disks_tree(&sandbox.path("disk")).unwrap();
    assert_same_tree(&ours, &umocis_tree(&sandbox.path("image")).unwrap());
    ours
}

fn stack<const N: usize>(layers: [Layer; N]) -> Image {
    Image::new(layers, json!({}))
}

fn files(paths: &[&str]) -> Layer {
    paths.iter().fold(Layer::default(), |layer, path| layer.file(path, 0o644, path))
}

#[test]
fn whiteouts_remove_only_what_lower_layers_made() {
    let lower = files(&["gone", "tree/deep/old", "opaque/old", "opaque/sub/old", "again/old", "kept"]);
    let upper = files(&[
        ".wh.gone",
        ".wh.tree",
        "opaque/sub/new",
        "opaque/.wh..wh..opq",
        ".wh.again",
        "again/new",
        "own",
        ".wh.own",
        ".wh.never",
    ]);
    let tree = agreed_tree(stack([lower, upper]));
    let names: Vec<_> = tree.lines().filter_map(|line| Some(line.split_once(" f ")?.0)).collect();
    assert_eq!(names, ["./again/new", "./kept", "./opaque/sub/new", "./own"]);
}

#[test]
fn hard_links_and_changes_of_type() {
    let lower =
        files(&["a", "b", "to-folder", "to-link/x", "lower"]).hard_link("a2", "a").symlink("lib", "usr/lib");
    let upper = files(&["a", "c"])
        .hard_link("b", "c")
        .hard_link("upper", "lower")
        .folder("to-folder", 0)
        .symlink("to-link", "a");
    let tree = agreed_tree(stack([lower, upper.folder("lib", 0)]));
    assert!(tree.contains("./b 1 bytes, 2 links") && tree.contains("./a2 1 bytes, 1 links"));
}

#[test]
fn symlinked_parents_resolve_inside_the_image() {
    let lower = files(&["usr/lib/old"])
        .symlink("lib", "usr/lib")
        .symlink("abs", "/usr")
        .symlink("usr/up", "../../../..")
        .symlink("ahead", "not/yet");
    let upper = files(&["lib/x.so", "lib/.wh.old", "abs/y", "usr/up/etc/passwd", "ahead/z"])
        .hard_link("abs/linked", "lib/x.so");
    let tree = agreed_tree(stack([lower, upper]));
    assert!(
        ["./usr/lib/x.so f", "./usr/y f", "./etc/passwd f", "./not/yet/z f"]
            .iter()
            .all(|fact| tree.contains(fact))
    );
}

#[test]
fn owners_modes_attributes_devices_and_names() {
    // These two capabilities make a byte that is also a newline.
    let capability = [&[1, 0, 0, 2, 0x0a, 0x20][..], &[0; 14]].concat();
    let acl_entries = [(1u16, 7u16, !0u32), (2, 5, 1001), (4, 5, !0), (0x10, 5, !0), (0x20, 5, !0)];
    let pack = |(tag, bits, id): (u16, u16, u32)| {
        [&tag.to_le_bytes()[..], &bits.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    let acl = [2u32.to_le_bytes().to_vec(), acl_entries.map(pack).concat()].concat();
    let records: [(&str, &[u8]); 3] = [
        ("SCHILY.xattr.security.capability", &capability),
        ("SCHILY.xattr.user.big", &[b'x'; 2000]),
        ("mtime", b"1700000000.25"),
    ];
    let layer = files(&[&"n".repeat(255), "Főtanúsítvány 証明.crt"])
        .entry("./", Directory, (0o750, 7), &[])
        .entry("ping", Regular, (0o4755, 0), &records)
        .entry("/shadow", Regular, (0, 3_000_000), &[("mtime", b"-5")])
        .entry("tmp", Directory, (0o1777, 1001), &[("SCHILY.xattr.user.note", b"old")])
        .entry("shared", Directory, (0o755, 0), &[("SCHILY.xattr.system.posix_acl_access", &acl)])
        .entry("dev/char", Char, (0o666, 0), &[])
        .entry("dev/block", Block, (0o660, 6), &[])
        .entry("dev/pipe", Fifo, (0o600, 0), &[])
        .folder("lost+found", 0)
        .symlink("far", &("t/".repeat(400) + "x"));
    let tree = agreed_tree(stack([layer, Layer::default().entry("tmp", Directory, (0o1770, 1002), &[])]));
    assert!(
        ["capability=0x010000020a20", "./shadow f 0 3000000", "posix_acl_access", "./dev/char 1:12c"]
            .iter()
            .all(|fact| tree.contains(fact))
    );
}

#[test]
fn sparse_files_keep_their_contents_and_holes_in_every_format_that_gnu_tar_writes() {
    for format in ["--format=gnu", "--format=pax --sparse-version=0.1", "--format=pax --sparse-version=1.0"] {
        let scratch = tempfile::tempdir().unwrap();
        let script = format!(
            "for at in $(seq 3 700 99999); do echo $at | dd of=holes bs=512 seek=$at status=none; done; truncate -s 60M holes
             truncate -s 1M empty; echo last > after; tar --sparse {format} --create holes empty after"
        );
        let tar = output_of(Command::new("sh").args(["-ec", &script]).current_dir(&scratch)).unwrap();
        let sandbox = Sandbox::empty();
        Image::from_tars(vec![tar], json!({})).write_layout(&sandbox.path("image"));
        assert!(build(&sandbox).json(0)["size_bytes"].as_u64().unwrap() < 30 << 20);
        let tree = disks_tree(&sandbox.path("disk")).unwrap();
        for name in ["holes", "empty", "after"] {
            let hash = base::Digest::of(fs::read(scratch.path().join(name)).unwrap()).hex();
            assert!(tree.contains(&format!("{hash}  ./{name}")), "{format}: {name}");
        }
    }
}

#[test]
fn every_encoding_gives_the_same_tree_and_every_build_the_same_bytes() {
    let wide: Vec<_> = (0..3000).map(|n| format!("wide/file-{n}")).collect();
    let image = || stack([files(&wide.iter().map(String::as_str).collect::<Vec<_>>()), files(&["b"])]);
    let expected = agreed_tree(image());
    type Encode = fn(&[u8]) -> Vec<u8>;
    let encodings: [(&str, Encode); 4] = [
        ("", |tar| tar.to_vec()),
        ("", |tar| tar[..tar.len() - 1024].to_vec()),
        ("+gzip", |tar| [gzip(&tar[..700]), gzip(&tar[700..])].concat()),
        ("+zstd", |tar| zstd::encode_all(tar, 1).unwrap()),
    ];
    for (suffix, encode) in encodings {
        let [first, second] = [(); 2].map(|()| Sandbox::empty());
        for sandbox in [&first, &second] {
            image().write_encoded(&sandbox.path("image"), suffix, encode);
            build(sandbox).ok();
        }
        assert_same_tree(&disks_tree(&first.path("disk")).unwrap(), &expected);
        assert!(fs::read(first.path("disk")).unwrap() == fs::read(second.path("disk")).unwrap());
    }
}

#[test]
fn hostile_layers_each_get_their_own_error_and_change_nothing() {
    let one = |path: &str, kind: EntryType, records: &[(&str, &[u8])]| {
        Layer::default().entry(path, kind, (0o644, 0), records).into_tar()
    };
    let sparse: [(&str, &[u8]); 2] = [("GNU.sparse.map", b"9,0,1,0"), ("GNU.sparse.size", b"9")];
    let deep: Vec<_> = (0..600).map(|n| format!("{n}/{}file", "a/".repeat(500))).collect();
    let repeated: Vec<_> =
        (0..3000).map(|n| n.to_string()).chain(vec![".wh..wh..opq".into(); 3000]).collect();
    let holes = |layer: Layer| {
        layer.entry("a", Regular, (0, 0), &[("GNU.sparse.map", b"0,0"), ("GNU.sparse.size", b"100000000000")])
    };
    for (tar, words) in [
        (one("a/../../etc/passwd", Regular, &[]), "climbs out of the image"),
        (Layer::default().hard_link("a", "../etc/passwd").into_tar(), "climbs out of the image"),
        (Layer::default().hard_link("a", "absent").into_tar(), "hard link to no file"),
        (Layer::default().symlink("a", "a").file("a/x", 0o644, "").into_tar(), "loop of symlinks"),
        (files(&["a", "a/x"]).into_tar(), "is used as a folder"),
        (one(".", Regular, &[]), "replaces the root"),
        (one("bomb", Regular, &[("size", b"999999999999999")]), "expands to more than"),
        (one("a", Regular, &[("comment", &[b'x'; 2 << 20])]), "names and attributes"),
        (vec![0; 80 << 20], "after its last entry"),
        (one("a", EntryType::Symlink, &[("linkpath", &[b'/'; 5000])]), "links to a path of over"),
        (files(&deep.iter().map(String::as_str).collect::<Vec<_>>()).into_tar(), "250000 folders"),
        (holes(holes(Layer::default())).into_tar(), "expands to more than"),
        (files(&repeated.iter().map(String::as_str).collect::<Vec<_>>()).into_tar(), "entries"),
        (one(&"d/".repeat(600), Directory, &[]), "nest more than"),
        (one("a", Regular, &sparse), "impossible map"),
        (one(&"n".repeat(256), Regular, &[]), "ext4 cannot hold"),
        (files(&["a"]).into_tar()[..512].to_vec(), "cut short"),
    ] {
        let sandbox = Sandbox::empty();
        Image::from_tars(vec![tar], json!({})).write_layout(&sandbox.path("image"));
        build(&sandbox).failed(1, &[words]);
        assert!(!sandbox.path("disk").exists() && sandbox.files("").iter().all(|path| path.is_dir()));
    }
}

#[test]
fn a_time_that_ext4_cannot_hold_becomes_the_nearest_that_it_can() {
    let sandbox = Sandbox::empty();
    let layer = Layer::default().entry("late", Regular, (0o644, 0), &[("mtime", b"9223372036854775807")]);
    stack([layer]).write_layout(&sandbox.path("image"));
    build(&sandbox).ok();
    assert!(disks_tree(&sandbox.path("disk")).unwrap().contains("1 links, 15032385535.0"));
}

#[test]
fn random_stacks_agree_with_umoci() {
    // Few names, so that entries collide. Files stay out of the parents, or most stacks would be invalid.
    let path = || {
        (
            vec(prop::sample::select(vec!["a/", "b/"]), 0..3),
            prop::sample::select(vec!["a", "b", "x", "x", "y"]),
        )
    };
    let target = prop::sample::select(vec!["a", "/b", "../a", "../../../b/a", ".", "a/b"]);
    let stacks = vec(vec((0..12u8, path(), target, 0..3u64), 1..7), 1..4);
    let (cases, compared) = (scaled(40, 600), Cell::new(0));
    let config = ProptestConfig {
        cases: cases as u32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 100,
        ..Default::default()
    };
    let outcome = TestRunner::new(config).run(&stacks, |layers| {
        let mut last_file = None::<String>;
        let mut add =
            |layer: Layer, (choice, (parents, name), target, owner): (u8, (Vec<&str>, &str), &str, u64)| {
                let (parent, is_leaf) = (parents.concat(), name >= "x");
                let path = format!("{parent}{name}");
                match (choice, &last_file) {
                    (0 | 1, _) => layer.file(&format!("{parent}.wh.{name}"), 0, ""),
                    (2, _) => layer.file(&format!("{parent}.wh..wh..opq"), 0, ""),
                    (3 | 4, _) => layer.symlink(&path, target),
                    (5 | 6, Some(file)) if is_leaf && *file != path => layer.hard_link(&path, file),
                    (7, _) => layer.folder(&path, owner),
                    _ if is_leaf => {
                        layer.file(last_file.insert(path), 0o640 + owner as u32, format!("{choice} {target}"))
                    }
                    _ => layer.folder(&path, owner),
                }
            };
        let image = Image::new(
            layers.into_iter().map(|entries| entries.into_iter().fold(Layer::default(), &mut add)),
            json!({}),
        );
        let sandbox = Sandbox::empty();
        image.write_layout(&sandbox.path("image"));
        let ours = build(&sandbox);
        // Where umoci gives up we may or may not, but only with an error of our own.
        prop_assert!(ours.code == 0 || ours.stderr.contains("the image is damaged"), "{}", ours.stderr);
        let our_tree = (ours.code == 0).then(|| disks_tree(&sandbox.path("disk")).unwrap());
        if let Ok(umocis) = umocis_tree(&sandbox.path("image")) {
            assert_same_tree(&our_tree.unwrap_or(ours.stderr), &umocis);
            compared.update(|count| count + 1);
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(compared.get() > cases / 2, "umoci refused too many stacks to judge");
}
