//! A read-only registry that serves the store's images to one builder, through init. The host pulls what the store
//! lacks, so no login enters the guest. See "Pulling manifests" and "Pulling blobs" in the OCI distribution spec.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use base::Digest;
use parking_lot::Mutex;
use protocol::agent::{AgentRequest, Answer};
use protocol::frame::Receiver;
use rootfs::{Document, Image, ImageRef, Pull};

use super::image_names::{self, PORT};
use crate::error::Cannot;
use crate::guest::{Agent, Cancel, Guest};
use crate::launch::Context;
use crate::{Error, Result};

/// BuildKit fetches up to four layers of an image at a time.
const WORKERS: usize = 8;

const MAX_IMAGES: usize = 100;
const MAX_REQUEST_LEN: u64 = 16 << 10;

pub struct Registry<'a> {
    context: &'a Context,
    pull: Pull,
    /// By the names that were asked for. Only their blobs are served, and they cannot be removed meanwhile.
    images: Mutex<BTreeMap<String, Image>>,
    /// Why the first image that could not be served was not.
    failure: Mutex<Option<Error>>,
}

struct Response {
    media_type: &'static str,
    digest: Digest,
    len: u64,
    body: Box<dyn Read>,
}

impl From<Document> for Response {
    fn from(Document { media_type, json }: Document) -> Self {
        Self {
            media_type,
            digest: Digest::of(&json),
            len: json.len() as u64,
            body: Box::new(io::Cursor::new(json)),
        }
    }
}

impl<'a> Registry<'a> {
    pub fn new(context: &'a Context, pull: Pull) -> Self {
        Self { context, pull, images: Mutex::default(), failure: Mutex::default() }
    }

    pub fn serve_during<T>(&self, guest: &dyn Guest, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let stop = Cancel::default();
        thread::scope(|scope| {
            let serve = || while self.serve_one(guest, &stop).is_ok() {};
            let started =
                (0..WORKERS).try_for_each(|_| thread::Builder::new().spawn_scoped(scope, serve).map(drop));
            let result = started.cannot("start a thread").and_then(|()| work());
            stop.cancel();
            result
        })
    }

    /// Each image that was served, by its name and its digest.
    pub fn served(&self) -> Vec<(String, Digest)> {
        self.images.lock().iter().map(|(name, image)| (name.clone(), image.listed.digest)).collect()
    }

    /// Whether any of them has `ONBUILD` instructions, which may fetch something new each time.
    pub fn served_triggers(&self) -> bool {
        self.images.lock().values().any(|image| self.context.store().has_build_triggers(image))
    }

    /// Adds to a build's error the reason that an image was missing, which the builder was not told.
    pub fn explain(&self, error: Error) -> Error {
        match self.failure.lock().take() {
            Some(failure) => failure.about(error.to_string().split(": ").next().unwrap_or_default()),
            None => error,
        }
    }

    /// Waits for a client and answers its one request. Fails once the guest takes no more.
    fn serve_one(&self, guest: &dyn Guest, stop: &Cancel) -> Result<()> {
        let socket = Arc::new(Agent(guest).send(&AgentRequest::Accept { port: PORT })?);
        stop.watch(&socket)?;
        let accepted = Receiver::new(&*socket).message::<Answer<()>>().cannot("serve images")?;
        accepted.map_err(crate::guest::guest_error)?;
        // The client sees a failure as its connection closing.
        let _ = self.answer(&socket);
        Ok(())
    }

    fn answer(&self, mut socket: &UnixStream) -> io::Result<()> {
        socket.write_all(&[0])?;
        let mut reader = BufReader::new(socket.take(MAX_REQUEST_LEN));
        // Docker first tries TLS, and then plain HTTP if that gets a plain answer.
        let is_plain = reader.fill_buf()?.first().is_some_and(u8::is_ascii_uppercase);
        let mut head = Vec::new();
        while is_plain && !head.ends_with(b"\r\n\r\n") && reader.read_until(b'\n', &mut head)? > 0 {}

        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        let is_whole = request.parse(&head).is_ok_and(|status| status.is_complete());
        let path = request.path.filter(|_| is_whole && matches!(request.method, Some("GET" | "HEAD")));
        let Some(Response { media_type, digest, len, mut body }) = path.and_then(|path| self.find(path))
        else {
            return socket
                .write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        };

        let head = format!(
            "HTTP/1.1 200 OK\r\nContent-Type: {media_type}\r\nContent-Length: {len}\r\n\
             Docker-Content-Digest: {digest}\r\nConnection: close\r\n\r\n"
        );
        socket.write_all(head.as_bytes())?;
        if request.method == Some("GET") {
            io::copy(&mut body, &mut socket)?;
        }
        Ok(())
    }

    fn find(&self, target: &str) -> Option<Response> {
        let path = target.split('?').next()?.strip_prefix("/v2/")?;
        let (rest, reference) = path.rsplit_once('/')?;
        let digest = reference.strip_prefix("sha256:").and_then(|hex| hex.parse::<Digest>().ok());
        match (rest.rsplit_once('/')?, digest) {
            // After a failure the build is over, and no further pulls are tried for it.
            ((repository, "manifests"), None) if self.failure.lock().is_none() => {
                let opened = self.index_of(image_names::original(repository, reference)?);
                opened.map_err(|error| _ = self.failure.lock().get_or_insert(error)).ok().map(Response::from)
            }
            ((_, "manifests"), Some(digest)) => {
                let images = self.images.lock();
                let mut documents = images.values().flat_map(Image::documents);
                documents.find(|document| Digest::of(&document.json) == digest).map(Response::from)
            }
            ((_, "blobs"), Some(digest))
                if self.images.lock().values().any(|image| image.has_blob(digest)) =>
            {
                let file = self.context.store().open_blob(digest).ok()?;
                let len = file.metadata().ok()?.len();
                Some(Response { media_type: "application/octet-stream", digest, len, body: Box::new(file) })
            }
            _ => None,
        }
    }

    fn index_of(&self, name: String) -> Result<Document> {
        let mut images = self.images.lock();
        if !images.contains_key(&name) {
            crate::config::check_count("images in one build", images.len() + 1, MAX_IMAGES)?;
            // The guest can give only a name, and never a path of the host.
            let reference = ImageRef::Named(name.parse()?);
            self.context.starter_images().unpack_embedded(&reference)?;
            images.insert(name.clone(), self.context.store().get(&reference, self.pull)?);
        }
        let [index, _] = images[&name].documents();
        Ok(index)
    }
}
