//! A workspace that is suspended, and each way that it wakes. Under emulation there is only the refusal.

use microagent_tests::{Sandbox, eventually, scaled};
use rustix::process::{Signal, kill_process};

use crate::ports::{get, publish};
use crate::{jobs, ssh};

/// A shell that counts, in its memory alone, each time that it is asked.
const COUNTER: &str =
    "mkfifo /ask /answer; n=0; while read _ < /ask; do n=$((n + 1)); echo $n > /answer; done";
const COUNT: &str = "until [ -p /answer ]; do sleep 0.1; done; echo > /ask; cat /answer";

pub fn start_counter(sandbox: &Sandbox) {
    jobs::start(sandbox, "", COUNTER);
    assert_eq!(count(sandbox, "w"), 1);
}

pub fn count(sandbox: &Sandbox, name: &str) -> usize {
    sandbox.ask(name, COUNT).parse().unwrap()
}

fn suspend(sandbox: &Sandbox) {
    assert_eq!(sandbox.cli("suspend w").json(0)["state"], "suspended");
}

/// Returns false, having checked the refusal, where memory cannot be saved.
fn can_suspend(sandbox: &Sandbox) -> bool {
    if !Sandbox::saves_memory() {
        sandbox.cli("suspend w").failed(1, &["unsupported", "emulated"]);
        sandbox
            .cli("create x --image local/busybox --idle-suspend 1m")
            .failed(1, &["unsupported", "--idle-suspend"]);
        assert_eq!(sandbox.status()["state"], "running");
    }
    Sandbox::saves_memory()
}

#[test]
fn a_counter_in_memory_survives_each_sleep_however_it_is_woken() {
    let sandbox = Sandbox::with_workspace("");
    if !can_suspend(&sandbox) {
        return;
    }
    start_counter(&sandbox);
    sandbox.ask("w", "mkdir /www; echo page > /www/index.html; httpd -p 127.0.0.1:80 -h /www");
    suspend(&sandbox);
    eventually("it has no process", || sandbox.processes().is_empty());
    assert_eq!(sandbox.cli("port list w").json(0)["listening"], serde_json::Value::Null);
    assert_eq!((sandbox.status()["state"].as_str(), sandbox.processes().len()), (Some("suspended"), 0));

    let port = publish(&sandbox, 80);
    ssh::write_config(&sandbox, "");
    for sleep in 0..scaled(5, 100) {
        sandbox.ask("w", &format!("echo {sleep} >> /unsynced"));
        suspend(&sandbox);
        eventually(
            "only its waker is left",
            || matches!(&sandbox.processes()[..], [(_, line)] if line.contains("__waker")),
        );
        let [_, _, kib] = sandbox.holdings("__waker");
        assert!(kib < 5 << 10, "its waker has {kib} KiB");
        match sleep % 5 {
            0 => assert_eq!(sandbox.ask("w", "wc -l < /unsynced"), (sleep + 1).to_string()),
            1 => _ = sandbox.cli("cp w:/unsynced copied").json(0),
            2 => _ = ssh::run(&sandbox, "ssh w.microagent true").ok(),
            3 => assert_eq!(get(port).unwrap(), "page"),
            _ => std::thread::scope(|scope| {
                scope.spawn(|| assert_eq!(get(port).unwrap(), "page"));
                scope.spawn(|| sandbox.ask("w", "true"));
                sandbox.ask("w", "true");
            }),
        }
        assert_eq!(sandbox.status()["state"], "running");
        assert_eq!(count(&sandbox, "w"), sleep + 2);
    }
    sandbox.assert_on_time("w");
    let saved =
        sandbox.files("workspaces/w").into_iter().filter(|path| path.to_string_lossy().contains("/memory."));
    assert!(saved.count() <= 10, "old memory is kept");
}

#[test]
fn a_suspended_workspace_survives_the_loss_of_every_process_and_ends_like_any_other() {
    let sandbox = Sandbox::with_workspace("-p 0:80");
    if !can_suspend(&sandbox) {
        return;
    }
    start_counter(&sandbox);
    suspend(&sandbox);
    // A restart of the host leaves only files.
    sandbox.processes().into_iter().for_each(|(pid, _)| _ = kill_process(pid, Signal::KILL));
    eventually("no process is left", || sandbox.processes().is_empty());
    suspend(&sandbox);
    assert_eq!(count(&sandbox, "w"), 2);

    suspend(&sandbox);
    assert_eq!(sandbox.cli("fork w child").json(0)["memory"], true);
    assert_eq!([count(&sandbox, "child"), count(&sandbox, "w")], [3, 3]);
    sandbox.cli("delete child").json(0);

    for (end, state) in [("halt", "halted"), ("kill", "stopped")] {
        sandbox.ask("w", &format!("echo {end} > /unsynced"));
        suspend(&sandbox);
        assert_eq!(sandbox.cli(&format!("{end} w")).json(0)["state"], state);
        eventually("no process is left", || sandbox.processes().is_empty());
        sandbox.cli("start w").json(0);
        assert_eq!(sandbox.ask("w", "cat /unsynced"), end);
    }
    suspend(&sandbox);
    sandbox.cli("quarantine w").json(0);
    sandbox.inside("true").failed(125, &["quarantine"]);
}

#[test]
fn an_idle_workspace_suspends_itself_but_not_while_it_is_used() {
    let sandbox = Sandbox::with_workspace("");
    if !can_suspend(&sandbox) {
        return;
    }
    sandbox.cli("halt w").json(0);
    sandbox.cli("start w --idle-suspend 2s").json(0);
    start_counter(&sandbox);
    let suspensions =
        || sandbox.history("w", "/state").into_iter().filter(|state| state == "suspended").count();
    eventually("it is suspended", || sandbox.status()["state"] == "suspended");

    // An attached command that does nothing is a use, and so is a job that computes.
    let busy = jobs::start(&sandbox, "", "until [ -e /stop ]; do :; done");
    let before = suspensions();
    std::thread::sleep(std::time::Duration::from_secs(7));
    assert_eq!(suspensions(), before);
    sandbox.ask("w", "touch /stop; sleep 7");
    sandbox.cli(&format!("jobs wait w {busy}")).json(0);
    eventually("it is suspended again", || sandbox.status()["state"] == "suspended");
    assert_eq!(count(&sandbox, "w"), 2);
}

#[test]
fn delivered_secrets_are_written_to_disk_only_on_request() {
    let sandbox = Sandbox::ready();
    sandbox.write("key", "the-delivered-value");
    sandbox.create("w", "--secret KEY=file:key --secret-deliver KEY");
    sandbox.cli("start w").json(0);
    if !can_suspend(&sandbox) {
        return;
    }
    sandbox.cli("suspend w").failed(1, &["conflict", "--include-secrets"]);
    assert_eq!(sandbox.places_with("the-delivered-value"), ["memory"]);
    sandbox.cli("suspend w --include-secrets").json(0);
    assert_eq!(sandbox.ask("w", "cat /run/secrets/KEY"), "the-delivered-value");
}
