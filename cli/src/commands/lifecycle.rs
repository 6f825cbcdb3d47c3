//! The verbs that make, start, end and remove workspaces.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use microagent::frontend::{CreateRequest, Target, success};
use microagent::{
    Caller, Error, ErrorKind, Filter, Host, Result, Spec, Start, Status, Supervision, Workspace,
};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::docker_flags::DockerFlags;
use crate::render::{Format, key_values};

const DEFAULT_FILE: &str = "microagent.yaml";

#[derive(clap::Args)]
pub struct CreateArgs {
    /// The workspace's name [default: the spec file's, or a generated one]. With --name, this is the image
    #[arg(value_name = "NAME")]
    workspace: Option<String>,

    /// Refused with advice, since Docker takes a command here
    #[arg(hide = true)]
    command: Vec<String>,

    /// Refused with advice
    #[arg(short, long, hide = true)]
    detach: bool,

    #[command(flatten)]
    request: CreateRequest,

    #[command(flatten)]
    docker: DockerFlags,
}

#[derive(clap::Args)]
pub struct StartArgs {
    /// The workspace [default: the one in ./microagent.yaml, which is created if need be]
    name: Option<String>,
    #[command(flatten)]
    caller: Caller,
    #[command(flatten)]
    start: Start,
}

#[derive(clap::Args)]
pub struct NamesArgs {
    /// The workspaces
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,

    #[command(flatten)]
    caller: Caller,

    /// Ignored, since there is never a prompt
    #[arg(short, long, hide = true)]
    yes: bool,
}

#[derive(clap::Args)]
pub struct DeleteArgs {
    /// The workspaces
    #[arg(value_name = "NAME", required_unless_present = "filter", conflicts_with = "filter")]
    names: Vec<String>,

    /// Remove every workspace that has this label
    #[arg(long, value_name = "label=KEY[=VALUE]")]
    filter: Vec<Filter>,

    /// Discard unsynced changes and unfetched commits, kill instead of halting, and override a quarantine
    #[arg(short, long)]
    force: bool,

    /// Ignored, since there is never a prompt
    #[arg(short, long, hide = true)]
    yes: bool,

    #[command(flatten)]
    caller: Caller,
}

#[derive(clap::Args)]
pub struct CloneArgs {
    #[command(flatten)]
    source: Target,
    /// The name of the copy
    new_name: String,
}

#[derive(clap::Args)]
pub struct CommitArgs {
    #[command(flatten)]
    target: Target,
    /// The name of the image, such as local/research:v1
    image: String,
}

#[derive(clap::Args)]
pub struct SuperviseArgs {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    supervision: Supervision,
}

/// Prints all of `status` as JSON, or one line of it as text.
pub fn report(status: &Status, format: Format) -> Result<u8> {
    format.print(status, || summary(status)).map(|()| 0)
}

fn summary(status: &Status) -> String {
    let shows_detail = status.state == microagent::State::Failed || status.result.is_some();
    let detail = if shows_detail { format!(": {}", status.event.detail) } else { String::new() };
    format!("{} is {}{detail}", status.name, status.state)
}

/// Applies the argument after `create`. It is the name, or as in Docker the image, if there is a --name or it
/// cannot be a name.
fn with_positional(spec: Spec, word: String) -> Result<Spec> {
    match (spec.has_name(), spec.has_image()) {
        (true, true) => {
            let message = format!("there is a name and an image already, so {word:?} is one word too many");
            Err(Error::new(ErrorKind::Permanent, message, "Use `create NAME --image IMAGE`."))
        }
        (true, false) => Ok(spec.image(word)),
        (false, false) if word.contains(['/', ':']) => Ok(spec.image(word)),
        (false, _) => Ok(spec.name(word)),
    }
}

