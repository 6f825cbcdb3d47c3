//! Folders that are copied in, and `diff` and `sync`.

use std::os::unix::net::UnixListener;

use microagent_tests::{Sandbox, eventually, scaled};
use rustix::process::Signal;
use serde_json::{Value, json};

const COMMIT: &str = "git -c user.name=Test -c user.email=test@example.com commit -q";

/// Prints each entry's type, mode and content, but for git's own.
pub const LISTING: &str = "find . -name .git -prune -o -print | sort | while IFS= read -r path; do \
    echo \"$(stat -c %A \"$path\") $path $(readlink \"$path\" || { [ -d \"$path\" ] || md5sum < \"$path\"; })\"; done";

fn listing(sandbox: &Sandbox, folder: &str) -> String {
    sandbox.on_host(&format!("cd {folder}; {LISTING}"))
}

/// Each change as `KIND PATH`, with `!` for a conflict.
pub fn changes(diff: &Value) -> Vec<String> {
    let line = |change: &Value| {
        let mark = if change["conflict"] == true { "!" } else { "" };
        format!("{}{mark} {}", change["kind"].as_str().unwrap(), change["path"].as_str().unwrap())
    };
    diff["folders"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|folder| folder["changes"].as_array().unwrap())
        .map(line)
        .collect()
}

pub fn diff(sandbox: &Sandbox, words: &str) -> Vec<String> {
    changes(&sandbox.cli(&format!("diff --json {words}")).json(0))
}

/// A sandbox in which `w` runs with a copy of the folder `p`, as `script` has filled it.
pub fn with_project(script: &str, flags: &str) -> Sandbox {
    let sandbox = Sandbox::ready();
    sandbox.on_host(&format!("mkdir p; cd p; {script}"));
    sandbox.create("w", &format!("-v p:/p -w /p {flags}"));
    sandbox.cli("start w").json(0);
    sandbox
}

#[test]
fn a_repository_is_edited_tested_and_committed_without_its_secrets_or_any_change_to_the_host() {
    let sandbox = Sandbox::ready();
    sandbox.write("p/add.py", "def add(a, b):\n    return a - b\n");
    sandbox.write("p/test.py", "from add import add\nassert add(2, 3) == 5\n");
    sandbox.write("p/.gitignore", ".env\n__pycache__/\n");
    sandbox.on_host(&format!("cd p; git init -q -b main; git add .; {COMMIT} -m first; git clone -q . ../patched 2> /dev/null || cp -r . ../patched"));
    sandbox.write("p/.env", "KEY=the-dotenv-secret\n");
    sandbox.write("p/notes/private.txt", "the-excluded-note");
    sandbox.on_host("ln p/.env p/alias; ln -s .env p/link");
    let before = listing(&sandbox, "p");

    let secret = "--secret KEY=dotenv:p/link#KEY --secret-host KEY=api.example.com";
    let create = format!(
        "create w --image local/debian --profile tiny --size-mib 16 -v p:/work -w /work -u 1234:56 --exclude p/notes {secret}"
    );
    sandbox.cli(&create).json(0);
    sandbox.cli("start w").json(0);
    assert_eq!(
        sandbox.ask("w", "ls -A | xargs; stat -c %u:%g . add.py | xargs"),
        ".git .gitignore add.py test.py\n1234:56 1234:56"
    );
    let work = format!(
        "! python3 test.py 2> /dev/null && sed -i s/-/+/ add.py && python3 test.py && {COMMIT} -am fix"
    );
    sandbox.ask("w", &format!("{work} && echo stolen > .env && mkdir notes && echo x > notes/private.txt && git rev-parse HEAD > HEAD.txt"));
    let head = sandbox.ask("w", "cat HEAD.txt; rm HEAD.txt");

    let found = sandbox.cli("diff w --json").json(0);
    let skipped = [(".env", "excluded"), ("__pycache__", "ignored"), ("notes", "excluded")];
    assert_eq!(
        found["folders"][0]["skipped"],
        json!(skipped.map(|(path, reason)| json!({ "path": path, "reason": reason })))
    );
    assert_eq!(
        (changes(&found), &found["folders"][0]["commits"]),
        (vec!["modified add.py".into()], &json!(true))
    );
    sandbox.write("patch", sandbox.cli("diff w --patch").exited(0));
    sandbox.on_host("cd patched; git apply ../patch; grep -q 'a + b' add.py");

    sandbox.cli("halt w").json(0);
    assert_eq!(sandbox.cli("diff w --json --bundle commits").json(0)["commits"], 1);
    assert_eq!(sandbox.on_host("cd patched; git fetch -q ../commits main; git rev-parse FETCH_HEAD"), head);
    assert_eq!(listing(&sandbox, "p"), before);
    for hidden in ["the-dotenv-secret", "the-excluded-note"] {
        assert_eq!(sandbox.places_with(hidden), [""; 0]);
    }
    assert_eq!(sandbox.places_with("return a - b"), ["volume0.ext4"]);

    let own = sandbox.on_host("cd p; git rev-parse HEAD");
    sandbox.cli(&format!("sync w --expect {}", found["digest"].as_str().unwrap())).json(0);
    assert_eq!(
        sandbox.on_host("cd p; git rev-parse HEAD; git status --short --untracked-files=no; cat .env"),
        own + "\n M add.py\nKEY=the-dotenv-secret"
    );
}

