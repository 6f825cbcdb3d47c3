//! The machine that a guest finds itself on.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use microagent_tests::Sandbox;
use serde_json::Value;

#[test]
fn every_vcpu_runs() {
    let sandbox = Sandbox::ready();
    assert_eq!(sandbox.microagent(&["run", "--cpus", "2", "local/busybox", "nproc"]).ok(), "2\n");
    let on_each = "for mask in 1 2 4; do taskset $mask cut -d' ' -f39 /proc/self/stat; done";
    assert_eq!(sandbox.sh(&["--cpus", "3"], on_each).ok(), "0\n1\n2\n");
}

#[test]
fn memory_above_4_gib_is_used_by_programs_and_devices() {
    let script = "grep -c -e '-1[0-9a-f]\\{8\\} : System RAM' /proc/iomem; awk '/MemTotal/ { print ($2 > 4400000) }' /proc/meminfo
                  head -c 2000000 /dev/urandom > /data; md5sum /data > /sum; sync; echo 3 > /proc/sys/vm/drop_caches
                  md5sum -c /sum";
    assert_eq!(Sandbox::ready().sh(&["--memory", "4.5g"], script).ok(), "1\n1\n/data: OK\n");
}

#[test]
fn the_image_is_read_only_and_each_run_starts_clean() {
    let sandbox = Sandbox::ready();
    let script = r#"disk() { basename $(dirname $(grep -l $1 /sys/block/*/serial)); }
        cat /sys/block/$(disk image)/ro /sys/block/$(disk writable)/size
        [ $(cat /sys/block/$(disk writable)/queue/discard_max_bytes) -gt 0 ] && echo discards
        rm /bin/ls && touch /mark; dd if=/dev/zero of=/big bs=1M count=40 2>&1 | grep -o 'No space left'"#;
    assert_eq!(sandbox.sh(&["--size-mib", "32"], script).ok(), "1\n65536\ndiscards\nNo space left\n");
    assert_eq!(
        sandbox.sh(&[], "/bin/ls / | xargs").ok(),
        "bin dev etc home proc root run sbin sys tmp usr var\n"
    );
}

#[test]
fn the_guest_has_entropy_a_clock_and_a_loopback() {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let (before, script) =
        (now(), "head -c 5000 /dev/hwrng | gzip | wc -c; date +%s; ping -c1 localhost | grep -c from");
    let run = Sandbox::ready().sh(&[], script);
    let numbers: Vec<u64> = run.ok().lines().map(|line| line.parse().unwrap()).collect();
    assert!(
        numbers[0] > 5000 && (before - 2..=now() + 2).contains(&numbers[1]) && numbers[2] == 1,
        "{numbers:?}"
    );
}

#[test]
fn a_panic_is_reported_with_the_consoles_tail_made_harmless() {
    let script = r#"for line in 'Oops: first' $(seq 50) '\033[2Jbefore the end'; do printf "<0>$line\n" > /dev/kmsg; done
                    echo c > /proc/sysrq-trigger"#;
    let run = Sandbox::ready().sh(&[], script);
    run.failed(
        125,
        &["kernel panicked", "Oops: first", "before the end", "Kernel panic - not syncing: sysrq"],
    );
    assert!(!run.stderr.contains('\x1b'));
}

#[test]
fn a_guest_that_powers_off_or_reboots_ends_the_run() {
    for command in ["poweroff -f", "reboot -f"] {
        Sandbox::ready().sh(&[], command).failed(125, &["the guest stopped before the command ended"]);
    }
}

#[test]
fn devices_can_be_traced() {
    let sandbox = Sandbox::ready();
    sandbox.sh(&["--trace-devices", "trace"], "head -c 1 /dev/hwrng > /file; sync").ok();
    let trace = std::fs::read_to_string(sandbox.path("trace")).unwrap();
    let lines: Vec<Value> = trace.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let has = |device: &str, event: &str| {
        lines.iter().any(|line| line["device"] == device && line["event"] == event)
    };
    assert!(
        has("block:image", "read")
            && has("block:writable", "write")
            && has("entropy", "request")
            && has("vsock", "to_guest")
    );
    // The registers are QEMU's when the guest is emulated.
    let notified = lines.iter().any(|line| line["register"] == "QueueNotify");
    assert_eq!([notified, has("serial", "register_write")], [Sandbox::saves_memory(); 2]);
}

/// Checks a report of one sample against what this test knows by itself: how long the whole command took, and
/// whether a kernel booted.
#[track_caller]
fn check_phases(report: &Value, names: &str, elapsed: Duration) {
    let phases = report["measurements"].as_array().unwrap();
    assert_eq!(Vec::from_iter(phases.iter().map(|phase| phase["name"].as_str().unwrap())).join(" "), names);
    assert_eq!(report["backend"], Sandbox::backend());

    let has_booted = report["start"] == "cold" || !Sandbox::saves_memory();
    let times: Vec<f64> = phases.iter().map(|phase| phase["p50"].as_f64().unwrap()).collect();
    for (name, time) in names.split(' ').zip(&times) {
        assert_eq!(*time > 0.0, name != "kernel" || has_booted, "{name}: {report}");
    }
    let (total, parts) = times.split_last().unwrap();
    assert!((parts.iter().sum::<f64>() - total).abs() < 0.1, "{report}");
    assert!(*total < elapsed.as_secs_f64() * 1e3, "the command took only {elapsed:?}: {report}");
}

