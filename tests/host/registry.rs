//! Pulls from a real registry.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use microagent_tests::Sandbox;
use microagent_tests::packages::program_from;

use crate::images::{greeter, skopeo_copy};

struct Registry {
    process: Child,
    address: String,
}

impl Registry {
    fn start(sandbox: &Sandbox) -> Self {
        let storage = sandbox.path("registry");
        let config = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {storage:?}}}}}\nhttp: {{addr: '127.0.0.1:0'}}\n"
        );
        fs::write(sandbox.path("registry.yml"), config).unwrap();
        let mut command = Command::new(program_from("docker-registry", "docker-registry").unwrap());
        command.arg("serve").arg(sandbox.path("registry.yml")).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let address = log
            .find_map(|line| Some(line.split_once("listening on ")?.1.split(['"', ',']).next()?.to_owned()));
        std::thread::spawn(move || log.count());
        Self { process, address: address.unwrap() }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[test]
fn an_image_is_pulled_once_and_then_runs_without_the_registry() {
    let sandbox = Sandbox::ready();
    let registry = Registry::start(&sandbox);
    let (digest, name) =
        (greeter().write_layout(&sandbox.path("layout")), format!("{}/team/app", registry.address));
    skopeo_copy(&sandbox, &["--dest-tls-verify=false", "oci:layout", &format!("docker://{name}:1")]);

    let run = sandbox.microagent(&["run", "--json", &format!("{name}:1")]).json(0);
    assert_eq!(
        [&run["result"]["stdout"], &run["image"]["resolved_ref"]],
        ["hello\n", &format!("{name}@{digest}")]
    );
    sandbox.microagent(&["run", &format!("{name}:2")]).failed(125, &["is not in the registry"]);

    drop(registry);
    assert_eq!(sandbox.microagent(&["run", &format!("{name}:1")]).ok(), "hello\n");
    sandbox
        .microagent(&["run", "--json", &format!("{name}:2")])
        .failed(125, &["Connection refused", r#""retryable":true"#]);
}
