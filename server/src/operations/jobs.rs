//! Commands that run in the background.

use std::time::Duration;

use microagent::frontend::{JobDocument, JobTarget, KillJobRequest, Target, WaitJobRequest};
use microagent::{JobStatus, Result, TerminalSize};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Effect::{Adds, Destroys, Reads};
use super::{Call, Encoding, Excerpt, Operation, operation};

pub fn all() -> Vec<Operation> {
    vec![
        operation("job_list", Reads, "List the commands that run in the background, or did.", |call, target: Target| {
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
    /// First wait for the job's end, for as long as the call may last or wait_ms says
    #[serde(default)]
    until_end: bool,
    /// How stdout and stderr are given: utf-8 or base64 [default: utf-8 over MCP, base64 over HTTP]
    encoding: Option<Encoding>,
}

fn logs(call: &mut Call, args: LogsRequest) -> Result<JobDocument> {
    let (transport, job) = (&call.transport, args.target.open(&call.host)?);
    let limit = transport.limit("limit", args.limit)?;
    let as_text = args.encoding.unwrap_or(transport.encoding) == Encoding::Utf8;
    let mut wait = Duration::from_millis(args.wait_ms);
    if args.until_end {
        job.wait(Some(transport.wait(if wait.is_zero() { Duration::MAX } else { wait })))?;
        wait = Duration::ZERO;
    }

    // A model that gives no limit wants the job as it is now, and not the first page of its past.
    let skips_middle = transport.is_for_model && as_text && args.limit.is_none();
    let output =
        job.read(args.offset, if skips_middle { usize::MAX } else { limit }, Some(transport.wait(wait)))?;
    let mut document = output.document(as_text);
    for text in [&mut document.stdout, &mut document.stderr].into_iter().filter(|_| skips_middle) {
        *text = Excerpt::of(text, limit).0;
    }
    Ok(document)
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
