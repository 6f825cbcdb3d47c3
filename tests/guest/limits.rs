//! No guest, and no amount of use, grows the host past its limits.

use std::sync::Barrier;

use microagent::{Exec, Workspace};
use microagent_tests::{Sandbox, eventually, scaled};

fn handle(sandbox: &Sandbox) -> Workspace {
    microagent::Host::builder().state_dir(sandbox.state()).build().unwrap().workspace("w").unwrap()
}

#[test]
fn sixty_four_commands_run_at_once() {
    let sandbox = Sandbox::with_workspace("");
    let (workspace, all_started) = (handle(&sandbox), Barrier::new(64));
    let converse = |number: usize| {
        let mut process = workspace.spawn(&Exec::new(["sh", "-c", "echo up; exec cat"]).stdin(true)).unwrap();
        let first = process.read().map(|(_, bytes)| bytes.to_vec());
        all_started.wait();
        std::io::Write::write_all(&mut process.take_stdin().unwrap(), number.to_string().as_bytes()).unwrap();
        assert_eq!(
            (first, process.collect().unwrap().stdout.text().parse()),
            (Some(b"up\n".into()), Ok(number))
        );
    };
    std::thread::scope(|scope| (0..64).for_each(|number| _ = scope.spawn(move || converse(number))));
}

#[test]
fn thousands_of_commands_leak_nothing_on_either_side() {
    let sandbox = Sandbox::with_workspace("");
    let workspace = handle(&sandbox);
    let scripts = ["echo out", "echo err >&2; exit 1", "true &", "kill -9 $$"];
    let run = |count| {
        for script in scripts.iter().cycle().take(count) {
            let mut exec = Exec::new(["sh", "-c", script]).stdin(true);
            if *script == "echo out" {
                exec = exec.terminal(microagent::TerminalSize::new(24, 80));
            }
            workspace.exec(&exec).unwrap();
        }
    };
    let measure = || {
        let script = "ls /proc/1/fd | wc -l; ls /proc/1/task | wc -l; ps -o stat | grep -c Z; ls /sys/fs/cgroup | wc -l; \
                      awk '/^VmRSS/ { print $2 }' /proc/1/status; awk '/^(SUnreclaim|Percpu)/ { sum += $2 } END { print sum }' /proc/meminfo";
        let inside =
            sandbox.inside(script).ok().lines().map(|line| line.parse().unwrap()).collect::<Vec<usize>>();
        [&sandbox.holdings("__supervisor")[..], &sandbox.holdings("__machine"), &inside].concat()
    };
    // Descriptors, threads and KiB for each process; then init's, zombies, cgroups, and the guest's KiB.
    let slack = [0, 0, 512, 0, 0, 8192, 12, 2, 0, 4, 512, 2048];
    run(100);
    let before = measure();
    run(scaled(200, 10_000));
    let is_steady =
        |after: &[usize]| (0..slack.len()).all(|index| after[index] <= before[index] + slack[index]);
    let after = (0..20).map(|_| measure()).find(|after| is_steady(after)).unwrap_or_else(measure);
    println!("before {before:?}\nafter  {after:?}");
    assert!(is_steady(&after) && after[8] == 0);
}

#[test]
fn a_flood_of_output_and_console_is_held_to_the_stated_limits() {
    let sandbox = Sandbox::with_workspace("--service 'yes console > /dev/console & exec yes output'");
    let folder = sandbox.state().join("workspaces/w");
    let inode = || std::os::unix::fs::MetadataExt::ino(&folder.join("output.log.1").metadata().unwrap());
    eventually("the log has turned over", || folder.join("output.log.1").exists());
    let (first, [.., before]) = (
        std::fs::File::open(folder.join("output.log.1")).map(|file| (inode(), file)).unwrap(),
        sandbox.holdings("__supervisor"),
    );
    eventually("it has turned over again", || inode() != first.0);
    assert!(sandbox.holdings("__supervisor")[2] < before + 2048);

    let killed = sandbox.cli("kill w").json(0);
    let result = &killed["result"];
    assert_eq!(
        (result["stdout"].as_str().unwrap().len(), &result["stdoutTruncated"]),
        (1 << 20, &true.into())
    );
    assert!((3 << 20..=8 << 20).contains(&sandbox.cli("logs w").stdout.len()));
    sandbox.cli("wait w").json(137);
}

#[test]
fn a_guest_that_runs_out_of_memory_or_forks_without_end_stays_within_its_size() {
    let sandbox = Sandbox::with_workspace("--memory 96");
    let hog = sandbox.cli("exec --json w -- dd if=/dev/zero of=/dev/null bs=200M").json(137);
    assert_eq!(
        (&hog["oom_killed"], &sandbox.cli("exec --json w true").json(0)["oom_killed"]),
        (&true.into(), &false.into())
    );

    sandbox.cli("exec --detach w -- sh -c 'bomb() { while :; do bomb & done; }; bomb'").ok();
    eventually("the guest is swamped", || {
        let guest = &sandbox.cli("stats w").json(0)["guest"];
        guest.is_null() || guest["tasks"].as_u64() > Some(100)
    });
    let [machine, supervisor] = ["__machine", "__supervisor"].map(|word| sandbox.holdings(word)[2] >> 10);
    assert!(machine < 96 + 24 && supervisor < 8, "{machine} and {supervisor} MiB");
    assert!(sandbox.cli("kill w").json(0)["pid"].is_null());
    eventually("no process is left", || sandbox.processes().is_empty());
}
