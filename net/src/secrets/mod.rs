//! Secrets that the guest uses and never holds.
//!
//! The guest has a placeholder. The relay terminates its TLS connections to the secret's hosts, with a
//! certificate from the workspace's own [`Authority`], and substitutes the secret in each request's headers.

mod authority;
mod mask;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::HeaderMap;
use hyper::header::{self, HeaderValue};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

pub use self::authority::{Authority, certificates_in};
pub(crate) use self::mask::{Masker, Masks};
use crate::rules::Name;

/// The only protocol whose requests can be read here.
const HTTP_1_1: &[u8] = b"http/1.1";

/// How many replaced values are still hidden in replies. They may not have been revoked yet.
const MAX_REPLACED: usize = 64;

/// A secret, and where it may go. It has no `Debug`, so that it cannot be printed by accident.
#[derive(Serialize, Deserialize)]
pub struct Secret {
    /// What the guest holds.
    pub placeholder: String,
    /// What its hosts receive. It must be fit for a header.
    pub value: String,
    /// Its hosts.
    pub hosts: Vec<Name>,
}

/// All that it takes to put secrets into a guest's requests.
#[derive(Serialize, Deserialize)]
pub struct Interception {
    /// The secrets.
    pub secrets: Vec<Secret>,
    /// What the guest trusts.
    pub authority: Authority,
    /// What the relay trusts besides the host's own roots, as PEM.
    pub roots: String,
}

/// A new placeholder that starts with `prefix`. The rest of it is safe in a header, a URL and a shell.
pub fn placeholder(prefix: &str) -> io::Result<String> {
    let random = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
    Ok(match prefix {
        "" => format!("microagent-placeholder-{random}"),
        // A program that checks the prefix may also want 36 letters and digits, as GitHub's tokens have.
        _ => format!("{prefix}placeholder{random:.25}"),
    })
}

pub(crate) struct Interceptor {
    secrets: Mutex<Vec<Secret>>,
    /// The values that secrets have had, newest first.
    replaced: Mutex<VecDeque<String>>,
    authority: Authority,
    roots: String,
    masks: Masks,
    /// The cached connector, and the added roots that it was built with.
    connector: tokio::sync::Mutex<Option<(String, TlsConnector)>>,
    acceptors: Mutex<HashMap<Name, TlsAcceptor>>,
}

impl Interceptor {
    pub fn new(Interception { secrets, authority, roots }: Interception) -> Self {
        Self {
            masks: Masks::of(secrets.iter().map(|secret| secret.value.as_bytes())),
            secrets: Mutex::new(secrets),
            replaced: Mutex::default(),
            authority,
            roots,
            connector: Default::default(),
            acceptors: Mutex::default(),
        }
    }

    /// Takes pairs of a placeholder and its new value. No request gets a value before replies are searched for it.
    pub fn replace_values(&self, values: &[(String, String)]) {
        let (mut secrets, mut replaced) = (self.secrets.lock(), self.replaced.lock());
        for secret in secrets.iter_mut() {
            let new = values
                .iter()
                .find(|(placeholder, value)| *placeholder == secret.placeholder && *value != secret.value);
            if let Some((_, value)) = new {
                replaced.push_front(std::mem::replace(&mut secret.value, value.clone()));
            }
        }
        replaced.truncate(MAX_REPLACED);
        self.masks.set(secrets.iter().map(|secret| &secret.value).chain(&*replaced).map(String::as_bytes));
    }

    pub fn masks(&self) -> &Masks {
        &self.masks
    }

    pub fn has_secrets_for(&self, host: &Name) -> bool {
        self.secrets.lock().iter().any(|secret| secret.hosts.contains(host))
    }

