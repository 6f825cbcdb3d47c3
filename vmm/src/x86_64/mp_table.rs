//! Tells Linux of its processors and interrupt lines (Intel MultiProcessor Specification 1.4,
//! chapter 4), which it would otherwise learn from ACPI.

use super::{IO_APIC, IO_APIC_LINES, LOCAL_APIC};

const REVISION: u8 = 4;

// Entry types (table 4-3).
const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC_ENTRY: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

// Interrupt types (table 4-11).
const VECTORED: u8 = 0;
const NMI: u8 = 1;
const EXTERNAL: u8 = 3;

const ENABLED: u8 = 1;
const BOOTSTRAP: u8 = 2;
const APIC_VERSION: u8 = 0x14;
const ISA_BUS: u8 = 0;
const ALL_PROCESSORS: u8 = 0xff;

/// The structure that Linux searches for, pointing at a [`configuration`] at `table`.
pub fn floating_pointer(table: u32) -> Vec<u8> {
    with_checksum([b"_MP_", &table.to_le_bytes()[..], &[1, REVISION], &[0; 6]].concat(), 10)
}

pub fn configuration(cpus: u8) -> Vec<u8> {
    let io_apic_id = cpus;
    let mut entries = Vec::new();
    for id in 0..cpus {
        let flags = if id == 0 { ENABLED | BOOTSTRAP } else { ENABLED };
        entries.push([&[PROCESSOR, id, APIC_VERSION, flags][..], &[0; 16]].concat());
    }
    entries.push([&[BUS, ISA_BUS][..], b"ISA   "].concat());
    entries.push([[IO_APIC_ENTRY, io_apic_id, APIC_VERSION, ENABLED], IO_APIC.to_le_bytes()].concat());
    // With no flags a line uses its bus's default trigger mode, and ISA lines are edge-triggered.
    entries.extend(
        (0..IO_APIC_LINES).map(|line| vec![IO_INTERRUPT, VECTORED, 0, 0, ISA_BUS, line, io_apic_id, line]),
    );
    entries.push(vec![LOCAL_INTERRUPT, EXTERNAL, 0, 0, ISA_BUS, 0, 0, 0]);
    entries.push(vec![LOCAL_INTERRUPT, NMI, 0, 0, ISA_BUS, 0, ALL_PROCESSORS, 1]);

    let body = entries.concat();
    let table = [
        b"PCMP",
        &(44 + body.len() as u16).to_le_bytes()[..],
        &[REVISION, 0],
        b"MICROAGT",
        b"microagent  ",
        &[0; 6],
        &(entries.len() as u16).to_le_bytes(),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &body,
    ];
    with_checksum(table.concat(), 7)
}

/// Sets the byte at `index` so that all the bytes add up to zero.
fn with_checksum(mut bytes: Vec<u8>, index: usize) -> Vec<u8> {
    bytes[index] = bytes.iter().fold(0u8, |sum, byte| sum.wrapping_sub(*byte));
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_table_states_its_length_sums_to_zero_and_fits_its_page() {
        let table = configuration(crate::MAX_CPUS);
        assert_eq!(usize::from(u16::from_le_bytes([table[4], table[5]])), table.len());
        assert!(table.len() <= 0x1000);
        for bytes in [table, floating_pointer(0x9_f000)] {
            assert_eq!(bytes.iter().map(|byte| u32::from(*byte)).sum::<u32>() % 256, 0);
        }
    }
}
