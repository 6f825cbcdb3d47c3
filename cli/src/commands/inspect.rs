//! The verbs that only look at workspaces.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::time::Duration;

use base::text::escape_controls;
use indicatif::HumanBytes;
use microagent::frontend::{WaitRequest, success};
use microagent::{Error, Event, Filter, Host, Listing, Measured, Resources, Result, Stats, Workspace};
use serde_json::json;

use crate::render::{Format, check_stdout_write, key_values, notice, table};

#[derive(clap::Args)]
pub struct ListArgs {
    /// Show only the workspaces that have this label
    #[arg(long, value_name = "label=KEY[=VALUE]")]
    filter: Vec<Filter>,

    /// Also show workspaces that are not live, as `list` always does
    #[arg(short, long)]
    all: bool,

    /// Print only the names, one on each line, whatever the format
    #[arg(short, long)]
    quiet: bool,
}

#[derive(clap::Args)]
pub struct FollowArgs {
    /// The workspace
    name: String,

    /// Keep printing until the workspace ends. JSON is then one object on each line
    #[arg(short, long)]
    follow: bool,
}

#[derive(clap::Args)]
pub struct LogsArgs {
    #[command(flatten)]
    log: FollowArgs,

    /// Start this many lines from the end
    #[arg(short = 'n', long, value_name = "LINES", value_parser = parse_tail)]
    tail: Option<usize>,
}

fn parse_tail(text: &str) -> std::result::Result<usize, std::num::ParseIntError> {
    if text.eq_ignore_ascii_case("all") { Ok(usize::MAX) } else { text.parse() }
}

pub fn size(size: Resources) -> String {
    format!("{} MiB of memory, {} × vCPU, {} MiB of disk", size.memory_mib, size.cpus, size.disk_mib)
}

