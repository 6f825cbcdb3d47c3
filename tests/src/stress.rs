//! Kills the CLI, the supervisor or the machine at random points of random verbs, and checks what is left.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rustix::process::Pid;

use crate::{Sandbox, eventually};

/// Each line is printed only once it has been synced.
const WRITE: &str =
    "exec w -- sh -c 'for n in 1 2 3 4; do echo ROUND.$n >> /ledger; sync; echo ROUND.$n; done'";

const WHILE_RUNNING: [&str; 21] = [
    WRITE,
    WRITE,
    WRITE,
    WRITE,
    "cp note w:/note",
    "cp w:/ledger ledger",
    "halt w",
    "stop w",
    "kill w",
    "push w",
    "push w",
    "sync w",
    "suspend w",
    "suspend w",
    "export w -o exported",
    "exec -d w -- sleep 1",
    "jobs list w",
    "port add w 0:80",
    "port rm w 0:80",
    "secret refresh w",
    "ssh w true",
];
const OTHERWISE: [&str; 11] = [
    "start w",
    "start w",
    "start w",
    "start w --size-mib SIZE",
    "exec w -- true",
    "cp note w:/note",
    "clone w other",
    "create other --image local/busybox --profile tiny",
    "export w -o exported",
    "import exported --name other",
    "delete --force other",
];

/// The host edits the first line of each, and the guest the last.
const SHARED_FILES: &str = "a b c d e f";

struct Stress {
    sandbox: Sandbox,
    random: fastrand::Rng,
    /// How long each verb takes in each state when it is left alone.
    lengths: BTreeMap<(bool, &'static str), Duration>,
    /// The lines that the guest's ledger must hold.
    promised: BTreeSet<String>,
    kills: BTreeMap<&'static str, usize>,
    size_mib: u32,
    /// The lines that had been promised when a running VM was last killed.
    at_risk: BTreeSet<String>,
    /// The last round in which both sides edited the shared files.
    edited: usize,
    /// How often each verb was under way at a kill.
    struck: BTreeMap<&'static str, usize>,
}

/// What a run did, and what it left.
pub struct Outcome {
    /// How often each process was killed.
    pub kills: BTreeMap<&'static str, usize>,
    /// The lines that were synced before the last kill of a running VM.
    pub synced: BTreeSet<String>,
    /// The lines that the guest's ledger has at the end.
    pub found: BTreeSet<String>,
}

/// Panics at the first broken promise. It goes on past `kills` until a VM with synced writes has been killed.
pub fn run(kills: usize, seed: u64) -> Outcome {
    let sandbox = Sandbox::ready();
    sandbox.on_host(&format!(
        "echo value > key; mkdir p; cd p; for name in {SHARED_FILES}; do printf '0\\n-\\n0\\n' > $name; done"
    ));
    sandbox.create("w", "--memory 96 --size-mib 128 --setup 'touch /ledger; sync' -v p:/p --secret KEY=file:key --secret-host KEY=api.example");
    sandbox.cli("start w").json(0);
    sandbox.write("note", "note\n".repeat(50_000));
    let (random, lengths, promised) = (fastrand::Rng::with_seed(seed), BTreeMap::new(), BTreeSet::new());
    let mut stress = Stress {
        sandbox,
        random,
        lengths,
        promised,
        kills: BTreeMap::new(),
        size_mib: 128,
        at_risk: BTreeSet::new(),
        edited: 0,
        struck: BTreeMap::new(),
    };
    let (mut is_running, mut round, started) = (true, 0, Instant::now());
    while stress.kills.values().sum::<usize>() < kills || stress.at_risk.is_empty() {
        round += 1;
        stress.strike(round, is_running);
        is_running = stress.audit();
        if !is_running && stress.random.u8(..10) == 0 {
            is_running = stress.recover();
        }
        if round % 50 == 0 {
            let (seconds, kills, lines) = (started.elapsed().as_secs(), &stress.kills, stress.promised.len());
            println!("round {round}, after {seconds} s: killed {kills:?}; {lines} synced lines are safe");
        }
    }
    assert!(is_running || stress.recover());
    stress.check_edits();
    println!("the verbs that were under way at a kill: {:?}", stress.struck);
    let found = stress.sandbox.ask("w", "cat /ledger").lines().map(String::from).collect();
    Outcome { kills: stress.kills, synced: stress.at_risk, found }
}

impl Stress {
    fn strike(&mut self, round: usize, is_running: bool) {
        let verb = *self.random.choice(if is_running { &WHILE_RUNNING[..] } else { &OTHERWISE }).unwrap();
        self.size_mib += u32::from(verb.contains("SIZE")) * 4;
        let line = verb.replace("ROUND", &round.to_string()).replace("SIZE", &self.size_mib.to_string());
        let is_orderly = matches!(verb, "halt w" | "stop w" | "suspend w");
        if matches!(verb, "push w" | "sync w") {
            self.check_edits();
            self.edited = round;
            self.sandbox.on_host(&format!("cd p; sed -i 1s/.*/{round}/ {SHARED_FILES}"));
            self.sandbox.ask("w", &format!("cd /p; sed -i 3s/.*/{round}/ {SHARED_FILES}; sync"));
        }
        if is_orderly {
            self.sandbox.inside(&format!("echo {round}.unsynced >> /ledger")).ok();
        }

        let (started, running) = (Instant::now(), self.sandbox.launch(&line));
        if let Some(length) = self.lengths.get(&(is_running, verb)) {
            // The host does most of its part of a boot at the beginning, so early points there are likelier.
            std::thread::sleep(length.mul_f64(self.random.f64().powi(if is_running { 1 } else { 3 })));
            let role = |(pid, line): (Pid, String)| {
                let helper = ["supervisor", "machine", "waker"]
                    .into_iter()
                    .find(|role| line.contains(&format!("__{role}")));
                Some((pid, helper.or((pid == Pid::from_child(&running.child)).then_some("cli"))?))
            };
            let mut victims = Vec::from_iter(self.sandbox.processes().into_iter().filter_map(role));
            // Each death of a running VM costs a boot, so the CLI takes more than its share of those.
            if is_running && self.random.bool() {
                victims.retain(|(_, role)| *role == "cli");
            }
            if let Some((pid, role)) = self.random.choice(victims)
                // Its first thread can be gone from /proc while another still holds its locks, so this waits.
                && base::os::process::Handle::open(pid).and_then(|victim| victim.kill(Duration::from_secs(400))).is_ok()
            {
                *self.kills.entry(role).or_default() += 1;
                *self.struck.entry(verb).or_default() += 1;
                if is_running && role != "cli" {
                    self.at_risk = self.promised.clone();
                }
            }
        }
        let finished = running.finish();
        self.lengths.entry((is_running, verb)).or_insert(started.elapsed());
        assert!(
            [0, 1, 75, 125, 255, -9].contains(&finished.code),
            "round {round}: {line}: {}",
            finished.stderr
        );

        let printed = String::from_utf8_lossy(&finished.stdout);
        if verb == WRITE {
            self.promised.extend(
                printed.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(Into::into),
            );
        } else if is_orderly && finished.code == 0 && finished.json(0)["state"] != "failed" {
            self.promised.insert(format!("{round}.unsynced"));
        }
    }

