//! OpenSSH's clients and rsync, with their default flags and the stanza that `ssh-config` prints.

use std::io::Write;
use std::net::TcpListener;

use microagent_tests::{Finished, Running, Sandbox, eventually, read_until};
use rustix::process::Signal;

use crate::folders::LISTING;
use crate::ports::get;

/// The clients read `~/.ssh/config` from the home folder in `/etc/passwd`, so here they are given it with `-F`.
pub fn write_config(sandbox: &Sandbox, flags: &str) {
    sandbox.write("ssh.conf", sandbox.cli(&format!("ssh-config {flags}")).ok());
}

fn launch(sandbox: &Sandbox, script: &str) -> Running {
    let clients = "for client in ssh scp sftp; do eval \"$client() { command $client -F ssh.conf \\\"\\$@\\\"; }\"; done";
    let mut shell = sandbox.program("sh");
    // The stanza alone must find the workspace.
    shell.env_remove("MICROAGENT_STATE_DIR").env_remove("MICROAGENT_BACKEND").env("LANG", "fr_FR.UTF-8");
    sandbox.start(shell.args(["-ec", &format!("{clients}; {script}")]))
}

pub fn run(sandbox: &Sandbox, script: &str) -> Finished {
    launch(sandbox, script).finish()
}

fn with_user() -> Sandbox {
    let user =
        "echo me:x:1234:56::/home/me:/bin/sh >> /etc/passwd; mkdir -p /home/me; chown 1234:56 /home/me";
    let sandbox = Sandbox::with_workspace("--no-network -u 1234:56");
    sandbox.microagent(&["exec", "-u", "0", "w", "--", "sh", "-c", user]).ok();
    write_config(&sandbox, "");
    sandbox
}

#[test]
fn ssh_runs_commands_and_shells_in_busybox() {
    let sandbox = with_user();
    let told = run(
        &sandbox,
        "echo in | ssh w.microagent 'cat; echo $USER $(id -u) $PWD $LANG; echo err >&2; exit 7'",
    );
    assert_eq!((told.exited(7), &*told.stderr), ("in\nme 1234 /home/me\n", "err\n"));
    assert_eq!(run(&sandbox, "ssh -o SetEnv=A=b root@w.microagent 'id -u; echo $A'").ok(), "0\nb\n");
    let both_ways = "head -c 6000000 /dev/urandom > big; ssh w.microagent cat < big | cmp - big";
    run(&sandbox, both_ways).ok();
    // A client that leaves while its input is not being read.
    let flood = launch(&sandbox, "ssh w.microagent 'touch /tmp/begun; exec sleep 777' < big");
    eventually("it has begun", || sandbox.inside("test -e /tmp/begun").code == 0);
    flood.signal(Signal::TERM);
    flood.finish();
    eventually("its command is gone", || sandbox.inside("ps | grep -q 'slee[p] 777'").code == 1);
    run(&sandbox, "ssh nobody-here@w.microagent true").failed(255, &["nobody-here"]);
    run(&sandbox, "ssh other.microagent true").failed(255, &["there is no workspace named other"]);
    assert_eq!(sandbox.cli("ssh root@w id -u").ok(), "0\n");
    assert_eq!(sandbox.cli("ssh w -- id -u").ok(), "1234\n");

    let (shell, mut terminal) = sandbox.launch_on_terminal("ssh w");
    read_until(&mut terminal, "$ ");
    terminal.write_all(b"(trap '' HUP; exec sleep 1234) & stty size; sleep 4321\n").unwrap();
    read_until(&mut terminal, "30 100");
    let sleeps = || sandbox.ask("w", "ps | grep -o 'sleep [14][0-9]*$' | sort | xargs");
    eventually("both have started", || sleeps() == "sleep 1234 sleep 4321");
    shell.signal(Signal::HUP);
    shell.finish();
    eventually("the connection's server has ended", || {
        sandbox.processes().iter().all(|(_, line)| !line.contains("--stdio"))
    });
    assert_eq!(sleeps(), "sleep 1234");

    sandbox.cli("halt w").json(0);
    run(&sandbox, "ssh w.microagent true").failed(255, &["halted", "start"]);
}

