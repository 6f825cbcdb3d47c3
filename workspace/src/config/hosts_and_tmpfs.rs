//! Host names and in-memory filesystems for a guest: Docker's `--add-host`, `--tmpfs` and `--shm-size`.

use std::net::IpAddr;
use std::path::Path;

use clap::Args;
use protocol::control::{self, Tmpfs};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::json_forms::QuantityText;
use super::name::is_reserved;
use super::network_options::repeated;
use super::volume::StoredVolume;
use super::{check_count, guest_path, overlay};
use crate::{Error, Result};

const MAX_HOSTS: usize = 256;
const MAX_TMPFS: usize = 64;
const MAX_NAME_LEN: usize = 253;
const MAX_OPTIONS_LEN: usize = 256;

/// A smaller size is most likely meant as MiB, as `--memory` would take it.
const MIN_SIZE: u64 = 4096;

/// The options as they were typed.
// This is a stored format too. A new field needs a default that keeps older workspaces as they were.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Extras {
    /// Add NAME:ADDRESS to the guest's /etc/hosts; the address host-gateway is the host
    #[arg(long, value_name = "NAME:ADDRESS")]
    pub(crate) add_host: Vec<String>,

    /// Mount a filesystem in the guest's memory, as /cache or /cache:size=64m,exec
    #[arg(long, value_name = "PATH[:OPTIONS]")]
    pub(crate) tmpfs: Vec<String>,

    /// The size of /dev/shm, as 64m or 2g [default: half the memory]
    #[arg(long, value_name = "SIZE")]
    pub(crate) shm_size: Option<QuantityText>,
}

overlay!(Extras { add_host, tmpfs, shm_size });

impl Extras {
    /// Validates the options and converts them for init. No `--tmpfs` may share a mount point with `volumes`.
    pub(crate) fn for_init(&self, volumes: &[StoredVolume]) -> Result<control::Extras> {
        check_count("--add-host names", self.add_host.len(), MAX_HOSTS)?;
        check_count("--tmpfs mounts", self.tmpfs.len(), MAX_TMPFS)?;
        let hosts = self.add_host.iter().map(|text| parse_host(text)).collect::<Result<_>>()?;
        let tmpfs: Vec<_> = self.tmpfs.iter().map(|text| parse_tmpfs(text)).collect::<Result<_>>()?;
        let shm_size = self.shm_size.as_ref().map(|text| parse_size("--shm-size", &text.0)).transpose()?;

        let in_memory = tmpfs.iter().map(|tmpfs| &tmpfs.mountpoint);
        let mountpoints = in_memory.chain(volumes.iter().map(|volume| &volume.mountpoint));
        if let Some(path) = repeated(mountpoints.map(Path::new)) {
            let message = format!("a --tmpfs and something else are both mounted on {}", path.display());
            return Err(Error::invalid(message, "Change one of them."));
        }
        Ok(control::Extras { hosts, tmpfs, shm_size })
    }

    /// Whether the innermost mount that holds a guest path is a `--tmpfs`.
    pub(crate) fn is_on_tmpfs(&self, path: &Path, volumes: &[StoredVolume]) -> Result<bool> {
        let in_memory = self.for_init(volumes)?.tmpfs;
        let is_tmpfs = |folder: &Path| in_memory.iter().any(|tmpfs| folder == Path::new(&tmpfs.mountpoint));
        let is_volume = |folder: &Path| volumes.iter().any(|volume| folder == Path::new(&volume.mountpoint));
        Ok(path.ancestors().take_while(|folder| !is_volume(folder)).any(is_tmpfs))
    }
}

/// Reads `NAME:ADDRESS` or `NAME=ADDRESS`. An IPv6 address may be in brackets.
fn parse_host(text: &str) -> Result<(String, IpAddr)> {
    let invalid = |fault: &str| {
        let remedy = "Give a name and an IP address, as in db:10.0.0.5, or db:host-gateway for the host.";
        Error::invalid(format!("--add-host \"{text:.300}\" {fault}"), remedy)
    };
    let (name, address) = text.trim().split_once([':', '=']).ok_or_else(|| invalid("has no address"))?;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if name.is_empty() || name.len() > MAX_NAME_LEN || !name.chars().all(is_allowed) {
        return Err(invalid("does not start with a host name"));
    }
    let unbracketed = address.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(address);
    let address = match unbracketed {
        "host-gateway" => net::GATEWAY.into(),
        address => address.parse().map_err(|_| invalid("does not end with an IP address"))?,
    };
    Ok((name.into(), address))
}

