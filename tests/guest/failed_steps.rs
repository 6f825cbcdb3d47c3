//! Each step of each verb that changes a workspace or a host folder fails in turn, and no work is lost on either
//! side. Short of a soak, only some of the steps of some of the verbs do.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use microagent_tests::faults::Faults;
use microagent_tests::{Finished, Sandbox, scaled};

use crate::folders::{LISTING, diff, with_project};

/// What the guest has done. The host has changed `theirs` meanwhile.
const WORK: &str = "echo new > edited; mv renamed new-name; rm -r deleted turned; mkdir turned; echo in > turned/x; \
                    echo root > /kept; sync";

const CHANGES: [&str; 6] = [
    "deleted deleted/x",
    "modified edited",
    "added new-name",
    "deleted renamed",
    "modified turned",
    "added turned/x",
];

struct Trial {
    sandbox: Sandbox,
    faults: Faults,
}

impl Trial {
    /// A running workspace `w` that has done the `WORK` since its snapshot `old`.
    fn new() -> Self {
        let faults = Faults::watch_this_thread();
        let files =
            "mkdir deleted; for name in edited renamed turned theirs deleted/x; do echo $name > $name; done";
        let sandbox = with_project(files, "--size-mib 16 --artifact out=/kept");
        sandbox.cli("snapshot create w --tag old").json(0);
        sandbox.ask("w", WORK);
        sandbox.write("p/theirs", "the host's\n");
        Self { sandbox, faults }
    }

    /// Runs `line` once for each of its steps, with that step failing, and then with none. `prepare` comes
    /// before each run, and `check` after it.
    fn each_step(
        &self,
        line: &str,
        status: i32,
        mut prepare: impl FnMut(),
        mut check: impl FnMut(&Finished),
    ) {
        for passing in (0..).step_by(scaled(7, 1)) {
            prepare();
            let (finished, has_failed_one) = self.faults.fail_one(passing, || self.sandbox.cli(line));
            let is_orderly =
                matches!(finished.code, 0 | 1 | 75 | 125) && !finished.stderr.contains("panicked");
            assert!(is_orderly, "{line}, at step {passing}: {} {}", finished.code, finished.stderr);
            check(&finished);
            if !has_failed_one {
                assert!(passing > 0, "{line} has no step");
                finished.exited(status);
                return println!("{line}: {passing} steps");
            }
        }
    }

    /// The same, for a verb that must leave the work where it is. It starts from `state`, once `lines` have run.
    fn keeps_the_work(&self, line: &str, state: &str, lines: &[&str]) {
        let on_host = self.on_host();
        let prepare = || {
            self.sandbox.cli("quarantine w --release");
            self.bring_to(state);
            lines.iter().for_each(|line| _ = self.sandbox.cli(line));
        };
        self.each_step(line, if line == "delete w" { 1 } else { 0 }, prepare, |_| {});

        // What was lost at any step would still be missing.
        self.sandbox.cli("quarantine w --release");
        self.assert_work_is_in_guest();
        assert_eq!(self.on_host(), on_host, "{line}");
    }

    fn bring_to(&self, wanted: &str) {
        let verb = match (self.sandbox.status()["state"].as_str().unwrap(), wanted) {
            // It may be ending, and not have recorded that yet.
            ("running", "running") if self.sandbox.cli("exec w -- true").code == 0 => return,
            ("running", "running") => "restart",
            ("paused", "running") => "resume",
            (_, "running") => "start",
            _ => "halt",
        };
        // A supervisor whose step failed may be ending by itself.
        self.sandbox.cli(&format!("{verb} w"));
        if wanted == "running" && self.sandbox.status()["state"] != "running" {
            self.sandbox.cli("restart w").json(0);
        }
    }

    #[track_caller]
    fn assert_work_is_in_guest(&self) {
        self.bring_to("running");
        assert_eq!(
            self.sandbox.ask("w", "cat /kept edited new-name turned/x | xargs"),
            "root new renamed in"
        );
        assert_eq!(diff(&self.sandbox, "w"), CHANGES);
    }

    fn on_host(&self) -> String {
        self.sandbox.on_host(&format!("cd p; {LISTING}"))
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        // A step that failed may have been the removal of a scratch folder.
        self.sandbox.cli("gc");
    }
}

#[test]
fn sync_and_cp() {
    let trial = Trial::new();
    let sandbox = &trial.sandbox;
    sandbox.on_host("cp -a p before");
    let wanted =
        sandbox.ask("w", &format!("echo \"the host's\" > theirs; {LISTING}; echo theirs > theirs; sync"));
    let prepare = || _ = sandbox.on_host("rm -rf p state/workspaces/w/volume0.log; cp -a before p");
    trial.each_step("sync w", 0, prepare, |_| {
        sandbox.on_host("cd p; grep -qsx renamed renamed new-name; grep -qx -e edited -e new edited");
        sandbox.cli("sync w").json(0);
        assert_eq!(trial.on_host(), wanted);
    });

    for line in ["cp w:/kept out", "artifacts get w out out"] {
        let prepare = || sandbox.write("out", "old\n");
        trial.each_step(line, 0, prepare, |finished| {
            let found = sandbox.read("out");
            assert!(found == "root\n" || found == "old\n" && finished.code != 0, "{found:?}");
        });
    }
}

#[test]
fn going_back_to_a_snapshot() {
    let trial = Trial::new();
    let line = "start w --from-snapshot old --force";
    trial.each_step(
        line,
        0,
        || trial.bring_to("halted"),
        |finished| {
            if finished.code == 0 {
                trial.bring_to("running");
                trial.sandbox.ask("w", WORK);
            } else {
                assert_eq!(diff(&trial.sandbox, "w"), CHANGES, "{}", finished.stderr);
            }
        },
    );
    trial.assert_work_is_in_guest();
}

