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

pub fn from_channel<M: DeserializeOwned + 'static>(
    channel: Channel,
    news: SyncSender<News>,
    wrap: fn(Option<M>) -> News,
) -> Result<()> {
    spawn(move || {
        while let Ok(message) = channel.receive() {
            let _ = news.send(wrap(Some(message)));
        }
        let _ = news.send(wrap(None));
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

pub fn from_clients(listener: UnixListener, gate: Arc<Gate>, news: SyncSender<News>) -> Result<()> {
    let accept = move || {
        for client in listener.incoming() {
            let (gate, news) = (gate.clone(), news.clone());
            match client {
                Ok(client) => _ = spawn(move || serve_client(&Channel::new(client), &gate, &news)),
                // There are no descriptors to spare until a client leaves.
                Err(_) => thread::sleep(Duration::from_millis(50)),
            }
        }
    };
    spawn(accept).map(drop)
}

fn serve_client(client: &Channel, gate: &Gate, news: &SyncSender<News>) -> io::Result<()> {
    match client.receive()? {
        Request::Open { port, protocol: protocol::VERSION } => {
            return gate.pass(port, client.socket().try_clone()?);
        }
        Request::Open { .. } => return Ok(()),
        Request::End(verdict) => _ = news.send(News::End(*verdict)),
        Request::Watch => {}
    }
    // The client learns of our end when this closes, so it stays open unless the client leaves first.
    client.receive()
}
