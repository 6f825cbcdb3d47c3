//! The verbs, and the function that carries out each.

use clap::Subcommand;
use microagent::frontend::{
    CopyRequest, ExportRequest, ImportRequest, PushRequest, SshConfigRequest, SuspendRequest, SyncRequest,
    Target, WaitRequest,
};
use microagent::{Build, Result, Setup, Workspace};

use crate::args::Globals;
use crate::commands::{
    changes, egress, exec, export, files, host, images, inspect, jobs, kernel, lifecycle, perf, ports, run,
    secrets, snapshots, ssh,
};
use crate::compat;
use crate::render::Format;

/// The headings of `--help`, and the verbs under each.
pub const GROUPS: [(&str, &[&str]); 9] = [
    ("Run commands", &["run", "exec", "jobs", "connect"]),
    ("Reach a workspace", &["port", "ssh", "ssh-config", "secret"]),
    ("Manage workspaces", &["create", "start", "halt", "stop", "restart", "kill", "delete", "supervise"]),
    ("Move files", &["cp", "push", "diff", "sync", "artifacts"]),
    (
        "Save and copy workspaces",
        &[
            "pause",
            "resume",
            "suspend",
            "snapshot",
            "fork",
            "clone",
            "commit",
            "export",
            "import",
            "quarantine",
        ],
    ),
    ("Inspect workspaces", &["list", "ps", "status", "logs", "wait", "result", "events", "egress", "stats"]),
    ("Manage images", &["pull", "build", "images", "rootfs", "gc"]),
    ("Serve other programs", &["serve", "supervisor"]),
    ("Set up this host", &["setup", "doctor", "kernel", "perf", "profiles", "completions", "version"]),
];