    /// Starts TLS on `remote`, and verifies its certificate for `host`. `added_roots` are trusted too.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Name,
        added_roots: String,
        remote: S,
    ) -> io::Result<client::TlsStream<S>> {
        let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
        self.connector(added_roots).await?.connect(name, remote).await
    }

    async fn connector(&self, added_roots: String) -> io::Result<TlsConnector> {
        let mut cached = self.connector.lock().await;
        if let Some((_, connector)) = cached.as_ref().filter(|(made_for, _)| *made_for == added_roots) {
            return Ok(connector.clone());
        }
        let roots = outbound::tls::read_pem(&format!("{}{added_roots}", self.roots)).unwrap_or_default();
        let config = tokio::task::spawn_blocking(|| outbound::tls::client_config(roots)).await?;
        let connector = TlsConnector::from(Arc::new(config.map_err(io::Error::other)?));
        *cached = Some((added_roots, connector.clone()));
        Ok(connector)
    }

    /// Accepts the guest's TLS handshake with a certificate for `host`.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Name,
        guest: S,
    ) -> io::Result<server::TlsStream<S>> {
        let known = self.acceptors.lock().get(host).cloned();
        let acceptor = known.map_or_else(|| self.authority.acceptor(host), Ok)?;
        self.acceptors.lock().insert(host.clone(), acceptor.clone());
        acceptor.accept(guest).await
    }

    /// Replaces the placeholders of `host`'s secrets, and asks for an uncompressed reply, which can be
    /// masked.
    pub fn substitute(&self, host: &Name, headers: &mut HeaderMap) {
        let all = self.secrets.lock();
        let secrets = || all.iter().filter(|secret| secret.hosts.contains(host));
        let replace_placeholder =
            |bytes: &[u8]| secrets().fold(bytes.to_vec(), |bytes, secret| secret.replace_placeholder(&bytes));
        for (name, value) in headers.iter_mut().filter(|(name, _)| **name != header::HOST) {
            let basic = value
                .as_bytes()
                .split_at_checked(6)
                .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "));
            let credentials = basic
                .filter(|_| *name == header::AUTHORIZATION)
                .and_then(|(_, rest)| BASE64_STANDARD.decode(rest.trim_ascii()).ok());
            let changed = match credentials {
                Some(credentials) => {
                    format!("Basic {}", BASE64_STANDARD.encode(replace_placeholder(&credentials)))
                        .into_bytes()
                }
                None => replace_placeholder(value.as_bytes()),
            };
            if let Ok(changed) = HeaderValue::from_bytes(&changed) {
                *value = changed;
            }
        }

        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    }
}

impl Secret {
    /// Only the first placeholder counts, so that a header cannot be made to grow much.
    fn replace_placeholder(&self, bytes: &[u8]) -> Vec<u8> {
        let mut changed = bytes.to_vec();
        if let Some(start) = memchr::memmem::find(bytes, self.placeholder.as_bytes()) {
            changed.splice(start..start + self.placeholder.len(), self.value.bytes());
        }
        changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_goes_only_into_the_headers_of_its_own_hosts() {
        let secret = |name: &str| Secret {
            placeholder: format!("<{name}>"),
            value: name.to_uppercase(),
            hosts: vec![name.parse().unwrap()],
        };
        let secrets = vec![secret("one"), secret("two")];
        let interceptor = Interceptor::new(Interception {
            secrets,
            authority: Authority::new(&[]).unwrap(),
            roots: String::new(),
        });
        let basic = |credentials: &str| format!("Basic {}", BASE64_STANDARD.encode(credentials));
        for (name, sent, received) in [
            ("x-api-key", "<one> <two>", "ONE <two>"),
            ("authorization", "Bearer <one>", "Bearer ONE"),
            ("authorization", &basic("me:<one>").replace("Basic", "bAsIc "), &basic("me:ONE")),
            ("authorization", &basic("<two>:"), &basic("<two>:")),
            ("authorization", "Basic <one>", "Basic ONE"),
            ("host", "<one>", "<one>"),
            ("accept-encoding", "gzip", "identity"),
        ] {
            let mut headers = HeaderMap::from_iter([(name.parse().unwrap(), sent.parse().unwrap())]);
            interceptor.substitute(&"one".parse().unwrap(), &mut headers);
            assert_eq!(headers[name], received);
        }
    }
}
