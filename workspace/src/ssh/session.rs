//! One session channel: a shell, a command or SFTP, which runs as a command in the guest.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::Duration;

use protocol::agent::{Account, AgentRequest};
use protocol::tunnel::Listener;
use russh::server::{Handle, Msg};
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf, Sig};
use tokio::sync::{mpsc, oneshot};

use super::forwarding::{Forwarded, RemoteListener};
use super::{Destination, unblocked};
use crate::Result;
use crate::config::{Exec, Signal, Stream, TerminalSize};
use crate::guest::{AGENT_TIMEOUT, Agent, Controller, Process, Stdin};

pub const SFTP: &str = "sftp";

/// The type of extended data that is standard error (RFC 4254, section 5.2).
const STDERR: u32 = 1;

/// What `ssh` exits with for a failure of its own.
const OWN_FAILURE: u8 = 255;

/// How long a command has to end after its client has gone. It is then killed.
const HANGUP_GRACE: Duration = Duration::from_secs(2);

/// Who is connected, and to what.
#[derive(Clone)]
pub struct Login {
    pub destination: Arc<dyn Destination>,
    /// Without this, it is the workspace's user.
    pub user: Option<String>,
    pub forwards_agent: bool,
}

enum Program {
    Shell,
    Line(Vec<u8>),
    Sftp,
}

/// What a client has asked for, up to and including its program.
struct Request {
    program: Program,
    terminal: Option<TerminalSize>,
    variables: Vec<(String, String)>,
    wants_agent: bool,
}

/// What a client sends to a running command.
enum Input {
    Data(Vec<u8>),
    End,
    Resize(TerminalSize),
    Signal(Signal),
}

pub async fn run(login: Login, channel: Channel<Msg>, closed: oneshot::Receiver<()>, client: Handle) {
    let (mut reader, writer) = channel.split();
    let Some(request) = read_request(&mut reader).await else { return };
    let writer = Arc::new(writer);
    let status = match run_command(login, request, (reader, closed), writer.clone(), client).await {
        Ok(status) => status,
        Err(error) => {
            let _ = writer
                .extended_data_bytes(STDERR, format!("microagent: {error}. {}\r\n", error.remediation()))
                .await;
            OWN_FAILURE
        }
    };
    // The client may have gone.
    let _ = writer.exit_status(status.into()).await;
    let _ = writer.eof().await;
    let _ = writer.close().await;
}

fn terminal_size(rows: u32, columns: u32) -> TerminalSize {
    match (rows.try_into(), columns.try_into()) {
        (Ok(rows @ 1..), Ok(columns @ 1..)) => TerminalSize::new(rows, columns),
        _ => TerminalSize::new(24, 80),
    }
}

async fn read_request(reader: &mut ChannelReadHalf) -> Option<Request> {
    let (mut terminal, mut variables, mut wants_agent) = (None, Vec::new(), false);
    let program = loop {
        match reader.wait().await? {
            ChannelMsg::RequestShell { .. } => break Program::Shell,
            ChannelMsg::Exec { command, .. } => break Program::Line(command),
            ChannelMsg::RequestSubsystem { name, .. } if name == SFTP => break Program::Sftp,
            ChannelMsg::RequestPty { term, row_height, col_width, .. } => {
                terminal = Some(terminal_size(row_height, col_width));
                variables.extend((!term.is_empty()).then(|| ("TERM".into(), term)));
            }
            // Clients send their locale unasked, and few images have it.
            ChannelMsg::SetEnv { variable_name: name, variable_value: value, .. }
                if name != "LANG" && !name.starts_with("LC_") =>
            {
                variables.push((name, value));
            }
            ChannelMsg::AgentForward { .. } => wants_agent = true,
            _ => {}
        }
    };
    Some(Request { program, terminal, variables, wants_agent })
}

