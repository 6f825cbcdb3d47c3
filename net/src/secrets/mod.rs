//! Secrets that the guest uses and never holds.
//!
//! The guest has a placeholder. The relay ends its TLS connections to the secret's hosts, with a
//! certificate from the workspace's own [`Authority`], and puts the secret in each request's headers.

mod authority;
mod mask;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::HeaderMap;
use hyper::header::{self, HeaderValue};
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OnceCell;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

pub use self::authority::{Authority, certificates_in};
pub(crate) use self::mask::{Masker, Masks};
use crate::rules::Name;

/// The only protocol whose requests can be read here.
const HTTP_1_1: &[u8] = b"http/1.1";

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

/// A new placeholder. It is safe in a header, a URL and a shell.
pub fn placeholder() -> io::Result<String> {
    Ok(format!("microagent-placeholder-{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?))
}

pub(crate) struct Interceptor {
    given: Interception,
    masks: Masks,
    connector: OnceCell<TlsConnector>,
    acceptors: Mutex<HashMap<Name, TlsAcceptor>>,
}

impl Interceptor {
    pub fn new(given: Interception) -> Self {
        let masks = Masks::of(given.secrets.iter().map(|secret| secret.value.as_bytes()));
        Self { given, masks, connector: OnceCell::new(), acceptors: Mutex::default() }
    }

    pub fn masks(&self) -> &Masks {
        &self.masks
    }

    pub fn has_secrets_for(&self, host: &Name) -> bool {
        self.given.secrets.iter().any(|secret| secret.hosts.contains(host))
    }

    /// Fails unless `far` proves that it is `host`.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Name,
        far: S,
    ) -> io::Result<client::TlsStream<S>> {
        let connector = self.connector.get_or_try_init(async || {
            let extra = self.given.roots.clone();
            tokio::task::spawn_blocking(move || connector(&extra)).await?.map_err(io::Error::other)
        });
        connector.await?.connect(ServerName::try_from(host.to_string()).map_err(io::Error::other)?, far).await
    }

    /// Answers the guest as `host`.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Name,
        guest: S,
    ) -> io::Result<server::TlsStream<S>> {
        let known = self.acceptors.lock().get(host).cloned();
        let acceptor = known.map_or_else(|| self.given.authority.acceptor(host), Ok)?;
        self.acceptors.lock().insert(host.clone(), acceptor.clone());
        acceptor.accept(guest).await
    }

    /// Puts in the secrets of `host`, and asks for a reply in a form that can be masked.
    pub fn substitute(&self, host: &Name, headers: &mut HeaderMap) {
        let secrets = || self.given.secrets.iter().filter(|secret| secret.hosts.contains(host));
        let put_in = |bytes: &[u8]| secrets().fold(bytes.to_vec(), |bytes, secret| secret.put_in(&bytes));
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
                    format!("Basic {}", BASE64_STANDARD.encode(put_in(&credentials))).into_bytes()
                }
                None => put_in(value.as_bytes()),
            };
            HeaderValue::from_bytes(&changed).into_iter().for_each(|changed| *value = changed);
        }
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    }
}

impl Secret {
    /// Only the first placeholder counts, so that a header cannot be made to grow much.
    fn put_in(&self, bytes: &[u8]) -> Vec<u8> {
        let mut changed = bytes.to_vec();
        if let Some(start) = memchr::memmem::find(bytes, self.placeholder.as_bytes()) {
            changed.splice(start..start + self.placeholder.len(), self.value.bytes());
        }
        changed
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is small and cross-compiles")]
pub(crate) fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn connector(extra_roots: &str) -> Result<TlsConnector, rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(extra_roots.as_bytes()).flatten());
    let builder = ClientConfig::builder_with_provider(cryptography());
    let mut config =
        builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![HTTP_1_1.into()];
    Ok(Arc::new(config).into())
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
