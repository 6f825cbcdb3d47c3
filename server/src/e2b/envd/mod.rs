//! What E2B's daemon, envd, serves inside a sandbox. Here init's own requests do the work, so any image can be used.

mod connect;
mod filesystem;
mod processes;
mod transfers;
mod watchers;

use std::path::{Path, PathBuf};

use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use microagent::{ErrorKind, UserFiles};

pub use self::transfers::answer_signed;
pub use self::watchers::Watchers;
use super::call::Call;
use super::error::{ApiError, Result};
use super::sandbox::Entered;

pub fn is_rpc(path: &str) -> bool {
    path.starts_with("/process.") || path.starts_with("/filesystem.")
}

pub fn answer(entered: &Entered, call: &mut Call) -> Result<()> {
    use connect::{server_stream, unary};

    let (method, path) = (call.head.method.clone(), call.head.uri.path().to_owned());
    match (method.as_str(), &*path) {
        ("GET", "/health") if entered.sandbox.is_running() => call.respond(StatusCode::NO_CONTENT),
        ("GET", "/health") => Err(ApiError::not_running()),
        ("GET", "/files") => transfers::download(entered, call),
        ("POST", "/files") => transfers::upload(entered, call),

        ("POST", "/process.Process/Start") => server_stream(entered, call, processes::start),
        ("POST", "/process.Process/Connect") => server_stream(entered, call, processes::connect),
        ("POST", "/process.Process/List") => unary(entered, call, processes::list),
        ("POST", "/process.Process/Update") => unary(entered, call, processes::resize),
        ("POST", "/process.Process/SendInput") => unary(entered, call, processes::send_input),
        ("POST", "/process.Process/StreamInput") => {
            connect::client_stream(entered, call, processes::stream_input)
        }
        ("POST", "/process.Process/CloseStdin") => unary(entered, call, processes::close_stdin),
        ("POST", "/process.Process/SendSignal") => unary(entered, call, processes::send_signal),

        ("POST", "/filesystem.Filesystem/Stat") => unary(entered, call, filesystem::stat),
        ("POST", "/filesystem.Filesystem/ListDir") => unary(entered, call, filesystem::list),
        ("POST", "/filesystem.Filesystem/MakeDir") => unary(entered, call, filesystem::make_folder),
        ("POST", "/filesystem.Filesystem/Move") => unary(entered, call, filesystem::rename),
        ("POST", "/filesystem.Filesystem/Remove") => unary(entered, call, filesystem::remove),
        ("POST", "/filesystem.Filesystem/WatchDir") => server_stream(entered, call, watchers::stream),
        ("POST", "/filesystem.Filesystem/CreateWatcher") => unary(entered, call, watchers::create),
        ("POST", "/filesystem.Filesystem/GetWatcherEvents") => unary(entered, call, watchers::events),
        ("POST", "/filesystem.Filesystem/RemoveWatcher") => unary(entered, call, watchers::remove),
        _ => Err(ApiError::unsupported(format_args!("{method} {path:.200} in a sandbox"), "")),
    }
}

/// The guest's user that a call acts for.
pub struct User {
    pub name: String,
    home: String,
    /// The template's working directory.
    workdir: Option<String>,
    /// As in envd, permissions do not bind these, and what they make belongs to the user.
    files: UserFiles,
}

impl User {
    /// The one in the call's query or its `Authorization` header, or else the template's.
    fn of(entered: &Entered, call: &Call) -> Result<Self> {
        let basic = call
            .header("Authorization")
            .and_then(|value| BASE64_STANDARD.decode(value.strip_prefix("Basic ")?).ok());
        let basic = basic.map(|bytes| String::from_utf8_lossy(&bytes).trim_end_matches(':').to_owned());
        Self::named(entered, call.query("username").map(Into::into).or(basic))
    }

    pub fn named(entered: &Entered, name: Option<String>) -> Result<Self> {
        let startup = entered.sandbox.record().settings.startup;
        let name = name.unwrap_or(startup.user);
        let files = entered.workspace.user_files()?.user(&name).privileged();
        let home = files.home().map_err(|error| match error.kind() {
            ErrorKind::Permanent => ApiError::new(StatusCode::UNAUTHORIZED, error),
            _ => error.into(),
        })?;
        Ok(Self { name, home: home.unwrap_or("/".into()), workdir: startup.workdir, files })
    }

    /// A relative path starts at the user's home, and an empty one is the working directory.
    pub fn resolve(&self, path: &str) -> String {
        let path = if path.is_empty() { self.workdir.as_deref().unwrap_or_default() } else { path };
        let relative = if path == "~" { "" } else { path.strip_prefix("~/").unwrap_or(path) };
        clean(&Path::new(&self.home).join(relative))
    }
}

/// Removes `.` and `..` from an absolute path, with no regard to symlinks.
pub fn clean(path: &Path) -> String {
    let mut cleaned = PathBuf::new();
    for part in path.components() {
        match part {
            std::path::Component::ParentDir => _ = cleaned.pop(),
            _ => cleaned.push(part),
        }
    }
    cleaned.display().to_string()
}
