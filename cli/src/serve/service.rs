//! Runs calls. The library blocks, so each has a thread of its own.

use std::sync::Arc;
use std::time::Duration;

use microagent::{Cancel, Error, ErrorKind, Host, Result};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::arguments::Object;
use super::operations::{Call, IDEMPOTENCY_KEY, Medium, Operation};
use super::replays::Replays;
use super::tracker::Tracker;
use crate::progress::Bars;

/// The most JSON in one request.
pub const MAX_REQUEST_LEN: usize = 16 << 20;

/// How long cancelled calls get to clear up when the server ends. A pull may take longer, and is abandoned.
const CLEARING_UP: Duration = Duration::from_secs(15);

pub struct Service {
    pub host: Host,
    places: Arc<Semaphore>,
    pub max_requests: u16,
    replays: Replays,
    log: Arc<Bars>,
    ending: CancellationToken,
}

/// Room for one call.
pub struct Place(#[expect(dead_code, reason = "it is only held")] OwnedSemaphorePermit);

struct CancelOnDrop(Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

pub fn too_large() -> Error {
    let message = format!("the request is over {} MiB", MAX_REQUEST_LEN >> 20);
    Error::new(ErrorKind::Permanent, message, "Send a large file with cp, or over HTTP with PUT …/files.")
}

impl Service {
    pub fn new(host: Host, max_requests: u16, for_programs: bool) -> Self {
        let (places, log) =
            (Arc::new(Semaphore::new(max_requests.into())), Arc::new(Bars::new(for_programs)));
        Self {
            host,
            places,
            max_requests,
            replays: Replays::default(),
            log,
            ending: CancellationToken::new(),
        }
    }

    pub fn tracker(&self) -> Tracker {
        Tracker::new(self.log.clone())
    }

    pub fn admit(&self) -> Result<Place> {
        self.places.clone().try_acquire_owned().map(Place).map_err(|_| {
            let message = format!("the server is already working on {} calls", self.max_requests);
            Error::new(ErrorKind::ResourceExhausted, message, "Try again shortly.")
        })
    }

    /// Dropping the future cancels the call, which keeps its place until it has cleared up.
    pub async fn call(
        self: Arc<Self>,
        place: Place,
        operation: &'static Operation,
        arguments: Object,
        (medium, tracker): (Medium, Tracker),
    ) -> Result<Value> {
        let (cancel, service) = (CancelOnDrop(Cancel::default()), self.clone());
        let host = self.host.clone().with_progress(tracker).with_cancel(cancel.0.clone());
        let mut call = Call { host, cancel: cancel.0.clone(), medium };
        let mut worker = tokio::task::spawn_blocking(move || {
            let (_place, mut flags) = (place, operation.arguments().parse(&arguments)?);
            let mut work = || operation.run(&mut call, &mut flags);
            match arguments.get(IDEMPOTENCY_KEY).and_then(Value::as_str).map(str::to_owned) {
                Some(key) => service.replays.once(&key, (operation.name, arguments), work),
                None => work(),
            }
        });
        let ended = match self.ending.run_until_cancelled(&mut worker).await {
            Some(ended) => ended,
            None => (drop(cancel), worker.await).1,
        };
        let remedy = "This is a bug in microagent: please report it.";
        ended.unwrap_or_else(|fault| {
            Err(Error::new(ErrorKind::Permanent, format!("the call failed: {fault}"), remedy))
        })
    }

    pub fn cancel_all(&self) {
        self.ending.cancel();
    }

    /// Cancels every call, and waits for them.
    pub async fn finish(&self) {
        self.cancel_all();
        let _ = tokio::time::timeout(CLEARING_UP, self.places.acquire_many(self.max_requests.into())).await;
    }
}
