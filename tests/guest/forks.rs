//! A fork goes on from where its parent was, as a machine of its own.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

#[cfg(target_os = "linux")]
use microagent_tests::lab::{TOKEN, in_lab};
use microagent_tests::{Sandbox, eventually, scaled};
use serde_json::Value;

/// It answers each caller with what it has in memory, what it can find out now, and what it can still do.
const SERVER: &str = r#"
import json, random, secrets
from clients import *
listener, log, old, calls = socket.create_server(("", 80)), open("/log", "a", 1), dial(WEB, 7), 0
old.setblocking(False)
while True:
    with listener.accept()[0] as caller:
        calls += 1
        print(socket.gethostname(), file=log)
        os.fsync(log.fileno())
        try:
            old.recv(1)
        except OSError as error:
            connection = type(error).__name__
        get(https("api.example"), "api.example", "/hello?" + socket.gethostname(), "Authorization: " + KEY)
        facts = [calls, open("/log").read().split(), connection, random.random(), secrets.token_hex()]
        caller.sendall(json.dumps(facts).encode())
"#;

/// Other tools have given every fork the same random numbers. Those of a generator that was seeded
/// before the fork are the same here too, as the manual says.
#[cfg(target_os = "linux")]
#[test]
fn a_program_carries_on_in_each_fork_with_its_own_disk_randomness_and_time() {
    in_lab(|lab| {
        let (sandbox, has_memory) = (&lab.sandbox, Sandbox::saves_memory());
        sandbox.write("server.py", SERVER);
        let service = "--service 'until [ -e /server.py ]; do sleep 0.2; done; exec python3 /server.py'";
        lab.create(&format!(
            "--ca-cert ca.pem --secret KEY=env:REAL --secret-host KEY=api.example {service}"
        ));
        lab.start(&[("REAL", TOKEN)]);
        sandbox.cli("cp server.py w:/").json(0);
        let call = |name: &str| -> Value {
            let script = "until grep -q ':0050 .* 0A' /proc/net/tcp; do sleep 0.2; done; exec 3< /dev/tcp/127.0.0.1/80; cat <&3";
            sandbox.microagent(&["exec", name, "--", "bash", "-c", script]).json(0)
        };
        assert_eq!(call("w")[2], "BlockingIOError");
        sandbox.ask("w", "date -s @1000000000 > /dev/null");

        let names: Vec<_> =
            (0..if has_memory { scaled(2, 20) } else { 2 }).map(|number| format!("child{number}")).collect();
        assert_eq!(sandbox.cli(&format!("fork w {}", names.join(" "))).json(0)["memory"], has_memory);
        sandbox.cli("delete --force w").json(0);
        let answers: Vec<_> = names.iter().map(|name| call(name)).collect();
        let (seen, (calls, connection)) =
            (lab.seen(), if has_memory { (2, "ConnectionResetError") } else { (1, "BlockingIOError") });
        for (name, answer) in names.iter().zip(&answers) {
            assert_eq!(
                answer.as_array().unwrap()[..3],
                serde_json::json!([calls, ["w", name], connection]).as_array().unwrap()[..]
            );
            assert!(seen.contains(&format!("GET api.example/hello?{name} {TOKEN}")), "{seen:?}");
            sandbox.assert_on_time(name);
        }
        let distinct = |index: usize| {
            answers.iter().map(|answer| answer[index].to_string()).collect::<BTreeSet<_>>().len()
        };
        assert_eq!([distinct(3), distinct(4)], [if has_memory { 1 } else { names.len() }, names.len()]);

        sandbox.ask("child0", "kill $(grep -l python3 /proc/[0-9]*/comm | cut -d / -f 3)");
        assert_eq!(sandbox.cli("wait child0").json(143)["result"]["exitCode"], 143);
    });
}

#[test]
fn a_child_can_have_other_variables_secrets_and_rules() {
    let sandbox = Sandbox::ready();
    ["old", "new"].iter().for_each(|name| sandbox.write(name, format!("{name}-secret")));
    sandbox.create("w", "--secret A=file:old --secret-deliver A --egress-only a.example -e X=1 --role chief");
    sandbox.cli("start w").json(0);
    sandbox.cli("fork w c w").failed(1, &["conflict", "already a workspace named w"]);
    if Sandbox::saves_memory() {
        sandbox.cli("fork w c").failed(1, &["conflict", "--include-secrets"]);
    }
    let flags = "--include-secrets --secret B=file:new --secret-deliver B --egress-only b.example -e Y=2 --purpose trial";
    let child = &sandbox.cli(&format!("fork w c {flags}")).json(0)["workspaces"][0];
    let fields = ["/network/allow", "/event/identity/role", "/event/identity/purpose"]
        .map(|field| child.pointer(field));
    assert_eq!(serde_json::json!(fields), serde_json::json!([["b.example"], "chief", "trial"]));
    if Sandbox::saves_memory() {
        sandbox.cli("fork w d --include-secrets --secret B=file:new --secret-host B=b.example").json(0);
        sandbox.cli("snapshot create d").failed(1, &["conflict", "--include-secrets"]);
    }
    let show = "cat /run/secrets/*; echo \" $X$Y\"";
    assert_eq!([sandbox.ask("w", show), sandbox.ask("c", show)], ["old-secret 1", "new-secret 12"]);
}

