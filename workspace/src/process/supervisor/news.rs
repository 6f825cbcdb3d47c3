//! What a supervisor hears. Each source has a thread that blocks on it, and decides nothing.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread;
use std::time::Duration;

use protocol::control::Configuration;
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::gate::Gate;
use super::network::Network;
use crate::error::Cannot;
use crate::process::channel::Channel;
use crate::process::guest::Init;
use crate::process::messages::{FromMachine, Request, ToSupervisor, Verdict};
use crate::{Error, Result};

pub enum News {
    /// `None` when the channel has closed.
    Caller(Option<ToSupervisor>),
    Machine(Option<FromMachine>),
    /// Someone wants the VM to end.
    End(Verdict),
    Greeted,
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
    news: SyncSender<News>,
) -> Result<()> {
    from_channel(channel, move |message| match message {
        Some(FromMachine::Call(call)) => {
            let gate = gate.clone();
            network.call(call.host, move |socket| gate.answer(call, socket));
        }
        message => _ = news.send(News::Machine(message)),
    })
}

fn from_channel<M: DeserializeOwned>(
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

/// Takes init from its greeting to a mounted root, and then waits for its last reply.
pub fn from_init(connection: UnixStream, configuration: Configuration, news: SyncSender<News>) -> Result<()> {
    spawn(move || {
        let mut init = Init::new(connection);
        let report = |result: io::Result<Result<()>>, success| {
            let succeeded = matches!(result, Ok(Ok(())));
            let _ = news.send(
                result.map_or_else(News::InitLost, |reply| reply.map_or_else(News::InitFailed, |()| success)),
            );
            succeeded
        };
        let _ = report(init.await_greeting(), News::Greeted)
            && report(init.configure(configuration), News::Configured)
            && report(init.await_shutdown(), News::ShutDown);
    })
    .map(drop)
}

/// A host that is shutting down sends SIGTERM, and the workspace's disk should be left whole.
pub fn from_signals(news: SyncSender<News>) -> Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM]).cannot("catch signals")?;
    let halt = Verdict::halt("its supervisor was told to end");
    spawn(move || signals.forever().for_each(|_| _ = news.send(News::End(halt.clone())))).map(drop)
}

pub fn from_clients(
    listener: UnixListener,
    gate: Arc<Gate>,
    network: Arc<Network>,
    news: SyncSender<News>,
) -> Result<()> {
    let accept = move || {
        for client in listener.incoming() {
            let (gate, network, news) = (gate.clone(), network.clone(), news.clone());
            match client {
                Ok(client) => _ = spawn(move || serve_client(&Channel::new(client), &gate, &network, &news)),
                // There are no descriptors to spare until a client leaves.
                Err(_) => thread::sleep(Duration::from_millis(50)),
            }
        }
    };
    spawn(accept).map(drop)
}

fn serve_client(client: &Channel, gate: &Gate, network: &Network, news: &SyncSender<News>) -> io::Result<()> {
    match client.receive()? {
        Request::Open { port, protocol: protocol::VERSION } => {
            return gate.pass(port, client.socket().try_clone()?);
        }
        Request::Open { .. } => return Ok(()),
        Request::End(verdict) => _ = news.send(News::End(*verdict)),
        Request::ReloadRules => return client.send(&network.reload_rules()),
        Request::Watch => {}
    }
    // The client learns of our end when this closes, so it stays open unless the client leaves first.
    client.receive()
}
