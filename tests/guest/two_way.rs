//! Edits and commits on both sides of a copied folder, with `push` and `sync` between them.

use std::collections::BTreeMap;

use microagent_tests::{Sandbox, scaled};
use serde_json::{Value, json};

use crate::folders::{LISTING, changes, diff, with_project};
use crate::repositories::{start_debian, with_repositories};

/// Runs `push` or `sync`, and returns its changes. It must fail if and only if one is a conflict.
fn carry(sandbox: &Sandbox, line: &str) -> Vec<String> {
    let finished = sandbox.cli(line);
    let document: Value =
        serde_json::from_slice(&finished.stdout).unwrap_or_else(|_| panic!("{line}: {}", finished.stderr));
    let changes = changes(&document);
    finished.exited(changes.iter().any(|change| change.contains('!')).into());
    changes
}

fn assert_equal(sandbox: &Sandbox) {
    assert_eq!(sandbox.ask("w", LISTING), sandbox.on_host(&format!("cd p; {LISTING}")));
    assert_eq!([diff(sandbox, "w"), carry(sandbox, "push w")], [[""; 0]; 2]);
}

#[test]
fn a_push_follows_the_rules_of_the_copy_and_is_no_change() {
    let files = "git init -q; echo '*.log' > .gitignore; mkdir gone turned; for name in edited gone/a turned/a mode; do echo old > $name; done";
    let sandbox = with_project(files, "--size-mib 16 -u 1234:56 --exclude private");
    sandbox.on_host(
        "cd p; echo new > edited; rm -r gone turned; echo file > turned; chmod +x mode; mkdir -p 'a b/c' private; echo x > 'a b/c/d'; \
         ln -s edited link; for name in .env x.log private/note; do echo withheld > $name; done",
    );
    let expected = [
        "added a b/c/d",
        "modified edited",
        "deleted gone/a",
        "added link",
        "modified mode",
        "modified turned",
        "deleted turned/a",
    ];
    assert_eq!(carry(&sandbox, "push w --dry-run"), expected);
    assert_eq!(carry(&sandbox, "push w edited"), ["modified edited"]);
    sandbox.cli("push w nothing").failed(1, &["not_found"]);
    assert_eq!(sandbox.ask("w", "cat edited gone/a"), "new\nold");

    // A workspace that is not running takes a push too.
    sandbox.cli("halt w").json(0);
    assert_eq!(carry(&sandbox, "push w").len(), expected.len() - 1);
    sandbox.cli("start w").json(0);
    assert_eq!(
        sandbox.ask("w", "stat -c %u:%g 'a b/c' 'a b/c/d' edited | xargs; grep -r withheld . || true"),
        "1234:56 1234:56 1234:56"
    );
    sandbox.on_host("cd p; rm -r .env x.log private");
    assert_equal(&sandbox);
    sandbox.cli("delete w").json(0);
}

#[test]
fn different_lines_are_merged_and_a_conflict_once_settled_stays_settled() {
    let sandbox = with_project(
        "for name in merged ours theirs hand; do seq 9 > $name; done; printf '\\0' > binary; echo x > gone",
        "--size-mib 16",
    );
    let edit = |side| format!("sed -i 5s/.*/{side}/ ours theirs hand; printf '\\0{side}' > binary");
    sandbox.on_host(&format!("cd p; {}; sed -i 1s/.*/host/ merged ours theirs; rm gone", edit("host")));
    sandbox.ask("w", &format!("{}; sed -i 9s/.*/guest/ merged ours theirs; echo y > gone", edit("guest")));

    let conflicts = [
        "modified! binary",
        "modified! gone",
        "modified! hand",
        "modified merged",
        "modified! ours",
        "modified! theirs",
    ];
    assert_eq!(carry(&sandbox, "sync w"), conflicts);
    assert_eq!(
        sandbox.on_host("xargs < p/merged; xargs < p/hand"),
        "host 2 3 4 5 6 7 8 guest\n1 2 3 4 host 6 7 8 9"
    );
    assert_eq!(carry(&sandbox, "push w").iter().filter(|change| change.contains('!')).count(), 5);
    sandbox.cli("sync w --ours --theirs").failed(2, &["--theirs"]);

    carry(&sandbox, "sync w --ours ours binary");
    carry(&sandbox, "push w --theirs theirs gone");
    sandbox.on_host("sed -i 5s/.*/both/ p/hand");
    for line in ["sync w", "push w"] {
        assert!(carry(&sandbox, line).iter().all(|change| !change.contains('!')), "{line}");
    }
    assert_equal(&sandbox);
    let settled =
        sandbox.ask("w", "for name in ours theirs hand gone; do xargs < $name; done; tail -c 4 binary");
    assert_eq!(
        settled,
        "host 2 3 4 host 6 7 8 guest\nhost 2 3 4 guest 6 7 8 guest\n1 2 3 4 both 6 7 8 9\ny\nhost"
    );
}

