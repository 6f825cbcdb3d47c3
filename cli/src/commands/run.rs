//! `run`.

use std::ffi::OsString;

use microagent::frontend::{Detached, RunRequest};
use microagent::{Host, Result, Summary};

use super::changes;
use super::docker_flags::DockerFlags;
use super::exec::{Streams, report_exit};
use crate::attach::{self, Input};
use crate::render::{Format, notice};

#[derive(clap::Args)]
#[command(
    override_usage = "microagent run [OPTIONS] IMAGE [ARGV]...\n       microagent run [OPTIONS] --image IMAGE --exec LINE\n       microagent run [OPTIONS] --file FILE [ARGV]...\n       microagent run [OPTIONS] --from-snapshot WORKSPACE:TAG -- ARGV..."
)]
pub struct RunArgs {
    /// The image, then the command. Everything after the image is passed to the guest
    #[arg(value_name = "IMAGE [ARGV]", trailing_var_arg = true, required_unless_present_any = ["image", "file", "from_snapshot"])]
    words: Vec<OsString>,

    /// Leave it running as a workspace, and print its name; `logs` has its output
    #[arg(short, long)]
    detach: bool,

    #[command(flatten)]
    streams: Streams,

    #[command(flatten)]
    request: RunRequest,

    #[command(flatten)]
    docker: DockerFlags,
}

pub fn run(host: &Host, args: RunArgs, format: Format) -> Result<u8> {
    args.docker.check()?;
    let is_kept = args.request.keep;
    let (mut spec, exec) = args.request.into_parts()?;
    let mut words = args.words.into_iter().peekable();
    if let Some(image) = words.next_if(|_| !spec.has_image()) {
        spec = spec.image(image.to_string_lossy());
        words.next_if(|word| word == "--");
    }
    let exec = args.streams.apply(exec.args(words));
    if args.detach {
        let workspace = host.run_detached(&spec, &exec)?;
        return format.print(&Detached::of(&workspace)?, || workspace.name().into()).map(|()| 0);
    }

    let mut run = host.spawn(&spec, &exec)?;
    let raw_mode = attach::forward_input(&mut run, Input::Stdin, args.streams.is_raw())?;
    if format == Format::Json {
        let output = run.collect()?;
        drop(raw_mode);
        format.print(&output, String::new)?;
        return check_sync(&output.summary).map(|()| output.summary.exit.status.code());
    }
    attach::forward_output(&mut run)?;
    drop(raw_mode);
    let summary = run.wait()?;

    for output in &summary.artifacts {
        if let Some(error) = &output.error {
            notice(&format!("{} was not collected: {error}", output.name));
        }
    }
    if summary.exit.status.code() != 0 {
        for denial in &summary.denials {
            notice(&denial.to_string());
        }
    }
    if is_kept {
        notice(&format!("kept the workspace {}", summary.workspace));
    }
    if let Some(diff) = &summary.synced {
        changes::report_synced(diff);
    }
    let status = report_exit(&summary.exit);
    check_sync(&summary)?;
    Ok(status)
}

fn check_sync(summary: &Summary) -> Result<()> {
    match &summary.synced {
        Some(diff) => changes::check_conflicts(diff, &summary.workspace),
        None => Ok(()),
    }
}
