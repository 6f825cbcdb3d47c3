//! The serial port passes on just what was transmitted, and a snapshot changes nothing about it.

#![no_main]

use std::fs::File;
use std::io::{self, Read, Seek};

use arbitrary::Arbitrary;
use devices::serial::Serial;
use devices::{Registers, Tracer};
use microagent_fuzz::input::Number;
use microagent_fuzz::memory_file;

const LINE_CONTROL: u64 = 3;
const DIVISOR_LATCH: u8 = 0x80;
const MODEM_CONTROL: u64 = 4;
const LOOPBACK: u8 = 0x10;

#[derive(Debug, Arbitrary)]
enum Step {
    Read(u8),
    Write(u8, u8),
    OddRead(Number, u8),
    OddWrite(Number, Vec<u8>),
    Snapshot,
}

fn port(console: &File) -> Serial {
    Serial::new(Box::new(console.try_clone().unwrap()), || {}, &Tracer::default())
}

fn read(port: &Serial, offset: u64, len: u8) -> Vec<u8> {
    let mut bytes = vec![0xff; len.into()];
    port.read(offset, &mut bytes);
    bytes
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let (mut console, mut transmitted) = (memory_file(0), Vec::<u8>::new());
    // The twin is never saved or restored.
    let (mut serial, twin) = (port(&console), Serial::new(Box::new(io::sink()), || {}, &Tracer::default()));
    let compare = |serial: &Serial, at, len| assert_eq!(read(serial, at, len), read(&twin, at, len));
    let mut write = |serial: &Serial, offset, bytes: &[u8]| {
        let is_diverted = read(&twin, LINE_CONTROL, 1)[0] & DIVISOR_LATCH
            | read(&twin, MODEM_CONTROL, 1)[0] & LOOPBACK
            != 0;
        if offset == 0 && bytes.len() == 1 && !is_diverted {
            transmitted.extend(bytes);
        }
        serial.write(offset, bytes);
        twin.write(offset, bytes);
    };
    for step in steps {
        match step {
            Step::Read(register) => compare(&serial, u64::from(register % 8), 1),
            Step::Write(register, value) => write(&serial, u64::from(register % 8), &[value]),
            Step::OddRead(offset, len) => compare(&serial, offset.get(), len),
            Step::OddWrite(offset, bytes) => write(&serial, offset.get(), &bytes),
            Step::Snapshot => {
                let saved = serial.save();
                serial = port(&console);
                serial.restore(saved).unwrap();
            }
        }
    }
    let mut output = Vec::new();
    console.rewind().and_then(|()| console.read_to_end(&mut output)).unwrap();
    assert_eq!(output, transmitted);
});
