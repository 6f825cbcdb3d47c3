//! Security profiles, and the privileges that commands have inside the guest.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use clap::Args;
use protocol::exec::Limits;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::environment::Variables;
use super::json_forms::split_commas;
use super::macros::from_string;
use super::overlay;
use super::units::check_count;
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

/// Linux's capabilities, in the order of their numbers.
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP \
    LINUX_IMMUTABLE NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO \
    SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE \
    AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF \
    CHECKPOINT_RESTORE";

/// The most capability names that `--cap-add` or `--cap-drop` accepts.
const MAX_NAMED: usize = 256;

/// Where `permissive` puts the current folder.
pub const PROJECT: &str = "/workspace";

/// A preset of what a workspace gets from the host, and may do inside its guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum Security {
    /// No network, folder or variable from the host. A read-only root, no capabilities and no new privileges.
    /// A setting that contradicts this is an error.
    Restrictive,
    /// A network. Only `CHOWN`, `SETUID` and `SETGID`, and no new privileges.
    Moderate,
    /// A network, a copy of the current folder in `/workspace`, and a few of the caller's variables.
    Permissive,
}

from_string!(Security);

impl FromStr for Security {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = [Self::Restrictive, Self::Moderate, Self::Permissive];
        all.into_iter().find(|profile| profile.to_string().eq_ignore_ascii_case(name.trim())).ok_or_else(
            || {
                Error::invalid(
                    "the security profiles are restrictive, moderate and permissive",
                    "Name one of them.",
                )
            },
        )
    }
}

impl fmt::Display for Security {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct SecurityOptions {
    /// restrictive, moderate or permissive [default: nothing from the host, and root keeps its capabilities]
    #[arg(long, value_name = "PROFILE")]
    pub(crate) security: Option<Security>,

    /// Let commands write only to /tmp, /dev/shm and the volumes
    #[arg(long)]
    pub(crate) read_only: bool,

    /// Drop a Linux capability, or ALL, from commands
    #[arg(long, value_name = "NAME")]
    pub(crate) cap_drop: Vec<String>,

    /// Keep a Linux capability that would otherwise be dropped
    #[arg(long, value_name = "NAME")]
    pub(crate) cap_add: Vec<String>,

    /// Keep setuid programs and file capabilities from raising a command's privileges
    #[arg(long)]
    pub(crate) no_new_privileges: bool,
}

overlay!(SecurityOptions { security, read_only, cap_drop, cap_add, no_new_privileges });

/// What a workspace's commands may do inside its guest.
// This is a stored format too. A new field needs a default that keeps older workspaces as they were.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Safeguards {
    /// The profile that it was created with.
    pub profile: Option<Security>,
    /// Whether its root is read-only.
    pub read_only: bool,
    /// The capabilities that root keeps, unless it keeps them all.
    pub capabilities: Option<Vec<String>>,
    /// Whether setuid programs and file capabilities have no effect.
    pub no_new_privileges: bool,
}

fn capability(flag: &str, typed: &str) -> Result<&'static str> {
    let name = typed.trim().to_ascii_uppercase();
    let found =
        CAPABILITIES.split(' ').chain(["ALL"]).find(|known| *known == name.trim_start_matches("CAP_"));
    found.ok_or_else(|| {
        Error::invalid(
            format!("{flag} {typed:?} is not a Linux capability"),
            "Give one such as NET_RAW, or ALL.",
        )
    })
}

