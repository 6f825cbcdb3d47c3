//! A machine for hosts with no hypervisor: QEMU's software CPU, with our devices.
//!
//! QEMU supplies the processor, interrupt controller, virtio-mmio registers and serial port. Each
//! device is served to it over a vhost-user socket. The two halves can live in different
//! processes: one runs [`command`], and the other calls [`MachineBuilder::serve`].
//!
//! The boundary around the guest is then QEMU, which is weaker than hardware.

mod board;
mod qemu;
mod vhost_user;

use std::net::Shutdown;
use std::os::unix::net::UnixStream;

pub use self::board::PROGRAM;
pub use self::qemu::command;
use crate::error::During;
use crate::{Controls, Error, Machine, MachineBuilder};

impl MachineBuilder {
    /// Serves each device on its socket from [`command`]. The machine ends when QEMU does.
    #[doc(hidden)]
    pub fn serve(self, sockets: Vec<UnixStream>) -> Result<(Machine, Controls), Error> {
        let (mut machine, engines) = self.start_devices()?;
        for (engine, socket) in engines.iter().cloned().zip(sockets) {
            let stop_handle = socket.try_clone().during("copy a vhost-user socket")?;
            machine.on_stop(move || _ = stop_handle.shutdown(Shutdown::Both));
            machine.spawn("vhost-user".into(), move || vhost_user::serve(engine, socket))?;
        }
        Ok((machine, Controls { engines, core: None, is_paused: false }))
    }
}
