//! An in-memory cache of the answers to calls that had an idempotency key.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use microagent::frontend::Object;
use microagent::{Cancel, Error, ErrorKind, Result};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::invalid;

const MAX_KEYS: usize = 1024;
const MAX_BYTES: usize = 32 << 20;
const MAX_KEY_LEN: usize = 255;

/// How often a repeated call that is waiting checks whether its caller has gone.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// One slot for each key, oldest first.
#[derive(Default)]
pub struct IdempotencyKeys(Mutex<VecDeque<Arc<Slot>>>);

struct Slot {
    key: String,
    /// The SHA-256 of the operation's name and arguments.
    request: [u8; 32],
    /// Locked while the call runs, so that a repeat waits for it.
    answer: Mutex<Option<Result<Value>>>,
    size: AtomicUsize,
}

/// How one try at a call ended.
pub struct Attempt {
    pub answer: Result<Value>,
    pub has_started_command: bool,
}

impl Attempt {
    /// The answer to give a repeated call. `None` means that the repeat runs the operation again.
    fn replay(&self) -> Option<Result<Value>> {
        match &self.answer {
            Err(error) if error.is_retryable() => self.has_started_command.then(|| {
                let message =
                    format!("the call with this idempotency_key failed after its command began: {error}");
                let remedy = "Check what the command did. To run it again, give a new key.";
                Err(Error::new(ErrorKind::Conflict, message, remedy))
            }),
            answer => Some(answer.clone()),
        }
    }
}

impl IdempotencyKeys {
    /// Does `work`, unless this key already has an answer. While another call with the key is running, this
    /// waits for it, or until `caller_left` is cancelled.
    pub fn once(
        &self,
        key: &str,
        (name, arguments): (&str, &Object),
        caller_left: &Cancel,
        work: impl FnOnce() -> Attempt,
    ) -> Result<Value> {
        let mut request = json!([name, arguments]);
        request.sort_all_objects();
        let slot = self.slot(key, Sha256::digest(request.to_string()).into())?;

        let mut kept = loop {
            match slot.answer.try_lock_for(POLL_INTERVAL) {
                Some(kept) => break kept,
                None if caller_left.is_cancelled() => {
                    return Err(Error::new(ErrorKind::Transient, "it was cancelled", "Ask again."));
                }
                None => {}
            }
        };
        if let Some(answer) = &*kept {
            return answer.clone();
        }

        let attempt = work();
        *kept = attempt.replay();
        slot.size.store(json!(*kept).to_string().len(), Ordering::Relaxed);
        attempt.answer
    }

    /// Finds or adds the slot for `key`. Adding one evicts the oldest idle slots if the cache is full.
    fn slot(&self, key: &str, request: [u8; 32]) -> Result<Arc<Slot>> {
        if !(1..=MAX_KEY_LEN).contains(&key.len()) {
            return Err(invalid(
                format!("an idempotency_key has 1 to {MAX_KEY_LEN} bytes"),
                "Give one such as a UUID.",
            ));
        }

        let mut slots = self.0.lock();
        if let Some(slot) = slots.iter().find(|slot| slot.key == key) {
            if slot.request != request {
                let message = "this idempotency_key was given with another call, or other arguments";
                return Err(Error::new(ErrorKind::Conflict, message, "Give each new call a new key."));
            }
            return Ok(slot.clone());
        }

        let size = |slot: &Slot| slot.size.load(Ordering::Relaxed);
        let mut count = slots.len();
        let mut bytes: usize = slots.iter().map(|slot| size(slot)).sum();
        slots.retain(|slot| {
            let has_room = count < MAX_KEYS && bytes <= MAX_BYTES;
            let stays = has_room || Arc::strong_count(slot) > 1;
            if !stays {
                count -= 1;
                bytes = bytes.saturating_sub(size(slot));
            }
            stays
        });

        let slot = Arc::new(Slot { key: key.into(), request, answer: Mutex::default(), size: 0.into() });
        slots.push_back(slot.clone());
        Ok(slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_kept_until_newer_ones_need_its_room() {
        let idempotency = IdempotencyKeys::default();
        let call = |key: &str, answer: Result<Value>| {
            let work = || Attempt { answer, has_started_command: false };
            idempotency.once(key, ("tool", &Object::new()), &Cancel::default(), work).ok()
        };
        assert_eq!(call("a", Err(Error::new(ErrorKind::Transient, "", ""))), None);
        assert_eq!([call("a", Ok(json!(1))), call("a", Ok(json!(2)))], [Some(json!(1)), Some(json!(1))]);
        for key in 1..MAX_KEYS {
            call(&key.to_string(), Ok(json!(0)));
        }
        assert_eq!(call("a", Ok(json!(3))), Some(json!(1)));
        call("large", Ok("x".repeat(MAX_BYTES).into()));
        assert_eq!(call("a", Ok(json!(4))), Some(json!(4)));
        assert_eq!(idempotency.0.lock().len(), 1);
    }

    #[test]
    fn a_command_that_has_begun_is_not_run_again_after_a_transient_error() {
        let idempotency = IdempotencyKeys::default();
        let call = |answer| {
            let work = || Attempt { answer, has_started_command: true };
            idempotency
                .once("key", ("tool", &Object::new()), &Cancel::default(), work)
                .map_err(|error| error.kind())
        };
        assert_eq!(call(Err(Error::new(ErrorKind::Transient, "", ""))), Err(ErrorKind::Transient));
        assert_eq!(call(Ok(json!(1))), Err(ErrorKind::Conflict));
    }
}