#[test]
fn a_patch_and_a_sync_each_give_the_host_every_kind_of_change() {
    let sandbox = with_project(
        "mkdir -p gone/deep to-file one two; for name in text mode gone/deep/x to-file/x to-folder to-link emptied touched; \
         do seq 30 > $name; done; printf 'a\\r\\nb' > crlf; head -c 70000 /dev/urandom > binary; ln -s text link; ln -s text to-text; \
         echo 1 > one/same; echo 2 > two/same; touch -d '2001-01-01 00:00:00' one/same two/same; : > empty; cp -a . ../patched",
        "",
    );
    assert_eq!(diff(&sandbox, "w"), [""; 0]);
    sandbox.ask(
        "w",
        "sed -i s/^15$/x/ text; chmod +x mode; rm -r gone to-file to-folder to-link to-text empty; echo now > to-file; \
         mkdir to-folder; echo in > to-folder/x; ln -s one/same to-link; echo real > to-text; ln -sf mode link; : > emptied; \
         printf 'a\\r\\nc' > crlf; head -c 100 /dev/urandom >> binary; touch touched new-empty; mv one swap; mv two one; mv swap two; \
         echo a > 'sp ace \"é\"'; printf '\\033]0;title\\007\\n' > \"$(printf 'e\\033[2J\\377')\"; printf 'lone\\rreturn\\r' > cr",
    );
    let wanted = sandbox.ask("w", LISTING);
    let (table, patch) = (sandbox.cli("diff w"), sandbox.cli("diff w --patch"));
    assert!(
        table.ok().contains("modified  +1 -1   text") && !table.ok().contains("touched"),
        "{}",
        table.ok()
    );
    assert!(!table.ok().contains('\x1b') && !patch.exited(0).contains(['\x1b', '\x07']));
    sandbox.write("patch", &patch.stdout);
    sandbox.on_host("cd patched; git apply ../patch");
    assert_eq!(listing(&sandbox, "patched"), wanted);

    let (before, planned) = (listing(&sandbox, "p"), sandbox.cli("sync w --dry-run").json(0));
    assert_eq!(listing(&sandbox, "p"), before);
    assert_eq!(changes(&sandbox.cli("sync w").json(0)), changes(&planned));
    assert_eq!((listing(&sandbox, "p"), diff(&sandbox, "w")), (wanted, vec![]));

    // A power cut must not take from the guest what was synced, or the next sync would take it from the host.
    sandbox.cut_power("w");
    sandbox.cli("start w").json(0);
    assert_eq!(diff(&sandbox, "w"), [""; 0]);

    // What was synced is what later changes are measured from.
    sandbox.ask("w", "sed -i s/^x$/15/ text; rm to-folder/x; mkdir hollow; echo a > open; chmod 6777 open");
    assert_eq!(
        changes(&sandbox.cli("sync w").json(0)),
        ["added hollow/", "added open", "modified text", "deleted to-folder/x"]
    );
    assert_eq!(
        sandbox.on_host("cd p; stat -c %a open; ls hollow to-folder | xargs; grep -c 15 text"),
        "755\nhollow: to-folder:\n1"
    );
}

