//! Requests to a registry, with logging in, redirects and retries.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base::Progress;
use parking_lot::Mutex;
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::LOCATION;
use reqwest::{Method, StatusCode, Url};

use super::auth::Login;
use super::guard::{GuardedResolver, Route};
use super::response_error::{is_from_a_registry, response_error};
use super::slow_notice::SlowRequestNotices;
use super::transport::{Transport, host_of};
use super::{Access, Guard, Mirror, RegistryOptions};
use crate::error::Result;
use crate::reference::DOCKER_HUB;
use crate::{Error, ImageName};

const DOCKER_HUB_HOST: &str = "registry-1.docker.io";

const ATTEMPTS: u32 = 6;
const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const MAX_REDIRECTS: usize = 10;

/// An attempt that takes this long to fail is reported before the next.
const SLOW_ATTEMPT: Duration = Duration::from_secs(20);

/// If a registry's `Retry-After` is longer than this, the request fails instead of waiting.
const MAX_WAIT: Duration = Duration::from_secs(120);

/// The longest wait before a mirror is retried. It is short, since the pull can fall back on the registry.
const MAX_MIRROR_WAIT: Duration = Duration::from_secs(1);

/// Why one attempt failed.
pub enum Failure {
    Permanent(Error),
    /// No TLS connection was made, for a reason other than an untrusted certificate. Plain HTTP might work.
    NoTls(Error),
    /// Another attempt may work, perhaps after a wait that the server named.
    Transient(Error, Option<Duration>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

/// A registry's login, and the only transport that may carry it.
struct Peer {
    login: Login,
    transport: Arc<Transport>,
}

pub struct Session<'a> {
    name: ImageName,
    base: Url,
    /// The repository's name at `base`, including any mirror's prefix.
    repository: String,
    is_mirror: bool,
    access: Access,
    transport: Arc<Transport>,
    guard: Option<Arc<dyn Guard>>,
    /// The logins for `base` and for each registry that it has redirected to, by origin. A login is never
    /// sent to another origin.
    peers: Mutex<HashMap<String, Arc<Peer>>>,
    slow_notices: SlowRequestNotices<'a>,
    progress: &'a dyn Progress,
}

impl<'a> Session<'a> {
    /// A session with the registry of `name`, or else with `mirror`.
    pub fn open(
        name: &ImageName,
        mirror: Option<&Mirror>,
        access: Access,
        options: &RegistryOptions,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let address = |scheme, registry| {
            let host = if registry == DOCKER_HUB { DOCKER_HUB_HOST } else { registry };
            let url = Url::parse(&format!("{scheme}://{host}/v2/"));
            url.map_err(|error| Error::Reference(name.to_string(), error.to_string()))
        };
        let named = name.registry.as_deref().ok_or_else(|| Error::not_stored(name))?;
        if let (Some(_), Some(guard)) = (mirror, &options.guard) {
            // A mirror must not bypass the guard's limit on the registry that it mirrors.
            GuardedResolver::new(guard.clone()).check(&address("https", named)?, Route::Direct)?;
        }

        let registry = mirror.map_or(named, |mirror| &mirror.host);
        let (secure, plain) = (address("https", registry)?, address("http", registry)?);
        let mut transport = Transport::new(registry, &secure, options)?;
        let slow_notices = SlowRequestNotices::new(progress);
        let lacks_tls = |transport: &Transport| {
            let request = reqwest::blocking::Request::new(Method::GET, secure.clone());
            let probe = slow_notices.watch(&transport.describe_route(&secure), || transport.execute(request));
            matches!(probe, Err(Failure::NoTls(_) | Failure::Transient(..)))
        };
        let base = match mirror.and_then(|mirror| mirror.scheme.as_deref()) {
            Some("http") => {
                transport.allow_plain_text(&plain);
                plain
            }
            None if transport.allows_plain_text(&plain) && lacks_tls(&transport) => plain,
            _ => secure,
        };

        let session = Self {
            name: name.clone(),
            base,
            repository: format!("{}{}", mirror.map_or("", |mirror| &mirror.prefix), name.repository),
            is_mirror: mirror.is_some(),
            access,
            transport: Arc::new(transport),
            guard: options.guard.clone(),
            peers: Mutex::default(),
            slow_notices,
            progress,
        };
        let login = session.new_login(registry, &session.repository);
        session.set_peer(&session.base, login, session.transport.clone());
        Ok(session)
    }

