//! Files in a workspace.

use std::io::{self, Read};
use std::path::PathBuf;

use axum::http::Method;
use microagent::frontend::{CopyRequest, GetArtifactRequest, parse_mode};
use microagent::{Artifacts, Copied, Files, Result, UserFiles, Workspace};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Effect::{Destroys, Reads};
use super::inspect::Name;
use super::{Call, Encoding, Operation, Payload, operation, picture};

const DEFAULT_ENTRIES: u64 = 500;

pub fn all() -> Vec<Operation> {
    vec![
        operation(
            "workspace_read_file",
            Reads,
            "Read a file in a workspace, running or not. A PNG, JPEG, GIF or WebP comes back as a picture. If truncated is true, call again with offset set to next_offset.",
            read,
        )
        .limits_own_output(),
        operation(
            "workspace_write_file",
            Destroys,
            "Make or replace a file in a workspace, running or not. Missing folders are made.",
            |call, args: WriteRequest| {
                let content = args.encoding.unwrap_or(Encoding::Utf8).decode("content", args.content)?;
                write(call, args.file, &content[..])
            },
        ),
        operation("workspace_list_files", Reads, "List a folder in a workspace, running or not.", list).get("~/listing"),
        operation("workspace_download", Reads, "Get a file's bytes.", |call, DownloadRequest { range: args, user }| {
            let start = args.offset.unwrap_or(0);
            let range = start..start.saturating_add(args.limit.unwrap_or(u64::MAX));
            let workspace = call.host.workspace(&args.name)?;
            match user.files(&workspace)? {
                Some(files) => files.read(args.path, range, &call.transport),
                None => workspace.read_file(args.path, range, &call.transport),
            }
        }).route(Method::GET, "~/files", Payload::Download),
        operation(
            "workspace_upload",
            Destroys,
            "Make or replace a file, whole or not at all, or make a folder or a symlink.",
            upload,
        )
        .route(Method::PUT, "~/files", Payload::Upload)
        .conflicts(&[["symlink", "folder"], ["symlink", "mode"], ["user", "symlink"], ["user", "folder"], ["user", "mode"]]),
        operation(
            "cp",
            Destroys,
            "Copy a file or folder between the host and a workspace. Write the workspace's side as NAME:/path. \
             The host's side must be a path that the operator allows.",
            |call, args: CopyRequest| args.run(&call.host),
        ).post("/cp"),
        operation("artifacts_list", Reads, "List a workspace's volumes and declared outputs.", |call, Name { name }| {
            Ok(Declared { artifacts: call.host.workspace(&name)?.artifacts()? })
        }).get("~/artifacts"),
        operation(
            "artifacts_get",
            Destroys,
            "Copy a declared output to an allowed path on the host.",
            |call, args: GetArtifactRequest| args.run(&call.host),
        ).post("~/artifacts/{output}"),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct RangeRequest {
    /// The workspace
    name: String,
    /// A guest path, absolute or relative to the working directory
    path: String,
    /// How many bytes, or entries of a folder, to skip
    offset: Option<u64>,
    /// The most bytes, or entries of a folder, to return
    limit: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
struct AsUser {
    /// Act in place, with the permissions of this user, or of the workspace's own if it is empty; it must be running
    user: Option<String>,
}

impl AsUser {
    fn files(self, workspace: &Workspace) -> Result<Option<UserFiles>> {
        let Some(user) = self.user else { return Ok(None) };
        let files = workspace.user_files()?;
        Ok(Some(if user.is_empty() { files } else { files.user(user) }))
    }
}

#[derive(Deserialize, JsonSchema)]
struct DownloadRequest {
    #[serde(flatten)]
    range: RangeRequest,
    #[serde(flatten)]
    user: AsUser,
}

#[derive(Deserialize, JsonSchema)]
struct ReadRequest {
    #[serde(flatten)]
    range: RangeRequest,
    /// utf-8 or base64 [default: utf-8 if the bytes are valid UTF-8, else base64]
    encoding: Option<Encoding>,
}

#[derive(Serialize, JsonSchema)]
struct Content {
    content: String,
    encoding: Encoding,
    /// The whole file's length.
    size: u64,
    /// Whether the file has more bytes after these.
    truncated: bool,
    next_offset: u64,
    /// The media type of a picture, which is then given whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    mime_type: Option<&'static str>,
}

fn read(call: &mut Call, ReadRequest { range, encoding }: ReadRequest) -> Result<Content> {
    let start = range.offset.unwrap_or(0);
    // A file has one stream where a command has two.
    let limit = call.transport.limit("limit", range.limit.or(Some(2 * call.transport.default_limit)))?;

    // Reading one extra byte shows whether the result is truncated.
    let wanted = start..start.saturating_add(limit as u64 + 1);
    let mut bytes = Vec::new();
    let workspace = call.host.workspace(&range.name)?;
    let size = workspace.read_file(&range.path, wanted, &mut bytes)?;

    let wants_whole = start == 0 && range.limit.is_none() && encoding.is_none();
    if wants_whole && size <= picture::MAX_LEN && picture::could_start_with(&bytes) {
        if (bytes.len() as u64) < size {
            workspace.read_file(&range.path, bytes.len() as u64..size, &mut bytes)?;
        }
        if let mime_type @ Some(_) = picture::media_type(&bytes) {
            let (content, encoding) = (Encoding::Base64.encode(&bytes), Encoding::Base64);
            return Ok(Content { content, encoding, size, truncated: false, next_offset: size, mime_type });
        }
    }

    let truncated = bytes.len() > limit;
    bytes.truncate(limit);

    // A character that the limit has split is left for the next call.
    if let Err(error) = str::from_utf8(&bytes)
        && truncated
        && error.error_len().is_none()
        && error.valid_up_to() > 0
        && encoding != Some(Encoding::Base64)
    {
        bytes.truncate(error.valid_up_to());
    }

    let encoding = encoding.unwrap_or(str::from_utf8(&bytes).map_or(Encoding::Base64, |_| Encoding::Utf8));
    Ok(Content {
        content: encoding.encode(&bytes),
        encoding,
        size,
        truncated,
        next_offset: start + bytes.len() as u64,
        mime_type: None,
    })
}

#[derive(Deserialize, JsonSchema)]
struct FileRequest {
    /// The workspace
    name: String,
    /// A guest path, absolute or relative to the working directory
    path: String,
    /// The permissions in octal, such as 755 [default: the old file's, or 644]
    mode: Option<String>,
}

impl FileRequest {
    fn mode(&self) -> Result<Option<u32>> {
        self.mode.as_deref().map(parse_mode).transpose()
    }
}

#[derive(Deserialize, JsonSchema)]
struct WriteRequest {
    #[serde(flatten)]
    file: FileRequest,
    /// The file's whole content
    content: String,
    /// How content is given: utf-8 or base64 [default: utf-8]
    encoding: Option<Encoding>,
}

fn write(call: &Call, file: FileRequest, contents: impl Read) -> Result<Copied> {
    call.host.workspace(&file.name)?.write_file(&file.path, contents, file.mode()?)
}

#[derive(Deserialize, JsonSchema)]
struct UploadRequest {
    #[serde(flatten)]
    file: FileRequest,
    /// Make a folder instead of a file, unless it exists; its mode is 755 by default
    #[serde(default)]
    folder: bool,
    /// Make a symlink to this target instead of a file
    symlink: Option<PathBuf>,
    #[serde(flatten)]
    user: AsUser,
}

fn upload(call: &mut Call, UploadRequest { file, folder, symlink, user }: UploadRequest) -> Result<Copied> {
    if let Some(target) = symlink {
        return call.host.workspace(&file.name)?.make_symlink(file.path, target);
    }
    if folder {
        return call.host.workspace(&file.name)?.make_folder(&file.path, file.mode()?.unwrap_or(0o755));
    }
    let contents = call.transport.upload.take().unwrap_or(Box::new(io::empty()));
    match user.files(&call.host.workspace(&file.name)?)? {
        Some(files) => Ok(Copied::one_file(files.write(file.path, contents)?.size)),
        None => write(call, file, contents),
    }
}

#[derive(Serialize, JsonSchema)]
struct Page {
    #[serde(flatten)]
    files: Files,
    /// Whether there are entries after these.
    truncated: bool,
}

fn list(call: &mut Call, args: RangeRequest) -> Result<Page> {
    let start = args.offset.unwrap_or(0);
    let wanted = start..start.saturating_add(args.limit.unwrap_or(DEFAULT_ENTRIES));
    let files = call.host.workspace(&args.name)?.list_files(args.path, wanted)?;
    Ok(Page { truncated: start.saturating_add(files.entries.len() as u64) < files.total, files })
}

#[derive(Serialize, JsonSchema)]
struct Declared {
    artifacts: Artifacts,
}
