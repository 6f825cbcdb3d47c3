//! Tells Linux what the machine has (the kernel's `Documentation/devicetree/bindings`).

use std::ops::Range;

use devices::serial::REGISTER_COUNT;
use devices::virtio::mmio::WINDOW_LEN;
use vm_fdt::{FdtWriter, FdtWriterResult as Result};

use super::{DISTRIBUTOR, RAM_START, REDISTRIBUTORS, REDISTRIBUTORS_LEN, SERIAL, affinity, slots};
use crate::Boot;

const GIC_HANDLE: u32 = 1;
const GIC_FRAME: u64 = 64 << 10;

// An interrupt is three cells: its kind, its number within that kind, and its trigger.
const SHARED: u32 = 0;
const PRIVATE: u32 = 1;
const EDGE: u32 = 1;
const LEVEL: u32 = 4;

/// The secure, physical, virtual and hypervisor timers.
const TIMERS: [u32; 4] = [13, 14, 11, 10];

pub fn describe(boot: &Boot, initramfs: Range<u64>, devices: usize, seed: &[u8]) -> Result<Vec<u8>> {
    let mut tree = FdtWriter::new()?;
    node(&mut tree, "", "linux,dummy-virt", |root| {
        root.property_u32("#address-cells", 2)?;
        root.property_u32("#size-cells", 2)?;
        root.property_u32("interrupt-parent", GIC_HANDLE)?;
        node(root, "chosen", "", |chosen| {
            chosen.property_string("bootargs", &boot.command_line)?;
            chosen.property_u64("linux,initrd-start", initramfs.start)?;
            chosen.property_u64("linux,initrd-end", initramfs.end)?;
            chosen.property("rng-seed", seed)
        })?;
        node(root, &format!("memory@{RAM_START:x}"), "", |memory| {
            memory.property_string("device_type", "memory")?;
            memory.property_array_u64("reg", &[RAM_START, u64::from(boot.memory_mib) << 20])
        })?;
        processors(root, boot.cpus)?;

        let (_, address, line) = SERIAL;
        node(root, &format!("serial@{address:x}"), "ns16550a", |serial| {
            serial.property_u32("clock-frequency", 1_843_200)?;
            wire(serial, address, REGISTER_COUNT, line)
        })?;
        slots().take(devices).try_for_each(|(address, line)| {
            node(root, &format!("virtio@{address:x}"), "virtio,mmio", |slot| {
                slot.property_null("dma-coherent")?;
                wire(slot, address, WINDOW_LEN, line)
            })
        })
    })?;
    tree.finish()
}

/// Describes the CPUs, along with PSCI, the interrupt controller and the timer.
fn processors(root: &mut FdtWriter, count: u8) -> Result<()> {
    node(root, "cpus", "", |cpus| {
        cpus.property_u32("#address-cells", 2)?;
        cpus.property_u32("#size-cells", 0)?;
        (0..count).map(affinity).try_for_each(|address| {
            node(cpus, &format!("cpu@{address:x}"), "arm,armv8", |cpu| {
                cpu.property_string("device_type", "cpu")?;
                cpu.property_string("enable-method", "psci")?;
                cpu.property_u64("reg", address)
            })
        })
    })?;
    node(root, "psci", "arm,psci-0.2", |psci| psci.property_string("method", "hvc"))?;
    node(root, &format!("interrupt-controller@{DISTRIBUTOR:x}"), "arm,gic-v3", |gic| {
        gic.property_phandle(GIC_HANDLE)?;
        gic.property_null("interrupt-controller")?;
        gic.property_u32("#interrupt-cells", 3)?;
        gic.property_array_u64("reg", &[DISTRIBUTOR, GIC_FRAME, REDISTRIBUTORS, REDISTRIBUTORS_LEN])
    })?;
    node(root, "timer", "arm,armv8-timer", |timer| {
        timer.property_null("always-on")?;
        timer.property_array_u32("interrupts", TIMERS.map(|number| [PRIVATE, number, LEVEL]).as_flattened())
    })
}

fn wire(device: &mut FdtWriter, address: u64, len: u64, line: u32) -> Result<()> {
    device.property_array_u64("reg", &[address, len])?;
    device.property_array_u32("interrupts", &[SHARED, line, EDGE])
}

/// Adds a node. `driver` is its `compatible` string, and is empty for a node that is not a device.
fn node(
    tree: &mut FdtWriter,
    name: &str,
    driver: &str,
    fill: impl FnOnce(&mut FdtWriter) -> Result<()>,
) -> Result<()> {
    let open = tree.begin_node(name)?;
    if !driver.is_empty() {
        tree.property_string("compatible", driver)?;
    }
    fill(tree)?;
    tree.end_node(open)
}