#[test]
fn scp_and_sftp_need_nothing_of_the_image_and_write_as_the_sessions_user() {
    let sandbox = with_user();
    sandbox.on_host("mkdir -p tree/empty 'tree/a b'; head -c 3000000 /dev/urandom > 'tree/a b/big'; echo x > tree/run; chmod 750 tree/run; touch -d 2020-01-02 tree/run");
    run(&sandbox, "scp -rp tree w.microagent: && scp -rp w.microagent:tree back && scp tree/run root@w.microagent:/tmp/roots").ok();
    assert_eq!(
        sandbox.on_host(&format!("cd back; {LISTING}; stat -c %Y run")),
        sandbox.on_host(&format!("cd tree; {LISTING}; stat -c %Y run"))
    );
    assert_eq!(
        sandbox.ask("w", "stat -c %u:%g /home/me/tree /home/me/tree/run /tmp/roots | xargs"),
        "1234:56 1234:56 0:0"
    );
    run(&sandbox, "scp tree/run w.microagent:/etc/passwd").failed(1, &["Permission denied"]);
    run(&sandbox, "scp 'w.microagent:~/tree/r*' home-run; cmp home-run tree/run").ok();

    let batch = "pwd\nmkdir d\ncd d\nput tree/run one\nput tree/run two\nrename one two\nln -s two link\nln two hard\nchmod 600 two\n\
                 get link got\nls -l\ndf\nrm hard\n-rmdir /home/me/d\n";
    sandbox.write("batch", batch);
    let session = run(&sandbox, "sftp -b batch w.microagent");
    for expected in ["Remote working directory: /home/me", "-rw------- ", "Avail"] {
        assert!(session.exited(0).contains(expected), "{expected}: {}", session.exited(0));
    }
    assert_eq!(
        (sandbox.read("got"), sandbox.ask("w", "cd /home/me/d; ls | xargs; readlink link")),
        ("x\n".into(), "link two\ntwo".into())
    );
}

#[test]
fn rsync_works_once_the_guest_has_it() {
    let sandbox = with_user();
    let files = "$(which rsync) $(LD_TRACE_LOADED_OBJECTS=1 rsync | grep -o '/[^ ]*')";
    run(&sandbox, &format!("tar -chf - {files} 2> /dev/null | ssh root@w.microagent tar -xf - -C /")).ok();
    sandbox.on_host("mkdir -p tree/a; head -c 2000000 /dev/urandom > tree/a/big; ln -s a/big tree/link; echo x > tree/gone");
    let rsync = "rsync -a --delete -e 'ssh -F ssh.conf'";
    let script = format!(
        "{rsync} tree/ w.microagent:tree; rm tree/gone; echo more >> tree/a/big; {rsync} tree/ w.microagent:tree; {rsync} w.microagent:tree/ back"
    );
    run(&sandbox, &script).ok();
    assert_eq!(
        sandbox.on_host(&format!("cd back; {LISTING}")),
        sandbox.on_host(&format!("cd tree; {LISTING}"))
    );
    assert_eq!(sandbox.ask("w", "stat -c %u /home/me/tree/a/big"), "1234");
}

#[test]
fn local_forwarding_works_and_the_way_back_is_only_for_those_who_ask() {
    let sandbox = with_user();
    sandbox.ask("w", "echo page > /tmp/index.html; httpd -p 127.0.0.1:3000 -h /tmp");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let tunnel = launch(&sandbox, &format!("ssh -N -L {port}:localhost:3000 w.microagent"));
    eventually("the tunnel is open", || get(port.into()).as_deref() == Some("page"));
    assert!((0..20).all(|_| get(port.into()).is_some()));

    // Our side's port leads back into the guest, through the first tunnel.
    let remote = format!(
        "ssh -o ExitOnForwardFailure=yes -R 4000:127.0.0.1:{port} w.microagent wget -qO- 127.0.0.1:4000"
    );
    run(&sandbox, &remote).failed(255, &["remote port forwarding failed"]);
    let agent = "ssh-agent sh -c 'ssh -F ssh.conf -A w.microagent \"echo \\${SSH_AUTH_SOCK:-none}; test -S \\\"\\$SSH_AUTH_SOCK\\\"\"'";
    assert_eq!(run(&sandbox, agent).exited(1), "none\n");

    write_config(&sandbox, "w --forward-agent --remote-forward");
    assert_eq!(run(&sandbox, &remote).ok(), "page\n");
    let files = "$(which ssh-add) $(LD_TRACE_LOADED_OBJECTS=1 ssh-add | grep -o '/[^ ]*')";
    run(&sandbox, &format!("tar -chf - {files} 2> /dev/null | ssh root@w.microagent tar -xf - -C /")).ok();
    assert_eq!(
        run(&sandbox, "ssh-agent ssh -F ssh.conf w.microagent ssh-add -l").exited(1),
        "The agent has no identities.\n"
    );
    tunnel.signal(Signal::TERM);
    tunnel.finish();
}
