//! The settings with which OpenSSH's clients reach a workspace. See ssh_config(5).

use std::path::Path;

use super::host_key::{HostKey, KEY_ALIAS};
use super::{DEFAULT_USER, SshOptions};
use crate::config::Backend;
use crate::state::StateDir;
use crate::{Error, Result};

/// A workspace's host name is its name with this after it.
pub const HOST_SUFFIX: &str = ".microagent";

/// Each is a keyword and its value. `program` is the `microagent` command.
pub fn client_settings(
    state: &StateDir,
    backend: Backend,
    program: &Path,
    options: SshOptions,
) -> Result<Vec<String>> {
    let quoted = |path| Ok::<_, Error>(format!("'{}'", without_tokens(path)?.replace('\'', r"'\''")));
    let mut proxy = vec![quoted(program)?, "--state-dir".into(), quoted(state.path())?];
    proxy.extend((backend != Backend::Auto).then(|| format!("--backend {backend}")));
    proxy.push("ssh --stdio".into());
    proxy.extend(options.forward_agent.then(|| "--forward-agent".into()));
    proxy.extend(options.remote_forward.then(|| "--remote-forward".into()));

    let known_hosts =
        without_tokens(&HostKey::open(state)?.known_hosts)?.replace('\\', r"\\").replace('"', "\\\"");
    Ok(vec![
        format!("ProxyCommand {} '%n'", proxy.join(" ")),
        format!("User {DEFAULT_USER}"),
        format!("HostKeyAlias {KEY_ALIAS}"),
        format!("UserKnownHostsFile \"{known_hosts}\""),
        "StrictHostKeyChecking yes".into(),
        "UpdateHostKeys no".into(),
        format!("ForwardAgent {}", if options.forward_agent { "yes" } else { "no" }),
        "ForwardX11 no".into(),
    ])
}

/// The stanza for the workspace called `name`, or for all.
pub fn stanza(name: Option<&str>, settings: &[String]) -> String {
    format!("Host {}{HOST_SUFFIX}\n  {}\n", name.unwrap_or("*"), settings.join("\n  "))
}

/// `path` with each `%` escaped. OpenSSH has no escape for a line break or for `${`.
fn without_tokens(path: &Path) -> Result<String> {
    match path.to_str().filter(|text| !text.contains(char::is_control) && !text.contains("${")) {
        Some(text) => Ok(text.replace('%', "%%")),
        None => {
            let remedy = "Move it to a path in UTF-8, with no control character and no `${`.";
            Err(Error::invalid(format!("OpenSSH's settings cannot hold the path {path:?}"), remedy))
        }
    }
}
