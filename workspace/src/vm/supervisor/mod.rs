//! The supervisor process: it owns a workspace's folder and children for one boot.
//!
//! [`assembly`] starts the VM, and [`events`] gathers what happens. The [`event_loop`] gives that to the
//! [`state_machine`], which makes every decision, and the [`recorder`] stores the state. [`vm_control`] pauses and
//! saves the VM for the clients of the [`control_socket`], and can [`suspend`] it when it is [`idle`].

mod assembly;
mod children;
mod control_socket;
mod diagnosis;
mod event_loop;
mod events;
mod idle;
mod machine_client;
mod network;
mod origin;
mod ports;
mod recorder;
mod stall;
mod state_machine;
mod suspend;
mod vm_control;
pub mod warm;

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use base::ScratchFolder;
use base::debug_log::{self, Destination, Queue};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use self::assembly::BootResources;
use self::state_machine::{Outcome, StateMachine};
use self::vm_control::VmControl;
use super::channel::Channel;
use super::messages::*;
use crate::state::{State, WorkspaceDir};
use crate::{Error, ErrorKind};

pub use self::diagnosis::CONSOLE_HEADING;
pub use self::suspend::cannot_suspend_emulated;

/// On a host with no processor to spare, freeing a guest's memory would hold up a caller that is about to exit.
const CALLER_EXIT_TIME: Duration = Duration::from_millis(5);

pub fn serve(caller: Channel) -> io::Result<()> {
    // In a session of its own, the supervisor does not get the terminal's Ctrl-C and hang-up.
    let _ = rustix::process::setsid();
    // Each command and each connection takes descriptors, here and in the machine.
    let files = getrlimit(Resource::Nofile);
    let current = files.maximum.map(|maximum| maximum.min(1 << 16));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, ..files });

    if caller.receive::<(u32, u32)>()? != VERSION {
        return Err(io::Error::other(format!(
            "it is version {}, and does not match its caller",
            crate::VERSION
        )));
    }
    // With many secrets or certificates, this is longer than any other message may be.
    let mut launch: Launch = caller.receive_up_to(usize::MAX)?;
    if let Some(log) = &launch.log {
        debug_log::start(Destination::Queue(Queue::new(log.0.try_clone()?.into())?, "supervisor"));
    }

    let folder = WorkspaceDir::at(&launch.folder.0);
    let lifetime = launch.lifetime;
    let owner = launch.folder.1.to_file()?;
    let slot = launch.slot.take().map(|(path, lock)| ScratchFolder::adopt(path.into(), lock.0.into()));
    let image = match launch.disks.first() {
        Some(disk) => Some(disk.file.to_file()?),
        None => None,
    };
    // The supervisor must not keep the caller's working directory, or its filesystem, in use.
    std::env::set_current_dir(folder.path().parent().unwrap_or(folder.path()))?;

    let mut boot_resources = BootResources::default();
    let mut state = StateMachine::new(&launch, Instant::now());
    let Err(stop) = event_loop::run(&caller, &folder, launch, &mut boot_resources, &mut state);
    let pending_stop = state.stop_request().cloned();
    let BootResources { mut children, control, recorder, network, workload, warm_snapshot, trash } =
        boot_resources;
    if let Some(control) = &control {
        control.machine_client.set_ending();
    }

    let has_failed = matches!(stop, Outcome::Died(_) | Outcome::Failed(_));
    let failed_warm_snapshot = warm_snapshot.filter(|_| has_failed && pending_stop.is_none());
    let failure = |error: Error| {
        let stop_request = StopRequest::at_once(State::Failed, error.to_string());
        let (identity, is_final) =
            pending_stop.map_or((None, false), |asked| (asked.identity, asked.is_final));
        (StopRequest { identity, is_final, ..stop_request }, Err(error))
    };

    let (stop_request, mut outcome) = match stop {
        Outcome::AsAsked(stop_request) => (*stop_request, Ok(())),
        Outcome::Interrupted(stop_request) => {
            let message = format!("{} was ended: {}", folder.name(), stop_request.detail);
            (*stop_request, Err(Error::new(ErrorKind::Conflict, message, "Start or run it again.")))
        }
        Outcome::Failed(error) => failure(error),
        Outcome::Died(symptom) => match diagnosis::explain(symptom, children.kill_and_report()) {
            Some(error) => failure(error),
            None => (StopRequest::at_once(State::Stopped, "the guest switched itself off"), Ok(())),
        },
    };

    log::debug!("the VM ends as {}", stop_request.state);
    children.close_log();
    let is_suspended = recorder.as_ref().is_some_and(|recorder| recorder.lock().state() == State::Suspended);
    // A detached VM has no caller to say how it should have ended.
    let may_discard = if lifetime == Lifetime::Detached { !is_suspended } else { outcome.is_ok() };
    let unwanted_folder = match lifetime {
        Lifetime::Throwaway => Some(folder.path().to_owned()),
        _ => trash.filter(|trash| may_discard && move_to_trash(&folder, control.as_deref(), trash)),
    };
    let is_removed = unwanted_folder.is_some();
    if is_removed && outcome.is_ok() {
        children.signaller.signal(0.., Signal::STOP);
    } else {
        children.kill();
    }
    if let Some(network) = network {
        network.close();
    }

    if let (Some(entry), Err(error)) = (failed_warm_snapshot, &outcome) {
        // The caller shares our locks, so the folder and its disks pass to the next supervisor as they are.
        children.reap();
        drop(slot.map(ScratchFolder::into_lock_file));
        if let Some(recorder) = recorder {
            recorder.lock().hand_over();
        }
        debug_log::stop();
        return caller.send(&FromSupervisor::WarmStartFailed(entry.into(), error.clone()));
    }

    if let Some(path) = unwanted_folder {
        // The caller gets its reply before the host reclaims the guest's memory. The machine has the image open, but
        // need not keep it from being removed.
        if let Some(image) = &image {
            let _ = image.unlock();
        }
        ScratchFolder::adopt(path, owner).remove();
        drop(slot);
    } else {
        children.reap();
        // A snapshot that is under way fails now, and no other may write to the folder.
        if let Some(control) = control {
            std::mem::forget(control.operation.lock());
        }
        if let Some(thread) = workload {
            let _ = thread.join();
        }
        drop(slot);
        drop(image);

        if let Some(recorder) = recorder {
            let closed = recorder.lock().close(&stop_request);
            outcome = outcome.and(closed);
        }
        drop(owner);
    }

    // The log may be the caller's stderr, whose reader must see its end when the caller exits.
    debug_log::stop();
    let _ = caller.send(&match outcome {
        Ok(()) if is_removed => FromSupervisor::Removed,
        outcome => FromSupervisor::Ended(outcome),
    });
    if is_removed {
        std::thread::sleep(CALLER_EXIT_TIME);
        children.kill();
    }
    children.reap();
    Ok(())
}

/// Returns whether the folder was moved. If not, the workspace's end is recorded as usual.
fn move_to_trash(folder: &WorkspaceDir, control: Option<&VmControl>, trash: &Path) -> bool {
    // A pause or a snapshot writes by the workspace's name, which another may take once it is free.
    let Some(operation) = control.and_then(|control| control.operation.try_lock()) else { return false };
    let is_moved = !folder.quarantine().is_set() && fs::rename(folder.path(), trash).is_ok();
    if is_moved {
        std::mem::forget(operation);
    }
    is_moved
}
