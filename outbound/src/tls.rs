//! TLS client settings, which trust the host's certificate authorities and the certificates that a user gave.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// Why a file's certificates cannot be used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum PemError {
    /// It has no `BEGIN CERTIFICATE` line.
    #[error("holds no PEM certificate")]
    Empty,
    /// One of them cannot be read.
    #[error("holds a damaged certificate")]
    Damaged,
}

/// The certificates in a PEM file. Keys and other text are left behind.
pub fn read_pem(text: &str) -> Result<Vec<CertificateDer<'static>>, PemError> {
    // A certificate that was pasted from a page or from YAML is indented.
    let lines = text.split(['\r', '\n']).map(|line| line.trim_start_matches('\u{feff}').trim());
    let text: String = lines.flat_map(|line| [line, "\n"]).collect();

    let mut certificates = Vec::new();
    for certificate in CertificateDer::pem_slice_iter(text.as_bytes()) {
        let certificate = certificate.map_err(|_| PemError::Damaged)?;
        RootCertStore::empty().add(certificate.clone()).map_err(|_| PemError::Damaged)?;
        certificates.push(certificate);
    }
    if certificates.is_empty() { Err(PemError::Empty) } else { Ok(certificates) }
}

/// The crypto provider for every TLS connection.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is small and cross-compiles")]
pub fn cryptography() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A client for HTTP/1.1 that trusts the host's authorities and `given`. It blocks while it reads the host's.
pub fn client_config(given: Vec<CertificateDer<'static>>) -> Result<ClientConfig, Error> {
    let verifier = Verifier::new([rustls_native_certs::load_native_certs().certs, given].concat());
    let builder =
        ClientConfig::builder_with_provider(cryptography()).with_safe_default_protocol_versions()?;
    let mut config =
        builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(config)
}

/// Whether a certificate was refused only because it is self-signed, or its authority is not trusted.
pub fn is_unknown_authority(error: &CertificateError) -> bool {
    matches!(error, CertificateError::UnknownIssuer) || is_marked_as_authority(error)
}

fn is_marked_as_authority(error: &CertificateError) -> bool {
    let CertificateError::Other(other) = error else { return false };
    matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
}

/// The usual checks, except that a server may show a trusted certificate itself, as Go and OpenSSL allow.
/// `openssl req -x509` marks what it makes as an authority, and webpki takes no such certificate from a server.
#[derive(Debug)]
struct Verifier {
    roots: RootCertStore,
    trusted: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn new(trusted: Vec<CertificateDer<'static>>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        Self { roots, trusted, algorithms: cryptography().signature_verification_algorithms }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(end_entity)?;
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        ) {
            // webpki checks the validity period first, so the certificate is known to be current.
            Err(Error::InvalidCertificate(error))
                if is_unknown_authority(&error) && self.trusted.contains(end_entity) => {}
            chained => chained?,
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, Certificate, CertificateParams, IsCa, KeyPair};

    use super::*;

    fn self_signed(last_year: i32) -> Certificate {
        let mut params = CertificateParams::new(["a.example".to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap()
    }

    #[test]
    fn a_self_signed_certificate_passes_only_if_it_is_trusted_current_and_for_that_name() {
        let [given, expired, stranger] = [3000, 2000, 3000].map(|year| self_signed(year).der().clone());
        let verifier = Verifier::new(vec![given.clone(), expired.clone()]);
        let verify = |end_entity, name: &'static str| {
            verifier
                .verify_server_cert(end_entity, &[], &name.try_into().unwrap(), &[], UnixTime::now())
                .map(drop)
        };
        let refusal = |end_entity, name| format!("{:?}", verify(end_entity, name).unwrap_err());

        assert_eq!(verify(&given, "a.example"), Ok(()));
        assert!(refusal(&given, "b.example").contains("NotValidForName"));
        assert!(refusal(&expired, "a.example").contains("Expired"));
        assert!(refusal(&stranger, "a.example").contains("CaUsedAsEndEntity"));
    }

    #[test]
    fn a_file_gives_the_same_certificates_however_it_was_saved() {
        let certificate = self_signed(3000);
        let pem = certificate.pem();
        for text in [
            format!("\u{feff}{}", pem.replace('\n', "\r\n")),
            pem.replace('\n', "\r"),
            format!("note\n  {}", pem.replace('\n', " \t\n\n  ")),
            pem.trim_end().into(),
        ] {
            assert_eq!(read_pem(&text).unwrap(), [certificate.der().clone()]);
        }
        assert_eq!(read_pem(&pem[..100]), Err(PemError::Damaged));
    }
}
