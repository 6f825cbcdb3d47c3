//! The block device, as its driver sees it.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use microagent_devices::block::{Access, Block};
use microagent_devices::disk::Disk;
use microagent_devices::mock::{Descriptor, MockDriver};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_CONFIG, VIRTIO_MMIO_DEVICE_FEATURES};

const SECTORS: u64 = 2048;
const OK: u8 = 0;
const IOERR: u8 = 1;
const UNSUPP: u8 = 2;

fn disk(access: Access) -> (MockDriver, File) {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(&[7; SECTORS as usize * 512], 0).unwrap();
    (MockDriver::new(block(&file, access)), file)
}

fn block(file: &File, access: Access) -> Block {
    Block::new(Disk::new(file.try_clone().unwrap(), Vec::new()).unwrap(), "root", access).unwrap()
}

fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind).to_le_bytes(), sector.to_le_bytes()].concat()
}

fn send(driver: &mut MockDriver, kind: u32, sector: u64, data: &[u8], reply_len: u32) -> (u8, Vec<u8>) {
    let mut reply = driver.request(0, &[&header(kind, sector), data].concat(), reply_len + 1);
    (reply.pop().unwrap(), reply)
}

fn range(sector: u64, sectors: u64) -> Vec<u8> {
    [sector.to_le_bytes(), sectors.to_le_bytes()].concat()
}

#[test]
fn writes_reach_the_file_and_read_back() {
    let (mut driver, file) = disk(Access::Durable);
    assert_eq!(u64::from(driver.read_register(VIRTIO_MMIO_CONFIG)), SECTORS);
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_OUT, 3, &[9; 1024], 0).0, OK);
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[], 0).0, OK);
    let expected = [[7; 512], [9; 512], [9; 512], [7; 512]].concat();
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_IN, 2, &[], 2048), (OK, expected.clone()));
    let mut stored = vec![0; 2048];
    file.read_exact_at(&mut stored, 1024).unwrap();
    assert_eq!(stored, expected);
    assert_eq!(driver.interrupts(), 3);
}

#[test]
fn a_request_may_be_split_anywhere() {
    let (mut driver, _file) = disk(Access::ReadOnly);
    let request = header(VIRTIO_BLK_T_IN, 0);
    driver.write_memory(0x10_0000, &request[..5]);
    driver.write_memory(0x20_0000, &request[5..]);
    driver.write_memory(0x40_0000, &[0xff; 414]);
    let chain = [(0x10_0000, 5, 1), (0x20_0000, 11, 1), (0x30_0000, 100, 3), (0x40_0000, 413, 2)];
    let descriptor = |((address, len, flags), next)| Descriptor { address, len, flags, next };
    driver.write_descriptors(0, 0, &chain.into_iter().zip(1..).map(descriptor).collect::<Vec<_>>());
    driver.publish(0, 0);
    driver.run().unwrap();
    assert_eq!(driver.read_memory(0x30_0000, 101), [&[7; 100][..], &[0]].concat());
    assert_eq!(driver.read_memory(0x40_0000, 414), [&[7; 412][..], &[OK, 0xff]].concat());
}

#[test]
fn nothing_outside_the_disk_is_reached() {
    let (mut driver, file) = disk(Access::Throwaway);
    for (sector, len) in
        [(SECTORS, 512), (SECTORS - 1, 1024), (u64::MAX, 512), (u64::MAX / 512, 1024), (0, 100)]
    {
        assert_eq!(send(&mut driver, VIRTIO_BLK_T_IN, sector, &[], len).0, IOERR);
        assert_eq!(send(&mut driver, VIRTIO_BLK_T_OUT, sector, &vec![1; len as usize], 0).0, IOERR);
    }
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_DISCARD, 0, &range(8, SECTORS), 0).0, IOERR);
    assert_eq!(file.metadata().unwrap().len(), SECTORS * 512);
}

