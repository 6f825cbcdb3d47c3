//! A 16550A serial port, which carries the kernel's console out of the guest.

use std::convert::Infallible;
use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};

use crate::{Interrupt, Registers, Saved, Tracer, json};

/// The number of one-byte registers.
pub const REGISTER_COUNT: u64 = 8;

#[derive(Clone)]
struct InterruptLine(Arc<dyn Interrupt>);

impl vm_superio::Trigger for InterruptLine {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.0.raise();
        Ok(())
    }
}

/// The UART's state. This is stored in snapshots, so it must stay compatible.
#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Snapshot {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

/// The serial port.
pub struct Serial {
    uart: Mutex<vm_superio::Serial<InterruptLine, NoEvents, Box<dyn Write + Send>>>,
    tracer: Tracer,
}

impl Serial {
    /// A port that writes what the guest transmits to `output`.
    pub fn new(output: Box<dyn Write + Send>, interrupt: impl Interrupt + 'static, tracer: &Tracer) -> Self {
        let uart = vm_superio::Serial::new(InterruptLine(Arc::new(interrupt)), output);
        Self { uart: Mutex::new(uart), tracer: tracer.for_device("serial") }
    }
}

impl Registers for Serial {
    fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        if let ([value], Ok(register)) = (data, u8::try_from(offset)) {
            *value = self.uart.lock().read(register);
            self.tracer.record("register_read", || json!({ "offset": offset, "value": value }));
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let (&[value], Ok(register)) = (data, u8::try_from(offset)) {
            self.tracer.record("register_write", || json!({ "offset": offset, "value": value }));
            // As on a real line with nothing attached, a byte that cannot be delivered is lost.
            let _ = self.uart.lock().write(register, value);
        }
    }

    fn save(&self) -> Saved {
        Snapshot::serialize(&self.uart.lock().state(), serde_json::value::Serializer).unwrap_or_default()
    }

    fn restore(&self, saved: Saved) -> io::Result<()> {
        let state = Snapshot::deserialize(saved)?;
        let mut uart = self.uart.lock();
        let line = uart.interrupt_evt().clone();
        let output = std::mem::replace(uart.writer_mut(), Box::new(io::sink()));
        let restored = vm_superio::Serial::from_state(&state, line, NoEvents, output);
        *uart = restored.map_err(|error| io::Error::other(error.to_string()))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn transmits_bytes_and_interrupts_when_asked() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (raised, interrupts) = mpsc::channel();
        let raise = move || raised.send(()).unwrap();
        let serial = Serial::new(Box::new(file.reopen().unwrap()), raise, &Tracer::default());
        serial.write(0, b"h");
        serial.write(0, b"wide accesses are ignored");
        assert!(interrupts.try_recv().is_err());
        serial.write(1, &[0b10]);
        serial.write(0, b"i");
        assert!(interrupts.try_recv().is_ok());
        assert_eq!(std::fs::read(file.path()).unwrap(), b"hi");
    }
}
