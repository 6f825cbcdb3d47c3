//! The way in to the machine, and to the guest's ports.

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
    answers: Mutex<Receiver<Result<String>>>,
    /// Those of the guest's init, once it is ready.
    pub features: Mutex<Features>,
    is_open: AtomicBool,
    is_paused: AtomicBool,
    is_ending: AtomicBool,
}

impl MachineClient {
    pub fn new(machine: Channel, answers: Receiver<Result<String>>) -> Self {
        Self {
            machine: Mutex::new(machine),
            answers: Mutex::new(answers),
            features: Mutex::default(),
            is_open: false.into(),
            is_paused: false.into(),
            is_ending: false.into(),
        }
    }

    pub fn set_open(&self, open: bool) {
        self.is_open.store(open, Ordering::SeqCst);
    }

    /// The machine has died, or is about to be killed.
    pub fn set_ending(&self) {
        self.is_ending.store(true, Ordering::SeqCst);
    }

    pub fn is_ending(&self) -> bool {
        self.is_ending.load(Ordering::SeqCst)
    }

    /// While it is paused, only the supervisor itself can connect.
    pub fn set_paused(&self, paused: bool) {
        self.is_paused.store(paused, Ordering::SeqCst);
    }

    /// Joins `socket` to `port`, or closes it if the guest is not taking commands.
    pub fn pass(&self, port: u32, socket: UnixStream) -> io::Result<()> {
        if self.is_paused.load(Ordering::SeqCst) { Ok(()) } else { self.join(port, socket) }
    }

    fn join(&self, port: u32, socket: UnixStream) -> io::Result<()> {
        match self.is_open.load(Ordering::SeqCst) {
            true => self.machine.lock().send(&ToMachine::Connect(port, socket.into())),
            false => Ok(()),
        }
    }

    /// Returns when the machine has carried it out, or has died.
    pub fn order(&self, order: MachineCommand) -> Result<String> {
        let answers = self.answers.lock();
        answers.try_iter().take(1).for_each(drop);
        let given = order.give(&self.machine.lock());
        let answer = match given {
            Err(error)
                if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) =>
            {
                None
            }
            given => given.cannot("reach the machine").map(|()| answers.recv().ok())?,
        };
        let Some(answer) = answer else {
            self.set_ending();
            return Err(self.explain(&io::ErrorKind::BrokenPipe.into()));
        };
        answer.map_err(Error::distrusted)
    }

    /// Lets a call from the guest through to `socket`, or with none refuses it.
    pub fn answer(&self, call: Ports, socket: Option<UnixStream>) {
        let _ = self.machine.lock().send(&ToMachine::Answer(call, socket.map(Into::into)));
    }
}

impl Guest for MachineClient {
    fn open(&self, port: u32) -> Result<UnixStream> {
        let open = || UnixStream::pair().and_then(|(ours, theirs)| self.join(port, theirs).map(|()| ours));
        open().cannot("connect to the guest")
    }

    fn explain(&self, _: &io::Error) -> Error {
        Error::new(ErrorKind::Transient, "the guest ended while it was in use", "Start it again.")
    }

    fn features(&self) -> Result<Features> {
        Ok(*self.features.lock())
    }
}
