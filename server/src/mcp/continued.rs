//! Calls that would outlast a client's patience. They go on in the background, and `call_wait` gives their results.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use microagent::frontend::{Fields, Object};
use microagent::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rmcp::model::CallToolResult;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;

use crate::call_progress::CallProgress;

pub const TOOL: &str = "call_wait";
pub const DESCRIPTION: &str = "Wait for a call that answered `running`, and get its result. It answers `running` again if that is not ready.";

/// The most results that are kept. The server's limit on calls bounds those that still run.
const MAX_FINISHED: usize = 64;

/// A call that no one has asked for in this long is cancelled.
const ABANDONED_AFTER: Duration = Duration::from_secs(1800);

/// Oldest first.
#[derive(Default)]
pub struct ContinuedCalls(Mutex<VecDeque<Arc<Continued>>>);

struct Continued {
    id: String,
    progress: CallProgress,
    result: watch::Receiver<Option<CallToolResult>>,
    task: AbortHandle,
    /// Signalled each time that a caller asks for it.
    asked: Arc<Notify>,
    /// One that has an idempotency key always runs to its end.
    can_be_cancelled: bool,
}

#[derive(Deserialize, JsonSchema)]
pub struct WaitRequest {
    /// The id in `running`
    id: String,
    /// End the call instead
    #[serde(default)]
    cancel: bool,
}

impl Continued {
    fn still_running(&self) -> CallToolResult {
        let running = json!({ "id": self.id, "activity": self.progress.activity(), "recent_output": self.progress.recent_output() });
        let notice =
            format!("It has not finished, and goes on. Call {TOOL} with id \"{}\" for its result.", self.id);
        CallToolResult::structured(json!({ "ok": true, "running": running, "notices": [notice] }))
    }
}

impl ContinuedCalls {
    /// Lets `call` go on, and returns the answer that says so.
    pub fn add(
        &self,
        progress: CallProgress,
        can_be_cancelled: bool,
        call: impl Future<Output = CallToolResult> + Send + 'static,
    ) -> CallToolResult {
        let (sender, result) = watch::channel(None);
        let asked = Arc::new(Notify::new());
        let signal = asked.clone();
        let abandoned =
            async move { while tokio::time::timeout(ABANDONED_AFTER, signal.notified()).await.is_ok() {} };
        let task = tokio::spawn(async move {
            tokio::select! {
                result = call => drop(sender.send_replace(Some(result))),
                () = abandoned => {}
            }
        });
        let id = format!("call-{:.8}", base::text::random_id());
        let continued =
            Arc::new(Continued { id, progress, result, task: task.abort_handle(), asked, can_be_cancelled });

        let mut calls = self.0.lock();
        let mut excess =
            calls.iter().filter(|call| call.task.is_finished()).count().saturating_sub(MAX_FINISHED);
        calls.retain(|call| {
            let is_dropped = excess > 0 && call.task.is_finished();
            excess -= usize::from(is_dropped);
            !is_dropped
        });
        calls.push_back(continued.clone());
        continued.still_running()
    }

    pub async fn wait(&self, mut arguments: Object, limit: Duration) -> Result<CallToolResult> {
        super::arguments::normalize(TOOL, &mut arguments)?;
        let fields = Fields::of::<WaitRequest>();
        fields.check("", &arguments)?;
        let request: WaitRequest = fields.parse(&arguments)?;
        let found = self.0.lock().iter().find(|call| call.id == request.id.trim()).cloned();
        let Some(call) = found else {
            let remedy = "Give the id in `running`. For a job's id, use job_logs. Calls are forgotten when the server ends.";
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no call {:.50}", request.id),
                remedy,
            ));
        };
        call.asked.notify_one();
        if request.cancel && !call.can_be_cancelled {
            return Err(Error::new(
                ErrorKind::Conflict,
                "a call with an idempotency_key cannot be cancelled",
                "Wait for it, or delete its workspace.",
            ));
        }
        if request.cancel {
            call.task.abort();
        }

        let mut result = call.result.clone();
        Ok(match tokio::time::timeout(limit, result.wait_for(Option::is_some)).await {
            Ok(Ok(result)) => result.clone().unwrap_or_else(|| call.still_running()),
            Ok(Err(_)) => CallToolResult::structured(json!({ "ok": true, "notices": ["It was cancelled."] })),
            Err(_) => call.still_running(),
        })
    }
}
