//! PID 1 of a guest. It is static and is the whole initramfs, so it needs nothing from the image.
//!
//! Init greets the host, and prepares all that every guest shares. Only then does it learn which
//! workspace it is, mount that workspace's root, and run commands in it.

mod affinity;
mod agent;
mod cgroup;
mod containers;
mod defaults;
mod descendants;
mod disks;
mod dockerd;
mod exec;
mod freezer;
mod identity;
mod log;
mod mounts;
mod network;
mod ownership;
mod preload;
mod reaper;
mod root;
mod secrets;
mod sftp;
mod shutdown;
mod space;
mod system;
mod text_file;
mod thrashing;
mod trust;
mod user;
mod volumes;
mod workers;

use std::thread;

use anyhow::{Context, Result, ensure};
use protocol::control::{Configuration, Hello, Network, Reply, Request};
use protocol::frame::{self, Frame, Receiver};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::disks::Disks;

/// If this returns, the kernel panics, and the host reports the error from the console's tail.
fn main() -> Result<()> {
    if containers::runc::was_run_as_runc() {
        return containers::runc::run();
    }
    if std::env::args_os().eq(protocol::SFTP_SERVER) {
        return Ok(sftp::serve()?);
    }
    ensure!(std::process::id() == 1, "this program runs only as PID 1 of a microagent guest");
    affinity::keep_to_first_cpu()?;
    mounts::mount_kernel_filesystems()?;
    defaults::apply()?;
    cgroup::prepare()?;
    thrashing::start_monitor();
    thread::spawn(reaper::run);

    workers::serve(listen(protocol::EXEC_PORT)?, exec::run);
    workers::serve(listen(protocol::AGENT_PORT)?, agent::run);

    let control = vsock()?;
    control
        .connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, protocol::CONTROL_PORT))
        .context("cannot reach the host")?;
    frame::send(&control, &Hello { version: protocol::VERSION })?;

    let (mut requests, mut unmounted) = (Receiver::new(&control), None);
    while let Some(Frame::Message(request)) = requests.receive()? {
        let result = match request {
            Request::Prepare(network) => prepare(network).map(|disks| unmounted = Some(disks)),
            Request::MountRoot { image_disk, writable_disk, network, now } => {
                let _ = system::set_clock(now);
                mount_root(&image_disk, &writable_disk, network, unmounted.as_ref())
            }
            Request::Configure(configuration) => {
                log::send_to(configuration.sends_log.then(|| control.try_clone()).transpose()?);
                configure(&configuration, unmounted.take())
            }
            Request::Shutdown { signal, grace } => shutdown::shut_down(signal, grace),
        };
        let docker_failure = result.as_ref().err().and_then(|error| error.downcast_ref().copied());
        let outcome = result.map_err(|error| format!("{error:#}"));
        frame::send(&control, &Reply { outcome, features: protocol::Features::current(), docker_failure })?;
    }
    system::power_off()
}

fn vsock() -> Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None).context("the kernel has no vsock")?;
    system::allow_slow_connect(&socket)?;
    Ok(socket)
}

fn listen(port: u32) -> Result<Socket> {
    let listener = vsock()?;
    listener.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, port))?;
    listener.listen(libc::SOMAXCONN)?;
    Ok(listener)
}

fn prepare(network: Option<Network>) -> Result<Disks> {
    network.as_ref().map_or(Ok(()), network::join).context("cannot set up the network")?;
    cgroup::Cgroup::take()?.release();
    Ok(Disks::find()?)
}

fn mount_root(image: &str, writable: &str, network: Option<Network>, disks: Option<&Disks>) -> Result<()> {
    let disks = disks.context("the guest has not been prepared")?;
    root::enter(disks.path(image)?, disks.path(writable)?, None)?;
    network.iter().for_each(network::use_name_server);
    preload::read_common_files();
    trust::prepare();
    Ok(())
}

/// Without `unmounted` disks, this guest has been restored from a workspace's snapshot.
fn configure(configuration: &Configuration, unmounted: Option<Disks>) -> Result<()> {
    log::step("setting the clock and seeding the random number generator");
    system::set_clock(configuration.now).context("cannot set the clock")?;
    system::reseed(configuration.seed).context("cannot seed the random number generator")?;
    if let Some(disks) = &unmounted {
        if !root::is_entered() {
            let image = disks.path(&configuration.image_disk)?;
            root::enter(image, disks.path(&configuration.writable_disk)?, configuration.grow_to)?;
        }
        volumes::mount_all(configuration, disks)?;
        containers::mount_existing_storage();
    }
    let is_restored = unmounted.is_none();

    let user = user::User::look_up(&configuration.user).ok();
    // The working folder must be there before any copy. If it cannot be made, each command says why.
    // After a snapshot it may be on a filesystem whose server is frozen.
    if let Some(user) = &user
        && !is_restored
    {
        let _ = user.provide_folder(configuration.workdir.as_ref());
    }

    log::step("setting the host name and the name server");
    identity::adopt(&configuration.hostname, &configuration.extras.hosts)?;
    if let Some(network) = &configuration.network
        && !is_restored
    {
        network::use_name_server(network);
    }

    log::step(format_args!("installing authorities and {} delivered secrets", configuration.secrets.len()));
    trust::adopt(&configuration.authorities);
    containers::adopt_authorities(!configuration.authorities.is_empty());
    secrets::deliver(&configuration.secrets, user.as_ref()).context("cannot deliver the secrets")?;

    if is_restored {
        log::step("thawing the commands that were saved");
        if !configuration.runs_workload {
            exec::workload::abandon()?;
        }
        freezer::forget().context("cannot thaw the commands")?;
    } else if let Some(command) = &configuration.dockerd {
        log::step("starting dockerd");
        dockerd::start(command, user.as_ref())?;
    }
    Ok(())
}