// `defer` builds only the flags of the verb that was typed, which keeps `exec` quick to start.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Get this host ready: build the kernel and a starter image, and boot them
    Setup(Setup),
    /// Check that this host can run workspaces
    Doctor,
    /// Run a command in a new microVM
    #[command(after_help = "Examples:
  microagent run python:3 python -V
  microagent run -v .:/work -w /work --sync node:22 npm test")]
    Run(Box<run::RunArgs>),
    /// Make a workspace, which keeps its disk between starts
    #[command(after_help = "Examples:
  microagent create dev --image python:3 -v .:/work -w /work
  microagent create --file microagent.yaml")]
    Create(Box<lifecycle::CreateArgs>),
    /// Boot a workspace, and leave it running
    Start(lifecycle::StartArgs),
    /// Halt workspaces, and start them again
    Restart(lifecycle::NamesArgs),
    /// Run a command in a running workspace
    #[command(after_help = "Examples:
  microagent exec dev -- ls -l
  microagent exec -it dev -- bash")]
    Exec(Box<exec::ExecArgs>),
    /// Manage the commands that `exec -d` has started
    #[command(subcommand, alias = "job")]
    Jobs(jobs::Verb),
    /// Publish a workspace's ports, or list them
    #[command(subcommand, alias = "ports")]
    Port(ports::Verb),
    /// Connect with OpenSSH's client; the image needs no server
    #[command(after_help = "Examples:
  microagent ssh dev
  microagent ssh root@dev -L 8080:localhost:3000 -N")]
    Ssh(ssh::SshArgs),
    /// Print the settings with which ssh, scp, rsync and editors reach NAME.microagent
    #[command(after_help = "Examples:\n  microagent ssh-config > ~/.ssh/microagent.conf")]
    SshConfig(SshConfigRequest),
    /// Rotate a running workspace's secrets
    #[command(subcommand, alias = "secrets")]
    Secret(secrets::Verb),
    /// Open a shell in a running workspace, or send it one line
    Connect(exec::ConnectArgs),
    /// Copy files and folders into or out of a workspace
    #[command(after_help = "Examples:
  microagent cp task.py dev:/root
  microagent cp dev:/root/report.txt .")]
    Cp(CopyRequest),
    /// Apply the host's changes to a workspace's copies of its folders
    Push(PushRequest),
    /// Show what a workspace has changed in the folders that were copied into it
    Diff(changes::DiffArgs),
    /// Apply a workspace's changes to the folders on the host
    Sync(SyncRequest),
    /// Shut a workspace down, keeping its disk
    Halt(lifecycle::NamesArgs),
    /// Shut a workspace down as halt does, and record it as stopped
    Stop(lifecycle::NamesArgs),
    /// End a workspace at once, keeping its disk
    Kill(lifecycle::NamesArgs),
    /// Stop a workspace's vCPUs, keeping its memory
    Pause(lifecycle::NamesArgs),
    /// Resume a paused workspace
    Resume(lifecycle::NamesArgs),
    /// Save a workspace's memory and end its VM, until it is next used
    Suspend(SuspendRequest),
    /// Write a workspace or a snapshot to one file
    Export(ExportRequest),
    /// Make a workspace from an exported file
    Import(Box<ImportRequest>),
    /// Make running copies of a workspace as it is now
    #[command(after_help = "Examples:\n  microagent fork dev try1 try2")]
    Fork(Box<snapshots::ForkArgs>),
    /// Manage a workspace's snapshots
    #[command(subcommand, alias = "snapshots")]
    Snapshot(snapshots::Verb),
    /// Freeze a workspace and cut it off, until it is released
    Quarantine(snapshots::QuarantineArgs),
    /// Remove workspaces and their disks
    #[command(visible_alias = "rm")]
    Delete(lifecycle::DeleteArgs),
    /// Show a workspace's state
    #[command(visible_alias = "inspect")]
    Status(Target),
    /// List workspaces
    #[command(visible_alias = "ls")]
    List(inspect::ListArgs),
    /// List live workspaces
    Ps(inspect::ListArgs),
    /// Wait for a workspace to end, and exit with its command's status
    Wait(WaitRequest),
    /// Show how a workspace's command ended
    Result(Target),
    /// Print a workspace's console and its command's output
    Logs(inspect::LogsArgs),
    /// List what has happened to a workspace
    Events(inspect::FollowArgs),
    /// List what a workspace's egress rules have decided, or change them
    Egress(Box<egress::EgressArgs>),
    /// Show a workspace's use of CPU, memory and disk
    Stats(inspect::FollowArgs),
    /// List a workspace's volumes and outputs, or get an output
    #[command(alias = "artifact")]
    Artifacts(files::ArtifactsArgs),
    /// Copy a workspace that is not running
    Clone(lifecycle::CloneArgs),
    /// Turn a workspace's changes into an image
    Commit(lifecycle::CommitArgs),
    /// Keep a workspace running, by its restart rule and health check
    Supervise(lifecycle::SuperviseArgs),
    /// Fetch an image, as `images pull` does
    Pull { image: String },
    /// Build an image from a Dockerfile
    #[command(after_help = "Examples:
  microagent build -t local/app .
  microagent build -f ci/Dockerfile --target test --build-arg VERSION=3 .")]
    Build(Box<Build>),
    /// Remove images, as `images rm` does
    #[command(hide = true)]
    Rmi {
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// Manage images
    #[command(subcommand, alias = "image")]
    Images(images::Verb),
    /// Make filesystems from images
    #[command(subcommand)]
    Rootfs(images::RootfsVerb),
    /// Free the space that nothing refers to
    Gc,
    /// Manage the guest kernel
    #[command(subcommand)]
    Kernel(kernel::Verb),
    /// Measure this host; alone, it runs boot and footprint
    Perf(Box<perf::PerfArgs>),
    /// Serve agents over MCP or HTTP
    #[command(subcommand)]
    Serve(Box<server::Protocol>),
    /// Answer one JSON request on stdin
    Supervisor,
    /// List the preset sizes
    Profiles,
    /// Print a script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command into a folder
    #[command(hide = true)]
    ManPages { folder: std::path::PathBuf },
    /// Print the version
    Version,
}

