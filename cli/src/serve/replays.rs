//! The answers to calls that had an idempotency key, for as long as the server lives and has room.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use microagent::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::arguments::{Object, invalid};

const MAX_KEYS: usize = 1024;
const MAX_BYTES: usize = 32 << 20;
const MAX_KEY_LEN: usize = 255;

/// Oldest first.
#[derive(Default)]
pub struct Replays(Mutex<VecDeque<Arc<Slot>>>);

struct Slot {
    key: String,
    request: [u8; 32],
    /// Locked while the call runs, so that a repeat waits for it.
    answer: Mutex<Option<Result<Value>>>,
    size: AtomicUsize,
}

impl Replays {
    /// Does `work`, unless this key already has an answer. An error that is worth a retry is no answer.
    pub fn once(
        &self,
        key: &str,
        (name, arguments): (&str, Object),
        work: impl FnOnce() -> Result<Value>,
    ) -> Result<Value> {
        let mut request = json!([name, arguments]);
        request.sort_all_objects();
        let slot = self.slot(key, Sha256::digest(request.to_string()).into())?;
        let mut kept = slot.answer.lock();
        if let Some(answer) = &*kept {
            return answer.clone();
        }
        let answer = work();
        if !answer.as_ref().is_err_and(Error::is_retryable) {
            slot.size.store(json!(answer).to_string().len(), Ordering::Relaxed);
            *kept = Some(answer.clone());
        }
        answer
    }

    fn slot(&self, key: &str, request: [u8; 32]) -> Result<Arc<Slot>> {
        if !(1..=MAX_KEY_LEN).contains(&key.len()) {
            return Err(invalid(
                format!("an idempotency_key has 1 to {MAX_KEY_LEN} bytes"),
                "Give one such as a UUID.",
            ));
        }
        let mut slots = self.0.lock();
        if let Some(slot) = slots.iter().find(|slot| slot.key == key) {
            let message = "this idempotency_key was given with another call, or other arguments";
            let reused = || Error::new(ErrorKind::Conflict, message, "Give each new call a new key.");
            return (slot.request == request).then(|| slot.clone()).ok_or_else(reused);
        }
        let size = |slot: &Slot| slot.size.load(Ordering::Relaxed);
        let (mut count, mut bytes) = (slots.len(), slots.iter().map(|slot| size(slot)).sum::<usize>());
        slots.retain(|slot| {
            let stays = count < MAX_KEYS && bytes <= MAX_BYTES || Arc::strong_count(slot) > 1;
            if !stays {
                (count, bytes) = (count - 1, bytes.saturating_sub(size(slot)));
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
        let replays = Replays::default();
        let call =
            |key: &str, answer: Result<Value>| replays.once(key, ("tool", Object::new()), || answer).ok();
        assert_eq!(call("a", Err(Error::new(ErrorKind::Transient, "", ""))), None);
        assert_eq!([call("a", Ok(json!(1))), call("a", Ok(json!(2)))], [Some(json!(1)), Some(json!(1))]);
        (1..MAX_KEYS).for_each(|key| _ = call(&key.to_string(), Ok(json!(0))));
        assert_eq!(call("a", Ok(json!(3))), Some(json!(1)));
        call("large", Ok("x".repeat(MAX_BYTES).into()));
        assert_eq!(call("a", Ok(json!(4))), Some(json!(4)));
        assert_eq!(replays.0.lock().len(), 1);
    }
}
