//! Reading and writing files' contents, with a sandbox's token or by a signed URL.

use std::io::{self, Read};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use axum::http::{Method, StatusCode};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use futures_util::TryStreamExt;
use microagent::ErrorKind;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::User;
use super::filesystem::{METADATA_PREFIX, metadata, name};
use crate::e2b::call::{Call, Download, unreadable};
use crate::e2b::error::{ApiError, Result};
use crate::e2b::sandbox::Entered;
use crate::e2b::{Server, is_same_secret};
use crate::http::body_chunks;

/// How long an upload may be idle. A caller may be making its data as it goes.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);

const MAX_FORM_BUFFER: usize = 32 << 20;
const MAX_FILES: usize = 10_000;

const METADATA_HEADER: &str = "x-metadata-";

/// A signed URL does not name its sandbox, so the signature is tried with each one's token.
pub fn answer_signed(server: &Server, call: &mut Call) -> Result<()> {
    let operation = if call.head.method == Method::GET { "read" } else { "write" };
    let [path, user, signature] =
        ["path", "username", "signature"].map(|name| call.query(name).unwrap_or_default());
    let expires_at = call.query_number("signature_expiration")?;
    let suffix = expires_at.map_or(String::new(), |seconds| format!(":{seconds}"));

    let is_signed_with = |token: &str| {
        let digest = Sha256::digest(format!("{path}:{operation}:{user}:{token}{suffix}"));
        is_same_secret(signature, &format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest)))
    };
    let sandbox =
        server.sandboxes.all().into_iter().find(|sandbox| is_signed_with(&sandbox.record().access_token));
    let sandbox = sandbox.ok_or(ApiError::unauthorized("X-Access-Token, or the URL's signature,"))?;
    if expires_at.is_some_and(|seconds| seconds < UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()) {
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "the signature has expired"));
    }

    // The signature covers one path and one user, and a header must not choose another.
    call.head.headers.remove("Authorization");
    sandbox.serve(call, super::answer)
}

pub fn download(entered: &Entered, call: &mut Call) -> Result<()> {
    let user = User::of(entered, call)?;
    let path = user.resolve(call.query("path").unwrap_or_default());
    let mut download = Download { call, output: None };
    match (user.files.read(path, 0..u64::MAX, &mut download), download.output) {
        (Ok(_), None) => call.respond(Vec::<u8>::new()),
        (Err(error), None) => Err(error.into()),
        (Ok(_), Some(_)) => Ok(()),
        (Err(_), Some(output)) => {
            output.abort();
            Ok(())
        }
    }
}

pub fn upload(entered: &Entered, call: &mut Call) -> Result<()> {
    let user = User::of(entered, call)?;
    let wanted = call.head.headers.iter().filter_map(|(name, value)| {
        Some((
            format!("{METADATA_PREFIX}{}", name.as_str().strip_prefix(METADATA_HEADER)?),
            value.to_str().ok()?.to_owned(),
        ))
    });
    let wanted: Vec<_> = wanted.collect();
    let path = call.query("path").map(str::to_owned);
    let save = |path: Option<&str>, contents: &mut dyn Read| {
        save(&user, path.ok_or(ApiError::invalid("the file has no path"))?, contents, &wanted)
    };

    let is_gzip = match call.header("Content-Encoding") {
        None | Some("identity") => false,
        Some("gzip") => true,
        Some(other) => {
            return Err(ApiError::unsupported(format_args!("the Content-Encoding {other:.50}"), "Use gzip."));
        }
    };
    let mut saved = Vec::new();
    match multer::parse_boundary(call.header("Content-Type").unwrap_or_default()) {
        Err(_) if is_gzip => saved.push(save(
            path.as_deref(),
            &mut flate2::read::MultiGzDecoder::new(call.reader(UPLOAD_TIMEOUT)),
        )?),
        Err(_) => saved.push(save(path.as_deref(), &mut call.reader(UPLOAD_TIMEOUT))?),
        Ok(_) if is_gzip => {
            return Err(ApiError::unsupported(
                "a compressed form",
                "Send the file as application/octet-stream.",
            ));
        }
        Ok(boundary) => {
            let chunks = body_chunks(std::mem::take(&mut call.body), UPLOAD_TIMEOUT);
            // The parser keeps all that it reads until it finds what it is looking for.
            let kept = AtomicUsize::new(0);
            let chunks = chunks.and_then(|chunk| {
                let is_too_long = kept.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_FORM_BUFFER;
                std::future::ready(if is_too_long {
                    Err(io::Error::other("a part's boundary is missing"))
                } else {
                    Ok(chunk)
                })
            });
            let mut form = multer::Multipart::new(chunks, boundary);
            while let Some(field) = Handle::current().block_on(form.next_field()).map_err(unreadable)? {
                if saved.len() == MAX_FILES {
                    return Err(ApiError::invalid(format_args!(
                        "only the first {MAX_FILES} files were written. Send fewer at once."
                    )));
                }
                if field.name() == Some("file") {
                    let path = path.clone().or(field.file_name().map(unescape_file_name));
                    let chunks =
                        field.inspect_ok(|_| kept.store(0, Ordering::Relaxed)).map_err(io::Error::other);
                    saved.push(save(path.as_deref(), &mut SyncIoBridge::new(StreamReader::new(chunks)))?);
                }
            }
        }
    }
    call.respond_json(StatusCode::OK, saved.into())
}

/// Undoes what HTML's rules for forms do to a file's name.
fn unescape_file_name(name: &str) -> String {
    name.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r")
}

/// `wanted` replaces all the file's metadata.
fn save(user: &User, path: &str, contents: &mut dyn Read, wanted: &[(String, String)]) -> Result<Value> {
    let path = user.resolve(path);
    let mut info = user.files.write(&path, contents).map_err(|error| match error.kind() {
        ErrorKind::ResourceExhausted => ApiError::new(StatusCode::INSUFFICIENT_STORAGE, error),
        _ => error.into(),
    })?;

    let old = info
        .attributes
        .keys()
        .filter(|name| name.starts_with(METADATA_PREFIX))
        .map(|name| (name.clone(), None));
    let changes: Vec<_> =
        old.chain(wanted.iter().map(|(name, value)| (name.clone(), Some(value.clone())))).collect();
    if !changes.is_empty() {
        user.files.set_attributes(&path, changes)?;
        info.attributes = wanted.iter().cloned().collect();
    }
    Ok(json!({ "name": name(&info), "type": "file", "path": path, "metadata": metadata(&info) }))
}
