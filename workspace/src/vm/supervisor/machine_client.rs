//! The supervisor's client for the machine process: sends it commands, and connects to the guest's vsock ports.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;

use devices::vsock::Ports;
use parking_lot::Mutex;
use protocol::Features;

use crate::error::Cannot;
use crate::guest::Guest;
use crate::vm::channel::Channel;
use crate::vm::messages::{MachineCommand, ToMachine};
use crate::{Error, ErrorKind, Result};

/// Clients' threads use this directly, so a machine that stops reading cannot hold up a kill.
pub struct MachineClient {
    machine: Mutex<Channel>,
    replies: Mutex<Receiver<Result<String>>>,
    /// The features of the guest's init, once it is ready.
    pub features: Mutex<Features>,
    is_open: AtomicBool,
    is_paused: AtomicBool,
    is_ending: AtomicBool,
}

impl MachineClient {
    pub fn new(machine: Channel, replies: Receiver<Result<String>>) -> Self {
        Self {
            machine: Mutex::new(machine),
            replies: Mutex::new(replies),
            features: Mutex::default(),
            is_open: false.into(),
            is_paused: false.into(),
            is_ending: false.into(),
        }
    }

    pub fn set_open(&self, open: bool) {
        self.is_open.store(open, Ordering::SeqCst);
    }

    /// Notes that the machine has died, or is about to be killed.
    pub fn set_ending(&self) {
        self.is_ending.store(true, Ordering::SeqCst);
    }

    pub fn is_ending(&self) -> bool {
        self.is_ending.load(Ordering::SeqCst)
    }

    /// While the guest is paused, only the supervisor itself can connect to it.
    pub fn set_paused(&self, paused: bool) {
        self.is_paused.store(paused, Ordering::SeqCst);
    }

    /// Connects a client's `socket` to `port`, or closes it if the guest is not taking commands.
    pub fn connect_client(&self, port: u32, socket: UnixStream) -> io::Result<()> {
        if self.is_paused.load(Ordering::SeqCst) { Ok(()) } else { self.connect(port, socket) }
    }

    fn connect(&self, port: u32, socket: UnixStream) -> io::Result<()> {
        if !self.is_open.load(Ordering::SeqCst) {
            return Ok(());
        }
        self.machine.lock().send(&ToMachine::Connect(port, socket.into()))
    }

    /// Sends `command`, and returns when the machine has executed it or has died.
    pub fn execute(&self, command: MachineCommand) -> Result<String> {
        let replies = self.replies.lock();
        // Discard a reply that nothing asked for.
        let _ = replies.try_recv();

        let sent = command.send_to(&self.machine.lock());
        let reply = match sent {
            Err(error)
                if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) =>
            {
                None
            }
            sent => {
                sent.cannot("reach the machine")?;
                replies.recv().ok()
            }
        };
        let Some(reply) = reply else {
            self.set_ending();
            return Err(self.explain(&io::ErrorKind::BrokenPipe.into()));
        };
        reply.map_err(Error::sanitized)
    }

    /// Connects the guest's vsock `call` to `socket`, or refuses it if there is no socket.
    pub fn answer(&self, call: Ports, socket: Option<UnixStream>) {
        let _ = self.machine.lock().send(&ToMachine::Answer(call, socket.map(Into::into)));
    }
}

impl Guest for MachineClient {
    fn open(&self, port: u32) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair().cannot("connect to the guest")?;
        self.connect(port, theirs).cannot("connect to the guest")?;
        Ok(ours)
    }

    fn explain(&self, _: &io::Error) -> Error {
        Error::new(ErrorKind::Transient, "the guest ended while it was in use", "Start it again.")
    }

    fn features(&self) -> Result<Features> {
        Ok(*self.features.lock())
    }
}
