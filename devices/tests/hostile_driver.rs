//! No driver, however it lies, makes a device panic or hang, and a reset always brings it back.

use microagent_devices::balloon::Balloon;
use microagent_devices::block::{Access, Block};
use microagent_devices::disk::Disk;
use microagent_devices::entropy::Entropy;
use microagent_devices::mock::{Descriptor, MEMORY_LEN, MockDriver, QUEUE_SIZE};
use microagent_devices::net::{Net, Peer, Port};
use microagent_devices::vsock::Vsock;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use virtio_bindings::virtio_mmio::*;
use zerocopy::IntoBytes;

const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;
const DATA: u64 = 2 << 20;
const TABLE: u64 = 3 << 20;

/// Sends the guest a frame on every `serve`, which makes the device look at its receive queue too.
struct FloodingPeer;

impl Peer for FloodingPeer {
    fn receive(&mut self, _: &[u8], _: &mut Port<'_, '_>) -> std::io::Result<()> {
        Ok(())
    }

    fn serve(&mut self, port: &mut Port<'_, '_>) -> std::io::Result<()> {
        port.send(&[0; 3000], None);
        Ok(())
    }
}

/// Each device, with the queue on which it takes requests.
fn devices() -> Vec<(MockDriver, usize)> {
    let disk = tempfile::tempfile().unwrap();
    disk.set_len(1 << 20).unwrap();
    let (vsock, muxer) = Vsock::new().unwrap();
    // A waiting call makes the device look at its receive queue too.
    muxer.connect(1, std::os::unix::net::UnixStream::pair().unwrap().0).unwrap();
    vec![
        (MockDriver::new(Entropy::default()), 0),
        (
            MockDriver::new(
                Block::new(Disk::new(disk, Vec::new()).unwrap(), "disk", Access::Throwaway).unwrap(),
            ),
            0,
        ),
        (MockDriver::new(Balloon::default()), 2),
        (MockDriver::new(vsock), 1),
        (MockDriver::new(Net::new(FloodingPeer)), 1),
    ]
}

/// A driver can keep a device busy for ever, but each turn must end.
fn run_for_a_while(driver: &mut MockDriver) {
    for _ in 0..8 {
        driver.step().unwrap();
    }
}

fn assert_recovers(driver: &mut MockDriver, queue: usize) {
    driver.start(u64::MAX);
    driver.request(queue, &[0; 64], 1);
    assert!(!driver.needs_reset());
}

fn descriptor(address: u64, len: u32, flags: u16, next: u16) -> Descriptor {
    Descriptor { address, len, flags, next }
}

#[test]
fn each_kind_of_bad_chain_stops_the_device_until_it_is_reset() {
    let overlong: Vec<_> = (1..=2000).map(|next| descriptor(DATA, 1, u16::from(next < 2000), next)).collect();
    let chains = [
        ("self loop", vec![descriptor(DATA, 64, NEXT, 0)]),
        ("longer loop", vec![descriptor(DATA, 64, NEXT, 1), descriptor(DATA, 64, NEXT, 0)]),
        ("next outside the table", vec![descriptor(DATA, 64, NEXT, QUEUE_SIZE)]),
        ("starts outside memory", vec![descriptor(MEMORY_LEN, 64, 0, 0)]),
        ("ends outside memory", vec![descriptor(MEMORY_LEN - 63, 64, WRITE, 0)]),
        ("wraps the address space", vec![descriptor(u64::MAX - 7, 64, 0, 0)]),
        ("readable after writable", vec![descriptor(DATA, 64, WRITE | NEXT, 1), descriptor(DATA, 64, 0, 0)]),
        ("overlong indirect table", vec![descriptor(TABLE, 2000 * 16, INDIRECT, 0)]),
        ("ragged indirect table", vec![descriptor(TABLE, 17, INDIRECT, 0)]),
        ("indirect table outside memory", vec![descriptor(MEMORY_LEN, 16, INDIRECT, 0)]),
    ];
    for (name, chain) in chains {
        for (mut driver, queue) in devices() {
            driver.write_memory(TABLE, overlong.as_bytes());
            driver.write_descriptors(queue, 0, &chain);
            driver.publish(queue, 0);
            driver.run().unwrap();
            assert!(driver.needs_reset(), "{name}");
            driver.submit(queue, &[0; 64], 1);
            driver.run().unwrap();
            assert_eq!(driver.collect(queue), None, "{name}");
            assert_recovers(&mut driver, queue);
        }
    }
}

