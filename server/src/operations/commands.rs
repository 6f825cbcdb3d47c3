//! Running commands.

use std::io::Write;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use axum::http::Method;
use microagent::frontend::{Detached, RunRequest, Target};
use microagent::{Captured, Error, Exec, ExecOutput, Output, Process, Result, Stream, TerminalSize};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Effect::{Adds, Destroys};
use super::{Call, Chunk, Encoding, Excerpt, Operation, Payload, Transport, operation};
use crate::invalid;

pub fn all() -> Vec<Operation> {
    let run_once = "Run one command in a new Linux microVM, which is then removed unless it has changed a copied folder. Give an \
        image, such as local/debian or python:3.13-slim, and a shell line. To keep files between commands, use workspace_create.";
    let exec_in = "Run a shell line in a running workspace, and return its exit code and output. Files last between calls; \
        variables and the current folder do not. A long command carries on as a job, for job_logs.";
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

/// A command's input, and what is kept of its stdout and stderr.
struct Attachment {
    input: Option<Vec<u8>>,
    outputs: [Excerpt; 2],
}

impl Streams {
    fn apply(self, exec: Exec, transport: &Transport) -> Result<(Exec, Attachment)> {
        let bytes =
            self.stdin_base64.map(|text| Encoding::Base64.decode("stdin_base64", text)).transpose()?;
        let input = bytes.or(self.stdin.map(Into::into));
        let limits = [
            transport.limit("output_limit_bytes_stdout", self.output_limit_bytes_stdout)?,
            transport.limit("output_limit_bytes_stderr", self.output_limit_bytes_stderr)?,
        ];

        let mut exec = exec.args(self.argv).stdin(input.is_some());
        if self.tty {
            exec = exec.terminal(TerminalSize::new(24, 80));
        }
        Ok((
            exec,
            Attachment { input, outputs: limits.map(|limit| Excerpt::new(limit, transport.is_for_model)) },
        ))
    }
}

impl Attachment {
    /// Writes the command's stdin and reads its output, until it ends or `job_after` makes a job of it. The output is
    /// streamed if the caller asked for that, and is otherwise returned.
    fn attend(
        mut self,
        process: &mut Process,
        call: &Call,
        job_after: Option<Duration>,
    ) -> Result<[Captured; 2]> {
        let (_reading, has_ended) = mpsc::channel::<()>();
        let (started, controller) = (Instant::now(), process.controller());
        let feed = process.take_stdin().zip(self.input.take());
        if feed.is_some() || job_after.is_some() {
            // The command need not read all its input, and the thread ends when the command does.
            let assistant = std::thread::Builder::new().spawn(move || {
                let _ = feed.map(|(mut stdin, input)| stdin.write_all(&input));
                let left = job_after.map(|after| after.saturating_sub(started.elapsed()));
                if left
                    .is_some_and(|left| has_ended.recv_timeout(left) == Err(mpsc::RecvTimeoutError::Timeout))
                {
                    controller.make_job();
                }
            });
            assistant.map_err(|error| Error::io("cannot attend to the command", &error))?;
        }

        // If the caller has gone, the command is cancelled, or keeps running if it has an idempotency key.
        let transport = &call.transport;
        let _ = transport.send(Chunk::Started);
        while let Some((stream, bytes)) = process.read() {
            if transport.live.is_some() {
                let _ = transport.send(Chunk::Output(stream, bytes.into()));
            } else {
                self.outputs[usize::from(stream == Stream::Stderr)].add(bytes);
                call.progress.add_output(bytes);
            }
        }
        Ok(self.outputs.map(|excerpt| {
            let mut captured = Captured::default();
            (captured.bytes, captured.truncated) = excerpt.finish();
            captured
        }))
    }
}

fn run(call: &mut Call, args: RunWithStreams) -> Result<Output> {
    let (spec, exec) = args.run.into_parts()?;
    let (exec, attachment) = args.streams.apply(exec, &call.transport)?;
    let mut run = call.host.spawn(&spec, &exec)?;
    call.has_started_command = true;
    let [stdout, stderr] = attachment.attend(&mut run, call, None)?;
    let mut output = run.collect()?;
    (output.stdout, output.stderr) = (stdout, stderr);
    Ok(output)
}

fn exec(call: &mut Call, args: ExecRequest) -> Result<Executed> {
    if args.command.is_none() && args.streams.argv.is_empty() {
        return Err(invalid("there is no command to run", "Give command or argv."));
    }

    let mut exec = args.exec;
    if let Some(ms) = args.timeout_ms {
        exec = exec.timeout(Duration::from_millis(ms));
    }
    let (mut exec, attachment) = args.streams.apply(exec.detach(args.detach), &call.transport)?;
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
    let job_after = call.transport.job_after.filter(|_| !args.detach && process.can_become_job());
    let [stdout, stderr] = attachment.attend(&mut process, call, job_after)?;
    let mut output = process.collect()?;
    (output.stdout, output.stderr) = (stdout, stderr);

    let mut document = json!(output);
    if let Some(id) = output.exit.job.as_ref().filter(|_| !args.detach) {
        // A model would take the code of a detached command for a success.
        (document["status"], document["exit_code"]) = ("running".into(), Value::Null);
        call.progress.tell_caller(format!(
            "It has not finished, and carries on as a job. To read on, call job_logs with name \"{}\", id \"{id}\" and \
             until_end true. job_kill ends it.",
            workspace.name()
        ));
    }
    if args.encoding.unwrap_or(call.transport.encoding) == Encoding::Utf8 {
        document["stdout"] = output.stdout.text().into();
        document["stderr"] = output.stderr.text().into();
    }
    Ok(Executed(document))
}