#[test]
fn a_read_only_disk_refuses_changes_even_to_a_writable_file() {
    let (mut driver, _file) = disk(Access::ReadOnly);
    assert_ne!(driver.read_register(VIRTIO_MMIO_DEVICE_FEATURES) & 1 << VIRTIO_BLK_F_RO, 0);
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_OUT, 0, &[1; 512], 0).0, IOERR);
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_DISCARD, 0, &range(0, 8), 0).0, IOERR);
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 512), (OK, vec![7; 512]));
}

#[test]
fn discard_returns_space_to_the_host() {
    let (mut driver, file) = disk(Access::Durable);
    let before = file.metadata().unwrap().blocks();
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_DISCARD, 0, &range(0, SECTORS), 0).0, OK);
    assert!(file.metadata().unwrap().blocks() < before);
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 512), (OK, vec![0; 512]));
}

#[test]
fn the_serial_is_padded_and_bounded() {
    let (mut driver, file) = disk(Access::ReadOnly);
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_GET_ID, 0, &[], 20), (OK, [&b"root"[..], &[0; 16]].concat()));
    assert!(Block::new(Disk::new(file, Vec::new()).unwrap(), &"x".repeat(21), Access::ReadOnly).is_err());
}

#[test]
fn an_unknown_request_is_unsupported() {
    assert_eq!(send(&mut disk(Access::Durable).0, 99, 0, &[], 0).0, UNSUPP);
}

#[test]
fn a_read_passes_a_flush_and_a_snapshot_waits_for_it() {
    let (mut driver, file) = disk(Access::Durable);
    driver.run().unwrap();
    driver.submit(0, &header(VIRTIO_BLK_T_FLUSH, 0), 1);
    driver.submit(0, &header(VIRTIO_BLK_T_IN, 0), 513);
    assert!(driver.step().unwrap());
    assert_eq!(
        [driver.collect(0).map(|reply| reply.len()), driver.collect(0).map(|reply| reply.len())],
        [Some(513), None]
    );

    let mut driver = driver.moved_to(block(&file, Access::Durable)).unwrap();
    assert_eq!(driver.collect(0), Some(vec![OK]));
}

#[test]
fn more_slow_requests_than_threads_are_all_answered_on_their_own_queues() {
    let (_, file) = disk(Access::Durable);
    let mut driver = MockDriver::new(block(&file, Access::Durable).queues(3));
    assert_eq!(driver.read_register(VIRTIO_MMIO_CONFIG + 32) >> 16, 3);
    for queue in (0..3).cycle().take(300) {
        driver.submit(queue, &header(VIRTIO_BLK_T_FLUSH, 0), 1);
    }
    driver.run().unwrap();
    for queue in 0..3 {
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| driver.collect(queue))), vec![vec![OK]; 100]);
    }
}

#[test]
fn a_guest_that_was_saved_with_one_queue_goes_on_with_it() {
    let (driver, file) = disk(Access::Durable);
    let mut driver = driver.moved_to(block(&file, Access::Durable).queues(4)).unwrap();
    assert_eq!(send(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 512), (OK, vec![7; 512]));
    assert!(driver.moved_to(block(&file, Access::Durable)).is_err());
}

#[cfg(target_os = "linux")]
#[test]
fn a_read_that_is_only_partly_in_the_hosts_memory_is_whole() {
    let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let contents = Vec::from_iter((0..8u32 << 20).map(|offset| (offset % 251) as u8));
    file.write_all_at(&contents, 0).and_then(|()| file.sync_all()).unwrap();
    rustix::fs::fadvise(&file, 4 << 20, None, rustix::fs::Advice::DontNeed).unwrap();
    let mut driver = MockDriver::new(block(&file, Access::ReadOnly));
    let (status, data) = send(&mut driver, VIRTIO_BLK_T_IN, 1, &[], 7 << 20);
    assert!(status == OK && data == contents[512..][..7 << 20]);
}
