//! Describing, making, moving and removing files and folders.

use std::collections::BTreeMap;
use std::path::Path;

use axum::http::StatusCode;
use microagent::PathInfo;
use serde::Deserialize;
use serde_json::{Value, json};

use super::User;
use crate::e2b::call::Call;
use crate::e2b::error::{ApiError, Result};
use crate::e2b::sandbox::Entered;

/// A file's metadata is in the extended attributes whose names start with this.
pub const METADATA_PREFIX: &str = "user.e2b.";

#[derive(Deserialize)]
pub struct PathRequest {
    #[serde(default, alias = "source")]
    path: String,
    #[serde(default)]
    destination: String,
    #[serde(default)]
    depth: u32,
}

pub fn name(info: &PathInfo) -> &str {
    info.path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/")
}

pub fn metadata(info: &PathInfo) -> BTreeMap<&str, &str> {
    info.attributes
        .iter()
        .filter_map(|(name, value)| Some((name.strip_prefix(METADATA_PREFIX)?, &**value)))
        .collect()
}

pub fn entry(info: &PathInfo) -> Value {
    let (kind, letter) = match info {
        PathInfo { is_dangling: true, .. } => ("FILE_TYPE_SYMLINK", 'L'),
        PathInfo { is_folder: true, .. } => ("FILE_TYPE_DIRECTORY", 'd'),
        _ => ("FILE_TYPE_FILE", '-'),
    };
    let bits = "rwxrwxrwx"
        .chars()
        .enumerate()
        .map(|(index, letter)| if info.mode & (0o400 >> index) == 0 { '-' } else { letter });
    let mut entry = json!({
        "name": name(info),
        "type": kind,
        "path": info.path,
        "size": info.size.min(i64::MAX as u64).to_string(),
        "mode": info.mode & 0o777,
        "permissions": String::from_iter([if info.link_target.is_some() { 'L' } else { letter }].into_iter().chain(bits)),
        "owner": info.owner,
        "group": info.group,
        "modifiedTime": humantime::format_rfc3339_nanos(info.modified).to_string(),
        "metadata": metadata(info),
    });
    if let Some(target) = &info.link_target {
        entry["symlinkTarget"] = super::clean(&Path::new(&info.path).with_file_name("").join(target)).into();
        entry["isSymlink"] = true.into();
    }
    entry
}

pub fn stat(entered: &Entered, call: &Call, request: PathRequest) -> Result<Value> {
    let user = User::of(entered, call)?;
    Ok(json!({ "entry": entry(&user.files.describe(user.resolve(&request.path))?) }))
}

pub fn list(entered: &Entered, call: &Call, request: PathRequest) -> Result<Value> {
    let user = User::of(entered, call)?;
    let entries = user.files.list(user.resolve(&request.path), request.depth.max(1))?;
    Ok(json!({ "entries": Vec::from_iter(entries.iter().map(entry)) }))
}

pub fn make_folder(entered: &Entered, call: &Call, request: PathRequest) -> Result<Value> {
    let user = User::of(entered, call)?;
    let path = user.resolve(&request.path);
    if !user.files.make_folder(&path)? {
        return Err(ApiError::new(StatusCode::CONFLICT, format_args!("the folder {path:?} exists already")));
    }
    Ok(json!({ "entry": entry(&user.files.describe(path)?) }))
}

/// An empty path would stand for the whole working directory.
fn named(user: &User, path: &str) -> Result<String> {
    if path.is_empty() { Err(ApiError::invalid("the path is empty")) } else { Ok(user.resolve(path)) }
}

pub fn rename(entered: &Entered, call: &Call, request: PathRequest) -> Result<Value> {
    let user = User::of(entered, call)?;
    let target = named(&user, &request.destination)?;
    user.files.rename(named(&user, &request.path)?, &target)?;
    Ok(json!({ "entry": entry(&user.files.describe(target)?) }))
}

pub fn remove(entered: &Entered, call: &Call, request: PathRequest) -> Result<Value> {
    let user = User::of(entered, call)?;
    user.files.remove(named(&user, &request.path)?)?;
    Ok(json!({}))
}