#[test]
fn commits_go_both_ways_and_nothing_else_of_the_guests_repository_arrives() {
    let sandbox =
        with_repositories("git init -q p; cd p; seq 9 > a; echo b > b; git add .; git commit -qm first");
    start_debian(&sandbox, "-v p:/p -w /p");
    let branches = |line: &str| sandbox.cli(line).json(0)["folders"][0]["branches"].clone();
    let (on_host, in_guest) =
        (|script: &str| sandbox.on_host(&format!("cd p; {script}")), |script: &str| sandbox.ask("w", script));
    const STATE: &str = "git log --format=%s | xargs; git status --porcelain | xargs";

    on_host("echo c > c; git add c; git commit -qm second; echo loose >> b");
    assert_eq!(branches("push w")[0]["fast_forwarded"], true);
    assert_eq!(in_guest(STATE), "second first\nM b");

    let config = on_host("cat .git/config");
    in_guest(
        "sed -i 1s/.*/guest/ a; git commit -qm third a; git branch side; echo new > untracked; echo more >> c; \
         git config core.fsmonitor 'touch /tmp/ran'; mkdir -p .git/hooks; echo 'touch ran' > .git/hooks/post-merge",
    );
    let brought = branches("sync w --commits");
    assert_eq!(
        json!([brought[0]["name"], brought[0]["fast_forwarded"], brought[1]["name"]]),
        json!(["microagent/w/main", true, "microagent/w/side"])
    );
    assert_eq!(on_host(STATE), "third second first\nM b M c ?? untracked");
    assert_eq!(
        on_host("git fsck --strict 2>&1; ls .git/hooks/post-merge 2> /dev/null || cat .git/config"),
        config
    );
    in_guest("git config --unset core.fsmonitor");

    // Once the two have parted, neither's branch is moved.
    on_host("git commit -qm host b");
    in_guest("git commit -qm guest c");
    for (line, side) in [("sync w --commits", "microagent/w/main"), ("push w", "host/main")] {
        let carried = branches(line);
        assert_eq!(json!([carried[0]["name"], carried[0]["fast_forwarded"]]), json!([side, false]));
    }
    assert_eq!(on_host("git log -1 --format=%s; git log -1 --format=%s microagent/w/main"), "host\nguest");
    assert_eq!(in_guest("git log -1 --format=%s; git log -1 --format=%s host/main"), "guest\nhost");

    // A tree that would write in git's own folder, or above the repository, is refused with all that comes with it.
    let before = on_host("git for-each-ref; find .git/objects -type f | sort");
    for name in [".git", ".GIT", "..", "a/b"] {
        in_guest(&format!(
            "tree=$(python3 -c \"import sys; sys.stdout.buffer.write(b'40000 {name}\\0' + bytes.fromhex('$(git rev-parse HEAD^{{tree}})'))\" \
             | git hash-object -w -t tree --literally --stdin); git update-ref refs/heads/bad $(git commit-tree -p HEAD -m bad $tree)"
        ));
        sandbox.cli("sync w --commits").failed(1, &["policy_denied", "commits were refused"]);
    }
    assert_eq!(on_host("git for-each-ref; find .git/objects -type f | sort"), before);
    in_guest("git branch -qD bad");
    sandbox.cli("delete w").json(0);
}

