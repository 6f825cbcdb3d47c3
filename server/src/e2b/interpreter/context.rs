//! One context of the interpreter: its kernel, and the cells that are sent to that.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use microagent::{Cancel, Exec, FollowedJob, Job, Signal, Stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::e2b::call::{Call, Output};
use crate::e2b::envd::User;
use crate::e2b::error::{ApiError, Result};
use crate::e2b::new_id;
use crate::e2b::sandbox::Entered;

pub const LANGUAGE: &str = "python";

/// The context that every sandbox has. Its kernel starts at its first cell.
pub const DEFAULT_ID: &str = "default";

const KERNEL: &str = include_str!("kernel.py");

/// The longest message from a kernel, such as one picture.
const MAX_LINE_LEN: usize = 64 << 20;

/// How much of a kernel's own stderr is kept, to say why it ended.
const MAX_STDERR_LEN: usize = 2000;

/// How often a cell that waits for its turn checks whether its caller has gone.
const TURN_INTERVAL: Duration = Duration::from_millis(200);

/// What the server keeps of one sandbox's contexts, by their IDs.
#[derive(Default)]
pub struct Contexts {
    /// A lock for each that is in use, so that its cells run one at a time.
    locks: Mutex<HashMap<String, Weak<Mutex<()>>>>,
    /// Those whose cell lost its caller as the sandbox was paused, and has yet to be interrupted.
    abandoned: Mutex<HashSet<String>>,
}

/// It is its job's note. Saved memory holds that, so this is a stored format.
#[derive(Serialize, Deserialize)]
pub struct Context {
    id: String,
    language: String,
    cwd: String,
}

/// All that the host reads of a kernel's message.
#[derive(Deserialize)]
struct Head {
    #[serde(rename = "type")]
    kind: String,
    cell: Option<String>,
}

/// The lines that a kernel prints.
struct Messages {
    job: FollowedJob,
    unread: Vec<u8>,
    /// How much of `unread` is known to have no line break.
    searched: usize,
    stderr: Vec<u8>,
}

impl Contexts {
    fn lock_of(&self, id: &str) -> Arc<Mutex<()>> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(id.into(), Arc::downgrade(&lock));
        lock
    }
}

impl Context {
    pub fn new(entered: &Entered, id: String, cwd: Option<&str>) -> Result<Self> {
        Ok(Self {
            id,
            language: LANGUAGE.into(),
            cwd: User::named(entered, None)?.resolve(cwd.unwrap_or_default()),
        })
    }

    pub fn all(entered: &Entered) -> Result<Vec<Self>> {
        let others = entered
            .jobs_with_note::<Self>()?
            .into_iter()
            .map(|(.., context)| context)
            .filter(|context| context.id != DEFAULT_ID);
        Ok([Self::new(entered, DEFAULT_ID.into(), None)?].into_iter().chain(others).collect())
    }

    pub fn find(entered: &Entered, id: &str) -> Result<Self> {
        let found = Self::all(entered)?.into_iter().find(|context| context.id == id);
        found.ok_or_else(|| ApiError::not_found(format_args!("the context {id}")))
    }

    fn job(&self, entered: &Entered) -> Result<Option<Job>> {
        Ok(entered
            .jobs_with_note::<Self>()?
            .into_iter()
            .find(|(.., context)| context.id == self.id)
            .map(|(_, job, _)| job))
    }

    /// Starts its kernel, and waits until that takes cells. As on E2B, cells run as root.
    pub fn start(&self, entered: &Entered) -> Result<Job> {
        let exec = Exec::new(["python3", "-c", KERNEL]).user("0").cwd(&self.cwd).stdin(true);
        let cannot_start = |cause: &dyn std::fmt::Display| {
            ApiError::invalid(format_args!(
                "the interpreter cannot start: {cause}. Its template needs python3 and IPython, as the one from \
                 `microagent setup --image code-interpreter` has."
            ))
        };
        let mut messages = Messages::new(entered.workspace.spawn_job(&exec, &json!(self).to_string())?);
        match messages.next().map_err(|error| cannot_start(&error.message))? {
            Some(_) => self.job(entered)?.ok_or_else(|| cannot_start(&"it ended")),
            None => Err(cannot_start(&format_args!("{:?}", String::from_utf8_lossy(&messages.stderr)))),
        }
    }