async fn run_command(
    login: Login,
    mut request: Request,
    (reader, closed): (ChannelReadHalf, oneshot::Receiver<()>),
    writer: Arc<ChannelWriteHalf<Msg>>,
    client: Handle,
) -> Result<u8> {
    let user = match &login.user {
        Some(user) => user.clone(),
        None => login.destination.definition()?.user,
    };
    let mut agent = None;
    if request.wants_agent && login.forwards_agent {
        let opened = RemoteListener::open(
            login.destination.clone(),
            Listener::Private(user.clone()),
            Forwarded::Agent,
            client,
        );
        request.variables.push(("SSH_AUTH_SOCK".into(), agent.insert(opened.await?).name.clone()));
    }

    let has_terminal = request.terminal.is_some();
    let mut process = unblocked(move || start(&*login.destination, user, request)).await?;
    let (controller, stdin) = (process.controller(), process.take_stdin());
    let (inputs, queue) = mpsc::channel(1);
    let passing_controller = controller.clone();
    tokio::task::spawn_blocking(move || pass_input(queue, stdin, &passing_controller));

    let runtime = tokio::runtime::Handle::current();
    let mut output = std::pin::pin!(unblocked(move || pass_output(process, &writer, &runtime)));
    tokio::select! {
        status = &mut output => return status,
        () = read_input(reader, inputs, has_terminal) => {}
        // A command that takes no more input keeps the reader from seeing the channel's end.
        _ = closed => {}
    }

    // What has been put in the background with nohup or setsid goes on, if the command itself ends in time.
    for signal in [Signal::Hangup, Signal::Kill] {
        let controller = controller.clone();
        tokio::task::spawn_blocking(move || controller.signal(signal));
        if let Ok(status) = tokio::time::timeout(HANGUP_GRACE, &mut output).await {
            return status;
        }
    }
    Ok(OWN_FAILURE)
}

fn start(destination: &dyn Destination, user: String, request: Request) -> Result<Process> {
    let definition = destination.definition()?;
    let account: Account =
        Agent(&*destination.guest()?).ask(&AgentRequest::Account(user.clone()), AGENT_TIMEOUT)?;
    let shell = account.shell.filter(|_| !definition.shell_was_given).unwrap_or(definition.shell);

    // It is no login shell, since many images' /etc/profile replaces the PATH that the image sets.
    let mut exec = match request.program {
        Program::Shell => Exec::new([&shell]),
        Program::Line(line) => Exec::new([&shell, "-c"]).args([OsString::from_vec(line)]),
        Program::Sftp => Exec::new(protocol::SFTP_SERVER),
    };
    exec = exec.user(user).stdin(true).env("SHELL", &shell);
    exec.terminal = request.terminal;
    exec.cwd = account.home.filter(|_| definition.workdir == "/");
    if !account.name.is_empty() {
        exec = exec.env("USER", &account.name).env("LOGNAME", &account.name);
    }
    destination.spawn(&request.variables.into_iter().fold(exec, |exec, (name, value)| exec.env(name, value)))
}

/// Returns when the client closes the channel.
async fn read_input(mut reader: ChannelReadHalf, inputs: mpsc::Sender<Input>, has_terminal: bool) {
    while let Some(message) = reader.wait().await {
        let input = match message {
            ChannelMsg::Data { data } => Input::Data(data.into()),
            // A terminal's input has no end.
            ChannelMsg::Eof if !has_terminal => Input::End,
            ChannelMsg::WindowChange { row_height, col_width, .. } => {
                Input::Resize(terminal_size(row_height, col_width))
            }
            ChannelMsg::Signal { signal } => {
                let name = if let Sig::Custom(name) = signal { name } else { format!("{signal:?}") };
                let Ok(signal) = name.parse() else { continue };
                Input::Signal(signal)
            }
            _ => continue,
        };
        let _ = inputs.send(input).await;
    }
}

fn pass_input(mut queue: mpsc::Receiver<Input>, mut stdin: Option<Stdin>, controller: &Controller) {
    while let Some(input) = queue.blocking_recv() {
        match input {
            Input::Data(bytes) => {
                stdin = stdin.and_then(|mut stdin| stdin.write_all(&bytes).ok().map(|()| stdin))
            }
            Input::End => stdin = None,
            Input::Resize(size) => controller.resize(size),
            Input::Signal(signal) => controller.signal(signal),
        }
    }
}

/// Returns the command's status. Output that the client no longer takes is dropped.
fn pass_output(
    mut process: Process,
    writer: &ChannelWriteHalf<Msg>,
    runtime: &tokio::runtime::Handle,
) -> Result<u8> {
    while let Some((stream, bytes)) = process.read() {
        let _ = match stream {
            Stream::Stdout => runtime.block_on(writer.data_bytes(bytes.to_vec())),
            Stream::Stderr => runtime.block_on(writer.extended_data_bytes(STDERR, bytes.to_vec())),
        };
    }
    let status = process.wait()?.status;
    if let Some(reason) = status.start_failure() {
        let _ = runtime.block_on(writer.extended_data_bytes(STDERR, format!("microagent: {reason}\r\n")));
    }
    Ok(status.code())
}
