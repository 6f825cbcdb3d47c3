//! A project's own services, started with compose.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use microagent_tests::{Sandbox, eventually, fixtures};

const DOCKERFILE: &str = "FROM scratch\nADD postgres.tar /\nCOPY --chmod=755 visits /www/cgi-bin/\n";

const VISITS: &str = r#"#!/bin/sh
printf 'Content-Type: text/plain\r\n\r\nvisits: '
psql -qAt -h db -U postgres -c 'create table if not exists visits ()' -c 'insert into visits default values' \
    -c 'select count(*) from visits' 2> /dev/null
"#;

const COMPOSE: &str = r#"
services:
  db:
    image: app
    pull_policy: never
    user: postgres
    command:
      - sh
      - -ec
      - |
        echo 'host all all all trust' > /tmp/hba
        cd /usr/lib/postgresql/*/bin
        rm -f /tmp/data/postmaster.pid
        [ -d /tmp/data ] || ./initdb --no-sync /tmp/data
        exec ./postgres -D /tmp/data -h '*' -k /tmp -c hba_file=/tmp/hba -c jit=off
  web:
    image: app
    pull_policy: never
    command: busybox httpd -f -p 8000 -h /www
    ports: ["80:8000"]
    depends_on: [db]
"#;

fn page(port: u16) -> String {
    let mut text = String::new();
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let _ = stream
        .write_all(b"GET /cgi-bin/visits HTTP/1.0\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut text));
    text
}

#[test]
#[ignore = "slow"]
fn a_web_application_finds_postgresql_and_both_are_forked() {
    let sandbox = Sandbox::ready();
    for (name, text) in [("Dockerfile", DOCKERFILE), ("visits", VISITS), ("compose.yaml", COMPOSE)] {
        sandbox.write(&format!("app/{name}"), text);
    }
    std::fs::copy(fixtures().join("postgres.tar"), sandbox.path("app/postgres.tar")).unwrap();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let flags = format!("--docker -v app:/app:ro -w /app -p {port}:80 --memory 1g --cpus 1");
    sandbox.cli(&format!("create w --image local/docker {flags}")).json(0);
    sandbox.cli("start w").json(0);

    sandbox.inside("docker build --quiet --tag app . && docker compose up --detach").exited(0);
    eventually("the page comes from the database", || page(port).ends_with("visits: 1\n"));

    // Without saved memory a fork boots afresh, and only containers with a restart policy come back.
    let processes = "pidof postgres busybox | tr ' ' '\n' | sort -n | head -n 2";
    let before = sandbox.ask("w", processes);
    sandbox.cli("fork w copy").exited(0);
    if Sandbox::saves_memory() {
        assert_eq!(sandbox.ask("copy", processes), before);
    } else {
        sandbox.cli("exec copy -- docker compose start").exited(0);
    }
    assert_eq!(sandbox.ask("copy", "docker ps --format '{{.Names}}' | sort"), "app-db-1\napp-web-1");
    let visit = "until curl -s 127.0.0.1/cgi-bin/visits | grep ': [0-9]'; do sleep 1; done";
    assert_eq!(sandbox.ask("copy", visit), "visits: 2");
    assert!(page(port).ends_with("visits: 2\n"));
}
