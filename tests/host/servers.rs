//! A real registry, and small servers to put in front of it. All listen on loopback.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{fs, thread};

use base::Digest;
use microagent_tests::Sandbox;
use microagent_tests::image::Image;
use microagent_tests::packages::{output_of, program_from};
use serde_json::json;

pub const USER: &str = "alice";
pub const PASSWORD: &str = "correct:horse";

pub fn skopeo_copy(sandbox: &Sandbox, args: &[&str]) {
    output_of(
        Command::new("skopeo").args(["--insecure-policy", "copy"]).args(args).current_dir(sandbox.path("")),
    )
    .unwrap();
}

/// Debian's `docker-registry`.
pub struct Registry {
    process: Child,
    pub address: String,
}

impl Registry {
    /// With plain HTTP and no login.
    pub fn open(sandbox: &Sandbox) -> Self {
        Self::start(sandbox, json!({ "http": { "addr": "127.0.0.1:0", "relativeurls": true } }))
    }

    /// With a password, and TLS from the authority that this writes to `ca.crt`.
    pub fn secured(sandbox: &Sandbox) -> Self {
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        let script = format!(
            "{new} -subj /CN=authority -keyout ca.key -out ca.crt
             {new} -subj /CN=registry -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
                 -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:registry.test
             htpasswd -Bbc -C 4 htpasswd {USER} {PASSWORD}"
        );
        output_of(Command::new("sh").args(["-ec", &script]).current_dir(sandbox.path(""))).unwrap();
        let http = json!({ "addr": "127.0.0.1:0", "tls": { "certificate": "tls.crt", "key": "tls.key" } });
        Self::start(
            sandbox,
            json!({ "http": http, "auth": { "htpasswd": { "realm": "test", "path": "htpasswd" } } }),
        )
    }

    /// With no login, and the certificate `tls.crt`, which is made as Docker's guide says.
    pub fn self_signed(sandbox: &Sandbox) -> Self {
        let line = "req -x509 -newkey rsa:2048 -nodes -sha256 -days 2 -subj /CN=registry \
                    -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt";
        output_of(Command::new("openssl").args(line.split(' ')).current_dir(sandbox.path(""))).unwrap();
        let http = json!({ "addr": "127.0.0.1:0", "tls": { "certificate": "tls.crt", "key": "tls.key" } });
        Self::start(sandbox, json!({ "http": http }))
    }

    fn start(sandbox: &Sandbox, mut config: serde_json::Value) -> Self {
        config["version"] = "0.1".into();
        config["storage"] = json!({ "filesystem": { "rootdirectory": sandbox.path("registry") } });
        fs::write(sandbox.path("registry.yml"), config.to_string()).unwrap();
        let mut command = Command::new(program_from("docker-registry", "docker-registry").unwrap());
        command
            .args(["serve", "registry.yml"])
            .current_dir(sandbox.path(""))
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let address = log
            .find_map(|line| Some(line.split_once("listening on ")?.1.split(['"', ',']).next()?.to_owned()));
        thread::spawn(move || log.count());
        Self { process, address: address.unwrap() }
    }

    /// Has skopeo push the layout at `source` as `name`, with these extra flags.
    pub fn receive(&self, sandbox: &Sandbox, source: &str, name: &str, flags: &[&str]) {
        let (login, target) =
            (format!("--dest-creds={USER}:{PASSWORD}"), format!("docker://{}/{name}", self.address));
        skopeo_copy(
            sandbox,
            &[flags, &["--dest-tls-verify=false", &login, &format!("oci:{source}"), &target]].concat(),
        );
    }

    /// Pushes `image` as `name`, and returns its manifest's digest.
    pub fn publish(&self, sandbox: &Sandbox, image: &Image, name: &str) -> Digest {
        let digest = image.write_layout(&sandbox.path("published"));
        self.receive(sandbox, "published", name, &[]);
        digest
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[derive(Debug, Clone)]
pub struct Request {
    pub at: Instant,
    pub method: String,
    pub target: String,
    pub headers: Vec<String>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .filter_map(|line| line.split_once(": "))
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|pair| pair.1)
    }

    pub fn without(&self, header: &str) -> Self {
        Self {
            headers: self.headers.iter().filter(|line| !line.starts_with(header)).cloned().collect(),
            ..self.clone()
        }
    }

    /// The whole answer of the plain HTTP server at `address`.
    pub fn forward(&self, address: &str) -> Vec<u8> {
        let mut upstream = TcpStream::connect(address).unwrap();
        write!(upstream, "{} {} HTTP/1.0\r\n{}\r\n\r\n", self.method, self.target, self.headers.join("\r\n"))
            .unwrap();
        upstream.write_all(&self.body).unwrap();
        let mut answer = Vec::new();
        upstream.read_to_end(&mut answer).unwrap();
        answer
    }
}

pub fn response(status: u16, header: &str, body: &str) -> Vec<u8> {
    let header: String = header.lines().map(|line| format!("{line}\r\n")).collect();
    format!("HTTP/1.0 {status} Status\r\n{header}Content-Length: {}\r\n\r\n{body}", body.len()).into()
}

/// A plain HTTP server that takes one request on each connection, and remembers them all.
pub struct Front {
    pub address: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Front {
    /// `answer` is given the request, and how many for the same target came before it.
    pub fn start(answer: impl Fn(&Request, usize) -> Vec<u8> + Send + Sync + 'static) -> Self {
        Self::raw(move |request, earlier, mut client| _ = client.write_all(&answer(request, earlier)))
    }

    /// A proxy that tunnels every CONNECT to `address`.
    pub fn tunnel_to(address: String) -> Self {
        Self::raw(move |_, _, mut client| {
            let upstream = TcpStream::connect(&address).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            thread::scope(|scope| {
                scope.spawn(|| io::copy(&mut &upstream, &mut { client }));
                let _ = io::copy(&mut { client }, &mut &upstream);
                let _ = upstream.shutdown(std::net::Shutdown::Both);
            });
        })
    }

    pub fn raw(serve: impl Fn(&Request, usize, &TcpStream) + Send + Sync + 'static) -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").unwrap(), serve)
    }

    pub fn on(
        listener: TcpListener,
        serve: impl Fn(&Request, usize, &TcpStream) + Send + Sync + 'static,
    ) -> Self {
        let front = Self { address: listener.local_addr().unwrap().to_string(), log: Arc::default() };
        let shared = Arc::new((front.log.clone(), serve));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || {
                    let Some(request) = read_request(&client) else { return };
                    let mut log = shared.0.lock().unwrap();
                    let earlier = log.iter().filter(|seen| seen.target == request.target).count();
                    log.push(request.clone());
                    drop(log);
                    shared.1(&request, earlier, &client);
                });
            }
        });
        front
    }

    /// The requests so far whose targets hold `word`.
    pub fn requests(&self, word: &str) -> Vec<Request> {
        self.log.lock().unwrap().iter().filter(|request| request.target.contains(word)).cloned().collect()
    }
}

/// Nothing for a TLS greeting, or a client that went away.
pub fn read_request(client: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(client);
    reader.fill_buf().ok()?.first().filter(|byte| byte.is_ascii_uppercase())?;
    let mut lines = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(str::to_owned);
    let mut request = Request {
        at: Instant::now(),
        method: words.next()?,
        target: words.next()?,
        headers: lines.collect(),
        body: Vec::new(),
    };
    request.body = vec![0; request.header("content-length").map_or(0, |len| len.parse().unwrap())];
    reader.read_exact(&mut request.body).ok().map(|()| request)
}