/// Each line of each file is a cell, and each edit writes a word that is never used again.
#[test]
fn over_seeded_rounds_every_edit_survives_or_is_a_reported_conflict() {
    const FILES: [&str; 3] = ["a", "b", "dir/c"];
    let sandbox = with_repositories(
        "git init -q p; cd p; mkdir dir; for name in a b dir/c; do seq 6 > $name; done; git add .; git commit -qm first",
    );
    start_debian(&sandbox, "-v p:/p -w /p");
    let mut random = fastrand::Rng::with_seed(19);
    let mut cells: BTreeMap<_, _> =
        FILES.iter().flat_map(|file| (1..=6).map(move |line| ((*file, line), line.to_string()))).collect();
    let (mut extras, mut commits, mut settled) = (Vec::new(), [Vec::new(), Vec::new()], 0);

    for round in 0..scaled(8, 50) {
        let mut edits = [BTreeMap::new(), BTreeMap::new()];
        let mut removable = std::mem::take(&mut extras);
        for (side, name) in ["host", "guest"].into_iter().enumerate() {
            let mut script = vec!["true".to_owned()];
            for number in 0..random.usize(1..6) {
                let (file, line, word) =
                    (FILES[random.usize(..3)], random.usize(1..=6), format!("{name}{round}.{number}"));
                script.push(format!("sed -i {line}s/.*/{word}/ {file}"));
                edits[side].insert((file, line), word);
            }
            if random.bool() {
                extras.push(format!("{name}{round}/new"));
                script.push(format!("mkdir {name}{round}; echo new > {name}{round}/new"));
            }
            if let Some(path) = removable.pop_if(|_| random.bool()) {
                script.push(format!("rm -r {}", path.trim_end_matches("/new")));
            }
            if random.u8(..3) == 0 {
                commits[side].push(format!("{name}{round}"));
                script.push(format!("git add -A; git commit -qm {name}{round}"));
            }
            let script = script.join("; ");
            _ = if side == 0 {
                sandbox.on_host(&format!("cd p; {script}"))
            } else {
                sandbox.ask("w", &script)
            };
        }
        extras.append(&mut removable);

        let mut expected: Vec<_> = edits[0]
            .keys()
            .filter(|cell| edits[1].contains_key(cell))
            .map(|(file, _)| format!("modified! {file}"))
            .collect();
        expected.dedup();
        let mut verbs = ["push w", "sync w --commits"];
        random.shuffle(&mut verbs);
        for verb in verbs {
            let conflicts =
                Vec::from_iter(carry(&sandbox, verb).into_iter().filter(|change| change.contains('!')));
            assert_eq!(conflicts, expected, "round {round}: {verb}");
        }
        let winner = random.usize(..2);
        if !expected.is_empty() {
            settled += 1;
            random.shuffle(&mut verbs);
            carry(&sandbox, &format!("{} {}", verbs[0], ["--ours", "--theirs"][winner]));
            assert!(carry(&sandbox, verbs[1]).iter().all(|change| !change.contains('!')), "round {round}");
        }

        cells.extend(edits[1 - winner].clone().into_iter().chain(edits[winner].clone()));
        assert_eq!(
            sandbox.on_host("cd p; cat a b dir/c | xargs"),
            Vec::from_iter(cells.values().cloned()).join(" "),
            "round {round}"
        );
        extras.sort();
        assert_eq!(
            sandbox.on_host("cd p; find * -name new | sort | xargs"),
            extras.join(" "),
            "round {round}"
        );
        assert_equal(&sandbox);
    }

    assert!(settled > 0 && commits.iter().all(|made| !made.is_empty()));
    sandbox.cli("sync w --commits").json(0);
    let all = "git fsck --no-dangling && git log --all --format=%s";
    for log in [sandbox.on_host(&format!("cd p; {all}")), sandbox.ask("w", all)] {
        assert!(
            commits.iter().flatten().all(|subject| log.lines().any(|line| line == subject)),
            "{commits:?}: {log}"
        );
    }
}