#[test]
fn what_the_host_changed_too_is_a_conflict_and_is_never_overwritten() {
    let sandbox = with_project(
        "mkdir dir busy ../outside; for name in a b c d e dir/x busy/x; do echo old > $name; done",
        "",
    );
    sandbox.ask("w", "for name in a b d e new dir/x dir/y; do echo guest > $name; done; rm -r c busy");
    sandbox.on_host("cd p; for name in a c new busy/own; do echo host > $name; done; rm b; echo guest > d; mv dir/x ../outside; rmdir dir; ln -s ../outside dir; ln e ../outside/hard");
    let outside = listing(&sandbox, "outside");
    let expected = [
        "modified! a",
        "modified! b",
        "deleted busy/x",
        "deleted! c",
        "modified d",
        "modified! dir/x",
        "added! dir/y",
        "modified e",
        "added! new",
    ];
    assert_eq!(diff(&sandbox, "w"), expected);
    let synced = sandbox.cli("sync w");
    assert_eq!(
        (changes(&synced.json(1)), &synced.json(1)["ok"]),
        (expected.map(String::from).into(), &json!(false))
    );
    assert!(
        synced.stderr.contains("\"conflict\"") && synced.stderr.contains("a, b, c, dir/x, dir/y and 1 more")
    );
    assert_eq!(
        sandbox.on_host("cd p; cat a c new busy/* d e | xargs; [ ! -e b ]"),
        "host host host host guest guest"
    );
    assert_eq!(listing(&sandbox, "outside"), outside);

    sandbox.on_host("echo old > p/a; mv p moved; ln -s moved p");
    sandbox.cli("sync w a").failed(1, &["no longer the folder that was copied"]);
    sandbox.on_host("rm p; mv moved p");
    assert_eq!(changes(&sandbox.cli("sync w a").json(0)), ["modified a"]);
}

#[test]
fn paths_are_chosen_and_ignored_files_come_only_by_name() {
    let ignores = "mkdir src; printf 'target/\\r\\n' > .gitignore; echo '*.log' > src/.gitignore; echo old > src/kept.log; git add -f src/kept.log";
    let sandbox = with_project(&format!("git init -q; git init -q --bare bare.git; {ignores}"), "");
    let planted = "mkdir -p .git/hooks src/.GIT; echo x | tee .git/hooks/pre-commit bare.git/config src/.GIT/config > /dev/null";
    sandbox.ask("w", &format!("{planted}; mkdir -p target/release; echo x | tee a.log src/a.log src/kept.log src/b target/junk target/release/app > /dev/null; mkfifo pipe"));
    assert_eq!(diff(&sandbox, "w"), ["added a.log", "added src/b", "modified src/kept.log"]);
    assert_eq!(diff(&sandbox, "w /p/src/"), ["added src/b", "modified src/kept.log"]);
    assert_eq!(
        diff(&sandbox, "w ./target/release src/a.log .git"),
        ["added src/a.log", "added target/release/app"]
    );
    sandbox.cli("sync w typo").failed(1, &["nothing to sync at", "typo"]);
    sandbox.cli("sync w ../p").failed(1, &["is not in a folder that was copied"]);

    let digest = sandbox.cli("diff w --json").json(0)["digest"].as_str().unwrap().to_owned();
    sandbox.cli(&format!("sync w src/a.log --expect {digest}")).failed(1, &["no longer match the --expect"]);
    sandbox.ask("w", "echo y > src/b");
    sandbox.cli(&format!("sync w --expect {digest}")).failed(1, &["no longer match the --expect"]);
    sandbox.ask("w", "echo x > src/b");
    assert_eq!(changes(&sandbox.cli(&format!("sync w src/b --expect {digest}")).json(0)), ["added src/b"]);
    sandbox.cli("sync w . target/release/app").json(0);
    sandbox.on_host("cd p; [ -f target/release/app -a ! -e target/junk -a ! -e src/a.log -a ! -e src/.GIT -a ! -e .git/hooks/pre-commit ]; grep -q core bare.git/config");
}

