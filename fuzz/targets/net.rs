//! Frames cross the network device whole and in order, or not at all.

#![no_main]

use std::collections::VecDeque;
use std::io;

use arbitrary::Arbitrary;
use devices::mock::{MockDriver, QUEUE_SIZE};
use devices::net::{MAX_FRAME, Net, PartialChecksum, Peer, Port};
use microagent_fuzz::driver::{Declined, Mischief, Scatter};
use microagent_fuzz::input::{Number, stream};
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

const RX: usize = 0;
const TX: usize = 1;
const HEADER_LEN: usize = 12;

struct Mirror;

impl Peer for Mirror {
    fn receive(&mut self, frame: &[u8], port: &mut Port<'_, '_>) -> io::Result<()> {
        assert!(frame.len() <= MAX_FRAME);
        port.send(frame, port.takes_partial_checksums().then_some(PartialChecksum { start: 34, offset: 16 }));
        Ok(())
    }

    fn serve(&mut self, _: &mut Port<'_, '_>) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Debug, Arbitrary)]
enum Step {
    Send(Number, Scatter),
    /// So many receive buffers, with room for so much besides a header.
    Offer(u8, Number),
    Snapshot,
    Restart(Declined),
}

struct Guest {
    driver: MockDriver,
    merges_buffers: bool,
    offered: u16,
    /// Frames that may yet come back.
    sent: VecDeque<Vec<u8>>,
}

impl Guest {
    fn start(mut driver: MockDriver, declined: Declined) -> Self {
        declined.start(&mut driver);
        let merges_buffers = !declined.has(VIRTIO_NET_F_MRG_RXBUF);
        Self { driver, merges_buffers, offered: 0, sent: VecDeque::new() }
    }

    fn send(&mut self, frame: Vec<u8>, how: &Scatter) {
        how.send(&mut self.driver, TX, &[&[0; HEADER_LEN], &frame[..]].concat(), 0);
        self.sent.push_back(frame);
    }

    fn offer(&mut self, count: u8, room: usize) {
        for _ in 0..(QUEUE_SIZE / 2 - self.offered).min(count.into()) {
            self.driver.submit(RX, &[], (HEADER_LEN + room) as u32);
            self.offered += 1;
        }
    }

    fn receive(&mut self) {
        self.driver.run().unwrap();
        assert!(!self.driver.needs_reset());
        while let Some(mut frame) = self.driver.collect(RX) {
            let buffers = u16::from_le_bytes([frame[10], frame[11]]);
            assert!(buffers == 1 || buffers > 1 && self.merges_buffers);
            for _ in 1..buffers {
                frame.extend(self.driver.collect(RX).expect("a frame came in part"));
            }
            self.offered -= buffers;
            let place = self.sent.iter().position(|sent| *sent == frame[HEADER_LEN..]);
            self.sent.drain(..=place.expect("a frame was changed, repeated or overtaken"));
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: (Declined, Vec<Step>, Mischief)| {
    let (declined, steps, mischief) = input;
    let mut guest = Guest::start(MockDriver::unstarted(Net::new(Mirror)), declined);
    for (number, step) in steps.iter().enumerate().take(48) {
        match step {
            Step::Send(len, how) => guest.send(stream(number, len.up_to(MAX_FRAME + 100)), how),
            // The mock's buffers must all fit below those of a `Scatter`.
            Step::Offer(count, room) => guest.offer(count % 8 + 1, room.up_to(MAX_FRAME + 100)),
            Step::Snapshot => guest.driver = guest.driver.moved_to(Net::new(Mirror)).unwrap(),
            Step::Restart(declined) => guest = Guest::start(guest.driver, *declined),
        }
        guest.receive();
    }
    mischief.play(&mut guest.driver, 2);
    let mut guest = Guest::start(guest.driver, declined);
    guest.offer(1, 100);
    guest.send(stream(0, 100), &Scatter::default());
    guest.receive();
    assert!(guest.sent.is_empty());
});