fn security(given: &microagent::Safeguards) -> String {
    let kept = |names: &Vec<String>| {
        if names.is_empty() { "no capabilities".into() } else { format!("only {}", names.join(" ")) }
    };
    let parts = [
        given.profile.map(|profile| profile.to_string()),
        given.read_only.then(|| "read-only root".into()),
        given.no_new_privileges.then(|| "no new privileges".into()),
        given.capabilities.as_ref().map(kept),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

pub fn status(workspace: &Workspace, format: Format) -> Result<u8> {
    let status = workspace.status()?;
    let checked = &status.verification;
    let hash = |part: &Measured| part.sha256.clone().unwrap_or("unreadable".into());
    let exit_code = status.result.as_ref().and_then(|result| result.exit_code);
    let mediation = status.mediation.as_ref().map_or(String::new(), |channel| {
        format!("vsock {} to {}; {}", channel.port, channel.target, status.readiness.mediation_ready.detail)
    });
    let labels: Vec<_> = status.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let diverged: Vec<_> = checked
        .divergence
        .iter()
        .map(|part| format!("the {} should be {}", part.artifact, part.expected))
        .collect();

    let rows = [
        ("Name", status.name.clone()),
        ("State", format!("{} since {}: {}", status.state, status.event.observed_at, status.event.detail)),
        ("Exit status", exit_code.map_or(String::new(), |code| code.to_string())),
        ("Back end", status.backend.to_string()),
        ("Confinement", status.confinement.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")),
        ("Security", security(&status.security)),
        ("Supervisor", status.pid.map_or(String::new(), |pid| format!("process {pid}"))),
        ("Size", size(status.resources)),
        ("Network", super::egress::describe(&status.network)),
        ("Mediation", mediation),
        ("Secrets", super::egress::describe_secrets(&status.secrets)),
        ("Restart", status.restart_policy.to_string()),
        ("Labels", labels.join("\n")),
        ("Image", checked.resolved_ref.clone().unwrap_or(checked.rootfs.path.clone())),
        ("Root SHA-256", hash(&checked.rootfs)),
        ("Kernel", hash(&checked.kernel)),
        ("Init", hash(&checked.init)),
        ("DIVERGED", diverged.join("\n")),
    ];
    format.print(&status, || key_values(rows)).map(|()| 0)
}

pub fn list(host: &Host, mut args: ListArgs, only_live: bool, format: Format) -> Result<u8> {
    if only_live && !args.all {
        args.filter.push(Filter::Live);
    }
    let workspaces = host.workspaces(&args.filter)?;
    if args.quiet {
        let names: String = workspaces.iter().map(|one| format!("{}\n", one.name)).collect();
        return check_stdout_write(io::stdout().write_all(names.as_bytes())).map(|_| 0);
    }

    let row = |one: &Listing| {
        [
            one.name.clone(),
            one.state.to_string(),
            one.observed_at.clone(),
            one.profile.to_string(),
            one.image.clone(),
        ]
    };
    let text = || table(["NAME", "STATE", "SINCE", "PROFILE", "IMAGE"], workspaces.iter().map(row));
    format.print(&json!({ "workspaces": workspaces }), text).map(|()| 0)
}

pub fn wait(host: &Host, args: WaitRequest, format: Format) -> Result<u8> {
    let timeout = args.timeout();
    let workspace = args.target.open(host)?;
    match workspace.wait(timeout)? {
        Some(status) => super::lifecycle::report(&status, format).map(|_| status.exit_code()),
        None if format == Format::Json => {
            super::lifecycle::report(&workspace.status()?, format).map(|_| crate::TIMED_OUT)
        }
        None => {
            notice(&format!("{} was still live at the --timeout", workspace.name()));
            Ok(crate::TIMED_OUT)
        }
    }
}

pub fn result(workspace: &Workspace, format: Format) -> Result<u8> {
    let result = workspace.result()?;
    let rows = [
        ("Exit status", result.exit_code.map_or("none".into(), |code| code.to_string())),
        ("Error", result.error.unwrap_or_default()),
        ("Started", result.started_at),
        ("Ended", result.completed_at),
        ("Stdout", result.stdout.trim_end().into()),
        ("Stderr", result.stderr.trim_end().into()),
    ];
    format.print(&workspace.status()?, || key_values(rows)).map(|()| 0)
}

/// How many bytes of the log come before its last `lines`.
fn bytes_before_tail(workspace: &Workspace, lines: usize) -> Result<u64> {
    let mut log = Vec::new();
    workspace.logs(false)?.read_to_end(&mut log).map_err(|error| Error::io("cannot read the log", &error))?;
    Ok(log.split_inclusive(|byte| *byte == b'\n').rev().skip(lines).map(|line| line.len() as u64).sum())
}

/// Reads a line, or about 64 KiB of a longer one. It never stops inside a character.
fn read_line_or_part(log: &mut impl BufRead, bytes: &mut Vec<u8>) -> io::Result<usize> {
    log.take(64 << 10).read_until(b'\n', bytes)?;
    // A character has at most three bytes after its first.
    for _ in 0..3 {
        let is_cut = bytes.utf8_chunks().last().is_some_and(|chunk| !chunk.invalid().is_empty());
        if !is_cut || log.take(1).read_to_end(bytes)? == 0 {
            break;
        }
    }
    Ok(bytes.len())
}

pub fn logs(host: &Host, LogsArgs { log: args, tail }: &LogsArgs, format: Format) -> Result<u8> {
    let workspace = host.workspace(&args.name)?;
    let skipped = tail.map_or(Ok(0), |lines| bytes_before_tail(&workspace, lines))?;
    let mut log = BufReader::new(workspace.logs(args.follow)?);
    io::copy(&mut log.by_ref().take(skipped), &mut io::sink())
        .map_err(|error| Error::io("cannot read the log", &error))?;

    let document = |bytes: &[u8]| json!({ "name": args.name, "logs": String::from_utf8_lossy(bytes) });
    loop {
        let mut bytes = Vec::new();
        let read = match (format, args.follow) {
            (Format::Json, false) => log.read_to_end(&mut bytes),
            (Format::Json, true) => read_line_or_part(&mut log, &mut bytes),
            (Format::Text, _) => log
                .fill_buf()
                .map(<[u8]>::len)
                .and_then(|len| log.by_ref().take(len as u64).read_to_end(&mut bytes)),
        };
        read.map_err(|error| Error::io("cannot read the log", &error))?;

        let has_more = match (format, args.follow) {
            (Format::Json, false) => format.print(&document(&bytes), String::new).map(|()| false)?,
            _ if bytes.is_empty() => false,
            (Format::Json, true) => format.print_next(&document(&bytes), String::new)?,
            (Format::Text, _) => {
                check_stdout_write(io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()))?
            }
        };
        if !has_more {
            return Ok(0);
        }
    }
}

pub fn events(host: &Host, args: &FollowArgs, format: Format) -> Result<u8> {
    let events = host.workspace(&args.name)?.events(args.follow)?;
    let line = |event: &Event| {
        let detail = event.detail.lines().next().unwrap_or_default();
        let line = format!(
            "{}  {:8}  {}: {detail}",
            event.observed_at,
            event.state.to_string(),
            event.identity.role
        );
        escape_controls(&line, "")
    };
    print_series("events", events, args.follow, format, line)
}

/// Prints one list under `key`, or with `follow` each item as it comes.
pub fn print_series<T: serde::Serialize>(
    key: &str,
    items: impl Iterator<Item = Result<T>>,
    follow: bool,
    format: Format,
    line: impl Fn(&T) -> String,
) -> Result<u8> {
    if format == Format::Json && !follow {
        return format.print(&json!({ key: items.collect::<Result<Vec<_>>>()? }), String::new).map(|()| 0);
    }
    for item in items {
        let item = item?;
        if !format.print_next(&item, || line(&item))? {
            break;
        }
    }
    Ok(0)
}

pub fn stats(host: &Host, args: &FollowArgs, format: Format) -> Result<u8> {
    let workspace = host.workspace(&args.name)?;
    let line = |stats: &Stats| {
        let inside = stats.guest.as_ref().map_or(String::new(), |guest| {
            let memory = HumanBytes(guest.memory_available_bytes);
            let disk = HumanBytes(guest.disk_available_bytes);
            format!("; inside, {} tasks, with {memory} of memory and {disk} of disk free", guest.tasks)
        });
        let memory = HumanBytes(stats.memory_bytes);
        let disk = HumanBytes(stats.disk_bytes);
        format!(
            "{} is {}: {:.2} s of CPU, {memory} of memory, {disk} of disk{inside}",
            stats.name, stats.state, stats.cpu_seconds
        )
    };

    loop {
        let stats = workspace.stats()?;
        if !args.follow {
            return format.print(&success(&stats), || line(&stats)).map(|()| 0);
        }
        let has_reader = format.print_next(&success(&stats), || line(&stats))?;
        if !has_reader || !stats.state.is_live() {
            return Ok(0);
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_line_is_never_split_inside_a_character() {
        let text = format!("{}😀b\n", "a".repeat((64 << 10) - 1));
        let (mut log, mut part) = (text.as_bytes(), Vec::new());
        super::read_line_or_part(&mut log, &mut part).unwrap();
        assert!(part.ends_with("a😀".as_bytes()) && log == b"b\n");
    }
}
