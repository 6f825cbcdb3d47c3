//! A warm start is as good as a boot, and its cache can be lost or damaged without harm.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Stdio;

use microagent_tests::{Sandbox, eventually};

fn starts_warm() -> bool {
    Sandbox::saves_memory() && std::env::var_os("MICROAGENT_COLD").is_none()
}

fn memory_files(sandbox: &Sandbox) -> Vec<PathBuf> {
    let is_memory =
        |path: &PathBuf| path.file_stem().unwrap() == "memory" && path.extension().unwrap() != "json";
    sandbox.files("warm").into_iter().filter(is_memory).collect()
}

#[test]
fn a_warm_guest_holds_nothing_of_an_earlier_workspace() {
    let (sandbox, marker) = (Sandbox::with_own_warm_cache(), "marker-8c1f52e07a");
    let facts = "head -c 16 /dev/urandom | md5sum; cat /proc/sys/kernel/random/boot_id";
    let plant = format!("echo $MARK | tee /mark /dev/shm/mark > /dev/kmsg; sync; {facts}");
    let first = sandbox.sh(&["-e", &format!("MARK={marker}"), "--name", marker], &plant);
    eventually("the first guest has gone", || sandbox.processes().is_empty());
    let cached = memory_files(&sandbox);
    assert_eq!(cached.len(), usize::from(starts_warm()));

    sandbox.create("w", "--size-mib 96");
    sandbox.cli("start w").json(0);
    assert_eq!((sandbox.places_with(marker), memory_files(&sandbox)), (Vec::new(), cached));
    assert!(first.ok().lines().zip(sandbox.ask("w", facts).lines()).all(|(one, other)| one != other));
    assert_eq!(sandbox.ask("w", "hostname; cat /sys/block/vd?/size | grep -c 196608"), "w\n1");
    sandbox.assert_on_time("w");
    sandbox.ask("w", &format!("echo {marker} > /dev/shm/mark"));
    assert!(sandbox.places_with(marker).contains(&"memory".into()), "the search cannot see the guest");
}

/// The next run is then its image's first, and saves only a blank guest.
fn forget_earlier_runs(sandbox: &Sandbox) {
    fs::remove_file(sandbox.state().join("warm/wanted")).unwrap();
}

/// The folders of the saved guests that have mounted an image.
fn image_guests(sandbox: &Sandbox) -> Vec<PathBuf> {
    let patches = sandbox.files("warm").into_iter().filter(|path| path.ends_with("disk.patch"));
    patches.map(|path| path.parent().unwrap().into()).collect()
}

#[test]
fn an_images_saved_guest_is_as_good_as_a_boot_and_holds_nothing_of_a_run() {
    let (sandbox, marker) = (Sandbox::with_own_warm_cache().with_own_busybox(), "marker-5d03b7c9e1");
    let view = "cat /etc/hosts /etc/hostname /etc/resolv.conf /proc/mounts; env | sort; id; df /; \
                find / -xdev -exec stat -c '%n %a %u %g' {} + | sort";
    let booted = sandbox.sh(&["--cold", "--hostname", "same"], view);
    assert_eq!(image_guests(&sandbox).len(), 0);

    // The second of these saves the guest, and the third starts from it.
    let plant = "echo $MARK | tee /mark /dev/shm/mark > /dev/kmsg; sync; head -c 16 /dev/urandom | md5sum; \
                 cat /proc/sys/kernel/random/boot_id";
    let mut facts = Vec::new();
    for saved in [0, 1, 1] {
        let run = sandbox.sh(&["-e", &format!("MARK={marker}"), "--name", marker], plant);
        facts.extend(run.ok().lines().map(String::from));
        assert_eq!(image_guests(&sandbox).len(), if starts_warm() { saved } else { 0 });
    }
    assert_eq!(HashSet::<_>::from_iter(&facts).len(), 6, "{facts:?}");
    eventually("the guests have gone", || sandbox.processes().is_empty());

    let mut later = sandbox.script(&["-i", "--debug"], "echo up; read line");
    let mut later = sandbox.start(later.stdin(Stdio::piped()));
    later.expect_line("up");
    assert_eq!(sandbox.places_with(marker), [""; 0]);
    later.go_on();
    assert_eq!(later.finish().stderr.contains("mounting the root"), !starts_warm());
    assert_eq!(sandbox.sh(&["--hostname", "same"], view).ok(), booted.ok());

    for entry in image_guests(&sandbox) {
        assert!(entry.join("working-set").metadata().unwrap().len() > 0);
        fs::write(entry.join("working-set"), [0xff; 999]).unwrap();
        assert_eq!(sandbox.sh(&[], "echo up").ok(), "up\n");
    }
    sandbox.cli("images rm local/busybox").json(0);
    assert_eq!(image_guests(&sandbox).len(), 0);
}

#[test]
fn a_run_from_an_images_saved_guest_keeps_what_it_synced_through_a_power_cut() {
    let sandbox = Sandbox::with_own_warm_cache();
    sandbox.write("p/file", "copied\n");
    let flags = ["--name", "w", "-v", "p:/p", "--secret", "KEY=file:p/../key", "--secret-deliver", "KEY"];
    sandbox.write("key", "secret");
    for _ in 0..2 {
        assert_eq!(sandbox.sh(&flags, "cat /p/file /run/secrets/KEY").ok(), "copied\nsecret");
    }
    assert_eq!(image_guests(&sandbox).len(), usize::from(starts_warm()));
    eventually("the guests have gone", || sandbox.processes().is_empty());

    let mut run = sandbox
        .start(&mut sandbox.script(&flags, "echo a > /kept; echo b > /p/file; sync; echo up; sleep 900"));
    run.expect_line("up");
    sandbox.cut_power("w");
    run.finish();
    sandbox.cli("start w").json(0);
    assert_eq!(sandbox.ask("w", "cat /kept /p/file; dmesg | grep -c 'EXT4-fs error' || true"), "a\nb\n0");
}

