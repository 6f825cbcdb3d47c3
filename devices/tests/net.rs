//! The network device, with a peer that sends every frame back.

use std::io;

use microagent_devices::mock::MockDriver;
use microagent_devices::net::{MAX_FRAME, Net, Peer, Port};
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

const RX: usize = 0;
const TX: usize = 1;
const HEADER: [u8; 12] = [0; 12];

struct EchoPeer;

impl Peer for EchoPeer {
    fn receive(&mut self, frame: &[u8], port: &mut Port<'_, '_>) -> io::Result<()> {
        port.send(frame, None);
        Ok(())
    }

    fn serve(&mut self, _: &mut Port<'_, '_>) -> io::Result<()> {
        Ok(())
    }
}

fn send(driver: &mut MockDriver, frame: &[u8]) {
    driver.request(TX, &[&HEADER, frame].concat(), 0);
}

fn offer(driver: &mut MockDriver, len: u32) -> Option<Vec<u8>> {
    driver.submit(RX, &[], len);
    driver.run().unwrap();
    driver.collect(RX)
}

#[test]
fn a_frame_waits_until_it_has_all_its_buffers() {
    let (mut driver, frame) = (MockDriver::new(Net::new(EchoPeer)), Vec::from_iter(0..=255));
    send(&mut driver, &frame);
    assert_eq!([offer(&mut driver, 100), offer(&mut driver, 100)], [None, None]);
    let parts = [offer(&mut driver, 100), driver.collect(RX), driver.collect(RX)];
    let received = parts.map(Option::unwrap).concat();
    assert_eq!((&received[10..12], &received[12..]), (&[3, 0][..], &frame[..]));
}

#[test]
fn a_frame_that_can_never_fit_is_dropped() {
    let mut driver = MockDriver::unstarted(Net::new(EchoPeer));
    driver.start(!(1 << VIRTIO_NET_F_MRG_RXBUF));
    [&[1; MAX_FRAME + 1][..], &[2; 200], &[3; 50]].into_iter().for_each(|frame| send(&mut driver, frame));
    assert_eq!(offer(&mut driver, 100).unwrap()[12..], [3; 50]);
}

#[test]
fn the_backlog_is_bounded_when_the_guest_gives_no_buffers() {
    let mut driver = MockDriver::new(Net::new(EchoPeer));
    (0..100).for_each(|_| send(&mut driver, &[0; 1 << 16]));
    assert_eq!(std::iter::from_fn(|| offer(&mut driver, 1 << 17)).count(), 16);
}