    fn new_login(&self, registry: &str, repository: &str) -> Login {
        let may_log_in = self.guard.iter().all(|guard| guard.allows_login(registry));
        Login::new(registry, repository, self.access, may_log_in)
    }

    fn set_peer(&self, url: &Url, login: Login, transport: Arc<Transport>) {
        self.peers.lock().insert(url.origin().ascii_serialization(), Arc::new(Peer { login, transport }));
    }

    fn known_peer(&self, url: &Url) -> Option<Arc<Peer>> {
        self.peers.lock().get(&url.origin().ascii_serialization()).cloned()
    }

    /// The registry that `url` belongs to. A blob store has none, and a push logs in only to the first
    /// registry.
    fn peer_for(&self, url: &Url) -> Result<Option<Arc<Peer>>> {
        let mut peers = self.peers.lock();
        let origin = url.origin().ascii_serialization();
        if let Some(repository) = repository_in(url).filter(|_| matches!(self.access, Access::Pull))
            && let Entry::Vacant(entry) = peers.entry(origin.clone())
        {
            let host = host_of(url);
            let registry = if host == DOCKER_HUB_HOST { DOCKER_HUB } else { &host };
            let transport = Arc::new(self.transport.redirected_to(registry)?);
            entry.insert(Arc::new(Peer { login: self.new_login(registry, repository), transport }));
        }
        Ok(peers.get(&origin).cloned())
    }

    /// Continues anonymously with `peer`. The first registry's authorities are enough to trust a server that
    /// it redirects to, but not enough to send that server's login.
    fn withhold_login(&self, url: &Url, peer: &Peer) {
        let (host, first) = (host_of(url), self.base.authority());
        let reason = format!(
            "its certificate is trusted only by certs.d/{first}, and must be by certs.d/{host} or --registry-ca"
        );
        self.set_peer(url, peer.login.anonymous(reason), self.transport.clone());
    }

    /// The address of `path` within the repository.
    pub fn url(&self, path: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("/v2/{}/{path}", self.repository));
        if self.is_mirror {
            // containerd tells a mirror of several registries which is meant in this way.
            url.query_pairs_mut().append_pair("ns", self.name.registry.as_deref().unwrap_or_default());
        }
        url
    }

