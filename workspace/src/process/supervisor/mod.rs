//! The supervisor process: it owns a workspace's folder and children for one boot.
//!
//! [`assembly`] starts the VM, [`news`] gathers what happens, [`vigil`] makes every decision, and
//! [`books`] records the state. The [`keeper`] pauses and saves the VM for clients.

mod assembly;
mod books;
mod children;
mod clients;
mod gate;
mod keeper;
mod network;
mod news;
mod origin;
mod postmortem;
mod stall;
mod vigil;
pub mod warm;

use std::fs::File;
use std::io;

use base::LockedFolder;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::assembly::Possessions;
use self::vigil::Stop;
use super::channel::Channel;
use super::messages::*;
use crate::state::Folder;
use crate::{Error, ErrorKind, State};

pub use self::postmortem::CONSOLE_HEADING;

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
    let (folder, tenure) = (Folder::at(&launch.folder.0), launch.tenure);
    let owner = File::from(launch.folder.1.0.try_clone()?);
    let slot = launch.slot.take().map(|(path, lock)| LockedFolder::adopt(path.into(), lock.0.into()));
    let image = launch.disks.first().map(|disk| disk.file.0.try_clone()).transpose()?.map(File::from);
    // It must not keep the caller's folder, or the filesystem that holds it, in use.
    std::env::set_current_dir(folder.path().parent().unwrap_or(folder.path()))?;

    let mut held = Possessions::default();
    let Err(stop) = vigil::watch(&caller, &folder, launch, &mut held);
    let Possessions { mut children, keeper, books, network, workload, ending, unproven } = held;
    keeper.iter().for_each(|keeper| keeper.gate.set_ending());
    let may_boot_cold =
        unproven.filter(|_| matches!(stop, Stop::Died(_) | Stop::Failed(_)) && ending.is_none());
    let failure = |error: Error| {
        let verdict = Verdict::at_once(State::Failed, error.to_string());
        let (identity, is_final) = ending.map_or((None, false), |asked| (asked.identity, asked.is_final));
        (Verdict { identity, is_final, ..verdict }, Err(error))
    };
    let (verdict, mut outcome) = match stop {
        Stop::AsAsked(verdict) => (*verdict, Ok(())),
        Stop::Interrupted(verdict) => {
            let message = format!("{} was ended: {}", folder.name(), verdict.detail);
            (*verdict, Err(Error::new(ErrorKind::Conflict, message, "Start or run it again.")))
        }
        Stop::Failed(error) => failure(error),
        Stop::Died(symptom) => postmortem::explain(symptom, children.last_words())
            .map_or((Verdict::at_once(State::Stopped, "the guest switched itself off"), Ok(())), failure),
    };

    children.close_log();
    children.kill();
    network.inspect(|network| network.close());
    if let (Some(entry), Err(error)) = (may_boot_cold, &outcome) {
        // The caller shares our locks, so the folder and its disks pass to the next supervisor as they are.
        children.reap();
        drop(slot.map(LockedFolder::give_away));
        books.inspect(|books| books.lock().hand_over());
        return caller.send(&FromSupervisor::WarmStartFailed(entry.into(), error.clone()));
    }
    if tenure == Tenure::Throwaway {
        // The caller is freed while the host is still reclaiming the guest's memory. The dying
        // machine has the image open, but need not keep it from being removed.
        image.iter().for_each(|image| _ = image.unlock());
        drop((LockedFolder::adopt(folder.path().into(), owner), slot));
    } else {
        children.reap();
        // A snapshot that is under way fails now, and no other may write to the folder.
        keeper.inspect(|keeper| std::mem::forget(keeper.turn.lock()));
        drop((workload.map(|thread| thread.join()), slot, image));
        outcome = outcome.and(books.map_or(Ok(()), |books| books.lock().close(&verdict)));
        drop(owner);
    }
    let _ = caller.send(&FromSupervisor::Ended(outcome));
    children.reap();
    Ok(())
}