#[test]
fn a_damaged_cache_is_replaced_and_a_full_one_is_trimmed() {
    let sandbox = Sandbox::with_own_warm_cache();
    assert_eq!((sandbox.sh(&["--cold"], "echo up").ok(), sandbox.files("warm")), ("up\n", Vec::new()));
    (0..9).for_each(|number| sandbox.write(&format!("state/warm/{number}/stale"), ""));
    sandbox.sh(&[], "true").ok();
    let entries = fs::read_dir(sandbox.state().join("warm")).unwrap();
    let entries = entries.filter(|entry| entry.as_ref().unwrap().path().is_dir()).count();
    assert_eq!(entries, if starts_warm() { 8 } else { 9 });
    let assert_is_replaced = |memory: &PathBuf| {
        forget_earlier_runs(&sandbox);
        let run = sandbox.sh(&[], "echo up");
        assert!(
            run.exited(0) == "up\n" && run.stderr.contains("a saved guest was damaged"),
            "{}",
            run.stderr
        );
        assert!(matches!(&memory_files(&sandbox)[..], [fresh] if fresh != memory));
    };
    for damaged in memory_files(&sandbox) {
        File::options().write(true).open(&damaged).unwrap().write_all_at(&[0xcc; 1 << 20], 0).unwrap();
        assert_is_replaced(&damaged);
    }
    sandbox.sh(&[], "true").ok();
    sandbox.sh(&[], "true").ok();
    assert_eq!(image_guests(&sandbox).len(), usize::from(starts_warm()));
    for entry in image_guests(&sandbox) {
        let memory = memory_files(&sandbox);
        let patch = File::options().write(true).open(entry.join("disk.patch")).unwrap();
        let sealed_at = patch.metadata().unwrap().modified().unwrap();
        patch.write_all_at(b"damage", 100).and_then(|()| patch.set_modified(sealed_at)).unwrap();
        assert_is_replaced(&memory[0]);
    }
}

/// The cache knows its memory by length and time alone, so this damage shows only once the guest runs.
#[test]
fn a_warm_start_that_fails_once_resumed_boots_cold_and_is_replaced() {
    let sandbox = Sandbox::with_own_warm_cache();
    sandbox.create("w", "");
    sandbox.create("first", "");
    sandbox.cli("start first").json(0);
    sandbox.cli("halt first").json(0);
    let cached = memory_files(&sandbox);
    assert_eq!(cached.len(), usize::from(starts_warm()));
    for memory in cached {
        let file = File::options().write(true).open(&memory).unwrap();
        let before = file.metadata().unwrap();
        let all_but_its_name = vec![0; before.len() as usize - memory.file_name().unwrap().len()];
        file.write_all_at(&all_but_its_name, 0).and_then(|()| file.set_modified(before.modified()?)).unwrap();
        let entry = memory.parent().unwrap().display();
        sandbox.on_host(&format!("cp -a '{entry}' damaged"));

        let run = sandbox.sh(&[], "echo up");
        assert_eq!(run.exited(0), "up\n");
        assert!(run.stderr.contains("the warm start failed") && !memory.exists(), "{}", run.stderr);

        sandbox.on_host(&format!("cp -a damaged '{entry}'"));
        let start = sandbox.cli("start w");
        assert_eq!(start.json(0)["state"], "running");
        assert!(start.stderr.contains("booted cold"), "{}", start.stderr);
        assert_eq!(sandbox.history("w", "/state"), ["prepared", "starting", "starting", "running"]);
        assert!(sandbox.history("w", "/detail")[2].contains("its warm start failed"));

        forget_earlier_runs(&sandbox);
        assert_eq!(sandbox.sh(&[], "echo up").ok(), "up\n");
        assert!(matches!(&memory_files(&sandbox)[..], [fresh] if *fresh != memory));
    }
}

#[test]
fn a_cache_that_cannot_be_written_gets_a_notice_and_is_measured_as_cold() {
    let sandbox = Sandbox::with_own_warm_cache();
    sandbox.write("state/warm", "a file is in the way");
    for subject in ["boot", "exec"] {
        let perf = sandbox.cli(&format!("perf {subject} --iterations 1 --warmups 0 --profile tiny"));
        assert_eq!(perf.json(0)["start"], "cold");
        assert_eq!(perf.stderr.contains("no warm start could be saved in"), starts_warm(), "{}", perf.stderr);
    }
}

#[test]
fn memory_that_a_guest_frees_returns_to_the_host() {
    let sandbox = Sandbox::with_workspace("");
    let resident = || sandbox.cli("stats w").json(0)["memory_bytes"].as_u64().unwrap() >> 20;
    sandbox.ask("w", "dd if=/dev/zero of=/dev/shm/big bs=1M count=64 status=none");
    let (full, balloons) =
        (resident(), sandbox.ask("w", "rm /dev/shm/big; cat /sys/bus/virtio/devices/*/device"));
    assert_eq!(balloons.contains("0x0005"), Sandbox::saves_memory());
    eventually("the memory has gone back", || !Sandbox::saves_memory() || resident() < full - 48);
}