    /// Repeats `attempt`, with exponential backoff, while its failure is transient.
    pub fn retrying<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        for number in 1.. {
            let started = Instant::now();
            let (error, retry_after) = match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Transient(error, retry_after)) if number < ATTEMPTS => (error, retry_after),
                Err(Failure::Permanent(error) | Failure::NoTls(error) | Failure::Transient(error, _)) => {
                    return Err(error);
                }
            };

            let wait = retry_after.unwrap_or_default().max(FIRST_BACKOFF * (1 << (number - 1)));
            if self.is_mirror && wait > MAX_MIRROR_WAIT {
                return Err(error);
            }
            if wait > MAX_WAIT {
                let message = format!("{error}; it asks us to wait {} s", wait.as_secs());
                let is_limit = matches!(error, Error::RateLimited(_));
                return Err(if is_limit { Error::RateLimited(message) } else { Error::Registry(message) });
            }
            if wait >= Duration::from_secs(3) || started.elapsed() >= SLOW_ATTEMPT {
                self.progress.notice(&format!("{error}; trying again in {} s", wait.as_secs()));
            }
            std::thread::sleep(wait);
        }
        unreachable!("the last attempt returns")
    }

    /// Makes one request, following redirects and answering a challenge from each registry on the way.
    pub fn send(
        &self,
        method: Method,
        mut url: Url,
        complete: impl Fn(RequestBuilder) -> Result<RequestBuilder>,
    ) -> Result<Response, Failure> {
        let mut challengers = HashSet::new();
        for _ in 0..=MAX_REDIRECTS {
            let peer = self.peer_for(&url)?;
            let transport = peer.as_ref().map_or(&self.transport, |peer| &peer.transport);
            let authorization = peer.as_ref().and_then(|peer| peer.login.authorization());
            let mut request = complete(transport.client().request(method.clone(), url.clone()))?;
            if let Some(authorization) = &authorization {
                request = authorization.attach(request);
            }
            let unusable = |_| {
                Error::Refused(format!(
                    "{} gave an address or token that cannot be used",
                    self.base.authority()
                ))
            };
            let request = request.build().map_err(unusable)?;

            let outcome = match method {
                // An upload is answered only when it is whole.
                Method::PUT => transport.execute(request),
                _ => self.slow_notices.watch(&transport.describe_route(&url), || transport.execute(request)),
            };
            if let (Err(Failure::Permanent(Error::Untrusted(_))), Some(peer)) = (&outcome, &peer)
                && !Arc::ptr_eq(transport, &self.transport)
            {
                self.withhold_login(&url, peer);
                continue;
            }

            let response = outcome?;
            match (response.status(), &peer) {
                (StatusCode::UNAUTHORIZED, Some(peer))
                    if is_from_a_registry(&response) && challengers.insert(url.origin()) =>
                {
                    let subject = format!("the token service or credential helper of {}", host_of(&url));
                    self.slow_notices.watch(&subject, || {
                        peer.login.renew(authorization, &response, transport, self.progress)
                    })?;
                }
                (status, _) if status.is_redirection() => url = location(&response)?,
                _ => return Ok(response),
            }
        }
        Err(Error::Refused(format!("{} redirects without end", self.base.authority())).into())
    }

    pub fn expect_success(&self, response: Response) -> Result<Response, Failure> {
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(self.denial(&response).into()),
            StatusCode::NOT_FOUND if response.url().path().contains("/manifests/") => {
                Err(Error::NotFound(format!("{} is not in the registry", self.name)).into())
            }
            _ => Err(response_error(&host_of(response.url()), response)),
        }
    }

    /// The error for a 401 or a 403, which depends on who sent it.
    fn denial(&self, response: &Response) -> Error {
        let (host, status) = (host_of(response.url()), response.status());
        match self.known_peer(response.url()) {
            Some(peer) if is_from_a_registry(response) => peer.login.denied(),
            _ if response.url().origin() == self.base.origin() => self.transport.intercepted(response),
            _ => Error::Blocked(
                format!("{} sent us on to {host}, where the answer was {status}", self.base.authority()),
                format!(
                    "No login is used there. Check that any proxy or firewall allows {host}, and try again."
                ),
            ),
        }
    }

    pub fn interrupted(&self, error: &io::Error) -> Failure {
        let inner = error.get_ref().and_then(|inner| inner.downcast_ref());
        let cause = inner.map_or_else(|| error.kind().to_string(), crate::http::cause);
        Failure::Transient(Error::Registry(format!("the download of {} broke off: {cause}", self.name)), None)
    }
}

pub fn location(response: &Response) -> Result<Url> {
    let target =
        response.headers().get(LOCATION).and_then(|value| response.url().join(value.to_str().ok()?).ok());
    target.ok_or_else(|| {
        Error::Refused(format!("the registry answered {} with no usable Location", response.status()))
    })
}

/// The repository in a path that ends in `/v2/REPOSITORY/manifests/REFERENCE` or `/v2/REPOSITORY/blobs/DIGEST`.
fn repository_in(url: &Url) -> Option<&str> {
    let (folder, _) = url.path().split_once("/v2/")?.1.rsplit_once('/')?;
    folder.strip_suffix("/manifests").or(folder.strip_suffix("/blobs"))
}