#[test]
fn a_run_keeps_its_workspace_for_as_long_as_that_holds_an_edit() {
    let sandbox = Sandbox::ready();
    sandbox.on_host("mkdir -p p/.git/refs; echo old > p/a; echo build > p/.gitignore");
    let run = |flags: &str, script: &str| {
        sandbox.sh(&flags.split(' ').chain(["-v", "p:/p", "-w", "/p"]).collect::<Vec<_>>(), script)
    };
    let names = || sandbox.on_host("ls state/workspaces | xargs");
    run("--name same", "touch a build").ok();
    run("--name removed --rm", "echo new > a").ok();
    run("--name edited", "echo new > a; exit 3").failed(3, &["`microagent diff edited`"]);
    assert_eq!(
        (names(), sandbox.read("p/a"), diff(&sandbox, "edited")),
        ("edited".into(), "old\n".into(), vec!["modified a".into()])
    );

    let synced = run("--name synced --sync --json", "echo b > b; exit 4").json(4);
    assert_eq!(
        (changes(&synced["synced"]), &synced["kept"], sandbox.read("p/b")),
        (vec!["added b".into()], &json!(false), "b\n".into())
    );
    run("--name moved --sync --rm", "mv b build").failed(0, &["skipped build", "kept the workspace moved"]);
    run("--name committed --sync", "echo 1 > .git/refs/topic").failed(0, &["kept the workspace committed"]);

    let flags = ["--name", "clashed", "--sync", "-i", "-v", "p:/p"];
    let mut clash = sandbox.start(
        sandbox
            .script(&flags, "echo ready; read line; echo guest > /p/a")
            .stdin(std::process::Stdio::piped()),
    );
    clash.expect_line("ready");
    sandbox.write("p/a", "host");
    clash.go_on();
    clash.finish().failed(125, &["changed or protected on the host, and left alone: a"]);

    let mut killed = sandbox.start(
        &mut sandbox.script(&["--name", "killed", "-v", "p:/p"], "echo c > /p/c; echo ready; sleep 999"),
    );
    killed.expect_line("ready");
    killed.signal(Signal::KILL);
    killed.finish();
    sandbox.cli("wait killed");
    assert_eq!(
        (names(), diff(&sandbox, "killed")),
        ("clashed committed edited killed moved".into(), vec!["added c".into()])
    );
}

#[test]
fn a_sync_that_is_killed_can_be_run_again() {
    let sandbox = with_project("for n in $(seq 100); do echo old > $n; echo old > turned$n; done", "");
    for round in 0..scaled(2, 20) {
        let turn = if round % 2 == 0 { "mkdir $t; echo $n > $t/x" } else { "echo $n > $t" };
        sandbox.ask(
            "w",
            &format!("rm -r turned*; for n in $(seq 100); do echo {round} > $n; t=turned$n; {turn}; done"),
        );
        let (sync, watched) =
            (sandbox.launch("sync w"), sandbox.path(if round % 4 == 3 { "p/1" } else { "p/turned99" }));
        let stamp =
            || watched.symlink_metadata().map(|found| (found.is_dir(), found.modified().unwrap())).ok();
        let before = stamp();
        eventually("the sync has begun", || stamp() != before);
        sync.signal(Signal::KILL);
        sync.finish();
        sandbox.cli("sync w").json(0);
        assert_eq!(
            sandbox.on_host("cd p; find . | sort; cat [0-9]* | uniq"),
            sandbox.ask("w", "find . | sort") + &format!("\n{round}")
        );
    }
}

#[test]
fn the_baseline_goes_with_the_disk_into_forks_clones_and_snapshots() {
    let sandbox = with_project("echo 0 > a", "");
    sandbox.ask("w", "echo 1 > a");
    sandbox.cli("snapshot create w --tag before").json(0);
    sandbox.cli("sync w").json(0);
    sandbox.ask("w", "echo 1 > b");
    sandbox.cli("fork w child").json(0);
    sandbox.cli("sync w").json(0);
    sandbox.ask("child", "echo 2 > a");
    assert_eq!(changes(&sandbox.cli("sync child a").json(0)), ["modified a"]);

    // The snapshot never had b, and must not seem to have deleted it.
    sandbox.cli("halt w").json(0);
    sandbox.cli("clone w twin").json(0);
    sandbox.cli("start w --from-snapshot before").json(0);
    assert_eq!([diff(&sandbox, "w"), diff(&sandbox, "twin")], [vec!["modified! a"], vec![]]);
    sandbox.cli("quarantine w").json(0);
    sandbox.cli("sync w").failed(1, &["quarantined"]);
    assert_eq!(diff(&sandbox, "w"), ["modified! a"]);
}

