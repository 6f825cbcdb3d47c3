//! A record of device activity, as JSON Lines.

use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use serde_json::{Value, json};

/// The guest decides how much there is to trace, so a trace ends at this size.
const MAX_TRACE_BYTES: usize = 1 << 30;

/// Writes one line for each event. The default tracer is off, and then costs one branch.
#[derive(Clone, Default)]
pub struct Tracer(Option<(Arc<Mutex<Log>>, Arc<str>)>);

struct Log {
    sink: Box<dyn Write + Send>,
    started: Instant,
    bytes_left: usize,
}

impl Tracer {
    /// Traces to `sink`, one write for each line, so that a killed machine leaves whole lines.
    pub fn new(sink: impl Write + Send + 'static) -> Self {
        Self::with_limit(sink, MAX_TRACE_BYTES)
    }

    fn with_limit(sink: impl Write + Send + 'static, bytes_left: usize) -> Self {
        let log = Log { sink: Box::new(sink), started: Instant::now(), bytes_left };
        Self(Some((Arc::new(Mutex::new(log)), "machine".into())))
    }

    /// A tracer into the same log whose lines name `device`.
    pub(crate) fn for_device(&self, device: &str) -> Self {
        Self(self.0.as_ref().map(|(log, _)| (log.clone(), device.into())))
    }

    /// Whether events are recorded.
    #[doc(hidden)]
    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// Records `event` with the fields of the JSON object that `details` returns. When the tracer
    /// is off, `details` is not called.
    #[inline]
    pub(crate) fn record(&self, event: &str, details: impl FnOnce() -> Value) {
        if let Some((log, device)) = &self.0 {
            log.lock().append(device, event, details());
        }
    }
}

impl Log {
    #[cold]
    fn append(&mut self, device: &str, event: &str, details: Value) {
        if self.bytes_left == 0 {
            return;
        }

        let ns = u64::try_from(self.started.elapsed().as_nanos()).unwrap_or(u64::MAX);
        let mut line = json!({ "ns": ns, "device": device, "event": event });
        if let (Value::Object(line), Value::Object(details)) = (&mut line, details) {
            line.extend(details);
        }

        let mut text = format!("{line}\n");
        self.bytes_left = self.bytes_left.saturating_sub(text.len());
        if self.bytes_left == 0 {
            text = format!("{}\n", json!({ "ns": ns, "device": device, "event": "trace_full" }));
        }
        if self.sink.write_all(text.as_bytes()).is_err() {
            self.bytes_left = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tracer_that_is_off_computes_nothing() {
        let mut computed = false;
        Tracer::default().for_device("disk").record("read", || {
            computed = true;
            json!({})
        });
        assert!(!computed);
    }

    #[test]
    fn a_full_trace_says_so_and_stops() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let tracer = Tracer::with_limit(file.reopen().unwrap(), 200).for_device("disk");
        (0..100).for_each(|n| tracer.record("read", || json!({ "sector": n })));
        let text = std::fs::read_to_string(file.path()).unwrap();
        let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!((&lines[1]["device"], &lines[1]["sector"]), (&json!("disk"), &json!(1)));
        assert_eq!(lines.last().unwrap()["event"], "trace_full");
        assert!(text.len() < 300);
    }
}
