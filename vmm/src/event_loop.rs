//! One thread for each device, so that a slow disk never delays a socket.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use devices::virtio::{Engine, Watcher};
use devices::{Readiness, Token};
use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};

use crate::error::During;
use crate::{Error, Machine};

pub fn start(machine: &mut Machine, engine: &Arc<Engine>) -> Result<(), Error> {
    let stopping = Arc::new(AtomicBool::new(false));
    let (stop, sleeper) = (stopping.clone(), engine.clone());
    machine.on_stop(move || {
        stop.store(true, Ordering::SeqCst);
        sleeper.ring();
    });
    let (engine, name) = (engine.clone(), engine.description().name.clone());
    machine.spawn(name.clone(), move || run(engine, &stopping).during(&format!("run the device {name}")))
}

fn run(engine: Arc<Engine>, stopping: &AtomicBool) -> io::Result<()> {
    let mut manager = EventManager::new().map_err(io::Error::other)?;
    let id = manager.add_subscriber(Subscriber { engine, failure: None });
    while !stopping.load(Ordering::SeqCst) {
        if let Some(failure) = manager.subscriber_mut(id).map_err(io::Error::other)?.failure.take() {
            return Err(failure);
        }
        manager.run().map_err(io::Error::other)?;
    }
    Ok(())
}

struct Subscriber {
    engine: Arc<Engine>,
    failure: Option<io::Error>,
}

impl MutEventSubscriber for Subscriber {
    fn init(&mut self, ops: &mut EventOps<'_>) {
        self.failure = self.engine.attach(&mut Epoll(ops)).err();
    }

    fn process(&mut self, events: Events, ops: &mut EventOps<'_>) {
        let has = |set| events.event_set().intersects(set);
        let readiness =
            Readiness::new(has(EventSet::IN), has(EventSet::OUT), has(EventSet::HANG_UP | EventSet::ERROR));
        if self.failure.is_none() {
            self.failure = self.engine.turn(events.data(), readiness, &mut Epoll(ops)).err();
        }
    }
}

struct Epoll<'a, 'b>(&'a mut EventOps<'b>);

impl Watcher for Epoll<'_, '_> {
    fn watch(&mut self, fd: BorrowedFd<'_>, token: Token) -> io::Result<()> {
        let wanted = EventSet::IN | EventSet::OUT | EventSet::EDGE_TRIGGERED;
        self.0.add(Events::with_data_raw(fd.as_raw_fd(), token, wanted)).map_err(io::Error::other)
    }

    fn unwatch(&mut self, fd: BorrowedFd<'_>) {
        // This fails only for a descriptor that was not being watched.
        let _ = self.0.remove(Events::new_raw(fd.as_raw_fd(), EventSet::empty()));
    }
}
