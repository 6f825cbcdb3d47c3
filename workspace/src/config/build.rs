//! A request to build an image from a Dockerfile.

use std::path::PathBuf;

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use super::json_forms::{Cpus, Mib, Pairs, TextOrParts};
use super::macros::{from_text_or_parts, setters};
use super::{Egress, NetworkMode};
use crate::{Error, Result};

/// An image to build from a Dockerfile. The builder runs in a guest of its own.
#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
pub struct Build {
    /// The folder of the host whose files the Dockerfile can copy
    #[arg(value_name = "CONTEXT")]
    pub(crate) context: PathBuf,

    /// Name the image [default: a name under local/builds/]
    #[arg(short, long, value_name = "NAME")]
    #[serde(default)]
    pub(crate) tag: Vec<String>,

    /// The Dockerfile [default: CONTEXT/Dockerfile]
    #[arg(short, long, value_name = "FILE")]
    pub(crate) file: Option<PathBuf>,

    /// Set an ARG. A name alone takes its value from this environment
    #[arg(long, value_name = "NAME[=VALUE]")]
    #[serde(default, deserialize_with = "Pairs::deserialize_texts")]
    #[schemars(with = "Pairs")]
    pub(crate) build_arg: Vec<String>,

    /// Build this stage, and not the last
    #[arg(long, value_name = "STAGE")]
    pub(crate) target: Option<String>,

    /// Offer a secret to RUN --mount=type=secret, as id=NAME,src=PATH or id=NAME,env=VAR, or as NAME=SOURCE
    #[arg(long, value_name = "SECRET")]
    #[serde(default)]
    pub(crate) secret: Vec<String>,

    /// Run every step again
    #[arg(long)]
    #[serde(default)]
    pub(crate) no_cache: bool,

    /// Ask the registry whether each base image's tag has moved
    #[arg(long)]
    #[serde(default)]
    pub(crate) pull: bool,

    /// The network mode for RUN: user, or isolated for none [default: user]
    #[arg(long, value_name = "MODE")]
    pub(crate) network: Option<NetworkMode>,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) egress: Egress,

    /// Use this DNS server instead of the host's resolver
    #[arg(long, value_name = "ADDR[:PORT]")]
    #[serde(default)]
    pub(crate) dns: Vec<String>,

    /// Also trust the CA certificates in this PEM file, in RUN
    #[arg(long, value_name = "FILE")]
    #[serde(default)]
    pub(crate) ca_cert: Vec<PathBuf>,

    /// The builder's memory, as 512 (MiB), 512M or 2g [default: 4g, or half the host's]
    #[arg(short, long, value_name = "SIZE")]
    pub(crate) memory: Option<Mib>,

    /// The builder's vCPUs [default: the host's, up to 8]
    #[arg(long, value_name = "COUNT")]
    pub(crate) cpus: Option<Cpus>,
}

impl Build {
    /// Builds the Dockerfile in the folder `context`.
    pub fn new(context: impl Into<PathBuf>) -> Self {
        Self { context: context.into(), ..Self::default() }
    }

    setters! {
        /// Reads this Dockerfile instead of the context's.
        file => file: impl Into<PathBuf>;
        /// Builds this stage, and not the last.
        target => target: impl Into<String>;
        /// Whether `RUN` has a network. By default it does.
        network => network: NetworkMode;
        /// The builder's memory.
        memory_mib => memory: u32;
        /// The builder's vCPUs.
        cpus => cpus: u32;
    }

    /// Adds a name for the image.
    pub fn tag(mut self, name: impl Into<String>) -> Self {
        self.tag.push(name.into());
        self
    }

    /// Sets an `ARG`.
    pub fn arg(mut self, name: &str, value: &str) -> Self {
        self.build_arg.push(format!("{name}={value}"));
        self
    }

    /// Offers a secret to `RUN --mount=type=secret,id=NAME`. `source` is as for a [`Secret`](crate::Secret).
    pub fn secret(mut self, name: &str, source: &str) -> Self {
        self.secret.push(format!("{name}={source}"));
        self
    }

