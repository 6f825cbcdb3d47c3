//! The interface between a device model and the rest of the machine.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use serde_json::Value;

use super::{Queue, Watcher};
use crate::{Reader, Saved, Tracer, Writer, json};

/// A virtio device model. `serve`, `ready` and `reset` run on a thread of its own, so they may block.
pub trait Device: Send {
    /// What the driver sees of the device. It must give the same answer each time.
    fn describe(&self) -> Description;

    /// Does all the work that can be done now. Called when the driver adds requests to any queue,
    /// after [`ready`](Self::ready), and sometimes spuriously.
    fn serve(&mut self, context: &mut Context<'_>) -> Result<(), Fault>;

    /// A descriptor given to [`Context::watch`] became ready. This is not repeated until a read or
    /// write of it has failed with `WouldBlock`, so the device must remember it.
    fn ready(&mut self, _token: Token, _readiness: Readiness) {}

    /// Completes every request that the device has kept past the end of `serve`, waiting for them if need be. It is
    /// called on another thread, before a pause, a reset or the end of a queue.
    fn finish_requests(&mut self, _context: &mut Context<'_>) -> Result<(), Fault> {
        Ok(())
    }

    /// The driver has reset the device, and has forgotten every request and connection.
    fn reset(&mut self, _context: &mut Context<'_>) {}

    /// Returns the state that a snapshot must keep, besides the queues and registers. It is never called while
    /// the device is handling an event.
    fn save(&self) -> Saved {
        Saved::Null
    }

    /// Restores what [`save`](Self::save) returned into a new device, before it handles its first event.
    fn restore(&mut self, _saved: Saved) -> io::Result<()> {
        Ok(())
    }
}

/// What a driver sees of a device.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Description {
    /// A name for traces and errors.
    pub name: String,
    /// The virtio device ID.
    pub id: u32,
    /// The number of queues.
    pub queues: usize,
    /// The feature bits offered.
    pub features: u64,
    /// The read-only configuration space.
    pub config: Vec<u8>,
}

impl Description {
    /// A device with no queues, features or configuration space.
    pub fn new(name: impl Into<String>, id: u32) -> Self {
        Self { name: name.into(), id, queues: 0, features: 0, config: Vec::new() }
    }

    /// Sets the number of queues.
    pub fn queues(self, queues: usize) -> Self {
        Self { queues, ..self }
    }

    /// Offers the feature with this bit number.
    pub fn feature(self, bit: u32) -> Self {
        Self { features: self.features | 1 << bit, ..self }
    }

    /// Sets the configuration space.
    pub fn config(self, config: impl Into<Vec<u8>>) -> Self {
        Self { config: config.into(), ..self }
    }

    /// Fills `data` from the configuration space. Bytes past its end read as zero.
    #[doc(hidden)]
    pub fn read_config(&self, offset: u64, data: &mut [u8]) {
        let mut config = self.config.iter().skip(usize::try_from(offset).unwrap_or(usize::MAX));
        data.fill_with(|| config.next().copied().unwrap_or(0));
    }
}

/// Why a device had to stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The driver broke the specification. The device serves nothing more until it is reset.
    #[error("the driver sent {0}")]
    Driver(&'static str),
    /// An operation on the host failed. The machine stops.
    #[error(transparent)]
    Host(#[from] io::Error),
}

/// A descriptor chain that has passed validation.
#[derive(Debug)]
pub struct Request {
    /// What the driver sent.
    pub input: Reader,
    /// The buffers for the reply. The driver is told how many bytes of them were consumed.
    pub reply: Writer,
    pub(super) queue: usize,
    pub(super) head: u16,
    pub(super) input_len: usize,
    pub(super) reply_len: usize,
}

/// The ID that a device gives to a file descriptor that it watches. `Token::MAX` is reserved.
pub type Token = u32;

/// What a watched descriptor has become ready for.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Readiness {
    /// A read will not block.
    pub readable: bool,
    /// A write will not block.
    pub writable: bool,
    /// The peer will neither read nor write again.
    pub hung_up: bool,
}

impl Readiness {
    /// A descriptor that has hung up never blocks, whatever else was reported.
    pub(crate) fn new(readable: bool, writable: bool, hung_up: bool) -> Self {
        Self { readable: readable || hung_up, writable: writable || hung_up, hung_up }
    }
}

/// A device's view of its queues and of the event loop.
pub struct Context<'a> {
    pub(super) queues: &'a mut [Option<Queue>],
    pub(super) features: u64,
    pub(super) watcher: &'a mut dyn Watcher,
    pub(super) tracer: &'a Tracer,
}

impl Context<'_> {
    /// Takes the next request from `queue`. After `None`, [`Device::serve`] is called again when
    /// there may be more.
    ///
    /// Pass each request to [`complete`](Self::complete) or [`put_back`](Self::put_back) before
    /// `serve` returns, unless the device implements [`Device::finish_requests`].
    pub fn take(&mut self, queue: usize) -> Result<Option<Request>, Fault> {
        self.queue(queue).map_or(Ok(None), |ring| ring.pop(queue))
    }

    /// Returns `request` to the driver.
    pub fn complete(&mut self, request: Request) -> Result<(), Fault> {
        self.complete_together([request])
    }

    /// Returns requests of one queue, so that the driver never sees some without the rest.
    pub fn complete_together(&mut self, requests: impl IntoIterator<Item = Request>) -> Result<(), Fault> {
        let mut last = None;
        for Request { queue, head, input_len, reply_len, reply, .. } in requests {
            let written = reply_len.saturating_sub(reply.remaining());
            self.trace(
                "request",
                || json!({ "queue": queue, "head": head, "input": input_len, "reply": written }),
            );
            if let Some(ring) = self.queue(queue) {
                ring.push_used(head, written)?;
            }
            last = Some(queue);
        }
        last.and_then(|queue| self.queue(queue)).map_or(Ok(()), Queue::publish)
    }

    /// Undoes the last [`take`](Self::take) from the request's queue.
    pub fn put_back(&mut self, request: Request) {
        if let Some(ring) = self.queue(request.queue) {
            ring.unpop();
        }
    }

    /// Whether the driver accepted the feature with this bit number.
    pub fn negotiated(&self, bit: u32) -> bool {
        self.features & 1 << bit != 0
    }

    /// Reports the readiness of a non-blocking descriptor to [`Device::ready`] from now on.
    pub fn watch(&mut self, fd: impl AsFd, token: Token) -> io::Result<()> {
        self.watcher.watch(fd.as_fd(), token)
    }

    /// Stops watching a descriptor. Call it before closing one.
    pub fn unwatch(&mut self, fd: BorrowedFd<'_>) {
        self.watcher.unwatch(fd);
    }

    /// Adds a line to the trace, if there is one. Otherwise `details` is not called.
    #[inline]
    pub fn trace(&self, event: &str, details: impl FnOnce() -> Value) {
        self.tracer.record(event, details);
    }

    fn queue(&mut self, index: usize) -> Option<&mut Queue> {
        self.queues.get_mut(index)?.as_mut()
    }
}