pub fn create(host: &Host, args: CreateArgs, format: Format) -> Result<u8> {
    args.docker.check()?;
    if args.detach {
        let remedy = "Use `microagent run -d`, or leave it out and then use `microagent start`.";
        return Err(Error::new(ErrorKind::Unsupported, "create has no --detach", remedy));
    }
    if !args.command.is_empty() {
        let message = format!("create takes one name, and no command such as {:?}", args.command.join(" "));
        let remedy =
            "Use `create NAME --image IMAGE`, and give the command for each start as --service 'LINE'.";
        return Err(Error::new(ErrorKind::Permanent, message, remedy));
    }

    let CreateRequest { mut spec, dry_run } = args.request;
    if let Some(word) = args.workspace {
        spec = with_positional(spec, word)?;
    }
    if !spec.has_image() && Path::new(DEFAULT_FILE).exists() {
        spec = spec.file(DEFAULT_FILE);
    }
    if !dry_run {
        return report(&host.create(&spec)?.status()?, format);
    }

    let plan = host.dry_run(&spec)?;
    let mut document = success(&plan);
    document["dry_run"] = true.into();
    let rows = [
        ("Would create", plan.name),
        ("From", plan.image),
        ("Size", super::inspect::size(plan.resources)),
        ("Network", super::egress::describe(&plan.network)),
        ("Secrets", super::egress::describe_secrets(&plan.secrets)),
        ("Setup", plan.setup.join("\n")),
    ];
    format.print(&document, || key_values(rows)).map(|()| 0)
}

pub fn start(host: &Host, args: StartArgs, format: Format) -> Result<u8> {
    let workspace = match &args.name {
        Some(name) => host.workspace(name)?,
        None if Path::new(DEFAULT_FILE).exists() => host.workspace_from_file(DEFAULT_FILE)?,
        None => {
            let message = format!("no workspace was named, and there is no {DEFAULT_FILE} here");
            return Err(Error::new(ErrorKind::Permanent, message, "Give a name from `microagent list`."));
        }
    };
    report(&workspace.caller(args.caller).start(&args.start)?, format)
}

/// Applies `verb` to every workspace, even if it fails for one, and then returns the first error.
fn for_each<T>(
    host: &Host,
    names: &[String],
    caller: &Caller,
    verb: impl Fn(&Workspace) -> Result<T>,
) -> Result<Vec<T>> {
    let workspaces = names.iter().map(|name| host.workspace(name)).collect::<Result<Vec<_>>>()?;
    let outcomes: Vec<_> = workspaces.into_iter().map(|one| verb(&one.caller(caller.clone()))).collect();
    outcomes.into_iter().collect()
}

pub fn change_state(
    host: &Host,
    args: NamesArgs,
    verb: fn(&Workspace) -> Result<Status>,
    format: Format,
) -> Result<u8> {
    let statuses = for_each(host, &args.names, &args.caller, verb)?;
    if let [only] = &statuses[..] {
        return report(only, format);
    }
    let text = || statuses.iter().map(summary).collect::<Vec<_>>().join("\n");
    format.print(&json!({ "ok": true, "workspaces": statuses }), text).map(|()| 0)
}

pub fn delete(host: &Host, mut args: DeleteArgs, format: Format) -> Result<u8> {
    if !args.filter.is_empty() {
        args.names = host.workspaces(&args.filter)?.into_iter().map(|listing| listing.name).collect();
    }
    let deleted = for_each(host, &args.names, &args.caller, |one| one.delete(args.force))?;

    let mut entries = Vec::new();
    let mut lines = Vec::new();
    for (name, &was_deleted) in args.names.iter().zip(&deleted) {
        entries.push(json!({ "name": name, "deleted": was_deleted }));
        lines.push(if was_deleted { format!("Deleted {name}") } else { format!("There is no {name}") });
    }
    let document = json!({ "ok": true, "deleted": deleted.contains(&true), "workspaces": entries });
    format.print(&document, || {
        if lines.is_empty() { "No workspace matches".into() } else { lines.join("\n") }
    })?;
    Ok(0)
}

pub fn clone(host: &Host, args: CloneArgs, format: Format) -> Result<u8> {
    report(&args.source.open(host)?.clone_as(&args.new_name)?.status()?, format)
}

pub fn commit(host: &Host, args: CommitArgs, format: Format) -> Result<u8> {
    let image = args.target.open(host)?.commit(&args.image)?;
    format.print(&success(&image), || format!("Committed {} as {}", image.image_ref, image.digest))?;
    Ok(0)
}

/// Ctrl-C halts the workspace. A second one gives up waiting for that.
pub fn supervise(host: &Host, args: SuperviseArgs, format: Format) -> Result<u8> {
    let interrupt = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        let failed = |error| Error::io("cannot catch signals", &error);
        signal_hook::flag::register_conditional_default(signal, interrupt.clone()).map_err(failed)?;
        signal_hook::flag::register(signal, interrupt.clone()).map_err(failed)?;
    }

    let status = args.target.open(host)?.supervise(&args.supervision.interrupt(interrupt))?;
    report(&status, format)?;
    Ok(if status.state == microagent::State::Failed { crate::FAILED } else { 0 })
}