#[test]
fn a_guest_that_changes_gitignore_gets_no_file_that_it_hid() {
    let sandbox =
        with_project("git init -q; echo '*.pem' > .gitignore; echo key > early.pem", "--size-mib 16");
    sandbox.on_host("cd p; echo key > late.pem; echo key > .env~; echo text > plain");
    sandbox.ask("w", "echo > .gitignore");
    assert_eq!(carry(&sandbox, "sync w"), ["modified .gitignore"]);
    assert_eq!(carry(&sandbox, "push w"), ["added plain"]);
    sandbox.on_host("git -C p add late.pem");
    assert_eq!(carry(&sandbox, "push w"), ["added late.pem"]);
}

#[test]
fn a_guests_gitignore_is_not_synced_while_the_hosts_folder_cannot_be_walked() {
    let sandbox = with_project("git init -q; echo '*.pem' > .gitignore", "--size-mib 16");
    // No user can open a path this long.
    sandbox.on_host("cd p; echo key > late.pem; name=$(printf %0200d 0); mkdir -p deep/$(yes $name | head -21 | tr '\\n' /)");
    sandbox.ask("w", "echo > .gitignore");
    sandbox.cli("sync w").failed(1, &["deep"]);
    sandbox.on_host("cd p; grep -q pem .gitignore; rm -r deep");
    assert_eq!(carry(&sandbox, "sync w"), ["modified .gitignore"]);
    assert!(carry(&sandbox, "push w").is_empty());
}

#[test]
fn an_edit_by_hand_settles_only_the_lines_that_were_reported() {
    let sandbox = with_project("seq 9 > file", "--size-mib 16");
    sandbox.ask("w", "sed -i '1s/.*/guest/; 9s/.*/guest/' file");
    for (edit, expected) in [
        ("1s/.*/host/", "modified! file"),
        ("1s/.*/both/; 9s/.*/host/", "modified! file"),
        ("1s/.*/one/; 9s/.*/nine/", "modified file"),
    ] {
        sandbox.on_host(&format!("sed -i '{edit}' p/file"));
        assert_eq!(carry(&sandbox, "sync w"), [expected], "{edit}");
    }
    assert_eq!(sandbox.on_host("xargs < p/file"), "one 2 3 4 5 6 7 8 nine");
}

#[test]
fn the_guests_branch_follows_merges_and_allowed_switches_and_sees_no_excluded_file_as_deleted() {
    let sandbox = with_repositories(
        "git init -q p; cd p; echo a > a; git add .; git commit -qm first; git checkout -qb topic; mkdir data; echo b > b; echo c > data/c; \
         git add .; git commit -qm second; git checkout -q main",
    );
    start_debian(&sandbox, "-v p:/p -w /p --exclude data");
    sandbox.on_host("git -C p merge -q --ff-only topic");
    assert_eq!(carry(&sandbox, "push w"), ["added b"]);
    assert_eq!(sandbox.ask("w", "git log -1 --format=%s; git status --porcelain"), "second");

    sandbox.on_host("cd p; git checkout -qb other; echo 1 >> a");
    sandbox.cli("push w").failed(1, &["--allow-branch-change"]);
    carry(&sandbox, "push w --allow-branch-change");
    sandbox.on_host("echo 2 >> p/a");
    assert_eq!(carry(&sandbox, "push w"), ["modified a"]);

    for rename in ["git commit -qam third; git branch fix", "git branch -m fix fix/a"] {
        sandbox.ask("w", rename);
        sandbox.ask("w", "git commit -q --allow-empty -m more; git branch -f $(git for-each-ref --format='%(refname:short)' refs/heads/fix)");
        sandbox.cli("sync w --commits").json(0);
    }
    assert_eq!(sandbox.on_host("cd p; git for-each-ref refs/heads/microagent | wc -l"), "3");
}
