//! One thread for each device, so that a slow disk never delays a socket.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use devices::virtio::{Engine, EventLoop};

use crate::error::During;
use crate::{Error, Machine};

pub fn start(machine: &mut Machine, engine: &Arc<Engine>) -> Result<(), Error> {
    let stopping = Arc::new(AtomicBool::new(false));
    let (stop, engine_to_wake) = (stopping.clone(), engine.clone());
    machine.on_stop(move || {
        stop.store(true, Ordering::SeqCst);
        engine_to_wake.ring();
    });

    let engine = engine.clone();
    let name = engine.description().name.clone();
    let run = move || {
        let mut events = EventLoop::new(engine)?;
        while !stopping.load(Ordering::SeqCst) {
            events.step(true)?;
        }
        std::io::Result::Ok(())
    };
    machine.spawn(name.clone(), move || match run() {
        Err(source) if matches!(source.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
            Err(Error::StorageFull { device: name, source })
        }
        ended => ended.during(&format!("run the device {name}")),
    })
}
