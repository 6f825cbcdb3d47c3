//! Takes from an imported definition whatever names something of this host that the importer has not allowed.

use std::path::Path;

use base::text::printable;
use net::rules::Rules;
use protocol::control::TRUST_VARIABLES;

use crate::config::{Connectivity, Security, VolumeKind};
use crate::policy::{Access, OperatorLimits};
use crate::state::Definition;
use crate::{Error, ErrorKind, Result};

/// Returns what was taken, each with the flag that would keep it.
pub fn restrict(definition: &mut Definition, limits: &OperatorLimits) -> Result<Vec<String>> {
    // Every field is named, so that a new one does not compile until it is classified.
    let Definition {
        kernel,
        trace_devices,
        volumes,
        devices,
        connectivity,
        env,
        safeguards,
        labels: _,
        creator: _,
        base: _,
        base_sha256: _,
        profile: _,
        resources: _,
        hostname: _,
        shell: _,
        shell_was_given: _,
        user: _,
        workdir: _,
        stop_signal: _,
        workload: _,
        restart: _,
        health: _,
        ttl: _,
        artifacts: _,
        extras: _,
        dockerd: _,
        idle_suspend: _,
        workload_streams: _,
        removes_itself: _,
    } = definition;

    let mut dropped = Vec::new();
    let mut keeps = |is_allowed: bool, what: std::fmt::Arguments<'_>, flag: &str| {
        dropped.extend((!is_allowed).then(|| printable(&format!("{what}, which {flag} would keep"))));
        is_allowed
    };

    for (path, access, what) in [(kernel, Access::Read, "kernel"), (trace_devices, Access::Write, "trace")] {
        path.take_if(|path| {
            !keeps(
                path.is_absolute() && limits.paths.check(path, access).is_ok(),
                format_args!("the {what} {path:?}"),
                "--allow-path",
            )
        });
    }
    devices.retain(|device| keeps(false, format_args!("the device {}", device.model), "--trust"));
    safeguards.profile.take_if(|profile| *profile == Security::Permissive);

    for volume in volumes.iter_mut().filter(|volume| !volume.is_detached) {
        let (source, is_allowed) =
            (&volume.source, limits.check_volume(&volume.source, volume.kind, volume.read_only).is_ok());
        volume.is_detached = match volume.kind {
            VolumeKind::Disk if !is_allowed => {
                let remedy = "If it may have that file, add --allow-path with the file's path.";
                return Err(Error::new(
                    ErrorKind::PolicyDenied,
                    format!("the export mounts the host's disk {source:?}"),
                    remedy,
                ));
            }
            VolumeKind::Folder if !volume.read_only => !keeps(
                is_allowed && limits.paths.check(source, Access::Sync).is_ok(),
                format_args!("the link from {} to the folder {source:?}", volume.mountpoint),
                "--allow-path",
            ),
            _ => !is_allowed,
        };
        if volume.is_detached {
            volume.source = volume.source.file_name().map_or(Path::new(""), Path::new).into();
        }
    }

    let whole = connectivity.clone();
    let Connectivity {
        forwards,
        dns,
        rules,
        listeners,
        mediator,
        secrets,
        mode: _,
        authorities: _,
        mediator_is_optional: _,
        guest_has_added_authorities: _,
    } = connectivity;
    let allows = |part: Connectivity| limits.check_connectivity(&part).is_ok();
    let none = Connectivity::default;
    forwards.retain(|port| {
        keeps(
            limits.network.check_published(port).is_ok(),
            format_args!("the port {port}"),
            "--allow-publish",
        )
    });
    dns.retain(|&server| {
        keeps(
            allows(Connectivity { dns: vec![server], ..none() }),
            format_args!("the resolver {server}"),
            "--egress-allow",
        )
    });
    let mut keeps_listener = |listener: &crate::config::Listener| {
        let is_allowed = allows(Connectivity { listeners: vec![listener.clone()], ..none() });
        keeps(
            is_allowed,
            format_args!("the vsock forward to {}", listener.target),
            "--egress-allow or --allow-path",
        )
    };
    listeners.retain(&mut keeps_listener);
    mediator.take_if(|mediator| !keeps_listener(mediator));

    // A name's address is known only when it is used, so the ceiling stays over the rules that are kept.
    limits.network.cap(rules);
    rules.allow.retain(|rule| {
        let is_allowed =
            limits.network.check_rules(&Rules { allow: vec![rule.clone()], ..Rules::default() }).is_ok();
        keeps(is_allowed, format_args!("the rule that allows {rule}"), "--egress-allow")
    });

    secrets.retain(|secret| {
        let authorities = [&*whole.authorities, &whole.rules.authorities].concat();
        let is_allowed = allows(Connectivity { secrets: vec![secret.clone()], authorities, ..none() });
        keeps(is_allowed, format_args!("the secret {}", secret.name), "--allow-secret")
    });

    // These variables held placeholders, or named certificates that the guest is no longer given.
    let kept: Vec<_> = connectivity.variables().collect();
    let stale: Vec<_> =
        whole.variables().chain(TRUST_VARIABLES).filter(|variable| !kept.contains(variable)).collect();
    env.retain(|(name, value)| {
        !stale.iter().any(|(stale_name, stale_value)| {
            name.bytes() == stale_name.as_bytes() && value.bytes() == stale_value.as_bytes()
        })
    });
    Ok(dropped)
}
