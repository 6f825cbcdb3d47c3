//! vsock ports that lead to servers of the caller's.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use microagent_tests::lab::in_lab;

const CALL: &str = r#"
    def call(port):
        with socket.socket(socket.AF_VSOCK) as channel:
            # A slow host can miss the 2 s that a call is given. Python sets that only on other families.
            with socket.socket(socket.AF_UNIX, fileno=os.dup(channel.fileno())) as twin:
                twin.setsockopt(socket.AF_VSOCK, 6, struct.pack("ll", 300, 0))
            channel.connect((2, port))
            channel.sendall(b"hi")
            channel.shutdown(socket.SHUT_WR)
            return rest(channel).decode()
    for port in [2048, 2049, 2050, 1]:
        fails(call, port)
"#;

fn answer(mut stream: impl Read + Write, name: &str) -> bool {
    let mut said = String::new();
    stream.read_to_string(&mut said).unwrap();
    !said.is_empty() && write!(stream, "{said} from {name}").is_ok()
}

#[test]
fn a_required_mediator_fails_closed() {
    in_lab(|lab| {
        let mediation = || lab.sandbox.status()["readiness"]["mediationReady"].clone();
        lab.create("--mediation 2048=127.0.0.1:9900 --vsock 2049=unix:tool.sock");
        lab.sandbox.cli("start w").failed(75, &["the mediator at 127.0.0.1:9900 does not answer"]);
        assert_eq!(lab.sandbox.status()["state"], "prepared");
        let optional = ["--mediation", "2048=127.0.0.1:9900", "--mediation-optional", "--no-network"];
        lab.sandbox.sh(&optional, "true").failed(0, &["does not answer"]);

        let tool = UnixListener::bind(lab.sandbox.path("tool.sock")).unwrap();
        std::thread::spawn(move || tool.incoming().for_each(|call| _ = answer(call.unwrap(), "the tool")));
        // It ends after its first real call.
        let serve_once = || {
            let mediator = TcpListener::bind("127.0.0.1:9900").unwrap();
            std::thread::spawn(move || mediator.incoming().any(|call| answer(call.unwrap(), "the mediator")))
        };
        let mediator = serve_once();
        lab.start(&[("ALL_PROXY", "http://proxy.example")]);
        let both = "it worked: hi from the mediator\nit worked: hi from the tool\ncut\ncut\n";
        assert_eq!((&mediation()["ready"], lab.python(CALL).ok()), (&true.into(), both));

        assert!(mediator.join().unwrap());
        assert!(mediation()["ready"] == false && mediation()["error"].as_str().unwrap().contains("refused"));
        assert_eq!(lab.python(CALL).ok(), "cut\nit worked: hi from the tool\ncut\ncut\n");
        serve_once();
        assert_eq!((&mediation()["ready"], lab.python(CALL).ok()), (&true.into(), both));
        assert_eq!(lab.seen(), [""; 0]);
    });
}
