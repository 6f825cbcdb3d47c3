//! Text for people and for records.

use std::time::SystemTime;

/// Escapes whatever a terminal would obey, apart from line breaks, and cuts very long text.
pub fn printable(text: &str) -> String {
    const MAX_CHARS: usize = 8000;
    escape_controls(&format!("{text:.MAX_CHARS$}"), "\n")
}

/// Escapes whatever a terminal would obey in text from a guest or a user, apart from the characters in `keep`.
pub fn escape_controls(text: &str, keep: &str) -> String {
    let escape = |c: char| match is_terminal_control(c) && !keep.contains(c) {
        true => c.escape_default().to_string(),
        false => c.into(),
    };
    text.chars().map(escape).collect()
}

/// Whether `c` is a control character, or one that reorders text.
pub fn is_terminal_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `time` in RFC 3339 form, to the millisecond.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// Sixteen random hex digits.
pub fn random_id() -> String {
    format!("{:016x}", getrandom::u64().expect("every supported system has a source of random numbers"))
}
