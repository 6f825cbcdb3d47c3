//! Runs one device against its queues, whatever the transport.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use base::os::events::Doorbell;
use parking_lot::Mutex;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::Queue;
use crate::{Context, Description, Device, Fault, Readiness, Saved, Token, Tracer, json};

const DOORBELL: Token = Token::MAX;

/// The event loop, as an engine sees it.
pub trait Watcher {
    /// Calls [`Engine::turn`] with `token` each time `fd` becomes ready (edge-triggered).
    fn watch(&mut self, fd: BorrowedFd<'_>, token: Token) -> io::Result<()>;
    /// Stops watching `fd`.
    fn unwatch(&mut self, fd: BorrowedFd<'_>);
}

/// Stands in for the event loop on other threads.
struct NoWatcher;

impl Watcher for NoWatcher {
    fn watch(&mut self, _: BorrowedFd<'_>, _: Token) -> io::Result<()> {
        Err(io::Error::other("a device cannot watch a descriptor while it finishes its requests"))
    }

    fn unwatch(&mut self, _: BorrowedFd<'_>) {}
}

/// How a transport notifies the driver.
pub trait Signals: Send + Sync {
    /// `queue` has completed requests.
    fn used(&self, queue: usize);
    /// The device has stopped until it is reset.
    fn broken(&self);
}

/// A device with its queues. A transport starts and stops the queues from any thread; one event
/// loop calls [`attach`](Self::attach) and then [`turn`](Self::turn).
pub struct Engine {
    description: Description,
    doorbell: Doorbell,
    tracer: Tracer,
    state: Mutex<State>,
}

struct State {
    device: Box<dyn Device>,
    queues: Vec<Option<Queue>>,
    features: u64,
    /// Present from the first queue's start until a reset or a driver's fault.
    signals: Option<Arc<dyn Signals>>,
    /// A reset has not been passed to the device yet. Only the event loop can do that, since a device
    /// unwatches its descriptors when it resets.
    reset_pending: bool,
    is_paused: bool,
    /// A failure on another thread, which the event loop has yet to report.
    host_error: Option<io::Error>,
    /// The transport's kick eventfds that the event loop does not watch yet.
    new_kicks: Vec<OwnedFd>,
    /// The transport's kick eventfds that the event loop watches.
    kicks: Vec<OwnedFd>,
}

impl Engine {
    /// Wraps `device`, adding the ring features that the engine implements for it.
    pub fn new(device: Box<dyn Device>, tracer: &Tracer) -> io::Result<Self> {
        let ring_features = [VIRTIO_F_VERSION_1, VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC];
        let description = ring_features.into_iter().fold(device.describe(), Description::feature);
        let state = State {
            device,
            queues: (0..description.queues).map(|_| None).collect(),
            features: 0,
            signals: None,
            reset_pending: false,
            is_paused: false,
            host_error: None,
            new_kicks: Vec::new(),
            kicks: Vec::new(),
        };
        let tracer = tracer.for_device(&description.name);
        Ok(Self { description, doorbell: Doorbell::new()?, tracer, state: Mutex::new(state) })
    }

    /// What the driver sees of the device.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// The tracer that names this device.
    pub(super) fn tracer(&self) -> &Tracer {
        &self.tracer
    }

    /// Rings the doorbell, so that the event loop calls [`turn`](Self::turn).
    pub fn ring(&self) {
        self.doorbell.ring();
    }

    /// A descriptor that does what [`ring`](Self::ring) does when written, for a hypervisor's use.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    /// Activates `queue`. Until the next reset, a write to the eventfd `kick` wakes the event loop.
    pub fn start(
        &self,
        index: usize,
        queue: Queue,
        features: u64,
        signals: Arc<dyn Signals>,
        kick: Option<OwnedFd>,
    ) {
        let state = &mut *self.state.lock();
        if let Some(slot) = state.queues.get_mut(index) {
            self.tracer.record("queue_start", || json!({ "queue": index, "features": features }));
            *slot = Some(queue);
            state.features = features;
            state.signals = Some(signals);
            state.new_kicks.extend(kick);
            self.ring();
        }
    }

    /// Deactivates a queue. Its memory is not touched once this returns.
    pub fn stop(&self, index: usize) -> Option<Queue> {
        let state = &mut *self.state.lock();
        self.finish(state);
        state.queues.get_mut(index)?.take()
    }

    /// Stops every queue and resets the device.
    pub fn reset(&self) {
        let state = &mut *self.state.lock();
        self.finish(state);
        state.queues.fill_with(|| None);
        state.signals = None;
        state.new_kicks.clear();
        state.reset_pending = true;
    }

    /// Once this returns, a paused device touches neither guest memory nor the host.
    pub fn set_paused(&self, is_paused: bool) {
        let state = &mut *self.state.lock();
        state.is_paused = is_paused;
        if is_paused {
            self.finish(state);
        }
        self.ring();
    }

    /// Waits until the device holds no request.
    pub fn finish_requests(&self) {
        self.finish(&mut self.state.lock());
    }

    fn finish(&self, state: &mut State) {
        let State { device, queues, features, .. } = state;
        let mut context =
            Context { queues, features: *features, watcher: &mut NoWatcher, tracer: &self.tracer };
        let outcome = device.finish_requests(&mut context).and_then(|()| self.signal_completions(state));
        if let Err(error) = self.handle_fault(state, outcome) {
            state.host_error = Some(error);
            self.ring();
        }
    }

    /// The position of each active queue, and the device's own state if it is running.
    pub(super) fn save(&self) -> (Vec<Option<u16>>, Option<Saved>) {
        let state = self.state.lock();
        let positions = state.queues.iter().map(|queue| queue.as_ref().map(Queue::position)).collect();
        let is_running = state.signals.is_some() && !state.reset_pending;
        (positions, is_running.then(|| state.device.save()))
    }

    pub(super) fn restore(&self, device: Saved) -> io::Result<()> {
        self.state.lock().device.restore(device)
    }

    /// Registers the doorbell with the event loop.
    pub fn attach(&self, watcher: &mut dyn Watcher) -> io::Result<()> {
        watcher.watch(self.doorbell.as_fd(), DOORBELL)
    }

    /// Handles one event. An error is a host failure, and means that the machine should stop.
    pub fn turn(&self, token: Token, readiness: Readiness, watcher: &mut dyn Watcher) -> io::Result<()> {
        let state = &mut *self.state.lock();
        if token != DOORBELL {
            state.device.ready(token, readiness);
        }
        if let Some(error) = state.host_error.take() {
            return Err(error);
        }
        if state.is_paused {
            return Ok(());
        }
        let outcome = self.serve(state, watcher);
        self.handle_fault(state, outcome)
    }

    /// Stops the device for a driver's fault, and returns a host's.
    fn handle_fault(&self, state: &mut State, outcome: Result<(), Fault>) -> io::Result<()> {
        match outcome {
            Ok(()) => Ok(()),
            Err(Fault::Host(error)) => Err(error),
            Err(fault) => {
                self.tracer.record("fault", || json!({ "reason": fault.to_string() }));
                if let Some(signals) = state.signals.take() {
                    signals.broken();
                }
                Ok(())
            }
        }
    }

    fn serve(&self, state: &mut State, watcher: &mut dyn Watcher) -> Result<(), Fault> {
        let State { device, queues, features, signals, reset_pending, new_kicks, kicks, .. } = state;
        let mut context = Context { queues, features: *features, watcher, tracer: &self.tracer };
        if std::mem::take(reset_pending) {
            kicks.drain(..).for_each(|kick| context.unwatch(kick.as_fd()));
            device.reset(&mut context);
        }
        for kick in new_kicks.drain(..) {
            context.watch(&kick, DOORBELL)?;
            kicks.push(kick);
        }

        if signals.is_some() {
            device.serve(&mut context)?;
        }
        self.signal_completions(state)
    }

    fn signal_completions(&self, state: &mut State) -> Result<(), Fault> {
        let Some(signals) = &state.signals else { return Ok(()) };
        for (index, queue) in state.queues.iter_mut().enumerate() {
            let Some(queue) = queue else { continue };
            if queue.needs_signal()? {
                self.tracer.record("interrupt", || json!({ "queue": index }));
                signals.used(index);
            }
            if queue.renew_budget() {
                self.ring();
            }
        }
        Ok(())
    }
}
