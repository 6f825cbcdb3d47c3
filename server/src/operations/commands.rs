//! Running commands.

use std::io::Write;
use std::time::Duration;

use axum::http::Method;
use microagent::frontend::{Detached, RunRequest, Target};
use microagent::{Error, Exec, ExecOutput, Output, Process, Result, Stream, TerminalSize};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Effect::{Adds, Destroys};
use super::{Call, Chunk, Encoding, Operation, Payload, Transport, operation};
use crate::invalid;

pub fn all() -> Vec<Operation> {
    let run_once = "Run one command in a new microVM, which is then removed unless it has changed a copied folder. Give an image, such as \
        local/busybox or python:3.13-slim, and either argv or exec (a shell line). To keep files between \
        commands, use workspace_create.";
    let exec_in = "Run a command in a running workspace, and return its exit code and output. Give either \
        command (a shell line) or argv. Files last between calls; variables and the current folder do not.";
    vec![
        operation("workspace_run", Destroys, run_once, run)
            .route(Method::POST, "/run", Payload::Events)
            .conflicts(&[["stdin", "stdin_base64"]])
            .limits_own_output(),
        operation(
            "workspace_run_detached",
            Adds,
            "Create and start a workspace whose own command is argv, exec or the image's, and return at once. workspace_logs has its output.",
            |call, args: DetachedRun| {
                let (spec, exec) = args.run.into_parts()?;
                let workspace = call.host.run_detached(&spec, &exec.args(args.argv))?;
                call.has_started_command = true;
                Detached::of(&workspace)
            },
        ).post("/run/detached"),
        operation("workspace_exec", Destroys, exec_in, exec)
            .route(Method::POST, "~/exec", Payload::Events)
            .conflicts(&[
                ["command", "argv"],
                ["timeout", "timeout_ms"],
                ["stdin", "stdin_base64"],
                ["detach", "stdin"],
                ["detach", "stdin_base64"],
            ])
            .limits_own_output(),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct Streams {
    /// The program and its arguments, with no shell
    #[serde(default)]
    argv: Vec<String>,
    /// Text for the command's stdin
    stdin: Option<String>,
    /// Bytes for the command's stdin, in base64
    stdin_base64: Option<String>,
    /// Give the command a terminal; all its output is then stdout
    #[serde(default)]
    tty: bool,
    /// The most bytes of stdout to return; stdout_truncated says if there was more
    output_limit_bytes_stdout: Option<u64>,
    /// The most bytes of stderr to return
    output_limit_bytes_stderr: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
struct RunWithStreams {
    #[serde(flatten)]
    streams: Streams,
    #[serde(flatten)]
    run: RunRequest,
}

#[derive(Deserialize, JsonSchema)]
struct DetachedRun {
    /// The program and its arguments, with no shell
    #[serde(default)]
    argv: Vec<String>,
    #[serde(flatten)]
    run: RunRequest,
}

#[derive(Deserialize, JsonSchema)]
struct ExecRequest {
    #[serde(flatten)]
    target: Target,
    /// A line for the workspace's shell
    command: Option<String>,
    #[serde(flatten)]
    streams: Streams,
    /// Kill the command and its descendants after this many milliseconds
    timeout_ms: Option<u64>,
    /// Start the command as a job and return its id, for job_logs; for servers
    #[serde(default)]
    detach: bool,
    /// With detach, keep the job's stdin open for job_write
    #[serde(default)]
    interactive: bool,
    /// How stdout and stderr are given: utf-8 or base64 [default: utf-8 over MCP, base64 over HTTP]
    encoding: Option<Encoding>,
    #[serde(flatten)]
    exec: Exec,
}

#[derive(Serialize, JsonSchema)]
#[schemars(with = "ExecOutput", inline)]
struct Executed(Value);

impl Streams {
    /// Returns the command, and its input.
    fn apply(self, exec: Exec, transport: &Transport) -> Result<(Exec, Option<Vec<u8>>)> {
        let bytes =
            self.stdin_base64.map(|text| Encoding::Base64.decode("stdin_base64", text)).transpose()?;
        let input = bytes.or(self.stdin.map(Into::into));
        let stdout_limit = transport.limit("output_limit_bytes_stdout", self.output_limit_bytes_stdout)?;
        let stderr_limit = transport.limit("output_limit_bytes_stderr", self.output_limit_bytes_stderr)?;

        let mut exec = exec
            .args(self.argv)
            .stdin(input.is_some())
            .limit(Stream::Stdout, stdout_limit)
            .limit(Stream::Stderr, stderr_limit);
        if self.tty {
            exec = exec.terminal(TerminalSize::new(24, 80));
        }
        Ok((exec, input))
    }
}

/// Writes a command's stdin, and streams its output if the caller asked for streaming.
fn pass_streams(process: &mut Process, input: Option<Vec<u8>>, transport: &Transport) -> Result<()> {
    if let Some((mut stdin, input)) = process.take_stdin().zip(input) {
        // The command need not read it all, and the thread ends when the command does.
        let feeder = std::thread::Builder::new().spawn(move || stdin.write_all(&input));
        feeder.map_err(|error| Error::io("cannot forward stdin", &error))?;
    }
    if transport.live.is_none() {
        return Ok(());
    }

    // If the caller has gone, the command is cancelled, or keeps running if it has an idempotency key.
    let _ = transport.send(Chunk::Started);
    while let Some((stream, bytes)) = process.read() {
        let _ = transport.send(Chunk::Output(stream, bytes.into()));
    }
    Ok(())
}

fn run(call: &mut Call, args: RunWithStreams) -> Result<Output> {
    let (spec, exec) = args.run.into_parts()?;
    let (exec, input) = args.streams.apply(exec, &call.transport)?;
    let mut run = call.host.spawn(&spec, &exec)?;
    call.has_started_command = true;
    pass_streams(&mut run, input, &call.transport)?;
    run.collect()
}

fn exec(call: &mut Call, args: ExecRequest) -> Result<Executed> {
    if args.command.is_none() && args.streams.argv.is_empty() {
        return Err(invalid("there is no command to run", "Give command or argv."));
    }

    let mut exec = args.exec;
    if let Some(ms) = args.timeout_ms {
        exec = exec.timeout(Duration::from_millis(ms));
    }
    let (mut exec, input) = args.streams.apply(exec.detach(args.detach), &call.transport)?;
    if args.interactive {
        if !args.detach {
            return Err(invalid("interactive is only for a job", "Add detach, or give the input as stdin."));
        }
        exec = exec.stdin(true);
    }
    let workspace = args.target.open(&call.host)?;

    let mut process = match args.command {
        Some(line) => workspace.spawn_line(line, &exec)?,
        None => workspace.spawn(&exec)?,
    };
    call.has_started_command = true;
    pass_streams(&mut process, input, &call.transport)?;
    let output = process.collect()?;

    let mut document = json!(output);
    if args.encoding.unwrap_or(call.transport.encoding) == Encoding::Utf8 {
        document["stdout"] = output.stdout.text().into();
        document["stderr"] = output.stderr.text().into();
    }
    Ok(Executed(document))
}
