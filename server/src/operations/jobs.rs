//! Commands that run in the background.

use std::time::Duration;

use microagent::frontend::{JobDocument, JobTarget, KillJobRequest, Target, WaitJobRequest};
use microagent::{JobStatus, Result, TerminalSize};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Effect::{Adds, Destroys, Reads};
use super::{Call, Encoding, Operation, operation};

pub fn all() -> Vec<Operation> {
    vec![
        operation("job_list", Reads, "List the commands that workspace_exec has started with detach.", |call, target: Target| {
            Ok(Jobs { jobs: target.open(&call.host)?.jobs()? })
        }).get("~/jobs"),
        operation(
            "job_logs",
            Reads,
            "Read a job's output. To read on, give the result's next_offset as offset. Its exit_code is null while it runs.",
            logs,
        ).get("~/jobs/{id}/logs").limits_own_output(),
        operation("job_wait", Reads, "Wait for a job to end. Its exit_code is null if the timeout passed first.", |call, request: WaitJobRequest| {
            request.run(&call.host)
        }).post("~/jobs/{id}/wait"),
        operation("job_kill", Destroys, "End a job and its descendants, or send it another signal.", |call, request: KillJobRequest| {
            request.run(&call.host)
        }).post("~/jobs/{id}/kill"),
        operation("job_write", Destroys, "Write to the stdin of a job that was started with interactive.", write)
            .post("~/jobs/{id}/stdin")
            .conflicts(&[["stdin", "stdin_base64"]]),
        operation("job_resize", Adds, "Resize the terminal of a job that was started with tty.", |call, args: ResizeRequest| {
            let job = args.target.open(&call.host)?;
            job.resize(TerminalSize::new(args.rows, args.columns))?;
            job.status()
        }).post("~/jobs/{id}/resize"),
    ]
}

#[derive(Serialize, JsonSchema)]
struct Jobs {
    jobs: Vec<JobStatus>,
}

#[derive(Deserialize, JsonSchema)]
struct LogsRequest {
    #[serde(flatten)]
    target: JobTarget,
    /// Start after this many bytes of its output
    #[serde(default)]
    offset: u64,
    /// The most bytes to return
    limit: Option<u64>,
    /// If there is no output yet, wait this many milliseconds for some, or for the job's end
    #[serde(default)]
    wait_ms: u64,
    /// How stdout and stderr are given: utf-8 or base64 [default: utf-8 over MCP, base64 over HTTP]
    encoding: Option<Encoding>,
}

fn logs(call: &mut Call, args: LogsRequest) -> Result<JobDocument> {
    let limit = call.transport.limit("limit", args.limit)?;
    let output =
        args.target.open(&call.host)?.read(args.offset, limit, Some(Duration::from_millis(args.wait_ms)))?;
    Ok(output.document(args.encoding.unwrap_or(call.transport.encoding) == Encoding::Utf8))
}

#[derive(Deserialize, JsonSchema)]
struct WriteRequest {
    #[serde(flatten)]
    target: JobTarget,
    /// Text for its stdin
    stdin: Option<String>,
    /// Bytes for its stdin, in base64
    stdin_base64: Option<String>,
    /// End its stdin after that
    #[serde(default)]
    close: bool,
}

fn write(call: &mut Call, args: WriteRequest) -> Result<JobStatus> {
    let bytes = args.stdin_base64.map(|text| Encoding::Base64.decode("stdin_base64", text)).transpose()?;
    let job = args.target.open(&call.host)?;
    call.has_started_command = true;
    job.write(&bytes.or(args.stdin.map(Into::into)).unwrap_or_default())?;
    if args.close {
        job.close_stdin()?;
    }
    job.status()
}

#[derive(Deserialize, JsonSchema)]
struct ResizeRequest {
    #[serde(flatten)]
    target: JobTarget,
    /// Its height, in lines
    rows: u16,
    /// Its width, in characters
    columns: u16,
}
