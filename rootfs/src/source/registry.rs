//! A repository in a registry, behind a blocking interface.

use std::error::Error as _;
use std::io::{self, Cursor, Read};
use std::net::IpAddr;
use std::time::Duration;

use futures_util::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Failure, OciErrorCode};
use oci_client::manifest::*;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, client::SizedStream};
use tokio::runtime::Runtime;

use super::{Source, read_bounded};
use crate::error::Result;
use crate::oci::Descriptor;
use crate::{Digest, Error};

const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

pub struct Registry {
    client: Client,
    name: Reference,
    runtime: Runtime,
}

impl Registry {
    /// Connects, and fetches the manifest or index that `name` refers to.
    pub fn open(name: &Reference) -> Result<(Self, Vec<u8>)> {
        let attempt = |protocol| {
            let registry = Self::new(name, protocol)?;
            registry.fetch_manifest(name).map(|root| (registry, root))
        };
        match attempt(ClientProtocol::Https) {
            Err(Error::Registry(_)) if is_loopback(name.registry()) => attempt(ClientProtocol::Http),
            result => result,
        }
    }

    fn new(name: &Reference, protocol: ClientProtocol) -> Result<Self> {
        crate::prepare_tls();
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let config = ClientConfig {
            protocol,
            connect_timeout: Some(Duration::from_secs(30)),
            read_timeout: Some(Duration::from_secs(60)),
            user_agent: concat!("microagent/", env!("CARGO_PKG_VERSION")),
            ..ClientConfig::default()
        };
        Ok(Self {
            client: Client::try_from(config).map_err(|failure| explain(name, failure))?,
            name: name.clone(),
            runtime: runtime
                .map_err(|error| Error::Registry(format!("cannot start the registry client: {error}")))?,
        })
    }

    fn fetch_manifest(&self, name: &Reference) -> Result<Vec<u8>> {
        let request = self.client.pull_manifest_raw(name, &RegistryAuth::Anonymous, &MANIFEST_TYPES);
        let (bytes, _) = self.runtime.block_on(request).map_err(|failure| explain(name, failure))?;
        let bytes = read_bounded("its manifest", &bytes[..])?;
        if let Some(pinned) = name.digest().and_then(|digest| digest.parse().ok()) {
            Descriptor::new("", pinned, bytes.len() as u64)
                .check((Digest::of(&bytes), bytes.len() as u64))?;
        }
        Ok(bytes)
    }
}

impl Source for Registry {
    fn blob(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        let digest = descriptor.digest.to_string();
        let request = self.client.pull_blob_stream(&self.name, digest.as_str());
        let stream = self.runtime.block_on(request).map_err(|failure| explain(&self.name, failure))?;
        Ok(Box::new(Download { registry: self, stream, chunk: Cursor::default() }))
    }

    fn manifest(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(Cursor::new(
            self.fetch_manifest(&self.name.clone_with_digest(descriptor.digest.to_string()))?,
        )))
    }
}

struct Download<'a> {
    registry: &'a Registry,
    stream: SizedStream,
    chunk: Cursor<Vec<u8>>,
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.position() == self.chunk.get_ref().len() as u64 {
            match self.registry.runtime.block_on(self.stream.next()) {
                Some(Ok(bytes)) => self.chunk = Cursor::new(bytes.into()),
                // The caller checks the digest too, and says more about a mismatch.
                Some(Err(error))
                    if error.get_ref().is_some_and(|e| e.is::<oci_client::errors::DigestError>()) =>
                {
                    break;
                }
                Some(Err(error)) => {
                    let reason = format!("the download of {} broke off: {error}", self.registry.name);
                    return Err(io::Error::other(Error::Registry(reason)));
                }
                None => break,
            }
        }
        self.chunk.read(buffer)
    }
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host);
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn explain(name: &Reference, failure: Failure) -> Error {
    use OciErrorCode::{Denied, ManifestUnknown, NameUnknown, NotFound, Unauthorized};
    let registry = name.registry();
    let missing = || Error::NotFound(format!("{name} is not in the registry"));
    let denied = || Error::Denied(format!("{registry} denied access to {name}"));
    match &failure {
        Failure::UnauthorizedError { .. } | Failure::AuthenticationFailure(_) => denied(),
        Failure::ImageManifestNotFoundError(_) | Failure::ServerError { code: 404, .. } => missing(),
        Failure::DigestError(error) => Error::Corrupt(error.to_string()),
        Failure::RegistryError { envelope, .. } => match envelope.errors.first().map(|error| &error.code) {
            Some(ManifestUnknown | NameUnknown | NotFound) => missing(),
            Some(Denied | Unauthorized) => denied(),
            _ => Error::Registry(format!("{registry} refused the request: {envelope}")),
        },
        _ => {
            let cause = std::iter::successors(failure.source(), |cause| (*cause).source()).last();
            Error::Registry(format!("cannot get {name} from {registry}: {}", cause.unwrap_or(&failure)))
        }
    }
}