#[test]
fn doctor_and_perf_boot_real_guests() {
    let sandbox = Sandbox::ready();
    let doctor = sandbox.microagent(&["doctor"]).json(0);
    assert_eq!(doctor["verdict"], if Sandbox::saves_memory() { "ok" } else { "degraded" });
    assert_eq!([&doctor["findings"][3]["check"], &doctor["findings"][3]["verdict"]], ["boot", "ok"]);

    let perf = |line: &str| {
        let started = Instant::now();
        let report = sandbox.cli(&format!("perf {line} --iterations 1 --warmups 0 --profile tiny")).json(0);
        (report, started.elapsed())
    };
    let (both, elapsed) = perf("--cold");
    let phases = "prepare processes confinement machine kernel root command cleanup total";
    check_phases(&both["boot"], phases, elapsed);
    assert_eq!(both["footprint"]["benchmark"], "footprint");

    let booting = "processes confinement machine kernel root command total";
    for (start, phases) in [
        ("cold", booting),
        ("snapshot-fork", "fork command total"),
        ("snapshot-restore", booting),
        ("paused-resume", "resume command total"),
    ] {
        let (report, elapsed) = perf(&format!("ready --start {start}"));
        assert_eq!(report["start"], start);
        check_phases(&report, phases, elapsed);
    }
    assert_eq!(sandbox.cli("list").json(0)["workspaces"], serde_json::json!([]));
}

#[test]
fn perf_measures_running_guests_and_compares_with_a_baseline() {
    let sandbox = Sandbox::ready();
    let perf = |line: &str| sandbox.cli(&format!("perf {line} --iterations 1 --warmups 0 --profile tiny"));
    for (subject, count) in [("exec", 3), ("footprint", 3), ("steady", 2), ("vsock", 3), ("disk", 5)] {
        let report = perf(subject).json(0);
        let values = report["measurements"].as_array().unwrap();
        assert!(
            values.len() == count
                && values.iter().all(|one| one["p50"].as_f64() > Some(0.0) || one["name"] == "cpu"),
            "{report}"
        );
        sandbox.write("before.json", report.to_string());
    }
    let compared = &perf("disk --baseline before.json --trace-devices trace").json(0)["measurements"][0];
    let [now, then, change] =
        ["p50", "baseline_p50", "change_percent"].map(|key| compared[key].as_f64().unwrap());
    assert!(
        (then * (1.0 + change / 100.0) / now - 1.0).abs() < 0.01 && sandbox.read("trace").contains("flush"),
        "{compared}"
    );
    perf("vsock --baseline before.json").failed(1, &["is a report of"]);
}

#[test]
#[cfg(target_os = "linux")]
fn the_costs_of_each_operation_are_counted() {
    let sandbox = Sandbox::ready();
    let counts_after = |namespaces: &str, mount: &str| {
        let script =
            format!(r#"mount -t {mount}; "$0" perf counts --iterations 1 --warmups 0 --profile tiny"#);
        let mut command = sandbox.program("unshare");
        command.args([namespaces, "sh", "-c", &script]).arg(microagent_tests::program());
        sandbox.start(&mut command).finish()
    };
    counts_after("-rm", "tmpfs none /sys/kernel/tracing").failed(1, &["the kernel's counters", "as root"]);

    // A nested host's tests run as root.
    if Sandbox::backend() == "kvm" && rustix::process::geteuid().is_root() {
        let report = counts_after("-m", "tracefs none /sys/kernel/tracing").json(0);
        let count = |name: &str, unit: &str| {
            let mut all = report["measurements"].as_array().unwrap().iter();
            all.find(|one| one["name"] == name && one["unit"] == unit).unwrap()["p50"].as_f64().unwrap()
        };
        for unit in ["VM exits", "guest faults", "host faults", "system calls"] {
            assert!(count("fork", unit) > count("exec", unit) && count("run", unit) > 50.0, "{report}");
        }
        assert!(count("exec", "fsyncs") == 0.0 && count("start", "fsyncs") >= 2.0, "{report}");
        assert_eq!(sandbox.cli("list").json(0)["workspaces"], serde_json::json!([]));
    }
}

#[test]
fn python_gets_threads_subprocesses_sqlite_and_shared_memory() {
    let run = Sandbox::ready().microagent(&[
        "run",
        "local/debian",
        "python3",
        "-c",
        include_str!("real_program.py"),
    ]);
    assert_eq!(run.ok(), "threads 14\nsubprocess git\nsqlite wal 42\nshared memory 99\nvsock refused\n");
}
