//! Runs calls. The library blocks, so each has a thread of its own.

use std::sync::Arc;
use std::time::Duration;

use microagent::frontend::Object;
use microagent::{Cancel, Error, ErrorKind, Host, Progress, Result};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::call_progress::CallProgress;
use super::idempotency::{Attempt, IdempotencyKeys};
use super::operations::{Call, IDEMPOTENCY_KEY, Operation, Transport};

/// How long cancelled calls get to clean up when the server ends. A pull may take longer, and is abandoned.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(15);

/// How many calls that end other work may run beyond `max_requests`.
pub const RESERVE: usize = 8;

pub struct Service {
    pub host: Host,
    permits: Arc<Semaphore>,
    reserve: Arc<Semaphore>,
    pub max_requests: u16,
    pub idempotency: IdempotencyKeys,
    pub log: Arc<dyn Progress>,
    shutdown: CancellationToken,
}

/// Permission to run one call, which counts against `max_requests`.
pub struct Permit(#[expect(dead_code, reason = "it is only held")] OwnedSemaphorePermit);

pub struct CancelOnDrop(pub Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Why a call has no result.
pub enum CallError {
    Failed(Error),
    /// The server is at fault, whatever was asked.
    Panicked,
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Failed(error) => error,
            CallError::Panicked => Error::new(
                ErrorKind::Permanent,
                "the server panicked during this call",
                "This is a bug in microagent: please report it, with what the server wrote to stderr.",
            ),
        }
    }
}

impl Service {
    pub fn new(host: Host, max_requests: u16, log: Arc<dyn Progress>) -> Self {
        let permits = Arc::new(Semaphore::new(max_requests.into()));
        Self {
            host,
            permits,
            reserve: Arc::new(Semaphore::new(RESERVE)),
            max_requests,
            idempotency: IdempotencyKeys::default(),
            log,
            shutdown: CancellationToken::new(),
        }
    }

    pub fn progress(&self) -> CallProgress {
        CallProgress::new(self.log.clone())
    }

    pub fn admit(&self) -> Result<Permit> {
        self.permits.clone().try_acquire_owned().map(Permit).map_err(|_| {
            let message = format!("the server is already working on {} calls", self.max_requests);
            Error::new(ErrorKind::ResourceExhausted, message, "Try again shortly.")
        })
    }

    /// For a call that ends other work, which a full server must still take.
    pub fn admit_from_reserve(&self) -> Result<Permit> {
        self.admit().or_else(|error| self.reserve.clone().try_acquire_owned().map(Permit).map_err(|_| error))
    }

    /// Runs an operation. Dropping the future cancels the call, which holds its permit until it has cleaned up. A
    /// call with an idempotency key keeps running instead, since its caller may come back for the answer.
    pub async fn call(
        self: Arc<Self>,
        permit: Permit,
        operation: &'static Operation,
        arguments: Object,
        (transport, progress): (Transport, CallProgress),
    ) -> Result<Value, CallError> {
        let key = arguments.get(IDEMPOTENCY_KEY).and_then(Value::as_str).map(str::to_owned);
        let caller_left = Cancel::default();
        let _guard = CancelOnDrop(caller_left.clone());
        let cancel = if key.is_some() { Cancel::default() } else { caller_left.clone() };

        let host = self.host.clone().with_progress(progress.clone()).with_cancel(cancel.clone());
        let mut call = Call { host, cancel: cancel.clone(), transport, progress, has_started_command: false };
        let service = self.clone();
        let work = move || {
            operation.check(&arguments)?;
            let Some(key) = key else { return operation.run(&mut call, &arguments) };
            service.idempotency.once(&key, (operation.name, &arguments), &caller_left, || {
                let answer = operation.run(&mut call, &arguments);
                Attempt { answer, has_started_command: call.has_started_command }
            })
        };
        self.spawn(permit, cancel, work).await?.map_err(CallError::Failed)
    }

    /// Starts `work` on a thread, which holds the permit. `cancel` is cancelled if the server ends first.
    pub fn spawn<T: Send + 'static, Work: FnOnce() -> T + Send + 'static>(
        &self,
        permit: Permit,
        cancel: Cancel,
        work: Work,
    ) -> impl Future<Output = Result<T, CallError>> + use<T, Work> {
        let mut worker = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });

        // This task outlives a dropped future, so that shutting the server down still cancels the call.
        let shutdown = self.shutdown.clone();
        let watcher = tokio::spawn(async move {
            match shutdown.run_until_cancelled(&mut worker).await {
                Some(ended) => ended,
                None => {
                    cancel.cancel();
                    worker.await
                }
            }
        });
        async { watcher.await.ok().and_then(Result::ok).ok_or(CallError::Panicked) }
    }

    pub fn cancel_all(&self) {
        self.shutdown.cancel();
    }

    /// Cancels every call, and waits for them.
    pub async fn finish(&self) {
        self.cancel_all();
        let _ =
            tokio::time::timeout(CLEANUP_TIMEOUT, self.permits.acquire_many(self.max_requests.into())).await;
    }
}
