//! Git repositories that are copied in, and the commits that come back.

use microagent_tests::Sandbox;

use crate::folders::{changes, with_project};

const AUTHOR: &str = "[user]\n\tname = A Person\n\temail = person@example.com\n";

/// A sandbox whose user has a name for git, and in which `script` has run.
pub fn with_repositories(script: &str) -> Sandbox {
    let sandbox = Sandbox::ready();
    let settings = "[init]\n\tdefaultBranch = main\n[protocol \"file\"]\n\tallow = always\n";
    sandbox.write("gitconfig", format!("{AUTHOR}{settings}"));
    sandbox.on_host(script);
    sandbox
}

/// Returns what `create` said.
pub fn start_debian(sandbox: &Sandbox, flags: &str) -> String {
    let created = sandbox.cli(&format!("create w --image local/debian --profile tiny --size-mib 16 {flags}"));
    created.json(0);
    sandbox.cli("start w").json(0);
    created.stderr
}

/// Writes a bundle of the repository at `path` in the guest, and runs the command that is printed in `clone`.
fn fetch(sandbox: &Sandbox, path: &str, clone: &str) {
    let printed = sandbox.cli(&format!("diff w --bundle \"it's a bundle\" {path}"));
    let command = printed.ok().split('`').nth(1).unwrap();
    sandbox.on_host(&format!("cd {clone}; {command}"));
}

#[test]
fn a_worktree_with_a_submodule_works_in_the_guest_without_its_secrets() {
    let sandbox = with_repositories(
        "git init -q lib; echo lib > lib/a; git -C lib add a; git -C lib commit -qm lib; \
         git init -q main; cd main; echo .env > .gitignore; echo 1 > a; git submodule -q add ../lib; git add .; git commit -qm first; \
         git worktree add -q ../tree -b topic; cd ../tree; git submodule -q update --init; echo KEY=secret-dotenv > .env; \
         git remote add origin https://me:secret-url@example.com/a.git; \
         git -C lib remote set-url origin https://secret-submodule@example.com/lib.git; \
         git config http.https://example.com/.extraHeader 'Authorization: Bearer secret-header'; \
         git config url.https://secret-rewrite@example.com/.insteadOf https://example.com/; \
         echo https://me:secret-stored@example.com > ../main/.git/credentials; \
         GIT_REFLOG_ACTION='pull https://secret-reflog@example.com/a.git' git commit -q --allow-empty -m second",
    );
    start_debian(&sandbox, "-v tree:/work -w /work -u 1000:1000");
    let look = "git status --short --branch; git submodule status | cut -c 1; git remote get-url origin; git fsck 2>&1";
    assert_eq!(sandbox.ask("w", look), "## topic\n \nhttps://example.com/a.git");

    sandbox.ask("w", "for n in 3 4; do echo $n > a; git stash -q; done; echo 2 > a; git commit -qam change");
    fetch(&sandbox, "", "tree");
    assert_eq!(
        sandbox.on_host("git -C main log -1 --format='%an %ae %s' w/topic"),
        "A Person person@example.com change"
    );
    assert_eq!(
        sandbox.on_host(
            "cd main; for stash in $(git branch -r --list 'w/stash-*'); do git show $stash:a; done | sort"
        ),
        "3\n4"
    );
    let inner = sandbox.ask("w", "cd lib; git commit -q --allow-empty -m inner; git rev-parse HEAD");
    sandbox
        .cli("delete w")
        .failed(1, &["unsynced changes to /work/a", "unfetched commits in /work/lib/.git"]);
    fetch(&sandbox, "lib", "tree/lib");
    assert_eq!(sandbox.on_host(&format!("git -C tree/lib rev-parse w/detached-{inner:.7}")), inner);

    sandbox.cli("halt w").json(0);
    assert_eq!(sandbox.places_with("secret-"), [""; 0]);
    assert_eq!(sandbox.places_with("https://example.com/lib.git"), ["volume0.ext4"]);
    sandbox.on_host("cd tree; git merge -q --ff-only w/topic");
    sandbox.cli("delete w").json(0);
}

