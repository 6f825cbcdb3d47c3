//! A snapshot brings a workspace back as it was, or is refused whole.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::time::Duration;

#[cfg(target_os = "linux")]
use microagent_tests::lab::in_lab;
use microagent_tests::{Sandbox, scaled};
#[cfg(target_os = "linux")]
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};
use rustix::process::{Signal, kill_process};
use serde_json::json;

const SHOW: &str = "cat /disk /dev/shm/memory 2> /dev/null; hostname";

fn as_saved(name: &str) -> String {
    format!("one\n{}{name}", if Sandbox::saves_memory() { "kept\n" } else { "" })
}

/// Other tools have restored old clocks, so that every certificate was not yet valid.
#[test]
fn a_snapshot_is_gone_back_to_run_from_and_outlived() {
    let sandbox = Sandbox::with_workspace("-e OLD=old -p 127.0.0.1:47311:80");
    sandbox.ask("w", "echo one > /disk; echo kept > /dev/shm/memory; date -s @1000000000 > /dev/null");
    assert_eq!(sandbox.cli("snapshot create w --tag a").json(0)["memory"], Sandbox::saves_memory());
    sandbox.cli("snapshot create w --tag a").failed(1, &["conflict", "already has a snapshot"]);
    sandbox.ask("w", "echo two > /disk");

    let ran = sandbox
        .cli(&format!("run --from-snapshot w:a --name r -e NEW=new -- sh -c '{SHOW}; echo $OLD $NEW'"));
    assert_eq!(ran.ok(), as_saved("r") + "\nold new\n");
    assert_eq!(sandbox.cli("create c --from-snapshot w:a").json(0)["network"]["portForwards"], json!([]));
    sandbox.cli("start w --from-snapshot a").failed(1, &["conflict", "running"]);
    sandbox.cli("halt w").json(0);
    assert_eq!(sandbox.cli("snapshot create w --tag b").json(0)["memory"], false);

    sandbox.cli("start w --from-snapshot a").json(0);
    assert_eq!(sandbox.ask("w", SHOW), as_saved("w"));
    sandbox.assert_on_time("w");
    sandbox.cli("kill w").json(0);
    sandbox.cli("start w --from-snapshot b --size-mib 600").json(0);
    assert_eq!(sandbox.ask("w", "cat /disk; df -m / | awk 'END { print ($2 > 520) }'"), "two\n1");
    assert_eq!(sandbox.cli("snapshot delete w --tag a").json(0)["deleted"], true);
    assert_eq!(sandbox.cli("snapshot list w").json(0)["snapshots"][0]["tag"], "b");
    sandbox.cli("delete w").json(0);

    sandbox.cli("cp c:/disk seen").json(0);
    sandbox.cli("start c").json(0);
    assert_eq!((sandbox.read("seen"), sandbox.ask("c", SHOW)), ("one\n".into(), as_saved("c")));
}

