//! Ports that are published at any time, and a development server behind one.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use microagent_tests::{Sandbox, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::folders::diff;
use crate::jobs;

/// The body of `/` on a port of the host, if a server answers there.
pub fn get(port: u64) -> Option<String> {
    let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", port as u16)).ok()?, String::new());
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut reply)).ok()?;
    Some(reply.split_once("\r\n\r\n")?.1.trim_end().into())
}

/// Returns the host's port.
pub fn publish(sandbox: &Sandbox, guest_port: u16) -> u64 {
    sandbox.cli(&format!("port add w 0:{guest_port}")).json(0)["hostPort"].as_u64().unwrap()
}

fn published(sandbox: &Sandbox) -> Value {
    let ports = sandbox.cli("port list w").json(0);
    ports["published"]
        .as_array()
        .unwrap()
        .iter()
        .map(|port| json!([port["hostPort"], port["guestPort"]]))
        .collect()
}

/// It reads its page only when inotify says that a file has changed.
const DEV_SERVER: &str = r#"
import ctypes, http.server, os, threading
libc = ctypes.CDLL(None)
events = libc.inotify_init()
libc.inotify_add_watch(events, b".", 0x8 | 0x80)
page = open("page", "rb").read()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(page)
server = http.server.HTTPServer(("127.0.0.1", 3000), Handler)
threading.Thread(target=server.serve_forever).start()
while os.read(events, 4096):
    page = open("page", "rb").read()
    print("reloaded", page.decode().strip(), flush=True)
"#;

#[test]
fn a_dev_server_on_loopback_is_reached_reloads_after_a_host_edit_and_leaves_its_log() {
    let sandbox = Sandbox::ready();
    sandbox.write("p/server.py", DEV_SERVER);
    sandbox.write("p/page", "first\n");
    sandbox.cli("create w --image local/debian --profile tiny --size-mib 16 -v p:/p -w /p").json(0);
    sandbox.cli("start w").json(0);
    let id = jobs::start(&sandbox, "", "exec python3 server.py");
    let listening = json!([{ "protocol": "tcp", "address": "127.0.0.1", "port": 3000 }]);
    eventually("it listens", || sandbox.cli("port list w").json(0)["listening"] == listening);
    let port = publish(&sandbox, 3000);
    assert_eq!(get(port).unwrap(), "first");

    let mut watch = sandbox.launch("push w --watch");
    watch.expect_line(r#"{"ok":true,"dry_run":false,"folders":[]}"#);
    sandbox.write("p/page", "second\n");
    eventually("it has reloaded", || get(port).unwrap() == "second");
    // As editors save, and in a folder that is new.
    sandbox.on_host("cd p; mkdir -p a/b; echo deep > a/b/c; echo third > .page.tmp; mv .page.tmp page");
    eventually("it has reloaded again", || get(port).unwrap() == "third");
    sandbox.on_host("echo deeper > p/a/b/c");
    eventually("the new folder is watched", || sandbox.inside("cat a/b/c").stdout == b"deeper\n");
    eventually("what was pushed is no change", || diff(&sandbox, "w").is_empty());
    watch.signal(Signal::TERM);
    watch.finish();

    sandbox.cli(&format!("jobs kill w {id}")).json(0);
    let log = sandbox.cli(&format!("jobs logs w {id}"));
    assert!(
        log.exited(0).contains("reloaded second\n") && log.stderr.contains("\"GET / HTTP/1.0\" 200"),
        "{}",
        log.stderr
    );
    assert_eq!(get(port), None);
}

#[test]
fn ports_come_and_go_and_reach_either_loopback_with_or_without_a_network() {
    for network in ["--no-network", ""] {
        let sandbox = Sandbox::with_workspace(&format!("{network} -p 0:4"));
        let serve = "for at in 127.0.0.1:4 [::1]:6 0.0.0.0:8; do mkdir /${at##*:}; echo $at > /${at##*:}/index.html; httpd -p $at -h /${at##*:}; done";
        sandbox.ask("w", serve);
        let ports = [published(&sandbox)[0][0].as_u64().unwrap(), publish(&sandbox, 6), publish(&sandbox, 8)];
        assert_eq!(ports.map(|port| get(port).unwrap()), ["127.0.0.1:4", "[::1]:6", "0.0.0.0:8"]);
        assert_eq!(get(publish(&sandbox, 9)), None);

        let taken = TcpListener::bind("127.0.0.1:0").unwrap();
        let before = published(&sandbox);
        sandbox.cli(&format!("port add w {}:4", taken.local_addr().unwrap().port())).failed(1, &["conflict"]);
        sandbox.cli(&format!("port add w {}:6", ports[0])).failed(1, &["conflict"]);
        sandbox.cli("port add w http").failed(1, &["http"]);
        sandbox.cli("port rm w 1").failed(1, &["not_found", "port list"]);
        assert_eq!(published(&sandbox), before);

        sandbox.cli(&format!("port rm w {}", ports[1])).json(0);
        sandbox.cli("port rm w 0:9").json(0);
        assert_eq!(published(&sandbox), json!([[ports[0], 4], [ports[2], 8]]));
        assert!(
            TcpStream::connect(("127.0.0.1", ports[1] as u16)).is_err()
                || get(ports[1]).as_deref() != Some("[::1]:6")
        );

        sandbox.cli("restart w").json(0);
        sandbox.ask("w", "httpd -p 8 -h /8");
        assert_eq!(get(published(&sandbox)[1][0].as_u64().unwrap()).unwrap(), "0.0.0.0:8");
    }
}
