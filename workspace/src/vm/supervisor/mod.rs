//! The supervisor process: it owns a workspace's folder and children for one boot.
//!
//! [`assembly`] starts the VM, and [`events`] gathers what happens. The [`event_loop`] gives that to the
//! [`state_machine`], which makes every decision, and the [`recorder`] stores the state. [`vm_control`] pauses and
//! saves the VM for the clients of the [`control_socket`].

mod assembly;
mod children;
mod control_socket;
mod diagnosis;
mod event_loop;
mod events;
mod machine_client;
mod network;
mod origin;
mod recorder;
mod stall;
mod state_machine;
mod vm_control;
pub mod warm;

use std::fs::File;
use std::io;
use std::time::Instant;

use base::LockedFolder;
use base::debug_log::{self, Destination};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::assembly::BootResources;
use self::state_machine::{Outcome, StateMachine};
use super::channel::Channel;
use super::messages::*;
use crate::state::{State, WorkspaceDir};
use crate::{Error, ErrorKind};

pub use self::diagnosis::CONSOLE_HEADING;

pub fn serve(caller: Channel) -> io::Result<()> {
    // In a session of its own it is spared the terminal's Ctrl-C and hang-up.
    let _ = rustix::process::setsid();
    // Each command and each connection takes descriptors, here and in the machine.
    let files = getrlimit(Resource::Nofile);
    let _ =
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum.map(|most| most.min(1 << 16)), ..files });
    if caller.receive::<(u32, u32)>()? != VERSION {
        return Err(io::Error::other(format!(
            "it is version {}, and does not match its caller",
            crate::VERSION
        )));
    }
    // With many secrets or certificates, this is longer than any other message may be.
    let mut launch: Launch = caller.receive_up_to(usize::MAX)?;
    if let Some(log) = launch.log.take() {
        debug_log::start(Destination::File(log.0.into(), "supervisor"));
    }
    let (folder, lifetime) = (WorkspaceDir::at(&launch.folder.0), launch.lifetime);
    let owner = File::from(launch.folder.1.0.try_clone()?);
    let slot = launch.slot.take().map(|(path, lock)| LockedFolder::adopt(path.into(), lock.0.into()));
    let image = launch.disks.first().map(|disk| disk.file.0.try_clone()).transpose()?.map(File::from);
    // It must not keep the caller's folder, or the filesystem that holds it, in use.
    std::env::set_current_dir(folder.path().parent().unwrap_or(folder.path()))?;

    let mut held = BootResources::default();
    let mut state = StateMachine::new(&launch, Instant::now());
    let Err(stop) = event_loop::run(&caller, &folder, launch, &mut held, &mut state);
    let ending = state.stop_request().cloned();
    let BootResources { mut children, control, recorder, network, workload, warm_snapshot } = held;
    control.iter().for_each(|control| control.machine_client.set_ending());
    let may_boot_cold =
        warm_snapshot.filter(|_| matches!(stop, Outcome::Died(_) | Outcome::Failed(_)) && ending.is_none());
    let failure = |error: Error| {
        let stop_request = StopRequest::at_once(State::Failed, error.to_string());
        let (identity, is_final) = ending.map_or((None, false), |asked| (asked.identity, asked.is_final));
        (StopRequest { identity, is_final, ..stop_request }, Err(error))
    };
    let (stop_request, mut outcome) = match stop {
        Outcome::AsAsked(stop_request) => (*stop_request, Ok(())),
        Outcome::Interrupted(stop_request) => {
            let message = format!("{} was ended: {}", folder.name(), stop_request.detail);
            (*stop_request, Err(Error::new(ErrorKind::Conflict, message, "Start or run it again.")))
        }
        Outcome::Failed(error) => failure(error),
        Outcome::Died(symptom) => diagnosis::explain(symptom, children.last_words())
            .map_or((StopRequest::at_once(State::Stopped, "the guest switched itself off"), Ok(())), failure),
    };

    log::debug!("the VM ends as {}", stop_request.state);
    children.close_log();
    children.kill();
    network.inspect(|network| network.close());
    if let (Some(entry), Err(error)) = (may_boot_cold, &outcome) {
        // The caller shares our locks, so the folder and its disks pass to the next supervisor as they are.
        children.reap();
        drop(slot.map(LockedFolder::give_away));
        recorder.inspect(|recorder| recorder.lock().hand_over());
        return caller.send(&FromSupervisor::WarmStartFailed(entry.into(), error.clone()));
    }
    if lifetime == Lifetime::Throwaway {
        // The caller is freed while the host is still reclaiming the guest's memory. The dying
        // machine has the image open, but need not keep it from being removed.
        image.iter().for_each(|image| _ = image.unlock());
        drop((LockedFolder::adopt(folder.path().into(), owner), slot));
    } else {
        children.reap();
        // A snapshot that is under way fails now, and no other may write to the folder.
        control.inspect(|control| std::mem::forget(control.turn.lock()));
        drop((workload.map(|thread| thread.join()), slot, image));
        outcome = outcome.and(recorder.map_or(Ok(()), |recorder| recorder.lock().close(&stop_request)));
        drop(owner);
    }
    // The caller's pipe must close when the caller does.
    debug_log::stop();
    let _ = caller.send(&FromSupervisor::Ended(outcome));
    children.reap();
    Ok(())
}