#[test]
fn one_that_is_altered_or_foreign_starts_no_guest_and_its_disks_still_open() {
    // A snapshot's lowest layer of memory is a hard link into the warm cache, and this damages it.
    let sandbox = Sandbox::with_own_warm_cache();
    sandbox.create("w", "");
    sandbox.cli("start w").json(0);
    sandbox.ask("w", "echo one > /disk");
    sandbox.cli("snapshot create w --tag a").json(0);
    sandbox.cli("kill w").json(0);
    let (folder, refused) = (sandbox.state().join("workspaces/w/snapshots/a"), |name: &str, words: &str| {
        sandbox.cli(&format!("start {name} --from-snapshot a")).failed(1, &[words]);
        assert_ne!(sandbox.history(name, "/state").last().unwrap(), "failed");
    });
    sandbox.create("other", "-e A=b");
    let snapshots = sandbox.state().join("workspaces/other/snapshots");
    symlink(folder.parent().unwrap(), snapshots).unwrap();
    refused("other", "is another workspace's");

    let files: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    let saved = files
        .iter()
        .filter(|path| ["machine", "memory"].contains(&path.file_stem().unwrap().to_str().unwrap()));
    assert_eq!(saved.clone().count() >= 3, Sandbox::saves_memory());
    for path in saved {
        let file = File::options().read(true).write(true).open(path).unwrap();
        let (was, mut last) = (file.metadata().unwrap(), [0; 40]);
        file.read_exact_at(&mut last, was.len() - 40).unwrap();
        let damages: [&dyn Fn() -> std::io::Result<()>; 3] =
            [&|| file.set_len(was.len() - 40), &|| file.write_all_at(b"\0", was.len() - 40), &|| {
                file.write_all_at(b"\0", was.len() - 1).and_then(|()| file.set_modified(was.modified()?))
            }];
        for damage in damages {
            damage().unwrap();
            refused("w", "--cold");
            file.write_all_at(&last, was.len() - 40)
                .and_then(|()| file.set_modified(was.modified()?))
                .unwrap();
        }
    }
    let _ = fs::remove_file(folder.join("machine.json"));
    sandbox.cli("start w --from-snapshot a --cold").json(0);
    assert_eq!(sandbox.ask("w", "cat /disk"), "one");
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_leaves_the_source_running_and_no_half_snapshot() {
    in_lab(|lab| {
        let (sandbox, small) = (&lab.sandbox, lab.sandbox.path("small"));
        fs::create_dir(&small).unwrap();
        mount("none", &small, "tmpfs", MountFlags::empty(), c"size=400m").unwrap();
        ["kernels", "images"]
            .iter()
            .for_each(|name| symlink(sandbox.state().join(name), small.join(name)).unwrap());
        let cli = |line: &str| sandbox.cli(&format!("--state-dir small {line}"));
        cli("create w --image local/busybox --profile tiny").json(0);
        cli("start w").json(0);
        cli("exec w -- sh -c 'echo one > /disk; sync'").ok();
        // First there is no room for a layer, and then none for memory.
        for spare in [0, 2 << 20].into_iter().take(if Sandbox::saves_memory() { 2 } else { 1 }) {
            let space = rustix::fs::statvfs(&small).unwrap();
            let size = format!("size={}", (space.f_blocks - space.f_bfree) * space.f_frsize + spare);
            mount_remount(&small, MountFlags::empty(), &*size).unwrap();
            cli("snapshot create w --tag a").failed(75, &["No space"]);
            mount_remount(&small, MountFlags::empty(), "size=400m").unwrap();
            assert_eq!(cli("snapshot list w").json(0)["snapshots"], json!([]));
            assert_eq!(cli("exec w -- sh -c 'date > /other; sync; cat /disk'").ok(), "one\n");
        }
        assert_eq!(fs::read_dir(small.join("runs")).unwrap().count(), 0);
        cli("delete --force w").json(0);
        unmount(&small, UnmountFlags::DETACH).unwrap();
    });
}

#[test]
fn a_kill_during_a_snapshot_loses_nothing_and_leaves_it_whole_or_absent() {
    let sandbox = Sandbox::with_workspace("");
    let started = std::time::Instant::now();
    sandbox.cli("snapshot create w --tag first").json(0);
    let (usual, rounds) = (started.elapsed(), scaled(2, 40) as u32);
    for round in 0..rounds {
        sandbox.ask("w", &format!("echo {round} > /disk; sync"));
        let (supervisor, saving) =
            (sandbox.process("__supervisor"), sandbox.launch("snapshot create w --tag a"));
        std::thread::sleep(Duration::from_millis(5) + usual * (round + 1) / (rounds + 1));
        if round % 2 == 0 {
            saving.signal(Signal::KILL);
            saving.finish();
        } else {
            kill_process(supervisor, Signal::KILL).unwrap();
            saving.finish();
            sandbox.cli("kill w").json(0);
            sandbox.cli("start w").json(0);
        }
        assert_eq!(sandbox.ask("w", "cat /disk"), round.to_string());
        if sandbox.state().join("workspaces/w/snapshots/a").exists() {
            assert_eq!(sandbox.cli("run --from-snapshot w:a -- cat /disk").ok(), format!("{round}\n"));
            sandbox.cli("snapshot delete w --tag a").json(0);
        }
    }
}

#[test]
fn the_space_of_deleted_snapshots_comes_back() {
    let sandbox = Sandbox::with_workspace("");
    for _ in 0..6 {
        sandbox.ask("w", "yes $RANDOM | head -c 20000000 > /file; md5sum /file > /sum; sync");
        sandbox.cli("snapshot create w --tag t").json(0);
        sandbox.cli("snapshot delete w --tag t").json(0);
    }
    sandbox.cli("snapshot create w --tag kept").json(0);
    sandbox.ask("w", "echo later > /file; sync");
    sandbox.cli("halt w").json(0);
    sandbox.cli("gc").json(0);
    let kib: u32 = sandbox
        .on_host("cd state/workspaces/w; du -kc *.ext4 *.qcow2 | tail -n 1 | cut -f 1")
        .parse()
        .unwrap();
    assert!((19_000..45_000).contains(&kib), "{kib} KiB");

    sandbox.cli("start w --from-snapshot kept --cold").json(0);
    sandbox.ask("w", "md5sum -c /sum");
}
