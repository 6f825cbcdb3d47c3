//! References to secrets. Errors here never quote text that could be a secret's value, typed by mistake.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use super::network_options::{parsed, repeated};
use super::network_settings::{SecretSource, StoredSecret};
use super::{check_count, overlay};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

pub const MAX_SECRETS: usize = 32;
const MAX_HOSTS: usize = 64;

/// Long enough for any key's prefix, and too short for a whole key that was typed by mistake.
const MAX_PREFIX_LEN: usize = 20;

const SOURCES: &str = "Give NAME=env:VAR, NAME=file:PATH, NAME=dotenv:PATH#KEY or NAME=helper:COMMAND.";

/// A reference to a secret. Its value is read at each start, and is never stored.
///
/// It needs either [hosts](Self::host), or to be [delivered](Self::deliver).
#[derive(Debug, Clone)]
pub struct Secret {
    name: String,
    source: String,
    hosts: Vec<String>,
    deliver: bool,
    prefix: String,
    /// The base for a relative path, and the working directory of a helper command.
    pub(crate) folder: PathBuf,
}

impl Secret {
    /// `source` is `env:VAR`, `file:PATH`, `dotenv:PATH#KEY` or `helper:COMMAND`.
    pub fn new(name: impl Into<String>, source: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            source: source.into(),
            hosts: Vec::new(),
            deliver: false,
            prefix: String::new(),
            folder: PathBuf::new(),
        }
    }

    /// Injects the secret into the headers of HTTPS requests to this host. The guest's environment variable of
    /// the same name holds only a placeholder.
    pub fn host(mut self, host: impl Into<String>) -> Self {
        self.hosts.push(host.into());
        self
    }

    /// Starts its placeholder with this text, for a program that checks a key's prefix, such as `sk-ant-`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Gives the guest the value itself, at `/run/secrets/NAME`.
    pub fn deliver(self, deliver: bool) -> Self {
        Self { deliver, ..self }
    }

    pub(crate) fn checked(&self) -> Result<StoredSecret> {
        let name = &self.name;
        let is_valid_name = is_variable(name) || (self.deliver && super::checked_name("", name).is_ok());
        if !is_valid_name {
            return Err(Error::invalid(
                "a secret's name is not valid",
                "Name it as a variable, such as API_KEY.",
            ));
        }

        let source = parse_secret_source(&self.source, &self.folder)
            .map_err(|error| error.about(format_args!("the secret {name}")))?;

        let fault = match (self.hosts.len(), self.deliver) {
            (0, false) => Some("is neither for any host nor delivered".into()),
            (1.., true) => Some("cannot both have hosts and be delivered".into()),
            (hosts, _) if hosts > MAX_HOSTS => Some(format!("has over {MAX_HOSTS} hosts")),
            _ => None,
        };
        if let Some(fault) = fault {
            return Err(Error::invalid(
                format!("the secret {name} {fault}"),
                format!(
                    "Give --secret-host {name}=HOST to keep it out of the guest, or --secret-deliver {name} to put it in."
                ),
            ));
        }

        let parse_host = |host: &String| {
            parsed(
                "the secret's host",
                host.trim(),
                "Give an exact name, with no port, such as api.example.com.",
            )
        };
        let hosts = self.hosts.iter().map(parse_host).collect::<Result<_>>()?;
        Ok(StoredSecret { name: name.clone(), source, hosts, placeholder: self.placeholder()? })
    }

    fn placeholder(&self) -> Result<Option<String>> {
        let prefix = self.prefix.trim();
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if prefix.len() > MAX_PREFIX_LEN || !prefix.chars().all(is_plain) {
            return Err(Error::invalid(
                format!("the prefix of the secret {} is not valid", self.name),
                format!(
                    "Give up to {MAX_PREFIX_LEN} letters, digits, dots, hyphens and underscores, such as sk-ant-."
                ),
            ));
        }

        if self.deliver {
            return Ok(None);
        }
        net::secrets::placeholder(prefix).map(Some).cannot("make a placeholder")
    }

    /// Rejects a `helper:` source. A spec file may be untrusted, so its helpers need the caller's approval.
    fn check_not_helper(&self) -> Result<()> {
        let SecretSource::Helper { command, .. } = parse_secret_source(&self.source, &self.folder)? else {
            return Ok(());
        };
        let name = &self.name;
        Err(Error::new(
            ErrorKind::PolicyDenied,
            format!("the spec file's secret {name} would run this on the host: {command:?}"),
            format!("If you trust that command, add --secret {name}."),
        ))
    }
}

