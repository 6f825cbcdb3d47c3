//! The way in to the guest's ports.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use devices::vsock::Ports;
use parking_lot::Mutex;

use crate::error::Cannot;
use crate::process::Guest;
use crate::process::channel::Channel;
use crate::process::messages::ToMachine;
use crate::{Error, ErrorKind, Result};

/// Clients' threads use this directly, so a machine that stops reading cannot hold up a kill.
pub struct Gate {
    machine: Mutex<Channel>,
    is_open: AtomicBool,
}

impl Gate {
    pub fn new(machine: Channel) -> Self {
        Self { machine: Mutex::new(machine), is_open: AtomicBool::new(false) }
    }

    pub fn set_open(&self, open: bool) {
        self.is_open.store(open, Ordering::SeqCst);
    }

    /// Joins `socket` to `port`, or closes it if the guest is not taking commands.
    pub fn pass(&self, port: u32, socket: UnixStream) -> io::Result<()> {
        match self.is_open.load(Ordering::SeqCst) {
            true => self.machine.lock().send(&ToMachine::Connect(port, socket.into())),
            false => Ok(()),
        }
    }

    /// Lets a call from the guest through to `socket`, or with none refuses it.
    pub fn answer(&self, call: Ports, socket: Option<UnixStream>) {
        let _ = self.machine.lock().send(&ToMachine::Answer(call, socket.map(Into::into)));
    }
}

impl Guest for Gate {
    fn open(&self, port: u32) -> Result<UnixStream> {
        let open = || UnixStream::pair().and_then(|(ours, theirs)| self.pass(port, theirs).map(|()| ours));
        open().cannot("connect to the guest")
    }

    fn explain(&self, _: &io::Error) -> Error {
        Error::new(ErrorKind::Transient, "the guest ended before its command did", "Start it again.")
    }
}
