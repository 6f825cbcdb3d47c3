//! What every download trusts.

use reqwest::Certificate;
use reqwest::blocking::{Client, ClientBuilder};
use rustls::RootCertStore;

/// Chooses the process's TLS cryptography, unless the program has chosen already.
pub fn prepare_tls() {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but it is small and cross-compiles"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// A client that trusts the system's authorities. reqwest's default refuses even plain HTTP on a host that has none.
pub fn http_client() -> ClientBuilder {
    prepare_tls();
    let system = rustls_native_certs::load_native_certs().certs.into_iter();
    let usable = system.filter(|der| RootCertStore::empty().add(der.clone()).is_ok());
    Client::builder().tls_certs_only(usable.flat_map(|der| Certificate::from_der(&der)))
}