#[test]
fn what_is_left_out_or_filtered_is_no_change_to_the_guests_git() {
    let sandbox = with_repositories(
        "git config --global filter.large.clean 'tr a-z A-Z'; git config --global core.autocrlf true; \
         git init -q p; cd p; mkdir data logs; echo '*.bin filter=large' > .gitattributes; echo lower > model.bin; \
         printf 'one\\r\\n' > text; echo 1 | tee a data/rows logs/x; git add . 2> /dev/null; git commit -qm first; \
         git worktree add -q nested 2> /dev/null; mkdir -p .git/info; echo nested >> .git/info/exclude",
    );
    let notices = start_debian(&sandbox, "-v p:/p -w /p --exclude data --exclude logs --include nested");
    assert!(notices.contains("git filters such as LFS") && notices.contains("model.bin"), "{notices}");
    assert_eq!(sandbox.ask("w", "git status --short; git -C nested status --short; git reflog | wc -l"), "1");

    sandbox.ask("w", "printf '2\\r\\n' > a; git add -A; git commit -qam change");
    fetch(&sandbox, "", "p");
    sandbox.ask(
        "w",
        "git commit -q --amend -m amended; git checkout -q --detach; git commit -q --allow-empty -m loose",
    );
    fetch(&sandbox, "", "p");
    assert_eq!(
        sandbox.on_host(
            "cd p; git log --remotes -2 --topo-order --format=%s; git diff --name-status main w/main"
        ),
        "loose\namended\nM\ta"
    );
}

#[test]
fn a_repository_with_reftables_works_with_a_git_that_has_none() {
    // Git 2.47 made it: 400 branches, of which `topic-7` was then deleted, and an annotated tag.
    let sandbox = with_repositories("true");
    sandbox.write("p.tar.gz", include_bytes!("reftable.tar.gz"));
    sandbox.on_host("tar -xzf p.tar.gz");
    start_debian(&sandbox, "-v reftable:/p -w /p");
    let look = "git status --short --branch; git branch | wc -l; git branch --list topic-7; git describe";
    assert_eq!(sandbox.ask("w", look), "## main\n400\nv1");
    sandbox.ask("w", "git commit -q --allow-empty -m new");
    assert_eq!(sandbox.cli("diff w --json --bundle out").json(0)["commits"], 1);
}

#[test]
fn a_repository_that_is_not_the_folders_own_or_cannot_be_read_is_left_out() {
    let sandbox = with_repositories(
        "git init -q private; echo private-history > private/.git/HEAD.note; mkdir -p p/pointer p/shares/.git p/gone p/broken; \
         echo \"gitdir: $PWD/private/.git\" > p/pointer/.git; echo \"$PWD/private/.git\" > p/shares/.git/commondir; \
         echo 'gitdir: ../nowhere' > p/gone/.git; git init -q p/broken; mkfifo p/broken/.git/index; \
         git init -q --bare p/bare; git -C p/bare remote add origin https://secret-url@example.com",
    );
    let run = sandbox.sh(&["-v", "p:/p:ro"], "cd /p; find . -name .git; grep url bare/config");
    assert_eq!(run.exited(0), "\turl = https://example.com\n");
    for words in [
        "p/pointer\" as its working tree",
        "p/shares\" as its working tree",
        "nowhere",
        "index is not a regular file",
    ] {
        assert!(run.stderr.contains(words), "{words:?} is not in: {}", run.stderr);
    }
}

#[test]
fn a_sync_onto_another_branch_is_refused() {
    let commit = "git -c user.name=Test -c user.email=test@example.com commit -q";
    let sandbox =
        with_project(&format!("git init -q -b main; echo old > a; git add a; {commit} -m first"), "");
    sandbox.ask("w", "echo new > a");
    sandbox.on_host("cd p; git checkout -q -b other");
    sandbox
        .cli("sync w")
        .failed(1, &["copied on the branch main", "switched to the branch other", "--allow-branch-change"]);
    assert_eq!(sandbox.read("p/a"), "old\n");
    assert_eq!(changes(&sandbox.cli("sync w --allow-branch-change").json(0)), ["modified a"]);

    sandbox.ask("w", "echo newer > a");
    sandbox.on_host(&format!("cd p; git checkout -q main; {commit} -am second"));
    assert_eq!(changes(&sandbox.cli("sync w").json(0)), ["modified a"]);
}

#[test]
fn a_worktree_inside_its_bare_repository_is_synced() {
    let sandbox = with_repositories(
        "git init -q origin; git -C origin commit -q --allow-empty -m first; git clone -q --bare origin bare.git; \
         git -C bare.git worktree add -q main",
    );
    sandbox.sh(&["--sync", "-v", "bare.git/main:/p"], "echo new > /p/a").exited(0);
    assert_eq!(sandbox.read("bare.git/main/a"), "new\n");
}
