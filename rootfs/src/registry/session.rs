//! Requests to a registry, with logging in, redirects and retries.

use std::io::{self, Read};
use std::time::{Duration, SystemTime};

use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{LOCATION, RETRY_AFTER};
use reqwest::{Method, StatusCode, Url};

use super::auth::Login;
use super::transport::Transport;
use super::{Access, RegistryOptions};
use crate::error::Result;
use crate::reference::DOCKER_HUB;
use crate::{Error, ImageName, Progress};

const ATTEMPTS: u32 = 6;
const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const MAX_REDIRECTS: usize = 10;

/// A registry that asks for more patience than this gets an error instead.
const MAX_WAIT: Duration = Duration::from_secs(120);

/// Why one attempt failed.
pub enum Failure {
    Final(Error),
    /// No TLS connection was made, though not for want of trust. Plain HTTP might work.
    NoTls(Error),
    /// Another attempt may work, perhaps after a wait that the server named.
    Passing(Error, Option<Duration>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

pub struct Session<'a> {
    name: ImageName,
    base: Url,
    transport: Transport,
    login: Login,
    progress: &'a dyn Progress,
}

impl<'a> Session<'a> {
    pub fn open(
        name: &ImageName,
        access: Access,
        options: &RegistryOptions,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let local = || Error::not_stored(name);
        let registry = name.registry.as_deref().ok_or_else(local)?;
        let host = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry };
        let address = |scheme| {
            let url = Url::parse(&format!("{scheme}://{host}/v2/"));
            url.map_err(|error| Error::Reference(name.to_string(), error.to_string()))
        };
        let (mut base, plain) = (address("https")?, address("http")?);
        let transport = Transport::new(registry, &base, options)?;
        if transport.allows_plain_text(&plain) {
            let probe = transport.execute(reqwest::blocking::Request::new(Method::GET, base.clone()));
            if matches!(probe, Err(Failure::NoTls(_) | Failure::Passing(..))) {
                base = plain;
            }
        }
        Ok(Self {
            name: name.clone(),
            base,
            transport,
            login: Login::new(
                registry,
                &name.repository,
                access,
                options.guard.iter().all(|guard| guard.lends_login(registry)),
            ),
            progress,
        })
    }

    /// The address of `path` within the repository.
    pub fn url(&self, path: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("/v2/{}/{path}", self.name.repository));
        url
    }

    /// Repeats `attempt` while it fails in a way that may pass.
    pub fn retrying<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        for number in 1.. {
            let (error, asked) = match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Passing(error, asked)) if number < ATTEMPTS => (error, asked),
                Err(Failure::Final(error) | Failure::NoTls(error) | Failure::Passing(error, _)) => {
                    return Err(error);
                }
            };
            let wait = asked.unwrap_or_default().max(FIRST_BACKOFF * (1 << (number - 1)));
            if wait > MAX_WAIT {
                return Err(Error::Registry(format!("{error}; it asks us to wait {} s", wait.as_secs())));
            }
            if wait >= Duration::from_secs(3) {
                self.progress.notice(&format!("{error}; trying again in {} s", wait.as_secs()));
            }
            std::thread::sleep(wait);
        }
        unreachable!("the last attempt returns")
    }

    /// Makes one request, following redirects and answering a challenge. Credentials go to the
    /// registry's own origin and nowhere else, and only that origin can ask for them.
    pub fn send(
        &self,
        method: Method,
        mut url: Url,
        complete: impl Fn(RequestBuilder) -> Result<RequestBuilder>,
    ) -> Result<Response, Failure> {
        let mut challenged = false;
        for _ in 0..=MAX_REDIRECTS {
            let at_registry = url.origin() == self.base.origin();
            let pass = self.login.pass().filter(|_| at_registry);
            let request = complete(self.transport.client().request(method.clone(), url.clone()))?;
            let request = pass.iter().fold(request, |request, pass| pass.attach(request)).build();
            let unusable = |_| {
                Error::Refused(format!(
                    "{} gave an address or token that cannot be used",
                    self.base.authority()
                ))
            };
            let response = self.transport.execute(request.map_err(unusable)?)?;
            match response.status() {
                StatusCode::UNAUTHORIZED if at_registry && !std::mem::replace(&mut challenged, true) => {
                    self.login.renew(pass, &response, &self.transport)?;
                }
                status if status.is_redirection() => url = location(&response)?,
                _ => return Ok(response),
            }
        }
        Err(Error::Refused(format!("{} redirects without end", self.base.authority())).into())
    }

    pub fn expect_success(&self, response: Response) -> Result<Response, Failure> {
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(self.login.denied().into()),
            StatusCode::NOT_FOUND if response.url().path().contains("/manifests/") => {
                Err(Error::NotFound(format!("{} is not in the registry", self.name)).into())
            }
            _ => Err(refusal(self.base.authority(), response)),
        }
    }

    pub fn broke_off(&self, error: &io::Error) -> Failure {
        let inner = error.get_ref().and_then(|inner| inner.downcast_ref());
        let cause = inner.map_or_else(|| error.kind().to_string(), super::transport::cause);
        Failure::Passing(Error::Registry(format!("the download of {} broke off: {cause}", self.name)), None)
    }
}

pub fn location(response: &Response) -> Result<Url> {
    let target =
        response.headers().get(LOCATION).and_then(|value| response.url().join(value.to_str().ok()?).ok());
    target.ok_or_else(|| {
        Error::Refused(format!("the registry answered {} with no usable Location", response.status()))
    })
}

/// Of the body, only the error codes are quoted, because a server may echo what it was sent.
pub fn refusal(server: &str, response: Response) -> Failure {
    let status = response.status();
    let asked = response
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
    if status.is_server_error()
        || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT)
    {
        Failure::Passing(Error::Registry(message), asked)
    } else {
        Error::Refused(message).into()
    }
}

/// Seconds, or a date (RFC 9110, section 10.2.3).
fn retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    value
        .parse()
        .map(Duration::from_secs)
        .ok()
        .or_else(|| httpdate::parse_http_date(value).ok()?.duration_since(now).ok())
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
