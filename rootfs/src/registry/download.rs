//! A blob's bytes, resumed from where they stopped whenever the connection breaks.

use std::io::{self, ErrorKind, Read};
use std::ops::Range;

use reqwest::blocking::Response;
use reqwest::header::RANGE;
use reqwest::{Method, StatusCode, Url};

use super::session::{Failure, Session};

pub struct Download<'a> {
    session: &'a Session<'a>,
    url: Url,
    /// The part of the blob that has yet to arrive.
    remaining: Range<u64>,
    response: Option<Response>,
}

impl<'a> Download<'a> {
    pub fn new(session: &'a Session<'a>, url: Url, remaining: Range<u64>) -> Self {
        Self { session, url, remaining, response: None }
    }

    fn request(&self) -> Result<Response, Failure> {
        let offset = self.remaining.start;
        let from_offset = |get: reqwest::blocking::RequestBuilder| {
            Ok(if offset > 0 { get.header(RANGE, format!("bytes={offset}-")) } else { get })
        };
        let mut response =
            self.session.expect_success(self.session.send(Method::GET, self.url.clone(), from_offset)?)?;
        // A server may ignore the range, and send it all again.
        if response.status() != StatusCode::PARTIAL_CONTENT {
            io::copy(&mut response.by_ref().take(offset), &mut io::sink())
                .map_err(|error| self.session.interrupted(&error))?;
        }
        Ok(response)
    }

    fn attempt(&mut self, buffer: &mut [u8]) -> Result<usize, Failure> {
        let mut response = self.response.take().map_or_else(|| self.request(), Ok)?;
        let len = response.read(buffer).map_err(|error| self.session.interrupted(&error))?;
        // Without a `Content-Length`, an early EOF may be a dropped connection. With one, the blob is just
        // short.
        if len == 0
            && !self.remaining.is_empty()
            && response.headers().get(reqwest::header::CONTENT_LENGTH).is_none()
        {
            return Err(self.session.interrupted(&ErrorKind::UnexpectedEof.into()));
        }
        self.remaining.start += len as u64;
        self.response = Some(response);
        Ok(len)
    }
}

impl Read for Download<'_> {
    /// The retry count restarts after each successful read, so a long download survives many dropped
    /// connections.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.remaining.is_empty() && self.response.is_none() {
            return Ok(0);
        }
        let session = self.session;
        session.retrying(|| self.attempt(buffer)).map_err(io::Error::other)
    }
}