/// Returns the exit status.
pub fn dispatch(verb: Verb, globals: &Globals, format: Format) -> Result<u8> {
    let host = || globals.host();
    match verb {
        Verb::Setup(setup) => host::setup(&host()?, &setup, format),
        Verb::Doctor => host::doctor(&host()?, format),
        Verb::Run(args) => run::run(&host()?, *args, format),
        Verb::Create(args) => lifecycle::create(&host()?, *args, format),
        Verb::Start(args) => lifecycle::start(&host()?, args, format),
        Verb::Restart(args) => lifecycle::change_state(&host()?, args, Workspace::restart, format),
        Verb::Exec(args) => exec::exec(&host()?, *args, format),
        Verb::Connect(args) => exec::connect(&host()?, args, format),
        Verb::Jobs(verb) => jobs::run(&host()?, verb, format),
        Verb::Port(verb) => ports::run(&host()?, verb, format),
        Verb::Ssh(args) => ssh::ssh(&host()?, args),
        Verb::SshConfig(request) => ssh::config(&host()?, request, format),
        Verb::Secret(verb) => secrets::run(&host()?, verb, format),
        Verb::Push(request) => changes::push(&host()?, request, format),
        Verb::Suspend(request) => lifecycle::report(&request.run(&host()?)?, format),
        Verb::Export(request) => export::export(&host()?, request, format),
        Verb::Import(request) => export::import(&host()?, *request, format),
        Verb::Cp(args) => files::copy(&host()?, args, format),
        Verb::Diff(args) => changes::diff(&host()?, args, format),
        Verb::Sync(args) => changes::sync(&host()?, args, format),
        Verb::Halt(args) => lifecycle::change_state(&host()?, args, Workspace::halt, format),
        Verb::Stop(args) => lifecycle::change_state(&host()?, args, Workspace::stop, format),
        Verb::Kill(args) => lifecycle::change_state(&host()?, args, Workspace::kill, format),
        Verb::Pause(args) => lifecycle::change_state(&host()?, args, Workspace::pause, format),
        Verb::Resume(args) => lifecycle::change_state(&host()?, args, Workspace::resume, format),
        Verb::Fork(args) => snapshots::fork(&host()?, *args, format),
        Verb::Snapshot(verb) => snapshots::run(&host()?, verb, format),
        Verb::Quarantine(args) => snapshots::quarantine(&host()?, args, format),
        Verb::Delete(args) => lifecycle::delete(&host()?, args, format),
        Verb::Status(target) => inspect::status(&target.open(&host()?)?, format),
        Verb::List(args) => inspect::list(&host()?, args, false, format),
        Verb::Ps(args) => inspect::list(&host()?, args, true, format),
        Verb::Wait(args) => inspect::wait(&host()?, args, format),
        Verb::Result(target) => inspect::result(&target.open(&host()?)?, format),
        Verb::Logs(args) => inspect::logs(&host()?, &args, format),
        Verb::Events(args) => inspect::events(&host()?, &args, format),
        Verb::Egress(args) => egress::run(&host()?, *args, format),
        Verb::Stats(args) => inspect::stats(&host()?, &args, format),
        Verb::Artifacts(args) => files::artifacts(&host()?, args, format),
        Verb::Clone(args) => lifecycle::clone(&host()?, args, format),
        Verb::Commit(args) => lifecycle::commit(&host()?, args, format),
        Verb::Supervise(args) => lifecycle::supervise(&host()?, args, format),
        Verb::Pull { image } => images::run(&host()?, images::Verb::Pull { image }, format),
        Verb::Build(build) => images::list(&host()?.build_image(&build)?, format),
        Verb::Rmi { images } => images::run(&host()?, images::Verb::Rm { images }, format),
        Verb::Images(verb) => images::run(&host()?, verb, format),
        Verb::Rootfs(verb) => images::rootfs(&host()?, verb, format),
        Verb::Gc => images::report(&host()?.collect_garbage()?, format),
        Verb::Kernel(verb) => kernel::run(&host()?, verb, format),
        Verb::Perf(args) => perf::run(&host()?, *args, format),
        Verb::Serve(verb) => host::serve(globals, *verb, format),
        Verb::Supervisor => compat::answer(globals),
        Verb::Profiles => host::profiles(format),
        Verb::Completions { shell } => host::completions(shell),
        Verb::ManPages { folder } => host::man_pages(&folder),
        Verb::Version => host::version(format),
    }
}
