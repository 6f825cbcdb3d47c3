//! Layered disks, against a model in memory and against `qemu-img`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use microagent_devices::block::{Access, Block};
use microagent_devices::disk::{Backing, Disk, Layer};
use microagent_devices::mock::MockDriver;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};

/// The base file ends inside a cluster, and each layer is longer than the one below it.
const BASE_LEN: u64 = (2 << 20) + 1024;
const GROWTH: u64 = 1 << 20;

fn open(folder: &Path, name: &str) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(folder.join(name)).unwrap()
}

fn len_of(layer: usize) -> u64 {
    (3 << 20) + layer as u64 * GROWTH
}

fn layers(folder: &Path, count: usize) -> Vec<Layer> {
    (0..count).map(|layer| Layer::open(open(folder, &layer.to_string()), len_of(layer)).unwrap()).collect()
}

fn block(folder: &Path, layers: Vec<Layer>) -> Block {
    Block::new(Disk::new(open(folder, "base"), layers).unwrap(), "disk", Access::Durable).unwrap()
}

fn send(driver: &mut MockDriver, kind: u32, offset: u64, data: &[u8], reply_len: usize) -> Option<Vec<u8>> {
    let request = [&u64::from(kind).to_le_bytes(), &(offset / 512).to_le_bytes(), data].concat();
    let mut reply = driver.request(0, &request, reply_len as u32 + 1);
    (reply.pop() == Some(0)).then_some(reply)
}

fn qemu_img(folder: &Path, arguments: &str) {
    let output = Command::new("qemu-img").current_dir(folder).args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Each case runs `qemu-img`, so the number of cases is fixed, even in a soak run.
#[test]
fn stacked_and_merged_layers_read_back_here_and_in_qemu() {
    let config = ProptestConfig {
        cases: 12,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let outcome = TestRunner::new(config).run(&vec(vec((0..5800u64, 1..300usize), 0..12), 1..4), |rounds| {
        let folder = tempfile::tempdir().unwrap();
        let (folder, mut model) = (folder.path(), vec![255; BASE_LEN as usize]);
        fs::write(folder.join("base"), &model).unwrap();
        let (mut driver, mut mark) = (MockDriver::new(block(folder, Vec::new())), 0);
        for (layer, writes) in rounds.iter().enumerate() {
            let under = layer.checked_sub(1).map(|under| under.to_string());
            let backing = under.as_deref().map_or(Backing::Raw("base"), Backing::Layer);
            Layer::create(open(folder, &layer.to_string()), len_of(layer), backing).unwrap();
            model.resize(len_of(layer) as usize, 0);
            driver = driver.moved_to(block(folder, layers(folder, layer + 1))).unwrap();
            for (sector, sectors) in writes {
                mark += 1;
                let (offset, data) = (sector * 512 + layer as u64 * GROWTH, vec![mark; sectors * 512]);
                send(&mut driver, VIRTIO_BLK_T_OUT, offset, &data, 0).unwrap();
                model[offset as usize..][..data.len()].copy_from_slice(&data);
            }
            prop_assert!(send(&mut driver, VIRTIO_BLK_T_IN, 0, &[], model.len()).unwrap() == model);
            send(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[], 0).unwrap();
        }
        let top = rounds.len() - 1;
        let mut merged = Layer::create(open(folder, "merged"), len_of(top), Backing::Raw("base")).unwrap();
        merged.absorb(layers(folder, rounds.len())).unwrap();
        let mut driver =
            MockDriver::new(block(folder, vec![Layer::open(merged.into_file(), len_of(top)).unwrap()]));
        prop_assert!(send(&mut driver, VIRTIO_BLK_T_IN, 0, &[], model.len()).unwrap() == model);
        for name in [&top.to_string(), "merged"] {
            qemu_img(folder, &format!("check -f qcow2 {name}"));
            qemu_img(folder, &format!("convert -f qcow2 -O raw {name} flat"));
            prop_assert!(fs::read(folder.join("flat")).unwrap() == model);
        }
        prop_assert!(fs::read(folder.join("base")).unwrap().iter().all(|byte| *byte == 255));
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_covered_layer_is_read_before_it_is_flushed_and_is_whole_after_any_flush() {
    for is_flushed_by_the_guest in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        Layer::create(open(folder, "0"), len_of(0), Backing::Raw("base")).unwrap();
        Layer::create(open(folder, "1"), len_of(1), Backing::Layer("0")).unwrap();
        let stack = |count| Disk::new(open(folder, "base"), layers(folder, count)).unwrap();
        let first_sectors = |driver: &mut MockDriver| {
            let bytes = send(driver, VIRTIO_BLK_T_IN, 0, &[], 1024).unwrap();
            [bytes[0], bytes[512]]
        };
        let stored = |count| first_sectors(&mut MockDriver::new(block(folder, layers(folder, count))));

        let disk = stack(1);
        let mut driver = MockDriver::new(Block::new(disk.clone(), "disk", Access::Durable).unwrap());
        send(&mut driver, VIRTIO_BLK_T_OUT, 0, &[1; 1024], 0).unwrap();
        disk.cover(stack(2)).unwrap();
        assert_eq!((first_sectors(&mut driver), stored(2)), ([1, 1], [0, 0]));

        if !is_flushed_by_the_guest {
            disk.flush_covered().unwrap();
            assert_eq!((first_sectors(&mut driver), stored(1)), ([1, 1], [1, 1]));
        }
        send(&mut driver, VIRTIO_BLK_T_OUT, 512, &[2; 512], 0).unwrap();
        send(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[], 0).unwrap();
        assert_eq!([first_sectors(&mut driver), stored(2), stored(1)], [[1, 2], [1, 2], [1, 1]]);
    }
}

#[test]
fn a_layer_that_is_cut_short_or_points_elsewhere_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, len) = (folder.path(), len_of(0));
    let file = Layer::create(open(folder, "0"), len, Backing::Raw("base")).unwrap().into_file();
    file.write_all_at(&[1; 4096], 5 * 4096).unwrap();
    assert_eq!(
        send(&mut MockDriver::new(block(folder, layers(folder, 1))), VIRTIO_BLK_T_IN, 0, &[], 512),
        None
    );
    file.set_len(len).unwrap();
    assert!(Layer::open(file, len).is_err());
}

#[test]
fn the_layout_of_a_huge_layer_is_sound() {
    let folder = tempfile::tempdir().unwrap();
    open(folder.path(), "base");
    Layer::create(open(folder.path(), "0"), 64 << 30, Backing::Raw("base")).unwrap();
    qemu_img(folder.path(), "check -f qcow2 0");
}