#[test]
fn a_spec_file_mounts_folders_and_only_what_changed_is_read() {
    let sandbox = Sandbox::ready();
    sandbox.on_host("mkdir -p in/app in/docs in/lib; echo 1 | tee in/app/a in/app/key.pem in/docs/a in/lib/a; head -c 16000000 /dev/urandom > in/app/big");
    let _socket = UnixListener::bind(sandbox.path("in/app/socket")).unwrap();
    let volumes = "volumes:\n- {src: app, dst: /app, exclude: ['*.pem']}\n- {src: docs, dst: /docs, mode: ro}\n- ./lib:/lib2\n";
    sandbox.write(
        "in/microagent.yaml",
        format!("name: w\nimage: local/busybox\nprofile: tiny\nresources: {{sizeMiB: 64}}\n{volumes}"),
    );
    let created = sandbox.cli("create --file in/microagent.yaml");
    assert!(
        created.json(0)["artifacts"]["ingress"][0]["kind"] == "folder"
            && created.stderr.contains("app without its sockets, pipes and devices: socket")
    );
    sandbox.cli("start w").json(0);
    assert_eq!(sandbox.ask("w", "ls /app | xargs; touch /docs/a 2>&1 | grep -c Read-only"), "a big\n1");
    let free: u32 = sandbox.ask("w", "df -m /app | awk 'END { print $4 }'").parse().unwrap();
    assert!((64..100).contains(&free), "{free}");

    let sectors = || {
        sandbox
            .ask("w", "cat /sys/block/vd*/stat | awk '{ sum += $3 } END { print sum }'")
            .parse::<u32>()
            .unwrap()
    };
    sandbox.ask("w", "echo 2 | tee /app/a /lib2/a");
    let before = sectors();
    assert_eq!(diff(&sandbox, "w"), ["modified a"; 2]);
    assert!(sectors() - before < 1000);
    sandbox.cli("diff w --patch").failed(1, &["a patch is for one folder"]);
    sandbox.on_host("git init -q in");
    sandbox.write("patch", sandbox.cli("diff w --patch --json /lib2").json(0)["patch"].as_str().unwrap());
    assert_eq!(sandbox.on_host("cd in/lib; git apply ../../patch; cat a"), "2");
    sandbox.cli("diff w --bundle out /app").failed(1, &["has no git"]);
}

#[test]
fn ignored_and_dotenv_files_stay_out_unless_they_are_included_or_named() {
    let sandbox = Sandbox::ready();
    sandbox.on_host(
        "mkdir -p p/node_modules/kept p/node_modules/other p/venv/bin p/app p/build; cd p; git init -q; \
         printf 'node_modules/\\n*.log\\nbuild\\n' > .gitignore; echo '*' > venv/.gitignore; echo '*.swp' > ../ignore; \
         git config --global core.excludesFile \"$PWD/../ignore\"; mkdir -p .git/info; echo private >> .git/info/exclude; \
         touch a a.log a.swp private .env.example node_modules/kept/a node_modules/other/a venv/bin/python build/tracked build/a; \
         echo the-secret | tee .env app/.env.local node_modules/kept/.env .env.test; git add -f .env.example build/tracked",
    );
    let list = "cd /p; find . -name .git -prune -o -type f -print | sort | xargs";
    let plain = sandbox.sh(&["-v", "p:/p:ro", "-v", "p/venv:/venv:ro"], &format!("{list}; ls /venv/bin"));
    assert_eq!(plain.exited(0), "./.env.example ./.gitignore ./a ./build/tracked\npython\n");
    let [notice] = plain.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{}", plain.stderr) };
    assert!(notice.contains(": .env, .env.test, a.log, a.swp, app and 4 more. --include"), "{notice}");

    let flags = "--include ./node_modules/kept --include *.log --include .env.test -v p:/p:ro";
    assert_eq!(
        sandbox.sh(&flags.split(' ').collect::<Vec<_>>(), list).exited(0),
        "./.env.example ./.env.test ./.gitignore ./a ./a.log ./build/tracked ./node_modules/kept/a\n"
    );
}

#[test]
fn what_the_guests_own_rules_ignore_is_counted_and_a_link_out_is_a_conflict() {
    let sandbox = with_project("echo old > a; echo host > .env; echo '*.log' > .gitignore", "");
    sandbox.ask(
        "w",
        "mkdir -p .venv/lib .cache/v; touch .venv/a .venv/lib/b .cache/v/c a.log .env; echo .venv > .gitignore; \
         echo '*' > .cache/.gitignore; ln -s .gitignore inside; ln -s ../outside up; ln -sf /etc/passwd a",
    );
    let found = sandbox.cli("diff w --json").json(0);
    assert_eq!(changes(&found), ["modified .gitignore", "modified! a", "added inside", "added! up"]);
    let skipped = json!([
        { "path": ".cache", "reason": "ignored", "files": 2 },
        { "path": ".env", "reason": "excluded" },
        { "path": ".venv", "reason": "ignored", "files": 2 },
        { "path": "a.log", "reason": "ignored" },
    ]);
    assert_eq!(found["folders"][0]["skipped"], skipped);
    assert!(
        sandbox.cli("diff w").ok().contains("the guest's own rules, unless named: 4 files in .cache, .venv")
    );

    sandbox.cli("sync w . .venv/lib").json(1);
    assert_eq!(
        sandbox.on_host("cd p; find . -type l -o -path './.venv/*' | sort | xargs; cat a"),
        "./.venv/lib ./.venv/lib/b ./inside\nold"
    );
    sandbox.on_host("ln -s ../outside p/up");
    assert_eq!(diff(&sandbox, "w up"), ["added up"]);
}

