//! Finds the login that `docker login` stored for a registry.

use std::io::ErrorKind;
use std::path::PathBuf;

use docker_credential::{CredentialRetrievalError as Lookup, DockerCredential, get_credential_from_reader};
use serde_json::{Value, json};

use crate::reference::DOCKER_HUB;

pub enum Credential {
    Password(String, String),
    /// A refresh token, to be exchanged for access.
    IdentityToken(String),
}

pub fn docker_dir() -> Option<PathBuf> {
    let named = std::env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty());
    named.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".docker")))
}

/// The error never quotes the file or a helper's output, which hold secrets.
pub fn find(registry: &str) -> Result<Option<Credential>, String> {
    let Some(path) = docker_dir().map(|dir| dir.join("config.json")) else { return Ok(None) };
    let text = match crate::read_text(&path) {
        Ok(text) if !text.trim().is_empty() => text,
        Err(error) if error.kind() != ErrorKind::NotFound => {
            return Err(format!("{} cannot be read: {error}", path.display()));
        }
        _ => return Ok(None),
    };
    let config: Value = serde_json::from_str(&text)
        .map_err(|error| format!("{} is not JSON (line {})", path.display(), error.line()))?;
    let server = if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry };
    let look_up = |config: Value, key| get_credential_from_reader(config.to_string().as_bytes(), key);

    // Docker asks a helper before it reads `auths`, and the crate would do the opposite.
    let named = [&config["credHelpers"][server], &config["credHelpers"][registry], &config["credsStore"]];
    let helper = named.into_iter().filter_map(Value::as_str).find(|name| !name.is_empty());
    let from_helper = helper.map(|name| (name, look_up(json!({ "credsStore": name }), server)));
    let found = match from_helper {
        Some((_, Ok(found))) => found,
        Some((name, Err(failure))) if !is_absent(&failure) => {
            return Err(format!("docker-credential-{name} is missing or failed"));
        }
        _ => match look_up(json!({ "auths": without_blanks(&config["auths"]) }), registry) {
            Ok(found) => found,
            Err(Lookup::NoCredentialConfigured) => return Ok(None),
            Err(_) => return Err(format!("the entry for it in {} is malformed", path.display())),
        },
    };
    Ok(match found {
        DockerCredential::UsernamePassword(user, password) if user.is_empty() && password.is_empty() => None,
        DockerCredential::UsernamePassword(user, password) => Some(Credential::Password(user, password)),
        DockerCredential::IdentityToken(token) => Some(Credential::IdentityToken(token)),
    })
}

/// These words are how the helper protocol says that it has no entry.
fn is_absent(failure: &Lookup) -> bool {
    matches!(failure, Lookup::HelperFailure { stdout, .. } if stdout.contains("credentials not found"))
}

/// An empty field means an absent one, and host names have no case.
fn without_blanks(auths: &Value) -> Value {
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
