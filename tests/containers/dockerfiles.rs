//! Varied Dockerfiles give the same image as `docker build` does in a workspace, with its default settings.

use std::os::unix::fs::symlink;

use microagent_tests::Sandbox;
use microagent_tests::reference::{assert_same_tree, disks_tree, umocis_tree};
use serde_json::Value;

use crate::docker::load_busybox;

/// Each starts with a line of `## `, its name, and the flags to build it with.
const DOCKERFILES: &str = include_str!("dockerfiles.txt");

const CONTEXT: &str = r#"
    mkdir -p app/src/deep/er app/empty app/cache/keep app/docs 'app/with space'; cd app
    echo main > src/main.c; echo util > src/util.c; echo head > src/util.h; echo deep > src/deep/er/file
    echo log > src/deep/a.log; echo drop > cache/drop; echo keep > cache/keep/it; echo env > .env
    echo readme > docs/README.md; echo notes > docs/notes.md; echo spaced > 'with space/naïve file'
    printf '#!/bin/sh\necho ran\n' > run.sh; chmod 4750 run.sh; chmod 700 empty; ln src/main.c linked.c
    head -c 3000000 /dev/urandom > large; tar czf src.tar.gz --owner 7 --group 8 src
    printf '**/*.log\ncache\n!cache/keep\n' > .dockerignore
    cd ..; mkdir files; printf '*\n!docs/*.md\ndocs/notes.md\n' > files/own-ignore-file.dockerignore; echo s3cret > token
"#;

/// The times of the files that a step makes differ between any two builds.
fn without_times(tree: &str) -> String {
    Vec::from_iter(tree.lines().map(|line| line.split(" links, ").next().unwrap())).join("\n")
}

#[test]
#[ignore = "slow"]
fn every_dockerfile_gives_the_same_tree_and_configuration_as_docker() {
    let sandbox = Sandbox::ready();
    sandbox.on_host(CONTEXT);
    symlink("main.c", sandbox.path("app/src/link")).unwrap();
    symlink("/etc/nowhere", sandbox.path("app/dangling")).unwrap();
    let mut cases = Vec::new();
    for section in DOCKERFILES.split("## ").skip(1) {
        let (title, text) = section.split_once('\n').unwrap();
        let (name, flags) = title.split_once(' ').unwrap_or((title, ""));
        sandbox.write(&format!("files/{name}"), text);
        cases.push((name, format!("-t local/{name} -f files/{name} {flags} app")));
    }
    assert!(cases.len() >= 20);

    sandbox.cli("create w --image local/docker --docker -w /work --cpus 1 --memory 1g").json(0);
    sandbox.cli("start w").json(0);
    load_busybox(&sandbox, "docker");
    for path in ["app", "files", "token"] {
        sandbox.cli(&format!("cp {path} w:/work")).exited(0);
    }
    // `cp` drops the setuid bit.
    sandbox.ask("w", "chmod 4750 app/run.sh");

    for (name, flags) in cases {
        println!("building {name}");
        let mut ours = sandbox.command(&shlex::split(&format!("build --cpus 1 {flags}")).unwrap());
        let ours = std::thread::scope(|scope| {
            let ours = scope.spawn(|| sandbox.start(ours.env("FROM_HOST", "passed on")).finish().json(0));
            let direct = format!(
                "FROM_HOST='passed on' docker build {flags} && docker save -o /{name}.tar local/{name}"
            );
            sandbox.inside(&direct).exited(0);
            ours.join().unwrap()
        });

        sandbox.cli(&format!("cp w:/{name}.tar .")).exited(0);
        sandbox.cli(&format!("images save local/{name} --out ours.tar")).exited(0);
        sandbox.on_host(&format!("skopeo copy --quiet docker-archive:{name}.tar oci:{name}:latest"));
        let disk = ours["images"][0]["output_path"].as_str().unwrap();
        let trees = [disks_tree(disk.as_ref()), umocis_tree(&sandbox.path(name))]
            .map(|tree| without_times(&tree.unwrap()));
        assert_same_tree(&trees[0], &trees[1]);

        let [ours, direct] = ["ours", name].map(|archive| {
            let json =
                sandbox.on_host(&format!("skopeo inspect --config --raw docker-archive:{archive}.tar"));
            let config: Value = serde_json::from_str(&json).unwrap();
            // Each of Docker's stores makes up a history of its own for a base image that has none.
            let history = config["history"].as_array().unwrap().iter();
            let own_steps = history.filter(|step| step["comment"] == "buildkit.dockerfile.v0");
            let steps = Vec::from_iter(own_steps.map(|step| step["created_by"].clone()));
            (config["config"].clone(), config["architecture"].clone(), steps)
        });
        assert_eq!(ours, direct, "{name}");
    }
}