#[test]
fn one_file_can_be_copied_and_any_name_can() {
    let sandbox = Sandbox::ready();
    sandbox.on_host(
        "mkdir p; echo ro > app.toml; echo old > notes; echo beside > other; \
         for n in $(seq 300); do echo $n > p/$(printf 'caf\\351-with-a-long-name-')$n; done; ln -s $(printf '\\377') p/link",
    );
    sandbox.create("w", "-v app.toml:/p/etc/app.toml:ro -v notes:/notes -v p:/p --tmpfs /p/cache");
    sandbox.cli("start w").json(0);
    let script = "cat /p/etc/app.toml; (echo x > /p/etc/app.toml) 2> /dev/null || echo refused; echo new >> /notes; \
                  cat $(seq 300 | sed s,^,/p/$(printf 'caf\\351-with-a-long-name-'),) | wc -l; readlink /p/link | od -An -tx1";
    assert_eq!(sandbox.ask("w", script), "ro\nrefused\n300\n ff 0a");
    // Root can reach the rest of the file's disk.
    sandbox.ask("w", "mkdir /disk; mount $(awk '$2 == \"/notes\" { print $1 }' /proc/mounts) /disk; touch $(dirname /disk/*/notes)/planted");
    assert_eq!(changes(&sandbox.cli("sync w").json(0)), ["modified notes"]);
    assert_eq!((sandbox.read("notes"), sandbox.places_with("beside")), ("old\nnew\n".into(), vec![]));
}

#[test]
fn a_copied_folders_disk_grows_with_the_root() {
    let sandbox = with_project("echo old > a", "--size-mib 16");
    sandbox.inside("head -c 100000000 /dev/zero > big").exited(1);
    sandbox.cli("halt w").json(0);
    sandbox.cli("start w --size-mib 128").json(0);
    sandbox.ask("w", "head -c 100000000 /dev/zero > big");
    assert_eq!(diff(&sandbox, "w"), ["added big"]);
}

#[test]
fn all_the_free_space_of_a_large_copy_can_be_used_and_can_grow() {
    let sandbox = with_project("echo old > a", "--size-mib 2048");
    let fill = |mib: u32| {
        let script = format!(
            "mkdir d{mib}; fallocate -l {mib}M d{mib}/big; echo in > d{mib}/x; sync; dmesg | grep -ci 'EXT4-fs.*error'"
        );
        assert_eq!(sandbox.ask("w", &format!("{script} || true")), "0");
    };
    fill(2040);
    sandbox.cli("halt w").json(0);
    sandbox.cli("start w --size-mib 3072").json(0);
    fill(1000);
    assert_eq!(
        sandbox.ask("w", "cat a d*/x | xargs; du -m . | awk 'END { print ($1 >= 3040) }'"),
        "old in in\n1"
    );
}

#[test]
fn a_run_with_no_edit_leaves_nothing_in_use_unless_it_was_quarantined() {
    let sandbox = Sandbox::ready().with_own_busybox();
    sandbox.write("p/a", "old\n");
    let mut marked = sandbox.script(&["--name", "w", "-i", "-v", "p:/p"], "echo ready; read line");
    let mut marked = sandbox.start(marked.stdin(std::process::Stdio::piped()));
    marked.expect_line("ready");
    // A quarantine is stored before the supervisor hears of it.
    sandbox.write("state/workspaces/w/quarantine.json", "");
    marked.go_on();
    marked.finish().failed(0, &["kept the workspace w"]);
    sandbox.cli("delete --force w").json(0);

    assert_eq!(sandbox.sh(&["--json", "-v", "p:/p"], "cat /p/a").json(0)["kept"], false);
    assert_eq!(sandbox.on_host("find state/workspaces state/runs -mindepth 1"), "");
    sandbox.cli("images rm local/busybox").json(0);
}