    pub fn end(&self, entered: &Entered) -> Result<()> {
        self.job(entered)?.map(|job| job.signal(Signal::Kill)).transpose()?;
        Ok(())
    }

    /// Streams the cell's output. If the caller leaves first, the cell is interrupted.
    pub fn execute(
        &self,
        entered: &Entered,
        call: &mut Call,
        code: &str,
        variables: &BTreeMap<String, String>,
    ) -> Result<()> {
        let contexts = &entered.sandbox.contexts;
        let lock = contexts.lock_of(&self.id);
        let _turn = loop {
            match lock.try_lock_for(TURN_INTERVAL) {
                Some(turn) => break turn,
                None if call.cancel.is_cancelled() => {
                    return Err(ApiError::invalid("the cell was cancelled"));
                }
                None => {}
            }
        };
        let job = self.job(entered)?.map_or_else(|| self.start(entered), Ok)?;
        if contexts.abandoned.lock().remove(&self.id) {
            job.signal(Signal::Interrupt)?;
        }

        // Init answers once it holds the job's output for us, so nothing that the cell prints is missed.
        let mut followed = job.follow(u64::MAX)?;
        followed.next().transpose()?;
        let cell = new_id();
        let request = format!("\n{}\n", json!({ "cell": cell, "code": code, "variables": variables }));

        // An earlier cell may still be printing, and the kernel reads no request until that has been read.
        let output = call.stream("application/x-ndjson");
        let relayed = std::thread::scope(|scope| {
            scope.spawn(|| job.write(request.as_bytes()));
            relay(Messages::new(followed), &cell, &output).inspect_err(|_| call.cancel.cancel())
        });
        let Err(error) = relayed else { return Ok(()) };
        let interrupt = || -> Result<_> {
            Ok(entered
                .sandbox
                .enter(&Cancel::default())?
                .workspace
                .job(&job.id())?
                .signal(Signal::Interrupt)?)
        };
        if entered.sandbox.is_running() && interrupt().is_ok() {
            return send_error(&output, "InterpreterError", &error.message, "");
        }
        if output.has_lost_its_caller() {
            contexts.abandoned.lock().insert(self.id.clone());
        }
        output.abort();
        Ok(())
    }
}

fn send_error(output: &Output, name: &str, value: &str, traceback: &str) -> Result<()> {
    output.send(format!(
        "{}\n",
        json!({ "type": "error", "name": name, "value": value, "traceback": traceback })
    ))
}

/// Messages about an earlier cell, whose caller left, are dropped.
fn relay(mut messages: Messages, cell: &str, output: &Output) -> Result<()> {
    while let Some((head, line)) = messages.next()? {
        match &*head.kind {
            _ if head.cell.as_deref() != Some(cell) => {}
            "end_of_execution" => return Ok(()),
            _ => output.send(line)?,
        }
    }
    let value =
        "The interpreter ended during the cell, and its variables are lost. It may have run out of memory.";
    send_error(output, "InterpreterEnded", value, &String::from_utf8_lossy(&messages.stderr))
}

impl Messages {
    fn new(job: FollowedJob) -> Self {
        Self { job, unread: Vec::new(), searched: 0, stderr: Vec::new() }
    }

    /// Returns `None` once the kernel has ended. The rest of a line that began before we listened is skipped.
    fn next(&mut self) -> Result<Option<(Head, Vec<u8>)>> {
        loop {
            while let Some(end) = self.unread[self.searched..].iter().position(|byte| *byte == b'\n') {
                let line: Vec<_> = self.unread.drain(..=std::mem::take(&mut self.searched) + end).collect();
                if let Ok(head) = serde_json::from_slice(&line) {
                    return Ok(Some((head, line)));
                }
            }
            self.searched = self.unread.len();
            if self.searched > MAX_LINE_LEN {
                return Err(ApiError::invalid(format_args!("a result is over {} MiB", MAX_LINE_LEN >> 20)));
            }

            let Some(output) = self.job.next().transpose()? else { return Ok(None) };
            for (stream, bytes) in output.pieces {
                if stream == Stream::Stdout { self.unread.extend(bytes) } else { self.stderr.extend(bytes) }
            }
            self.stderr.drain(..self.stderr.len().saturating_sub(MAX_STDERR_LEN));
        }
    }
}
