//! A client for one repository of a registry (OCI distribution specification 1.1).
//!
//! oci-client hides response headers and reads bodies without bound, so with it we could neither
//! honour `Retry-After` nor hold a hostile registry to a limit.

mod auth;
mod credential_helper;
mod credentials;
mod download;
mod guard;
mod mirror;
mod response_error;
mod session;
mod slow_notice;
mod transport;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base::{Digest, Progress, Task, Tracked};
use reqwest::blocking::{Body, RequestBuilder, Response};
use reqwest::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Method, StatusCode, Url};

use self::download::Download;
use self::response_error::content_type;
use self::session::{Failure, Session, location};
use crate::error::{At, Result};
use crate::oci::{DOCKER_INDEX_TYPE, DOCKER_MANIFEST_TYPE, Descriptor, INDEX_TYPE, MANIFEST_TYPE};
use crate::reference::Version;
use crate::source::{Source, read_bounded};
use crate::{Error, ImageName};

pub use self::guard::Guard;
pub use self::mirror::Mirror;

/// How far registries are trusted.
#[derive(Clone, Default)]
pub struct RegistryOptions {
    /// `HOST` or `HOST:PORT` of each registry that may be reached by plain HTTP, besides loopback.
    pub insecure: Vec<String>,
    /// PEM files of certificate authorities to trust, besides the system's.
    pub authorities: Vec<PathBuf>,
    /// Where to pull from before a registry itself, in order.
    pub mirrors: Vec<Mirror>,
    /// Limits, for when the image was named by someone who is not trusted.
    pub guard: Option<Arc<dyn Guard>>,
}

/// What a client will ask of its repository.
#[derive(Debug, Clone, Copy)]
pub enum Access {
    Pull,
    Push,
}

pub struct Registry<'a> {
    session: Session<'a>,
}

impl<'a> Registry<'a> {
    pub fn connect(
        name: &ImageName,
        mirror: Option<&Mirror>,
        access: Access,
        options: &RegistryOptions,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        Ok(Self { session: Session::open(name, mirror, access, options, progress)? })
    }

    fn manifest_url(&self, version: &Version) -> Url {
        self.session.url(&format!("manifests/{}", &version.to_string()[1..]))
    }

    fn blob_url(&self, digest: Digest) -> Url {
        self.session.url(&format!("blobs/{digest}"))
    }

    fn request_manifest(&self, method: Method, version: &Version) -> Result<Response, Failure> {
        let accept = [INDEX_TYPE, MANIFEST_TYPE, DOCKER_INDEX_TYPE, DOCKER_MANIFEST_TYPE].join(", ");
        self.session.send(method, self.manifest_url(version), |request| Ok(request.header(ACCEPT, &accept)))
    }

    /// The digest of the manifest or index at `version`, if HEAD gives it. A refusal is left for GET to explain.
    pub fn current_digest(&self, version: &Version) -> Result<Option<Digest>> {
        let response = self.session.retrying(|| self.request_manifest(Method::HEAD, version))?;
        Ok(announced_digest(&response).filter(|_| response.status().is_success()))
    }

    /// The manifest or index at `version`, checked against every digest that is known for it.
    pub fn document(&self, version: &Version) -> Result<Vec<u8>> {
        let (announced, bytes) = self.session.retrying(|| {
            let response = self.session.expect_success(self.request_manifest(Method::GET, version)?)?;
            let announced = announced_digest(&response);
            if announced.is_none() && content_type(&response).starts_with("text/html") {
                return Err(Failure::Permanent(Error::Blocked(
                    format!("{} answered with a web page, not an image", transport::host_of(response.url())),
                    "Check the registry's name, and whether this network wants you to sign in.".into(),
                )));
            }
            match read_bounded("its manifest", response) {
                Err(Error::Io(_, error)) => Err(self.session.interrupted(&error)),
                bytes => Ok((announced, bytes?)),
            }
        })?;

        let expected = if let Version::Digest(pinned) = version { Some(*pinned) } else { announced };
        let actual = Digest::of(&bytes);
        match expected {
            Some(expected) if expected != actual => {
                Err(Error::Corrupt(format!("the manifest {expected} has the digest {actual}")))
            }
            _ => Ok(bytes),
        }
    }

    /// Uploads the blob in `path`, unless the repository has it.
    pub fn push_blob(&self, blob: &Descriptor, path: &Path, task: Arc<dyn Task>) -> Result<()> {
        let session = &self.session;
        session.retrying(|| {
            if session.send(Method::HEAD, self.blob_url(blob.digest), Ok)?.status() == StatusCode::OK {
                return Ok(());
            }

            let started = session.send(Method::POST, session.url("blobs/uploads/"), |post| {
                Ok(post.header(CONTENT_LENGTH, 0))
            })?;
            let mut url = location(&session.expect_success(started)?)?;
            url.query_pairs_mut().append_pair("digest", &blob.digest.to_string());

            let uploaded = session.send(Method::PUT, url, |put| {
                let body = Body::sized(Upload(File::open(path).at(path)?, task.clone()), blob.size);
                // The usual timeout is for an idle connection, but on an upload it would cover the whole
                // transfer.
                Ok(put
                    .header(CONTENT_TYPE, "application/octet-stream")
                    .body(body)
                    .timeout(Duration::from_secs(6 * 3600)))
            })?;
            session.expect_success(uploaded).map(drop)
        })
    }

    pub fn push_manifest(&self, version: &Version, media_type: &str, json: &[u8]) -> Result<()> {
        self.session.retrying(|| {
            let with_body =
                |put: RequestBuilder| Ok(put.header(CONTENT_TYPE, media_type).body(json.to_vec()));
            let response = self.session.send(Method::PUT, self.manifest_url(version), with_body)?;
            self.session.expect_success(response).map(drop)
        })
    }
}

fn announced_digest(response: &Response) -> Option<Digest> {
    response.headers().get("docker-content-digest")?.to_str().ok()?.parse().ok()
}

struct Upload(File, Arc<dyn Task>);

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        Tracked(&mut self.0, &*self.1).read(buffer)
    }
}

impl Source for Registry<'_> {
    fn blob(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        self.blob_from(descriptor, 0)
    }

    fn blob_from(&self, descriptor: &Descriptor, offset: u64) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(Download::new(&self.session, self.blob_url(descriptor.digest), offset..descriptor.size)))
    }

    fn manifest(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(std::io::Cursor::new(self.document(&Version::Digest(descriptor.digest))?)))
    }
}
