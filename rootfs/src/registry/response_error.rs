//! Turns an HTTP error response into an error that names the server.

use std::io::{self, Read};
use std::time::{Duration, SystemTime};

use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};

use super::session::Failure;
use crate::Error;

pub fn content_type(response: &Response) -> &str {
    response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Whether it has a registry's headers, which the error page of a proxy or a firewall lacks.
pub fn is_from_a_registry(response: &Response) -> bool {
    let headers = response.headers();
    headers.contains_key(WWW_AUTHENTICATE)
        || headers.contains_key("docker-distribution-api-version")
        || content_type(response).contains("json")
}

/// Of the body, only the error codes are quoted, because a server may echo what it was sent.
pub fn response_error(server: &str, response: Response) -> Failure {
    let status = response.status();
    let wait = response
        .headers()
        .get(RETRY_AFTER)
        .and_then(|value| retry_after(value.to_str().ok()?, SystemTime::now()));
    let body: serde_json::Value =
        serde_json::from_reader(io::BufReader::new(response.take(64 << 10))).unwrap_or_default();
    let code = body["errors"][0]["code"]
        .as_str()
        .filter(|code| code.len() < 40 && code.chars().all(|c| c.is_ascii_uppercase() || c == '_'));
    let message =
        format!("{server} answered {status}{}", code.map_or(String::new(), |code| format!(" ({code})")));

    match status {
        StatusCode::TOO_MANY_REQUESTS => Failure::Transient(Error::RateLimited(message), wait),
        _ if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT => {
            Failure::Transient(Error::Registry(message), wait)
        }
        _ => Error::Refused(message).into(),
    }
}

/// Seconds, or a date (RFC 9110, section 10.2.3).
fn retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    match value.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(value).ok()?.duration_since(now).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let waits = ["7", "Thu, 01 Jan 1970 00:01:00 GMT", "soon"]
            .map(|value| retry_after(value, SystemTime::UNIX_EPOCH));
        assert_eq!(waits, [Some(Duration::from_secs(7)), Some(Duration::from_secs(60)), None]);
    }
}
