//! `ssh` and `ssh-config`.

use std::ffi::OsString;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::thread;

use microagent::frontend::SshConfigRequest;
use microagent::{Error, ErrorKind, Host, Result, SshOptions, Workspace};
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT};

use crate::render::Format;

#[derive(clap::Args)]
pub struct SshArgs {
    /// The workspace
    #[arg(value_name = "[USER@]NAME")]
    destination: String,

    /// Flags for ssh, and then a command
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, conflicts_with = "stdio")]
    arguments: Vec<OsString>,

    /// Be the server for a client on stdin and stdout, as its ProxyCommand
    #[arg(long)]
    stdio: bool,

    #[command(flatten)]
    options: SshOptions,
}

pub fn ssh(host: &Host, args: SshArgs) -> Result<u8> {
    let (user, name) = args
        .destination
        .rsplit_once('@')
        .map_or((None, &*args.destination), |(user, name)| (Some(user), name));
    let workspace = host.ssh_destination(name)?;
    if args.stdio {
        return serve_stdio(&workspace, args.options).map(|()| 0);
    }
    let error = workspace.ssh_command(user, args.options)?.args(args.arguments).exec();
    let remedy = "Install OpenSSH's client, or use `microagent connect`.";
    Err(Error::new(ErrorKind::Unsupported, format!("cannot run ssh: {error}"), remedy))
}

fn serve_stdio(workspace: &Workspace, options: SshOptions) -> Result<()> {
    let start = || {
        // OpenSSH sends SIGHUP as it exits. Its end of stdin closes too, and the commands are then hung up on in order.
        for signal in [SIGHUP, SIGINT] {
            signal_hook::flag::register(signal, Arc::default())?;
        }
        let (ours, theirs) = UnixStream::pair()?;
        let mut sender = ours.try_clone()?;
        thread::Builder::new().spawn(move || {
            let _ = copy(io::stdin().lock(), &mut sender);
            sender.shutdown(Shutdown::Write)
        })?;
        let printer = thread::Builder::new().spawn(move || {
            let _ = copy(&ours, io::stdout().lock());
            ours.shutdown(Shutdown::Both)
        })?;
        Ok((theirs, printer))
    };
    let (stream, printer) = start().map_err(|error| Error::io("cannot serve SSH", &error))?;
    workspace.serve_ssh(stream, options)?;
    let _ = printer.join();
    Ok(())
}

/// Passes each piece on at once, since the other side may be waiting for it.
fn copy(mut source: impl io::Read, mut sink: impl io::Write) -> io::Result<()> {
    let mut buffer = vec![0; 256 << 10];
    while let len @ 1.. = source.read(&mut buffer)? {
        sink.write_all(&buffer[..len]).and_then(|()| sink.flush())?;
    }
    Ok(())
}

pub fn config(host: &Host, request: SshConfigRequest, format: Format) -> Result<u8> {
    let config = request.run(host)?;
    format.print(&json!({ "ok": true, "config": config }), || config.trim_end().into()).map(|()| 0)
}
