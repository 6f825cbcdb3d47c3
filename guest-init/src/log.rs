//! Init's lines of the host's diagnostic log. They travel on the control connection.
//!
//! Only the handling of a control request may log. A guest is never saved then, so no line is ever half sent.

use std::fmt::Display;
use std::sync::Mutex;

use protocol::frame::{self, Stream};
use socket2::Socket;

static CONTROL: Mutex<Option<Socket>> = Mutex::new(None);

/// Sends lines to `control` from now on, or with `None` drops them.
pub fn send_to(control: Option<Socket>) {
    if let Ok(mut current) = CONTROL.lock() {
        *current = control;
    }
}

/// Says what init is about to do.
pub fn step(line: impl Display) {
    if let Ok(Some(control)) = CONTROL.lock().as_deref() {
        let _ = frame::send_data(control, Stream::Stderr, line.to_string().as_bytes());
    }
}