    /// Runs every step again.
    pub fn no_cache(self, no_cache: bool) -> Self {
        Self { no_cache, ..self }
    }

    /// Asks the registry whether each base image's tag has moved.
    pub fn pull(self, pull: bool) -> Self {
        Self { pull, ..self }
    }

    /// Where `RUN` may connect.
    pub fn egress(self, egress: Egress) -> Self {
        Self { egress, ..self }
    }

    /// Has `RUN` trust the authorities in a PEM file too.
    pub fn ca_cert(mut self, path: impl Into<PathBuf>) -> Self {
        self.ca_cert.push(path.into());
        self
    }

    /// Each secret as a workspace takes it: `NAME=SOURCE`, or a name alone for one that an operator grants.
    pub(crate) fn secrets(&self) -> Result<Vec<String>> {
        self.secret.iter().map(|text| secret_reference(text)).collect()
    }
}

/// Converts Docker's form, such as `id=token,src=token.txt`. No error quotes the text.
fn secret_reference(text: &str) -> Result<String> {
    let pairs: Vec<_> = text.split(',').map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect();
    let value_of = |keys: &[&str]| {
        let found = pairs.iter().find(|(key, _)| keys.contains(&&*key.trim().to_ascii_lowercase()));
        found.map(|(_, value)| *value)
    };
    let Some(name) = value_of(&["id"]).filter(|name| !name.contains(':')) else { return Ok(text.into()) };

    let known = ["id", "type", "src", "source", "env"];
    let has_only_known_keys = pairs.iter().all(|(key, _)| known.contains(&&*key.trim().to_ascii_lowercase()));
    let (kind, source) = match (value_of(&["type"]), value_of(&["src", "source"]), value_of(&["env"])) {
        (None | Some("file"), Some(path), None) if has_only_known_keys => ("file", path),
        (Some("env"), Some(variable), None) if has_only_known_keys => ("env", variable),
        (None | Some("env"), None, variable) if has_only_known_keys => ("env", variable.unwrap_or(name)),
        _ => {
            let remedy = "Give id=NAME,src=PATH or id=NAME,env=VAR.";
            return Err(Error::invalid("a --secret does not have exactly one source", remedy));
        }
    };
    Ok(format!("{name}={kind}:{source}"))
}

/// The build that gives a workspace its image.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "TextOrParts<BuildParts>")]
#[schemars(with = "TextOrParts<BuildParts>")]
pub struct BuildOption(pub Build);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BuildParts {
    context: Option<PathBuf>,
    dockerfile: Option<PathBuf>,
    #[serde(default, deserialize_with = "Pairs::deserialize_texts")]
    #[schemars(with = "Pairs")]
    args: Vec<String>,
    target: Option<String>,
}

from_text_or_parts!(BuildOption);

impl TryFrom<TextOrParts<BuildParts>> for BuildOption {
    type Error = Error;

    fn try_from(given: TextOrParts<BuildParts>) -> Result<Self> {
        Ok(Self(match given.parsed()? {
            TextOrParts::Text(context) => Build::new(context),
            TextOrParts::Parts(BuildParts { context, dockerfile, args, target }) => {
                // As in a compose file, the Dockerfile's path starts at the context.
                let context = context.unwrap_or(".".into());
                Build {
                    file: dockerfile.map(|path| context.join(path)),
                    build_arg: args,
                    target,
                    ..Build::new(context)
                }
            }
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_taken_in_dockers_form_or_in_ours() {
        for (given, expected) in [
            ("id=a,src=b.txt", Some("a=file:b.txt")),
            ("type=file,Source=b.txt,id=a", Some("a=file:b.txt")),
            ("id=a,env=B", Some("a=env:B")),
            ("type=env,id=a,src=B", Some("a=env:B")),
            ("id=A", Some("A=env:A")),
            ("a=dotenv:.env#B", Some("a=dotenv:.env#B")),
            ("id=env:B", Some("id=env:B")),
            ("id=a,src=b,env=C", None),
            ("id=a,scr=b", None),
        ] {
            assert_eq!(secret_reference(given).ok().as_deref(), expected, "{given}");
        }
    }
}
