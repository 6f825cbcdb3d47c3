//! A warm start is as good as a boot, and its cache can be lost or damaged without harm.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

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

#[test]
fn a_damaged_cache_is_replaced_and_a_full_one_is_trimmed() {
    let sandbox = Sandbox::with_own_warm_cache();
    assert_eq!((sandbox.sh(&["--cold"], "echo up").ok(), sandbox.files("warm")), ("up\n", Vec::new()));
    (0..9).for_each(|number| sandbox.write(&format!("state/warm/{number}/stale"), ""));
    sandbox.sh(&[], "true").ok();
    let entries = fs::read_dir(sandbox.state().join("warm")).unwrap().count();
    assert_eq!(entries, if starts_warm() { 8 } else { 9 });
    for damaged in memory_files(&sandbox) {
        File::options().write(true).open(&damaged).unwrap().write_all_at(&[0xcc; 1 << 20], 0).unwrap();
        assert_eq!(sandbox.sh(&[], "echo up").ok(), "up\n");
        assert!(matches!(&memory_files(&sandbox)[..], [fresh] if *fresh != damaged));
    }
}

/// The cache knows its memory by length and time alone, so this damage shows only once the guest runs.
#[test]
fn a_warm_start_that_fails_once_resumed_boots_cold_and_is_replaced() {
    let sandbox = Sandbox::with_own_warm_cache();
    sandbox.create("w", "");
    sandbox.sh(&[], "true").ok();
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