impl SecurityOptions {
    pub(crate) fn checked(&self) -> Result<Safeguards> {
        let parse = |flag, typed: &[String]| {
            check_count("capabilities", split_commas(typed).count(), MAX_NAMED)?;
            split_commas(typed).map(|name| capability(flag, name)).collect::<Result<Vec<_>>>()
        };
        let mut dropped = parse("--cap-drop", &self.cap_drop)?;
        let added = parse("--cap-add", &self.cap_add)?;
        if let Some(name) = added.iter().find(|name| dropped.contains(name)) {
            return Err(Error::invalid(
                format!("{name} is in both --cap-add and --cap-drop"),
                "Give one or the other.",
            ));
        }
        // With SYS_ADMIN, root could remount the root filesystem read-write.
        if self.read_only && !added.contains(&"ALL") {
            dropped.push("SYS_ADMIN");
        }

        let is_restrictive = self.security == Some(Security::Restrictive);
        let is_moderate = self.security == Some(Security::Moderate);
        let is_kept_by_default = |name| {
            if added.contains(&"ALL") {
                true
            } else if dropped.contains(&"ALL") || is_restrictive {
                false
            } else {
                !is_moderate || ["CHOWN", "SETUID", "SETGID"].contains(name)
            }
        };
        let all: Vec<_> = CAPABILITIES.split(' ').collect();
        let kept: Vec<_> = all
            .iter()
            .filter(|name| added.contains(name) || (is_kept_by_default(name) && !dropped.contains(name)))
            .collect();

        Ok(Safeguards {
            profile: self.security,
            read_only: self.read_only || is_restrictive,
            capabilities: (kept.len() < all.len()).then(|| kept.iter().map(ToString::to_string).collect()),
            no_new_privileges: self.no_new_privileges || is_restrictive || is_moderate,
        })
    }
}

impl Safeguards {
    pub(crate) fn limits(&self) -> Limits {
        let bits = |kept: &Vec<String>| {
            let mut mask = 0;
            for (bit, name) in CAPABILITIES.split(' ').enumerate() {
                if kept.iter().any(|kept| kept == name) {
                    mask |= 1 << bit;
                }
            }
            mask
        };
        Limits {
            capabilities: self.capabilities.as_ref().map(bits),
            no_new_privileges: self.no_new_privileges,
            read_only_root: self.read_only,
        }
    }

    pub(crate) fn check_variables(&self, variables: &Variables) -> Result<()> {
        self.check([("a variable that takes its value from the host", variables.inherits)])
    }

    /// Fails if the profile is `restrictive` and any of `settings` is in use. Each is a description, and whether
    /// it was given.
    pub(crate) fn check<const N: usize>(&self, settings: [(&str, bool); N]) -> Result<()> {
        if self.profile == Some(Security::Restrictive)
            && let Some((what, _)) = settings.iter().find(|(_, is_given)| *is_given)
        {
            let remedy =
                "Leave it out, or give --security moderate with --read-only, --no-network or --cap-drop ALL.";
            return Err(Error::new(
                ErrorKind::PolicyDenied,
                format!("--security restrictive does not allow {what}"),
                remedy,
            ));
        }
        Ok(())
    }
}

pub fn current_folder() -> Result<PathBuf> {
    std::env::current_dir().and_then(|here| here.canonicalize()).cannot("find the current folder")
}

/// The folder that `permissive` copies.
pub fn current_project() -> Result<PathBuf> {
    let here = current_folder()?;
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    if here.parent().is_none() || home.is_some_and(|home| home.starts_with(&here)) {
        let message =
            format!("--security permissive would copy {}, which holds your home folder", here.display());
        let remedy = format!("Run it in a project's folder. If you do mean this one, add -v .:{PROJECT}.");
        return Err(Error::new(ErrorKind::PolicyDenied, message, remedy));
    }
    Ok(here)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_change_a_profiles_capabilities_by_name() {
        let bits = |security, drop: &[&str], add: &[&str]| {
            let [cap_drop, cap_add] =
                [drop, add].map(|names| names.iter().map(ToString::to_string).collect());
            SecurityOptions { security, cap_drop, cap_add, ..SecurityOptions::default() }
                .checked()
                .map(|kept| kept.limits().capabilities)
                .ok()
        };
        let (all, moderate) = ((1 << 41) - 1, Some(Security::Moderate));
        assert_eq!(bits(None, &[], &["net_raw"]), Some(None));
        assert_eq!(bits(None, &["cap_net_raw"], &[]), Some(Some(all - (1 << 13))));
        assert_eq!(bits(None, &["all"], &["SYS_ADMIN"]), Some(Some(1 << 21)));
        assert_eq!(bits(moderate, &["CHOWN"], &["KILL"]), Some(Some(0xe0)));
        assert_eq!(bits(moderate, &["CHECKPOINT_RESTORE"], &["ALL"]), Some(Some(all >> 1)));
        assert_eq!([bits(None, &["KILL"], &["kill"]), bits(None, &["NETRAW"], &[])], [None, None]);
    }
}
