//! Downloads a file whose hash the caller knows.

use std::io::{self, Read};
use std::time::Duration;

use base::{Amount, Progress, Task, Tracked};
use reqwest::blocking::Response;

use crate::{Error, ErrorKind, Result};

pub struct Download {
    /// The address, without any password or token that it carried.
    pub origin: String,
    response: Response,
    task: Box<dyn Task>,
}

pub fn fetch(url: &str, progress: &dyn Progress) -> Result<Download> {
    let not_a_url =
        |error| Error::invalid(format!("the address is not valid: {error}"), "Give an http or https URL.");
    let url = reqwest::Url::parse(url).map_err(not_a_url)?;
    let origin = format!("{}{}", url.origin().ascii_serialization(), url.path());

    let client = rootfs::http_client()?.timeout(Duration::from_secs(60)).build();
    let response = client.and_then(|client| client.get(url).send()?.error_for_status()).map_err(|error| {
        if let Some(failure) = rootfs::proxy_failure(&error) {
            return Error::from(&failure);
        }
        let kind = match error.status() {
            Some(status) if status.is_client_error() => ErrorKind::NotFound,
            _ => ErrorKind::Transient,
        };
        let message = format!("cannot download {origin}: {}", rootfs::http_failure(&error));
        Error::new(
            kind,
            message,
            "Check the address and the network, or download it yourself and give the file.",
        )
    })?;

    let amount = response.content_length().map_or(Amount::Unknown, Amount::Bytes);
    Ok(Download { task: progress.begin(&format!("Downloading {origin}"), amount), origin, response })
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Tracked(&mut self.response, &*self.task).read(buffer)
    }
}
