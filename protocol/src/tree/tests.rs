use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use super::*;
use crate::frame::{self, Receiver, Stream};

fn entry(name: &str) -> Entry {
    Entry { name: name.into(), mode: 0o6755, modified: (1, u32::MAX) }
}

/// Passes `items` to the receiver, with four bytes of data for each file.
fn receive_items(items: Vec<Item>, target: &Path, rules: Rules) -> Result<Totals, Fault> {
    let mut wire = Vec::new();
    for item in items {
        frame::send(&mut wire, &item).unwrap();
        if matches!(item, Item::File(_)) {
            frame::send_data(&mut wire, Stream::Stdout, b"evil").unwrap();
            frame::send(&mut wire, &Item::End).unwrap();
        }
    }
    receive(&mut Receiver::new(&wire[..]), target, None, rules)
}

#[test]
fn a_hostile_sender_cannot_write_outside_the_target() {
    let root = tempfile::tempdir().unwrap();
    let outside = root.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("file"), "mine").unwrap();
    let link = |to: &Path| Item::Symlink(entry("link"), to.to_str().unwrap().into());
    let attempts = [
        (false, vec![Item::File(entry("../outside/file"))]),
        (false, vec![Item::File(entry(outside.join("file").to_str().unwrap()))]),
        (false, vec![Item::Folder(entry("..")), Item::File(entry("file")), Item::End]),
        (false, vec![Item::File(entry("a\0b"))]),
        (false, vec![link(&outside), Item::Folder(entry("link")), Item::File(entry("file")), Item::End]),
        (false, vec![link(&outside), Item::File(entry("link/file"))]),
        (true, vec![link(&outside.join("file")), Item::File(entry("link"))]),
        (true, vec![link(&outside.join("new")), Item::File(entry("link"))]),
        (true, vec![Item::End, Item::End, Item::File(entry("file"))]),
    ];
    for (number, (succeeds, inside)) in attempts.into_iter().enumerate() {
        let items =
            [Item::Folder(entry("../outside"))].into_iter().chain(inside).chain([Item::End]).collect();
        assert_eq!(
            receive_items(items, &root.path().join(number.to_string()), Rules::on_host(1 << 20)).is_ok(),
            succeeds,
            "{number}"
        );
        assert_eq!(fs::read_dir(&root).unwrap().count(), number + 2);
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
        assert_eq!(fs::read_to_string(outside.join("file")).unwrap(), "mine");
    }
}

#[test]
fn a_hostile_sender_is_bounded_and_makes_nothing_setuid() {
    let root = tempfile::tempdir().unwrap();
    let file = root.path().join("file");
    fs::write(&file, "old").unwrap();
    assert!(matches!(
        receive_items(vec![Item::File(entry(""))], &file, Rules::on_host(4099)),
        Err(Fault::Link(_))
    ));
    assert_eq!((fs::read_to_string(&file).unwrap(), fs::read_dir(&root).unwrap().count()), ("old".into(), 1));
    receive_items(vec![Item::File(entry(""))], &file, Rules::on_host(4100)).unwrap();
    assert_eq!(file.metadata().unwrap().mode(), 0o100_755);

    let link = vec![Item::Symlink(entry(""), "/etc/passwd".into())];
    assert!(
        receive_items(link, &file, Rules::on_host(1 << 20).following(true)).is_err() && !file.is_symlink()
    );

    let deep = (0..=MAX_DEPTH).map(|_| Item::Folder(entry("d"))).collect();
    let Err(Fault::Link(error)) = receive_items(deep, &root.path().join("deep"), Rules::on_host(1 << 30))
    else {
        panic!()
    };
    assert!(error.to_string().contains("256 folders deep"), "{error}");
}

#[test]
fn a_copy_lands_where_cp_would_put_it() {
    let root = tempfile::tempdir().unwrap();
    let at = |path: &str| root.path().join(path);
    fs::create_dir_all(at("source/inner")).unwrap();
    fs::create_dir(at("existing")).unwrap();
    fs::write(at("source/file"), "text").unwrap();
    symlink("file", at("source/link")).unwrap();
    for (source, name, target, expected) in [
        ("source/file", Some("file"), "existing", "existing/file"),
        ("source/file", Some("file"), "a/b/renamed", "a/b/renamed"),
        ("source/file", Some("file"), "new/", "new/file"),
        ("source", Some("source"), "existing", "existing/source/link"),
        ("source", Some("source"), "copy/", "copy/link"),
        ("source/.", None, "existing", "existing/link"),
    ] {
        let mut wire = Vec::new();
        let sent = send(Source { path: &at(source), follow: false, mode: None }, &mut wire).unwrap();
        let (frames, rules) = (&mut Receiver::new(&wire[..]), Rules::on_host(1 << 20));
        assert_eq!(receive(frames, &at(target), name.map(AsRef::as_ref), rules).unwrap(), sent);
        assert_eq!(fs::read_to_string(at(expected)).unwrap(), "text", "{source} to {target}");
    }
}

#[test]
fn links_can_be_left_out() {
    let (root, rules) = (tempfile::tempdir().unwrap(), Rules::on_host(1 << 20).skipping_links(true));
    let link = || Item::Symlink(entry("link"), "beside".into());
    for items in [vec![link()], vec![Item::Folder(entry("")), link(), Item::End]] {
        assert_eq!(receive_items(items, root.path(), rules).unwrap().skipped, 1);
    }
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
}