fn is_variable(name: &str) -> bool {
    name.len() <= 63
        && name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

pub fn parse_secret_source(text: &str, folder: &Path) -> Result<SecretSource> {
    let from_folder = |path: &str| std::path::absolute(folder.join(path)).cannot("find its file");
    let (kind, rest) = text.split_once(':').filter(|(_, rest)| !rest.trim().is_empty()).unwrap_or_default();
    match (kind.trim().to_ascii_lowercase().as_str(), rest.rsplit_once('#')) {
        ("env", _) if is_variable(rest.trim()) => Ok(SecretSource::Env(rest.trim().into())),
        ("env", _) => {
            Err(Error::invalid("what follows env: is not a variable's name", "Give the name, with no $."))
        }
        ("file", _) => Ok(SecretSource::File(from_folder(rest)?)),
        ("dotenv", Some((path, key))) if !key.is_empty() => {
            Ok(SecretSource::Dotenv { path: from_folder(path)?, key: key.into() })
        }
        ("dotenv", _) => Err(Error::invalid("its dotenv: source has no #KEY", "Give dotenv:PATH#KEY.")),
        ("helper", _) => Ok(SecretSource::Helper { command: rest.into(), folder: from_folder(".")? }),
        _ => Err(Error::invalid("it does not refer to a source, and a value is never taken", SOURCES)),
    }
}

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Secrets {
    /// Use a secret, as NAME=env:VAR, NAME=file:PATH, NAME=dotenv:PATH#KEY or NAME=helper:COMMAND. NAME alone lets a spec file's helper run
    #[arg(long, value_name = "NAME=SOURCE")]
    pub(crate) secret: Vec<String>,

    /// Put a secret into HTTPS requests to some hosts, as NAME=HOST[,HOST]; the guest's $NAME holds a placeholder
    #[arg(long, value_name = "NAME=HOST[,HOST]")]
    pub(crate) secret_host: Vec<String>,

    /// Start a secret's placeholder with some text, as NAME=PREFIX, for a program that checks a key's prefix
    #[arg(long, value_name = "NAME=PREFIX")]
    pub(crate) secret_prefix: Vec<String>,

    /// Give the guest the value of the secret NAME, at /run/secrets/NAME
    #[arg(long, value_name = "NAME")]
    pub(crate) secret_deliver: Vec<String>,

    /// Secrets that were built with [`Secret::new`], and not from flags.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) whole: Vec<Secret>,
    /// Secrets from a spec file. All the others override these.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) declared: Vec<Secret>,
    /// Whether an operator's grants decide which sources may be read.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) is_bounded: bool,
}

overlay!(Secrets { secret, secret_host, secret_prefix, secret_deliver, whole, declared, is_bounded });

impl Secrets {
    /// Marks these as declared by a spec file in `folder`. Drops the file's approvals of its own helpers.
    pub(crate) fn declare_in(&mut self, folder: &Path) {
        for text in self.secret.extract_if(.., |text| text.contains('=')) {
            let (name, source) = text.split_once('=').unwrap_or_default();
            self.declared.push(Secret { folder: folder.into(), ..Secret::new(name.trim(), source) });
        }
        let declared: HashSet<_> = self.declared.iter().map(|secret| &*secret.name).collect();
        self.secret.retain(|name| !declared.contains(name.trim()));
    }

    /// Removes a spec file's `secret_host` and `secret_deliver` entries for each secret that these options
    /// already give hosts or deliver.
    pub(crate) fn remove_overridden(&self, file: &mut Self) {
        let name = |text: &str| text.split('=').next().unwrap_or_default().trim().to_owned();
        let flags = self.secret_host.iter().chain(&self.secret_deliver).map(|text| name(text));
        let built = self.whole.iter().filter(|secret| secret.deliver || !secret.hosts.is_empty());
        let overridden: HashSet<_> = flags.chain(built.map(|secret| secret.name.clone())).collect();
        file.secret_host.retain(|text| !overridden.contains(&name(text)));
        file.secret_deliver.retain(|text| !overridden.contains(&name(text)));
    }

    pub(crate) fn checked(&self) -> Result<Vec<StoredSecret>> {
        let mut all = self.whole.clone();
        // `--secret NAME`, with no source, approves the spec file's secret of that name.
        let is_approved = |declared: &Secret| self.secret.iter().any(|text| text.trim() == declared.name);
        let is_approval = |text: &str| self.declared.iter().any(|declared| declared.name == text.trim());
        for text in self.secret.iter().filter(|text| !is_approval(text)) {
            let (name, source) = text
                .split_once('=')
                .ok_or_else(|| Error::invalid("a --secret has no NAME= before its source", SOURCES))?;
            all.push(Secret::new(name.trim(), source));
        }

        // Each use is a secret's name with its hosts, or with `None` if it is to be delivered.
        let mut uses = Vec::new();
        for text in &self.secret_host {
            let (name, hosts) = text.split_once('=').unwrap_or((text, ""));
            uses.push((name.trim(), Some(hosts)));
        }
        uses.extend(self.secret_deliver.iter().map(|name| (name.trim(), None)));

        // A flag can override a declared secret's source or its use, and keep the other.
        for declared in &self.declared {
            let is_use_overridden = uses.iter().any(|(name, _)| *name == declared.name);
            if let Some(given) = all.iter_mut().find(|given| given.name == declared.name) {
                if given.prefix.is_empty() {
                    given.prefix.clone_from(&declared.prefix);
                }
                if !is_use_overridden && given.hosts.is_empty() && !given.deliver {
                    given.hosts.clone_from(&declared.hosts);
                    given.deliver = declared.deliver;
                }
                continue;
            }

            if !self.is_bounded && !is_approved(declared) {
                declared.check_not_helper()?;
            }
            if is_use_overridden {
                all.push(Secret { hosts: Vec::new(), deliver: false, ..declared.clone() });
            } else {
                all.push(declared.clone());
            }
        }

        check_count("secrets", all.len(), MAX_SECRETS)?;
        if let Some(name) = repeated(all.iter().map(|secret| &secret.name)) {
            let name = if is_variable(name) { name } else { "alike" };
            return Err(Error::invalid(format!("two secrets are named {name}"), "Change one of them."));
        }

        for (name, hosts) in uses {
            let flag = if hosts.is_some() { "--secret-host" } else { "--secret-deliver" };
            let unknown =
                || Error::invalid(format!("a {flag} does not start with the NAME of any --secret"), SOURCES);
            let secret = all.iter_mut().find(|secret| secret.name == name).ok_or_else(unknown)?;
            match hosts {
                Some(hosts) => secret.hosts.extend(hosts.split(',').take(MAX_HOSTS + 1).map(Into::into)),
                None => secret.deliver = true,
            }
        }

        for text in &self.secret_prefix {
            let unknown = || {
                let remedy = "Give one such as API_KEY=sk-ant-.";
                Error::invalid("a --secret-prefix does not start with the NAME= of any --secret", remedy)
            };
            let (name, prefix) = text.split_once('=').ok_or_else(unknown)?;
            let secret = all.iter_mut().find(|secret| secret.name == name.trim()).ok_or_else(unknown)?;
            secret.prefix = prefix.into();
        }

        all.iter().map(Secret::checked).collect()
    }
}