/// Reads `PATH[:OPTION,…]`. As in Docker, it is `noexec`, `nosuid` and `nodev` unless an option says otherwise.
fn parse_tmpfs(text: &str) -> Result<Tmpfs> {
    let (path, options) = text.split_once(':').unwrap_or((text, ""));
    let mountpoint = guest_path("--tmpfs", path)?;
    if is_reserved(path.as_ref()) || Path::new(path).parent().is_none() {
        let remedy = "Give a folder outside /dev, /proc and /sys. For /dev/shm, use --shm-size.";
        return Err(Error::invalid(format!("--tmpfs cannot be mounted on {path}"), remedy));
    }

    let mut tmpfs = Tmpfs { mountpoint, ..Tmpfs::default() };
    let mut settings = Vec::new();
    for option in options.split(',').map(str::trim).filter(|option| !option.is_empty()) {
        match option {
            "ro" | "rw" => tmpfs.read_only = option == "ro",
            "exec" | "noexec" => tmpfs.allows_exec = option == "exec",
            "suid" | "nosuid" => tmpfs.allows_suid = option == "suid",
            "dev" | "nodev" => tmpfs.allows_devices = option == "dev",
            _ => settings.push(parse_setting(option)?),
        }
    }
    tmpfs.options = settings.join(",");
    if tmpfs.options.len() > MAX_OPTIONS_LEN {
        return Err(Error::invalid(format!("--tmpfs {path} has too many options"), "Give each once."));
    }
    Ok(tmpfs)
}

/// Checks one of tmpfs's own options, and spells it as the kernel reads it.
fn parse_setting(option: &str) -> Result<String> {
    let (key, value) = option.split_once('=').unwrap_or((option, ""));
    let checked = match (key, value.strip_suffix('%')) {
        ("size", Some(percent)) => percent.parse::<u8>().ok().filter(|n| *n > 0).map(|n| format!("{n}%")),
        ("size", None) => Some(parse_size("the --tmpfs size", value)?.to_string()),
        ("mode", _) => u32::from_str_radix(value, 8).ok().filter(|n| *n <= 0o7777).map(|n| format!("{n:o}")),
        ("uid" | "gid", _) => value.parse::<u32>().ok().filter(|n| *n != u32::MAX).map(|n| n.to_string()),
        _ => None,
    };
    checked.map(|value| format!("{key}={value}")).ok_or_else(|| {
        let remedy = "Give any of size=64m, mode=1777, uid=1000, gid=1000, ro, exec, suid and dev.";
        Error::invalid(format!("\"{option:.100}\" is not an option of --tmpfs"), remedy)
    })
}

/// Parses a size. As in Docker, a number without a unit is bytes.
fn parse_size(what: &str, text: &str) -> Result<u64> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim());
    bytes.ok().filter(|bytes| (MIN_SIZE..=1 << 50).contains(bytes)).ok_or_else(|| {
        let message = format!("{what} \"{text:.100}\" is not a size from 4k to 1p");
        Error::invalid(message, "Give one with its unit, such as 64m or 2g.")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_read_as_docker_reads_them() {
        for (text, address) in [
            ("db:10.0.0.5", "10.0.0.5"),
            ("db=10.0.0.5", "10.0.0.5"),
            ("db:::1", "::1"),
            ("db=[2001:db8::1]", "2001:db8::1"),
            ("db:host-gateway", "192.0.0.1"),
        ] {
            assert_eq!(parse_host(text).unwrap(), ("db".into(), address.parse().unwrap()), "{text}");
        }
        for text in ["db", ":10.0.0.5", "db:other", "a\n10.0.0.6 b:10.0.0.5", "a#:10.0.0.5", "db:10.0.0.5:80"]
        {
            assert!(parse_host(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_tmpfs_has_only_options_that_were_checked() {
        let tmpfs = parse_tmpfs("/run:ro,rw,exec,size=1.5m,mode=0700,uid=5,size=10%").unwrap();
        assert_eq!(tmpfs.options, "size=1572864,mode=700,uid=5,size=10%");
        assert!(tmpfs.allows_exec && !(tmpfs.read_only || tmpfs.allows_suid || tmpfs.allows_devices));
        for text in [
            "run",
            "/",
            "/.",
            "/dev/shm",
            "/a/../dev",
            "/a:size=64",
            "/a:size=0%",
            "/a:mode=9",
            "/a:huge=always",
        ] {
            assert!(parse_tmpfs(text).is_err(), "{text}");
        }

        let twice = Extras { tmpfs: vec!["/a".into(), "/a/:ro".into()], ..Extras::default() };
        assert!(twice.for_init(&[]).unwrap_err().to_string().contains("both mounted on /a"));
    }
}