    /// Checks that the status tells the truth, once the workspace has come to rest. Returns whether it is running.
    fn audit(&mut self) -> bool {
        let (sandbox, promised, mut is_running) = (&self.sandbox, &mut self.promised, false);
        eventually("the status agrees with the processes", || {
            let supervisors = || {
                Vec::from_iter(
                    sandbox.processes().into_iter().filter(|(_, line)| line.contains("__supervisor")),
                )
            };
            let (before, status) = (supervisors(), sandbox.status());
            if let Some(pid) = status["pid"].as_i64() {
                let is_known = |(one, _): &(Pid, String)| i64::from(one.as_raw_pid()) == pid;
                let was_there = before.iter().chain(&supervisors()).any(is_known);
                assert!(
                    was_there || sandbox.status()["pid"].is_null(),
                    "a dead supervisor is reported: {status}"
                );
            }
            is_running = status["state"] == "running";
            assert_eq!(status["verification"]["ok"], true);
            match status["state"].as_str().unwrap() {
                "running" => ledger_is_whole(sandbox, promised),
                "starting" | "stopping" => {
                    // On one processor, asking too often would slow the guest.
                    std::thread::sleep(Duration::from_millis(300));
                    false
                }
                state => {
                    let is_expected =
                        |(_, line): &(Pid, String)| state == "suspended" && line.contains("__waker");
                    sandbox.processes().iter().all(is_expected) && sandbox.status()["state"] == state
                }
            }
        });
        let sockets = sandbox.files("").into_iter().filter(|path| path.ends_with("control.sock")).count();
        assert_eq!((sockets, sandbox.files("runs")), (usize::from(is_running), Vec::new()));
        if sandbox.state().join("workspaces/other").exists() {
            let state = sandbox.cli("status other").json(0)["state"].clone();
            assert!(state == "prepared" || state == "suspended", "{state}");
        }
        is_running
    }

    /// Finishes whatever push or sync was cut short, and checks that each side has both sides' last edits.
    fn check_edits(&self) {
        for line in ["push w", "sync w"] {
            self.sandbox.cli(line).json(0);
        }
        let (show, round) = ("grep -r '' . | sort | xargs", self.edited);
        let lines =
            SHARED_FILES.split(' ').map(|name| format!("./{name}:- ./{name}:{round} ./{name}:{round}"));
        let expected = Vec::from_iter(lines).join(" ");
        assert_eq!(self.sandbox.on_host(&format!("export LC_ALL=C; cd p; {show}")), expected);
        assert_eq!(self.sandbox.ask("w", &format!("cd /p; {show}")), expected);
    }

    fn recover(&mut self) -> bool {
        self.sandbox.cli("start w").json(0);
        assert!(ledger_is_whole(&self.sandbox, &mut self.promised));
        true
    }
}

/// Checks the ledger, and syncs one more line, so that the next kill always has a fresh write to lose.
/// Returns false if the guest cannot be asked, as when its machine has just been killed.
fn ledger_is_whole(sandbox: &Sandbox, promised: &mut BTreeSet<String>) -> bool {
    let ledger = sandbox.inside(&format!("echo check.{} >> /ledger && sync && cat /ledger", promised.len()));
    if ledger.code == 125 {
        return false;
    }
    promised.insert(format!("check.{}", promised.len()));
    let lines: BTreeSet<_> = ledger.ok().lines().map(String::from).collect();
    let lost: Vec<_> = promised.difference(&lines).collect();
    assert!(lost.is_empty(), "synced writes were lost: {lost:?}");
    true
}
