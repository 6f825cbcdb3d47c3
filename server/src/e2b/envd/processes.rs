//! Commands and terminals. Each is a job, so it outlives its call, and carries on after a pause and in a fork.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use microagent::{ErrorKind, Exec, FollowedJob, Job, JobOutput, JobStatus, Signal, Stream, TerminalSize};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::User;
use super::connect::{self, Requests, Responses};
use crate::e2b::call::Call;
use crate::e2b::error::{ApiError, Result};
use crate::e2b::sandbox::Entered;

/// The shell that the SDKs ask for, and the one that stands in for it in an image that lacks it.
const SHELLS: [&str; 2] = ["/bin/bash", "/bin/sh"];

#[derive(Clone, Serialize, Deserialize)]
struct Config {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

/// The job's note, from which the command is listed. Saved memory holds it, so this is a stored format.
#[derive(Serialize, Deserialize)]
struct Note {
    config: Config,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<String>,
}

#[derive(Deserialize)]
pub struct StartRequest {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct Terminal {
    size: Size,
}

#[derive(Deserialize)]
struct Size {
    #[serde(default)]
    rows: u16,
    #[serde(default)]
    cols: u16,
}

/// A request about one process.
#[derive(Deserialize)]
pub struct Request {
    process: Selector,
    pty: Option<Terminal>,
    input: Option<Input>,
    signal: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

/// In base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

impl Terminal {
    fn size(&self) -> TerminalSize {
        TerminalSize::new(self.size.rows, self.size.cols)
    }
}

/// As in envd, the call's timeout is also the command's.
pub fn start(entered: &Entered, call: &Call, request: StartRequest, responses: &Responses) -> Result<()> {
    let (user, config) = (User::of(entered, call)?, &request.process);
    let mut exec = Exec::default().user(&user.name).env("USER", &user.name).env("LOGNAME", &user.name);
    exec = config.envs.iter().fold(exec, |exec, (name, value)| exec.env(name, value));
    exec = exec.cwd(user.resolve(config.cwd.as_deref().unwrap_or_default())).timeout(connect::timeout(call)?);
    exec = match &request.pty {
        Some(terminal) => exec.terminal(terminal.size()).stdin(true),
        None => exec.stdin(request.stdin != Some(false)),
    };

    let note = json!(Note { config: config.clone(), tag: request.tag.clone() }).to_string();
    let spawn = |program: &str| {
        let mut job = entered.workspace.spawn_job(&exec.clone().args([program]).args(&config.args), &note)?;
        job.next().transpose().map(|first| (first, job))
    };
    let started = match spawn(&config.cmd) {
        Err(error) if error.kind() == ErrorKind::NotFound && config.cmd == SHELLS[0] => spawn(SHELLS[1]),
        started => started,
    };
    let (first, job) = started.map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::Permanent => ApiError::invalid(error),
        _ => error.into(),
    })?;
    relay(first, job, responses)
}

/// Gives the output from now on.
pub fn connect(entered: &Entered, _: &Call, request: Request, responses: &Responses) -> Result<()> {
    let mut job = find(entered, &request.process)?.follow(u64::MAX)?;
    relay(job.next().transpose()?, job, responses)
}

fn relay(first: Option<JobOutput>, rest: FollowedJob, responses: &Responses) -> Result<()> {
    let send = |kind: &str, event: Value| responses.send(&json!({ "event": { kind: event } }));
    let first = first.ok_or(ApiError::not_found("the process"))?;
    send("start", json!({ "pid": first.job.pid }))?;

    let mut status = first.job.clone();
    for output in [Ok(first)].into_iter().chain(rest) {
        let JobOutput { job, pieces, .. } = output?;
        if pieces.is_empty() && job.exit_code.is_none() {
            send("keepalive", json!({}))?;
        }
        for (stream, bytes) in pieces {
            let name = match stream {
                _ if job.tty => "pty",
                Stream::Stderr => "stderr",
                _ => "stdout",
            };
            send("data", json!({ name: BASE64_STANDARD.encode(bytes) }))?;
        }
        status = job;
    }
    send("end", end_event(&status)?)
}

/// As in envd, a command that a signal ended has the code -1.
fn end_event(job: &JobStatus) -> Result<Value> {
    let (code, status) = match (job.signal, job.exit_code) {
        _ if job.status == "timed_out" => {
            return Err(ApiError::new(StatusCode::GATEWAY_TIMEOUT, "the command's timeout has passed"));
        }
        (Some(signal), _) if job.oom_killed => {
            (-1, format!("signal {signal}: the sandbox ran out of memory"))
        }
        (Some(signal), _) => (-1, format!("signal {signal}")),
        (None, Some(code)) => (i32::from(code), format!("exit status {code}")),
        (None, None) => {
            return Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the command's end did not arrive"));
        }
    };
    let mut event = json!({ "exitCode": code, "exited": job.signal.is_none(), "status": status });
    if code != 0 {
        event["error"] = status.into();
    }
    Ok(event)
}

fn find(entered: &Entered, selector: &Selector) -> Result<Job> {
    match selector {
        Selector::Pid(pid) => {
            let found =
                entered.workspace.jobs()?.into_iter().find(|job| job.pid == *pid && job.exit_code.is_none());
            let found =
                found.ok_or_else(|| ApiError::not_found(format_args!("the process with the pid {pid}")))?;
            Ok(entered.workspace.job(&found.id)?)
        }
        Selector::Tag(tag) => {
            let found = entered
                .jobs_with_note::<Note>()?
                .into_iter()
                .find(|(.., note)| note.tag.as_ref() == Some(tag));
            found
                .map(|(_, job, _)| job)
                .ok_or_else(|| ApiError::not_found(format_args!("the process with the tag {tag}")))
        }
    }
}

pub fn list(entered: &Entered, _: &Call, _: Value) -> Result<Value> {
    let describe = |(pid, _, note): (u32, Job, Note)| {
        let mut document = json!(note);
        document["pid"] = pid.into();
        document
    };
    Ok(json!({ "processes": Vec::from_iter(entered.jobs_with_note::<Note>()?.into_iter().map(describe)) }))
}

pub fn resize(entered: &Entered, _: &Call, request: Request) -> Result<Value> {
    let job = find(entered, &request.process)?;
    request.pty.map(|terminal| job.resize(terminal.size())).transpose()?;
    Ok(json!({}))
}

fn write(job: &Job, (Input::Stdin(text) | Input::Pty(text)): Input) -> Result<()> {
    let bytes = BASE64_STANDARD.decode(text).map_err(|_| ApiError::invalid("the input is not base64"))?;
    job.write(&bytes).map_err(|error| match error.kind() {
        ErrorKind::Conflict => ApiError::invalid(format_args!(
            "{error}. A command takes input only if it was started with stdin."
        )),
        _ => error.into(),
    })
}

pub fn send_input(entered: &Entered, _: &Call, request: Request) -> Result<Value> {
    write(
        &find(entered, &request.process)?,
        request.input.ok_or(ApiError::invalid("the input is missing"))?,
    )?;
    Ok(json!({}))
}

pub fn stream_input(entered: &Entered, requests: &mut Requests) -> Result<()> {
    let mut job = None;
    while let Some(event) = requests.next()? {
        match event {
            InputEvent::Start { process } => job = Some(find(entered, &process)?),
            InputEvent::Data { input } => {
                write(job.as_ref().ok_or(ApiError::invalid("input came before its start event"))?, input)?
            }
            InputEvent::Keepalive {} => {}
        }
    }
    Ok(())
}

pub fn close_stdin(entered: &Entered, _: &Call, request: Request) -> Result<Value> {
    find(entered, &request.process)?.close_stdin()?;
    Ok(json!({}))
}

pub fn send_signal(entered: &Entered, _: &Call, request: Request) -> Result<Value> {
    let given = request.signal.unwrap_or_default();
    let signal: Signal =
        given.as_str().map_or(given.to_string(), |name| name.trim_start_matches("SIGNAL_").into()).parse()?;
    find(entered, &request.process)?.signal(signal)?;
    Ok(json!({}))
}
