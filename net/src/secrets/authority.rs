//! A workspace's own certificate authority, and the others that it is told to trust.

use std::io;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use outbound::tls::PemError;
use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa};
use rcgen::{Issuer, KeyPair, KeyUsagePurpose, NameConstraints};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde::{Deserialize, Serialize};
use tokio_rustls::TlsAcceptor;

use crate::rules::Name;

/// A certificate authority whose name constraints limit it to the secrets' hosts. This is a stored format.
#[derive(Serialize, Deserialize)]
pub struct Authority {
    /// What the guest trusts, as PEM.
    pub certificate: String,
    /// The hosts that it can issue certificates for.
    pub hosts: Vec<Name>,
    key: String,
}

impl Authority {
    /// Creates an authority for `hosts`, with a new key.
    pub fn new(hosts: &[Name]) -> io::Result<Self> {
        let key = new_key().map_err(io::Error::other)?;
        let certificate = authority_params(&key, hosts).self_signed(&key).map_err(io::Error::other)?.pem();
        Ok(Self { certificate, hosts: hosts.to_vec(), key: key.serialize_pem() })
    }

    pub(super) fn acceptor(&self, host: &Name) -> io::Result<TlsAcceptor> {
        let issue = || -> Result<ServerConfig, Box<dyn std::error::Error + Send + Sync>> {
            let (own_key, key) = (KeyPair::from_pem(&self.key)?, new_key()?);
            let mut leaf = CertificateParams::new([host.to_string()])?;
            leaf.distinguished_name.push(DnType::CommonName, "a host of this workspace's secrets");
            leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            // Python's strict checks want these.
            leaf.is_ca = IsCa::ExplicitNoCa;
            leaf.use_authority_key_identifier_extension = true;
            let leaf =
                leaf.signed_by(&key, &Issuer::new(authority_params(&own_key, &self.hosts), &own_key))?;

            let builder = ServerConfig::builder_with_provider(outbound::tls::cryptography());
            let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
            Ok(builder
                .with_single_cert(vec![leaf.into()], PrivatePkcs8KeyDer::from(key.serialize_der()).into())?)
        };
        let mut config = issue().map_err(io::Error::other)?;
        config.alpn_protocols = vec![super::HTTP_1_1.into()];
        Ok(Arc::new(config).into())
    }
}

/// rcgen's default is P-384, which takes many times as long to make and to sign with.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// The parameters of the authority's certificate. rcgen's default dates span centuries, so no guest's clock
/// is ever outside them.
fn authority_params(key: &KeyPair, hosts: &[Name]) -> CertificateParams {
    let mut params = CertificateParams::default();
    let key_id: String =
        key.public_key_raw().iter().rev().take(6).map(|byte| format!("{byte:02x}")).collect();
    params.distinguished_name.push(DnType::CommonName, format!("microagent workspace {key_id}"));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let permitted_subtrees = hosts.iter().map(|host| GeneralSubtree::DnsName(host.to_string())).collect();
    params.name_constraints = Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
    params
}

/// Re-encodes the certificates in a PEM file, so that any private key in the file is dropped.
pub fn certificates_in(text: &str) -> Result<String, PemError> {
    let mut pem = String::new();
    for certificate in outbound::tls::read_pem(text)? {
        let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
        pem += &format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n");
    }
    Ok(pem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authority_that_was_stored_with_a_p384_key_still_issues() {
        let (key, hosts) =
            (KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).unwrap(), vec!["a.com".parse().unwrap()]);
        let certificate = authority_params(&key, &hosts).self_signed(&key).unwrap().pem();
        let stored = Authority { certificate, hosts, key: key.serialize_pem() };
        assert!(stored.acceptor(&stored.hosts[0]).is_ok());
    }

    #[test]
    fn a_key_is_never_taken_with_its_certificate() {
        let Authority { certificate, key, .. } = Authority::new(&["a.com".parse().unwrap()]).unwrap();
        assert_eq!(certificates_in(&format!("{key}\nnote\n{certificate}{key}")), Ok(certificate.clone()));
        assert!([key, certificate.replace("MII", "AAA")].iter().all(|text| certificates_in(text).is_err()));
    }
}
