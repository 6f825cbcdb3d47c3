//! What a supervisor hears. Each source has a thread that blocks on it, and decides nothing.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread;

use protocol::control::{self, Configuration};
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGCONT, SIGINT, SIGTERM};

use super::gate::Gate;
use super::network::Network;
use crate::error::Cannot;
use crate::process::channel::Channel;
use crate::process::guest::Init;
use crate::process::messages::{FromMachine, ToSupervisor, Verdict};
use crate::{Error, Result};

pub enum News {
    /// `None` when the channel has closed.
    Caller(Option<ToSupervisor>),
    Machine(Option<FromMachine>),
    /// Someone wants the VM to end.
    End(Verdict),
    ClockJumped,
    Prepared,
    Configured,
    ShutDown,
    InitFailed(Error),
    InitLost(io::Error),
    /// The guest's kernel has said that it is stopping.
    LastWords(vmm::console::LastWords),
}

pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<thread::JoinHandle<T>> {
    thread::Builder::new().spawn(work).cannot("start a thread")
}

pub fn from_caller(channel: Channel, news: SyncSender<News>) -> Result<()> {
    from_channel(channel, move |message| _ = news.send(News::Caller(message)))
}

/// The guest's calls are dealt with here, since answering can block on the machine.
pub fn from_machine(
    channel: Channel,
    gate: Arc<Gate>,
    network: Arc<Network>,
    answers: SyncSender<Result<String>>,
    news: SyncSender<News>,
) -> Result<()> {
    from_channel(channel, move |message| match message {
        Some(FromMachine::Done(answer)) => _ = answers.try_send(answer),
        Some(FromMachine::Call(call)) => {
            let gate = gate.clone();
            network.call(call.host, move |socket| gate.answer(call, socket));
        }
        message => _ = news.send(News::Machine(message)),
    })
}

pub fn from_channel<M: DeserializeOwned>(
    channel: Channel,
    hear: impl Fn(Option<M>) + Send + 'static,
) -> Result<()> {
    spawn(move || {
        while let Ok(message) = channel.receive() {
            hear(Some(message));
        }
        hear(None);
    })
    .map(drop)
}

/// Returns whether init did as it was asked.
fn report(news: &SyncSender<News>, result: io::Result<Result<()>>, success: News) -> bool {
    let succeeded = matches!(result, Ok(Ok(())));
    let _ = news
        .send(result.map_or_else(News::InitLost, |reply| reply.map_or_else(News::InitFailed, |()| success)));
    succeeded
}

fn greet(init: &mut Init, network: Option<control::Network>, news: &SyncSender<News>) -> bool {
    let prepared = init
        .await_greeting()
        .and_then(|greeted| greeted.map_or_else(|error| Ok(Err(error)), |()| init.prepare(network)));
    report(news, prepared, News::Prepared)
}

/// Takes init as far as it can go without a workspace.
pub fn from_blank_init(
    connection: UnixStream,
    network: Option<control::Network>,
    news: SyncSender<News>,
) -> Result<()> {
    spawn(move || greet(&mut Init::new(connection), network, &news)).map(drop)
}

/// Takes init to a mounted root, and then waits for its last reply.
pub fn from_init(
    connection: UnixStream,
    is_restored: bool,
    configuration: Configuration,
    news: SyncSender<News>,
) -> Result<()> {
    spawn(move || {
        let mut init = Init::new(connection);
        let _ = (is_restored || greet(&mut init, configuration.network, &news))
            && report(&news, init.configure(configuration), News::Configured)
            && report(&news, init.await_shutdown(), News::ShutDown);
    })
    .map(drop)
}

/// A host that is shutting down sends SIGTERM, and the workspace's disk should be left whole. SIGCONT
/// means that time has passed unseen.
pub fn from_signals(news: SyncSender<News>) -> Result<()> {
    let mut signals =
        signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGCONT]).cannot("catch signals")?;
    let halt = Verdict::halt("its supervisor was told to end");
    let meaning = move |signal| if signal == SIGCONT { News::ClockJumped } else { News::End(halt.clone()) };
    spawn(move || signals.forever().for_each(|signal| _ = news.send(meaning(signal)))).map(drop)
}

pub fn from_clock(news: SyncSender<News>) -> Result<()> {
    spawn(move || base::os::host::watch_clock(|| _ = news.send(News::ClockJumped))).map(drop)
}
