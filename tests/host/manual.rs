//! The examples of the manual.

use microagent_tests::manual::blocks;
use microagent_tests::{Sandbox, eventually, program};

const GETTING_STARTED: &str = include_str!("../../docs/getting-started.md");

#[test]
fn getting_started_and_the_snapshots_that_go_on_from_it() {
    let [one, workspace, job] =
        ["One command", "A workspace", "A job"].map(|part| blocks(GETTING_STARTED, part, "sh"));
    let snapshots = blocks(include_str!("../../docs/snapshots.md"), "# ", "sh");
    let (sandbox, last) = (Sandbox::ready(), "microagent delete research");
    let run = sandbox
        .follow(&program(), &[one, workspace.replace(last, &format!("{snapshots}{last}")), job].concat());
    assert!(run.exited(0).starts_with("42\n"));
    assert_eq!(sandbox.read("project/result.txt"), "hello\n");
    assert!(sandbox.read("project/report.txt").contains("UTC"));
}

#[test]
fn a_project_is_worked_on_and_brought_back() {
    let start = "export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@example.test GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@example.test
                 git init -qb main; git config user.name a; git config user.email a@example.test
                 echo 'print(\"teh\")' > app.py; git add app.py; git commit -qm one\n";
    let (sandbox, steps) = (Sandbox::ready(), blocks(include_str!("../../docs/folders.md"), "# ", "sh"));
    let steps =
        steps.replace("DIGEST", r#"$(microagent diff job --json | grep -o 'sha256:[0-9a-f]*' | head -n 1)"#);
    let run =
        sandbox.follow(&program(), &format!("{start}{steps}git log -1 --format=%s microagent/job/main"));
    assert!(run.exited(0).ends_with("Fix it\n"));
    assert_eq!(sandbox.read("project/app.py"), "print(\"the\")\n");
}

#[test]
fn the_working_day_ends_with_the_agents_commit_and_the_persons_edit() {
    let start = "export HOME=$PWD/..; echo the-real-key > ~/.anthropic-key
                 git init -qb main; git config user.name a; git config user.email a@example.test
                 printf '<h1>Helo</h1>\\n<p>Text</p>\\n' > index.html; git add .; git commit -qm one\n";
    let page = include_str!("../../docs/working-day.md");
    let steps =
        ["Make", "Start", "Set", "Work", "Review", "End"].map(|part| blocks(page, part, "sh")).concat();
    let sandbox = Sandbox::ready();
    let run =
        sandbox.follow(&program(), &format!("{start}{steps}git log -1 --format=%s main; git status --short"));
    let printed = run.exited(0);
    assert!(
        printed.contains("\nsk-ant-")
            && !printed.contains("the-real-key")
            && printed.ends_with("Fix the greeting\n M index.html\n"),
        "{printed}"
    );
    assert_eq!(
        sandbox.read("project/index.html"),
        "<h1>Hello</h1>\n<p>Text</p>\n<footer>Made here</footer>\n"
    );
}

#[test]
fn the_spec_file_makes_a_server() {
    let sandbox = Sandbox::ready();
    sandbox.write("microagent.yaml", blocks(include_str!("../../docs/spec-file.md"), "# ", "yaml"));
    sandbox.write("site/index.html", "served\n");
    sandbox.cli("create").json(0);
    sandbox.cli("start research").json(0);
    let fetch = r#"exec research -- python3 -c 'import urllib.request as r; print(r.urlopen("http://localhost:8000").status)'"#;
    eventually("it serves", || sandbox.cli(fetch).stdout == b"200\n");
}

#[test]
fn the_tutorial_shows_the_code_that_is_built() {
    let code = |heading| blocks(include_str!("../../docs/tutorial.md"), heading, "rust");
    assert!(include_str!("../../cli/examples/shout/main.rs").contains(&code("Make")));
    assert!(include_str!("../../cli/examples/shout/shout.rs").contains(&code("Write")));
}

#[test]
fn the_recipes_that_need_no_registry_run() {
    let page = include_str!("../../docs/recipes.md");
    let headings = ["Run a script", "Try several", "Prepare once", "Get a file"];
    let script = format!(
        "echo 'print(6 * 7)' > script.py\n{}",
        headings.map(|part| blocks(page, part, "sh")).concat()
    );
    let sandbox = Sandbox::ready();
    let run = sandbox.follow(&program(), &script);
    assert!(run.exited(0).starts_with("42\n") && run.exited(0).contains("\nprepared\n"));
    assert_eq!([sandbox.read("project/answer"), sandbox.read("project/out/report")], ["two\n", "done\n"]);
}