#[test]
fn an_available_index_that_runs_ahead_stops_the_device() {
    for (mut driver, queue) in devices() {
        (0..=QUEUE_SIZE).for_each(|_| driver.submit(queue, &[0; 64], 1));
        driver.run().unwrap();
        assert!(driver.needs_reset());
    }
}

#[test]
fn a_running_queue_cannot_be_moved_or_resized() {
    let mut driver = MockDriver::new(Entropy::default());
    for register in [VIRTIO_MMIO_QUEUE_NUM, VIRTIO_MMIO_QUEUE_DESC_HIGH, VIRTIO_MMIO_QUEUE_USED_LOW] {
        driver.write_register(register, 2);
    }
    driver.write_register(VIRTIO_MMIO_STATUS, 0xb);
    driver.write_register(VIRTIO_MMIO_STATUS, 0xf);
    assert_eq!(driver.request(0, &[], 8).len(), 8);
}

#[test]
fn status_bits_are_taken_only_in_order() {
    let driver = MockDriver::unstarted(Entropy::default());
    // The last step fails because the driver has not accepted VIRTIO_F_VERSION_1.
    for (written, read) in [(0xf, 0), (1, 1), (0xb, 1), (3, 3), (0xf, 3), (0xb, 3)] {
        driver.write_register(VIRTIO_MMIO_STATUS, written);
        assert_eq!(driver.read_register(VIRTIO_MMIO_STATUS), read);
    }
}

fn any_descriptor() -> impl Strategy<Value = Descriptor> {
    let address = prop_oneof![
        6 => DATA..DATA + 256,
        2 => Just(TABLE),
        2 => 0x4000..0x10000u64, // the rings themselves
        1 => MEMORY_LEN - 128..MEMORY_LEN + 128,
        1 => any::<u64>(),
    ];
    let len = prop_oneof![6 => 0..128u32, 3 => (0..40u32).prop_map(|n| n * 16), 1 => any::<u32>()];
    let flags = prop_oneof![8 => 0..4u16, 1 => 4..8u16, 1 => any::<u16>()];
    let next = prop_oneof![9 => 0..12u16, 1 => any::<u16>()];
    (address, len, flags, next).prop_map(|(address, len, flags, next)| descriptor(address, len, flags, next))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn random_chains_are_survived(
        table in vec(any_descriptor(), 1..12),
        indirect in vec(any_descriptor(), 1..12),
        data in vec(prop_oneof![4 => Just(0u8), 3 => 0..12u8, 1 => any::<u8>()], 512),
        heads in vec(prop_oneof![9 => 0..12u16, 1 => any::<u16>()], 1..6),
    ) {
        for (mut driver, last_queue) in devices() {
            driver.write_memory(DATA, &data);
            driver.write_memory(TABLE, indirect.as_bytes());
            for queue in 0..=last_queue {
                driver.write_descriptors(queue, 0, &table);
                heads.iter().for_each(|head| driver.publish(queue, *head));
            }
            run_for_a_while(&mut driver);
            assert_recovers(&mut driver, last_queue);
        }
    }

    #[test]
    fn random_register_accesses_are_survived(
        writes in vec((0..0x48u32, prop_oneof![3 => 0..16u32, 1 => any::<u32>()]), 0..80),
        status in prop_oneof![Just(vec![]), Just(vec![0, 1, 3])],
    ) {
        for (mut driver, queue) in devices() {
            status.iter().for_each(|status| driver.write_register(VIRTIO_MMIO_STATUS, *status));
            for (word, value) in &writes {
                driver.write_register(word * 4, *value);
                driver.read_register(*value);
                driver.step().unwrap();
            }
            assert_recovers(&mut driver, queue);
        }
    }

    #[test]
    fn random_vsock_packets_never_break_the_device(
        packets in vec((0..9u16, 0..3u32, prop_oneof![0..80u32, any::<u32>()], any::<[u32; 3]>()), 1..60),
    ) {
        let (vsock, muxer) = Vsock::new().unwrap();
        let mut driver = MockDriver::new(vsock);
        let mut hosts = Vec::new();
        for (op, port, len, tail) in packets {
            let (mut host, offered) = std::os::unix::net::UnixStream::pair().unwrap();
            std::io::Write::write_all(&mut host, b"greeting").unwrap();
            muxer.accept_once(port, offered).unwrap();
            hosts.extend((op % 2 == 0).then_some(host));
            let ids = [3u64, 2];
            let packet = [ids.as_bytes(), [9, port, len].as_bytes(), [1, op].as_bytes(), tail.as_bytes(), &[0; 64]].concat();
            driver.submit(0, &[], 128);
            driver.request(1, &packet, 0);
            prop_assert!(!driver.needs_reset());
        }
    }
}
