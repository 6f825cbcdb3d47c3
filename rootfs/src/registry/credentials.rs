//! Finds the login that `docker login` or `podman login` stored for a registry.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use docker_credential::{CredentialRetrievalError as Lookup, DockerCredential, get_credential_from_reader};
use serde_json::{Value, json};

use super::credential_helper;
use crate::reference::DOCKER_HUB;

pub enum Credential {
    Password(String, String),
    /// A refresh token, to be exchanged for access.
    IdentityToken(String),
}

pub fn docker_dir() -> Option<PathBuf> {
    path_in("DOCKER_CONFIG").or_else(|| Some(std::env::home_dir()?.join(".docker")))
}

fn path_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The files to search, in order. Podman's are those of containers-auth.json(5).
fn login_files() -> Vec<PathBuf> {
    let runtime = match path_in("XDG_RUNTIME_DIR") {
        Some(folder) => folder.join("containers/auth.json"),
        None => format!("/run/containers/{}/auth.json", rustix::process::getuid().as_raw()).into(),
    };
    let settings = path_in("XDG_CONFIG_HOME").or_else(|| Some(std::env::home_dir()?.join(".config")));
    let files = [
        path_in("REGISTRY_AUTH_FILE"),
        docker_dir().map(|folder| folder.join("config.json")),
        // A user other than root may not be able to look in `/run/containers`.
        Some(runtime).filter(|file| file.exists()),
        settings.map(|folder| folder.join("containers/auth.json")),
    ];
    files.into_iter().flatten().collect()
}

/// The login, and the file that has it or names its helper. The error never quotes the file or a helper's
/// output, which hold secrets.
pub fn find(registry: &str, repository: &str) -> Result<Option<(Credential, PathBuf)>, String> {
    let mut first_error = None;
    for path in login_files() {
        match find_in(&path, registry, repository) {
            Ok(None) => {}
            Err(error) => first_error = first_error.or(Some(error)),
            Ok(Some(found)) => return Ok(Some((found, path))),
        }
    }
    first_error.map_or(Ok(None), Err)
}

fn find_in(path: &Path, registry: &str, repository: &str) -> Result<Option<Credential>, String> {
    let text = match crate::read_text(path) {
        Ok(text) if !text.trim().is_empty() => text,
        Err(error) if error.kind() != ErrorKind::NotFound => {
            return Err(format!("{} cannot be read: {error}", path.display()));
        }
        _ => return Ok(None),
    };
    let config: Value = serde_json::from_str(&text)
        .map_err(|error| format!("{} is not JSON (line {})", path.display(), error.line()))?;
    let auths = normalise_auths(&config["auths"]);

    // Podman can store a login for part of a registry, and the longest match counts.
    let full_name = format!("{}/{repository}", registry.to_ascii_lowercase());
    let mut namespaces = std::iter::successors(Some(&*full_name), |name| Some(name.rsplit_once('/')?.0));
    let auths = match namespaces.find_map(|name| auths.get(name).filter(|entry| **entry != json!({}))) {
        Some(entry) => json!({ registry: entry }),
        None => auths,
    };
    let server = if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry };

    // Docker asks a helper before it reads `auths`, and the crate would do the opposite.
    let named = [&config["credHelpers"][server], &config["credHelpers"][registry], &config["credsStore"]];
    let helper_name = named.into_iter().filter_map(Value::as_str).find(|name| !name.is_empty());
    let found = match helper_name.map(|name| credential_helper::ask(name, server)).transpose()?.flatten() {
        Some(found) => found,
        None => {
            match get_credential_from_reader(json!({ "auths": auths }).to_string().as_bytes(), registry) {
                Ok(found) => found,
                Err(Lookup::NoCredentialConfigured) => return Ok(None),
                Err(_) => return Err(format!("the entry for it in {} is malformed", path.display())),
            }
        }
    };
    Ok(match found {
        DockerCredential::UsernamePassword(user, password) if user.is_empty() && password.is_empty() => None,
        DockerCredential::UsernamePassword(user, password) => Some(Credential::Password(user, password)),
        DockerCredential::IdentityToken(token) => Some(Credential::IdentityToken(token)),
    })
}

/// Drops empty fields, which mean the same as absent ones, and puts host names in lower case.
fn normalise_auths(auths: &Value) -> Value {
    let fields = |entry: &Value| {
        entry
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| *value != "")
            .map(|(k, v)| (k.clone(), v.clone()))
            .collect()
    };
    let entries = auths.as_object().into_iter().flatten();
    Value::Object(
        entries.map(|(server, entry)| (server.to_ascii_lowercase(), Value::Object(fields(entry)))).collect(),
    )
}