/// Each number fills a file of its own, and is then added to a list.
const WRITER: &str = "mkdir /n /dev/shm/busy; i=0; until [ -e /enough ]; do i=$((i + 1)); yes $i | head -c 20000 > /n/$i; echo $i >> /list; \
                      [ $((i % 5)) = 0 ] && sync; done; rmdir /dev/shm/busy";

#[test]
fn forks_under_load_lose_no_write() {
    let sandbox = Sandbox::with_workspace("");
    sandbox.microagent(&["exec", "--detach", "w", "--", "sh", "-c", WRITER]).exited(0);
    let mut flood = sandbox.launch(
        "exec w -- sh -c 'i=0; while [ ! -e /enough ]; do i=$((i + 1)); yes $i | head -n 9999; done'",
    );
    let lines = std::io::BufRead::lines(flood.stdout.take().unwrap());
    let is_in_order =
        |(count, line): (usize, std::io::Result<String>)| line.unwrap() == (count / 9999 + 1).to_string();
    let reader = std::thread::spawn(move || lines.enumerate().all(is_in_order));
    let check = "touch /enough; while [ -e /dev/shm/busy ]; do sleep 0.1; done; sync; echo 3 > /proc/sys/vm/drop_caches; last=$(tail -n 1 /list); \
                 [ \"$(seq $last)\" = \"$(cat /list)\" ] || echo gaps; \
                 for i in $(seq $last); do yes $i | head -c 20000; done | md5sum > /tmp/sum; \
                 (cd /n; cat $(seq $last)) | md5sum | cmp - /tmp/sum && echo $last";
    for round in 0..scaled(1, 10) {
        eventually("it has begun", || sandbox.inside("test -s /list").code == 0);
        let before: u32 = sandbox.ask("w", "tail -n 1 /list").parse().unwrap();
        sandbox.cli(&format!("fork w c{round}")).json(0);
        // Otherwise each round would have more to check than all those before it.
        sandbox.cli("pause w").json(0);
        assert!(sandbox.ask(&format!("c{round}"), check).parse::<u32>().unwrap() >= before);
        sandbox.cli(&format!("delete --force c{round}")).json(0);
        sandbox.cli("resume w").json(0);
    }
    sandbox.ask("w", check).parse::<u32>().unwrap();
    assert!(reader.join().unwrap());
    flood.finish().ok();
}

#[test]
fn a_chain_of_forks_stays_shallow_and_frees_every_layer() {
    let (sandbox, links) = (Sandbox::with_workspace(""), scaled(10, 50));
    let (mut parent, mut held) = (String::from("w"), Vec::new());
    for link in 1..=links {
        sandbox.ask(&parent, &format!("echo {link} >> /disk; echo {link} >> /dev/shm/memory; sync"));
        sandbox.cli(&format!("fork {parent} c{link}")).json(0);
        sandbox.cli(&format!("kill {parent}")).json(0);
        parent = format!("c{link}");
    }
    let all: Vec<_> = (1..=links).map(|link| link.to_string()).collect();
    let shown = sandbox
        .ask(&parent, "echo 3 > /proc/sys/vm/drop_caches; cat /disk /dev/shm/memory 2> /dev/null | xargs");
    assert_eq!(shown, vec![all.join(" "); if Sandbox::saves_memory() { 2 } else { 1 }].join(" "));
    let own = sandbox.files(&format!("workspaces/{parent}"));
    let count = |word: &str| own.iter().filter(|path| path.to_string_lossy().contains(word)).count();
    assert!((2..=8).contains(&count(".qcow2")) && count("/memory.") <= 8, "{own:?}");

    let layers =
        sandbox.files("workspaces").into_iter().filter(|path| path.to_string_lossy().contains("/disk."));
    held.extend(layers.map(|path| std::fs::File::open(path).unwrap()));
    sandbox.cli(&format!("delete --force w c{}", all.join(" c"))).json(0);
    assert!(held.iter().all(|layer| layer.metadata().unwrap().nlink() == 0));
}
