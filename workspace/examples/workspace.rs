//! A workspace's whole life: create it, put a file in, stream a command, halt it, and come back.
//!
//! After `microagent setup`, run it with `cargo run --release -p microagent --example workspace`.

use std::io::Write;
use std::process::ExitCode;

use microagent::{Exec, Host, Spec, Start};

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    // With this, the program supervises its own VMs, and needs no `microagent` on PATH.
    if let Some(code) = microagent::serve_if_helper() {
        return Ok(code);
    }
    let host = Host::builder().supervise_with_this_program().build()?;

    let workspace = host.create(&Spec::new("local/busybox").setup("echo one > /notes"))?;
    workspace.start(&Start::default())?;
    workspace.copy_in("/etc/passwd", "/from-the-host")?;

    let mut process = workspace.spawn(&Exec::new(["tee", "-a", "/notes"]).stdin(true))?;
    process.take_stdin().ok_or("stdin was asked for")?.write_all(b"two\n")?;
    while let Some((_stream, bytes)) = process.read() {
        print!("streamed: {}", String::from_utf8_lossy(bytes));
    }
    process.wait()?;

    println!("{}", workspace.halt()?.state);
    workspace.start(&Start::default())?;
    let output = workspace.exec(&Exec::new(["sh", "-c", "test -s /from-the-host && cat /notes"]))?;
    print!("{}", output.stdout.text());
    workspace.delete(false)?;
    Ok(output.exit.status.code().into())
}