#[test]
fn a_caller_that_is_killed_as_it_goes_back_to_a_snapshot_loses_nothing() {
    let trial = Trial::new();
    let sandbox = &trial.sandbox;
    trial.bring_to("halted");
    // A supervisor is started once the disks have been replaced.
    sandbox.on_host("printf '#!/bin/sh\\nkill -9 $PPID\\n' > kills-its-caller; chmod +x kills-its-caller");
    let mut caller = sandbox.launch("start w --from-snapshot old --force --supervisor ./kills-its-caller");
    assert_eq!(caller.child.wait().unwrap().signal(), Some(libc::SIGKILL));

    trial.assert_work_is_in_guest();
    assert!(!sandbox.state().join("workspaces/w/undo").exists());
}

#[test]
fn snapshots_and_copies() {
    let trial = Trial::new();
    let no_snapshot = ["snapshot delete w --tag new"];
    trial.keeps_the_work("snapshot create w --tag new", "halted", &no_snapshot);
    trial.keeps_the_work("clone w copy", "halted", &["delete --force copy"]);
    for _ in 0..scaled(0, 1) {
        trial.keeps_the_work("snapshot create w --tag new", "running", &no_snapshot);
        trial.keeps_the_work("snapshot delete w --tag new", "halted", &["snapshot create w --tag new"]);
        trial.keeps_the_work("create copy --from-snapshot w:old", "halted", &["delete --force copy"]);
        trial.keeps_the_work("fork w copy", "running", &["delete --force copy"]);
        trial.keeps_the_work("commit w local/saved", "halted", &["images rm local/saved"]);
        trial.sandbox.cli("snapshot delete w --tag old").json(0);
        trial.keeps_the_work("gc", "running", &[]);
    }
}

#[test]
#[ignore = "it boots some hundreds of guests"]
fn changes_of_state() {
    let trial = Trial::new();
    for (line, state, lines) in [
        ("start w", "halted", &[][..]),
        ("start w --size-mib 32", "halted", &[]),
        ("cp p/theirs w:/theirs", "halted", &[]),
        ("delete w", "halted", &[]),
        ("halt w", "running", &[]),
        ("stop w", "running", &[]),
        ("kill w", "running", &[]),
        ("pause w", "running", &[]),
        ("resume w", "running", &["pause w"]),
        ("quarantine w", "running", &[]),
        ("quarantine w --release", "running", &["quarantine w"]),
        ("egress set w --egress-deny example.com", "running", &[]),
    ] {
        trial.keeps_the_work(line, state, lines);
    }
}

#[test]
#[ignore = "it boots some hundreds of guests"]
fn suspensions_ports_and_exports() {
    let trial = Trial::new();
    trial.keeps_the_work("export w -o file", "running", &[]);
    trial.keeps_the_work("import file --name copy", "running", &["delete --force copy"]);
    trial.keeps_the_work("port add w 0:80", "running", &["port rm w 0:80"]);
    if Sandbox::saves_memory() {
        trial.keeps_the_work("suspend w", "running", &[]);
        trial.keeps_the_work("exec w true", "running", &["suspend w"]);
    }
}

#[test]
fn a_push() {
    let trial = Trial::new();
    let (sandbox, mut round) = (&trial.sandbox, 0);
    let prepare = || {
        round += 1;
        sandbox.write("p/theirs", format!("{round}\n"));
    };
    trial.each_step("push w", 0, prepare, |_| {
        trial.bring_to("running");
        sandbox.cli("push w").json(0);
        assert_eq!(sandbox.ask("w", "cat theirs"), sandbox.on_host("cat p/theirs"));
    });
    trial.assert_work_is_in_guest();
}

#[test]
#[ignore = "it boots some hundreds of guests"]
fn a_run_that_syncs() {
    let trial = Trial::new();
    let sandbox = &trial.sandbox;
    let prepare = || {
        sandbox.cli("delete --force job");
        sandbox.on_host("rm -rf q; mkdir q; echo old > q/a");
    };
    let line = "run --name job --sync --profile tiny --size-mib 16 -v q:/q local/busybox sh -c 'mv /q/a /q/b && sync && echo ran'";
    trial.each_step(line, 0, prepare, |finished| {
        if finished.stdout == b"ran\n" && !sandbox.path("q/b").exists() {
            sandbox.cli("sync job").json(0);
        }
        let name = if finished.stdout == b"ran\n" { "q/b" } else { "q/a" };
        assert_eq!(sandbox.read(name), "old\n");
    });
}

#[test]
#[ignore = "it runs git some tens of times in a guest"]
fn a_bundle() {
    let trial = Trial::new();
    let sandbox = &trial.sandbox;
    sandbox.write("gitconfig", "[user]\nname = Test\nemail = test@example.com\n");
    sandbox.on_host("git init -q q");
    sandbox.cli("create job --image local/debian --profile tiny -v q:/q -w /q").json(0);
    let prepare = || {
        // The step that failed may have been a flush of its disk, which ends it.
        sandbox.cli("start job");
        sandbox.ask("job", "git commit -q --allow-empty -m new && sync");
        let _ = fs::remove_file(sandbox.path("out"));
    };
    trial.each_step("diff job --bundle out", 0, prepare, |_| {
        if sandbox.path("out").exists() {
            sandbox.on_host("git -C q fetch -q ../out HEAD");
        } else {
            sandbox.cli("delete job").failed(1, &["unfetched commits"]);
        }
    });
}
