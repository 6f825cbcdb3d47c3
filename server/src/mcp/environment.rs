//! MCP clients start a server with few variables besides `HOME` and `PATH`. What works in the user's shell can
//! therefore fail here, and the errors that this causes say so.

use std::env;

use microagent::{Error, ErrorKind, Host};

/// The tools that look for an image or read a secret.
const STARTS_GUESTS: [&str; 4] = ["workspace_run", "workspace_create", "workspace_start", "workspace_fork"];
const PULLS: [&str; 3] = ["workspace_run", "workspace_create", "images_pull"];

const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];

/// Adds a hint to the remedy of an error that a missing variable could have caused.
pub fn explain(error: Error, tool: &str, host: &Host) -> Error {
    let has_proxy = PROXY_VARIABLES.iter().any(|name| env::var_os(name).is_some_and(|url| !url.is_empty()));
    let hint = match error.kind() {
        ErrorKind::NotFound if STARTS_GUESTS.contains(&tool) => format!(
            "An MCP client does not pass on your shell's variables: a secret's variable or MICROAGENT_STATE_DIR \
             must be under `env` in the client's settings. This server's state directory is {}.",
            host.state_dir().display()
        ),
        ErrorKind::Transient if PULLS.contains(&tool) && !has_proxy => {
            "This server has no HTTPS_PROXY. If your network needs one, add it under `env` in the MCP client's settings."
                .into()
        }
        _ => return error,
    };
    Error::new(error.kind(), &error, format!("{} {hint}", error.remediation()))
}
