//! A 16550A serial port, which carries the kernel's console out of the guest.

use std::convert::Infallible;
use std::io::Write;

use parking_lot::Mutex;
use vm_superio::serial::NoEvents;

use crate::{Interrupt, Registers, Tracer, json};

/// The number of one-byte registers.
pub const REGISTER_COUNT: u64 = 8;

struct Line(Box<dyn Interrupt>);

impl vm_superio::Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.0.raise();
        Ok(())
    }
}

/// The serial port.
pub struct Serial {
    uart: Mutex<vm_superio::Serial<Line, NoEvents, Box<dyn Write + Send>>>,
    tracer: Tracer,
}

impl Serial {
    /// A port that writes what the guest transmits to `output`.
    pub fn new(output: Box<dyn Write + Send>, interrupt: impl Interrupt + 'static, tracer: &Tracer) -> Self {
        let uart = vm_superio::Serial::new(Line(Box::new(interrupt)), output);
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
