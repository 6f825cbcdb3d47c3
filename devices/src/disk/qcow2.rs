//! One copy-on-write layer, as a qcow2 file (version 3; QEMU's `docs/interop/qcow2`).
//!
//! The file is sparse, and everything in it has a fixed place:
//!
//! ```text
//! header | refcount table | refcounts | L1 table | L2 tables | data, at the disk's own offsets
//! ```
//!
//! So there is no allocator, and no offset is ever taken from the file. A cluster is one 4 KiB
//! block of the guest's, so a write copies nothing. Any qcow2 tool can read a layer, but one that
//! another tool has written to is refused.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use rustix::fs::{SeekFrom, seek};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes};

pub const CLUSTER: u64 = 4096;

/// The entries in one cluster of any table.
const ENTRIES: u64 = CLUSTER / 8;

/// Marks an entry whose cluster has one reference.
const COPIED: u64 = 1 << 63;

const BACKING_FORMAT_EXTENSION: u32 = 0xe279_2aca;
const BACKING_NAME_AT: u64 = 256;

/// One bit for each cluster of an L2 table, set if the layer has it. Refcounts are one bit wide, so the
/// bitmap is also those clusters' refcounts.
type Bitmap = [u8; 64];

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: U32,
    backing_name_at: U64,
    backing_name_len: U32,
    cluster_bits: U32,
    len: U64,
    encryption: U32,
    l1_entries: U32,
    l1_at: U64,
    refcount_table_at: U64,
    refcount_table_clusters: U32,
    snapshots_and_features: [u8; 36],
    refcount_order: U32,
    header_len: U32,
    extension: U32,
    extension_len: U32,
    backing_format: [u8; 8],
}

/// The backing file named in a layer's header. It is for other qcow2 tools, and is never read back.
#[derive(Debug, Clone, Copy)]
#[doc(hidden)]
pub enum Backing<'a> {
    /// The raw file of this name, in the same folder.
    Raw(&'a str),
    /// The layer of this name.
    Layer(&'a str),
}

/// The clusters at which each part of the file starts.
#[derive(Debug)]
struct Layout {
    refcounts: u64,
    l1: u64,
    l2: Range<u64>,
    data: u64,
}

impl Layout {
    fn of(len: u64) -> Self {
        let tables = len.div_ceil(ENTRIES * CLUSTER);
        let refcount_blocks = tables * (ENTRIES + 2) / (CLUSTER * 8) + 2;
        let refcounts = 1 + refcount_blocks.div_ceil(ENTRIES);
        let l1 = refcounts + refcount_blocks;
        let l2 = l1 + tables.div_ceil(ENTRIES);
        Self { refcounts, l1, l2: l2..l2 + tables, data: (l2 + tables).next_multiple_of(ENTRIES) }
    }
}

/// A copy-on-write layer of a [`Disk`](super::Disk).
#[derive(Debug)]
pub struct Layer {
    pub(super) file: File,
    pub(super) len: u64,
    layout: Layout,
    tables: Mutex<Tables>,
    /// Held for the whole of a flush.
    flushing: Mutex<()>,
}

/// The L2 tables that have been read, by their numbers.
#[derive(Debug, Default)]
struct Tables {
    bitmaps: HashMap<u64, Bitmap>,
    /// Those that have changed since the last flush began.
    dirty: BTreeSet<u64>,
}

fn entry(cluster: u64) -> U64 {
    ((cluster * CLUSTER) | COPIED).into()
}

fn bit(bitmap: &Bitmap, cluster: u64) -> bool {
    bitmap.get(to_usize(cluster % ENTRIES / 8)).is_some_and(|byte| byte >> (cluster % 8) & 1 == 1)
}

fn set_bit(bitmap: &mut [u8], number: u64) {
    if let Some(byte) = bitmap.get_mut(to_usize(number / 8)) {
        *byte |= 1 << (number % 8);
    }
}

pub fn to_usize(number: u64) -> usize {
    number.try_into().unwrap_or(usize::MAX)
}

impl Layer {
    /// Makes the empty `file` a layer of `len` bytes that holds nothing. It is not yet synced.
    pub fn create(file: File, len: u64, backing: Backing<'_>) -> io::Result<Self> {
        let layout = Layout::of(len);
        file.set_len(layout.data * CLUSTER + len.next_multiple_of(CLUSTER))?;

        let blocks: Vec<U64> = (layout.refcounts..layout.l1).map(|block| (block * CLUSTER).into()).collect();
        let mut in_use = vec![u8::MAX; to_usize(layout.l2.end / 8)];
        in_use.push((1 << (layout.l2.end % 8)) - 1);
        file.write_all_at(blocks.as_bytes(), CLUSTER)?;
        file.write_all_at(&in_use, layout.refcounts * CLUSTER)?;
        let l1_entries: Vec<U64> = layout.l2.clone().map(entry).collect();
        file.write_all_at(l1_entries.as_bytes(), layout.l1 * CLUSTER)?;

        let layer = Self::open(file, len)?;
        layer.set_backing(backing)?;
        Ok(layer)
    }

    /// Opens a layer that was [created](Self::create) with this `len`.
    pub fn open(file: File, len: u64) -> io::Result<Self> {
        let layout = Layout::of(len);
        if file.metadata()?.len() != layout.data * CLUSTER + len.next_multiple_of(CLUSTER) {
            return Err(damaged());
        }
        Ok(Self { file, len, layout, tables: Mutex::default(), flushing: Mutex::default() })
    }

    /// Returns the layer's file. Writes since the last flush are lost.
    pub fn into_file(self) -> File {
        self.file
    }

    /// Writes the layer's header, which names `backing`.
    #[doc(hidden)]
    pub fn set_backing(&self, backing: Backing<'_>) -> io::Result<()> {
        let (name, backing_format, format_len) = match backing {
            Backing::Raw(name) => (name, *b"raw\0\0\0\0\0", 3),
            Backing::Layer(name) => (name, *b"qcow2\0\0\0", 5),
        };
        let to_u32 = |number: u64| u32::try_from(number).map(U32::new).map_err(io::Error::other);
        let header = Header {
            magic: *b"QFI\xfb",
            version: 3.into(),
            backing_name_at: BACKING_NAME_AT.into(),
            backing_name_len: to_u32(name.len() as u64)?,
            cluster_bits: CLUSTER.ilog2().into(),
            len: self.len.into(),
            l1_entries: to_u32(self.layout.l2.end - self.layout.l2.start)?,
            l1_at: (self.layout.l1 * CLUSTER).into(),
            refcount_table_at: CLUSTER.into(),
            refcount_table_clusters: to_u32(self.layout.refcounts - 1)?,
            header_len: to_u32(std::mem::offset_of!(Header, extension) as u64)?,
            extension: BACKING_FORMAT_EXTENSION.into(),
            extension_len: format_len.into(),
            backing_format,
            ..Header::new_zeroed()
        };

        let mut bytes = header.as_bytes().to_vec();
        bytes.resize(to_usize(BACKING_NAME_AT), 0);
        self.file.write_all_at(&[&bytes, name.as_bytes()].concat(), 0)
    }

    /// Where the disk's byte at `offset` is in the file, if the layer holds it.
    pub(super) fn file_offset(&self, offset: u64) -> u64 {
        self.layout.data * CLUSTER + offset
    }

    /// Returns whether the byte at `offset` is allocated in this layer, and how many bytes from there, up to
    /// `limit`, have the same status.
    pub(super) fn allocation_at(&self, offset: u64, limit: u64) -> io::Result<(bool, u64)> {
        if offset >= self.len {
            return Ok((false, limit));
        }

        let first = offset / CLUSTER;
        let bitmap = *self.table(&mut self.tables.lock(), first / ENTRIES)?;
        let is_allocated = bit(&bitmap, first);

        let table_end = (first + 1).next_multiple_of(ENTRIES);
        let last = (offset + limit).min(self.len).div_ceil(CLUSTER).min(table_end);
        let end = (first..last).find(|cluster| bit(&bitmap, *cluster) != is_allocated).unwrap_or(last);
        Ok((is_allocated, limit.min(end * CLUSTER - offset)))
    }

    /// Marks every cluster that `range` touches as allocated. Each must have been written in full.
    pub(super) fn mark_allocated(&self, range: Range<u64>) -> io::Result<()> {
        let tables = &mut *self.tables.lock();
        for cluster in range.start / CLUSTER..range.end.div_ceil(CLUSTER) {
            let bitmap = self.table(tables, cluster / ENTRIES)?;
            if !bit(bitmap, cluster) {
                set_bit(bitmap, cluster % ENTRIES);
                tables.dirty.insert(cluster / ENTRIES);
            }
        }
        Ok(())
    }

    fn table<'a>(&self, tables: &'a mut Tables, table: u64) -> io::Result<&'a mut Bitmap> {
        let missing = match tables.bitmaps.entry(table) {
            Entry::Occupied(found) => return Ok(found.into_mut()),
            Entry::Vacant(missing) => missing,
        };
        let mut entries = [U64::ZERO; 512];
        self.file.read_exact_at(entries.as_mut_bytes(), (self.layout.l2.start + table) * CLUSTER)?;

        let mut bitmap = [0; 64];
        for (found, number) in entries.into_iter().zip(0..).filter(|(found, _)| *found != U64::ZERO) {
            if found != entry(self.layout.data + table * ENTRIES + number) {
                return Err(damaged());
            }
            set_bit(&mut bitmap, number);
        }
        Ok(missing.insert(bitmap))
    }

    /// Makes durable every write that has finished. Others may go on meanwhile.
    pub(super) fn flush(&self) -> io::Result<()> {
        let _flushing = self.flushing.lock();
        let changed: Vec<(u64, Bitmap)> = {
            let Tables { bitmaps, dirty } = &mut *self.tables.lock();
            std::mem::take(dirty)
                .into_iter()
                .filter_map(|table| Some((table, *bitmaps.get(&table)?)))
                .collect()
        };
        self.store_tables(&changed)
            .inspect_err(|_| self.tables.lock().dirty.extend(changed.iter().map(|(table, _)| table)))
    }

    /// The data is made durable before the tables that point to it, so a crash leaves each cluster
    /// either old or new.
    fn store_tables(&self, changed: &[(u64, Bitmap)]) -> io::Result<()> {
        let first_of = |table| self.layout.data + table * ENTRIES;
        for (table, bitmap) in changed {
            self.file.write_all_at(bitmap, self.layout.refcounts * CLUSTER + first_of(table) / 8)?;
        }
        self.file.sync_data()?;
        if changed.is_empty() {
            return Ok(());
        }
        for (table, bitmap) in changed {
            let entry =
                |number| if bit(bitmap, number) { entry(first_of(table) + number) } else { U64::ZERO };
            let entries: Vec<_> = (0..ENTRIES).map(entry).collect();
            self.file.write_all_at(entries.as_bytes(), (self.layout.l2.start + table) * CLUSTER)?;
        }
        self.file.sync_data()
    }

    /// Merges `layers`, given lowest first, into this one, and syncs. Clusters that this layer has are kept.
    pub fn absorb(&mut self, layers: Vec<Self>) -> io::Result<()> {
        let mut buffer = Vec::new();
        for layer in layers.into_iter().rev() {
            for Range { start: mut at, end } in layer.held_ranges()? {
                while at < end {
                    let (is_allocated, len) = self.allocation_at(at, end - at)?;
                    if !is_allocated {
                        buffer.resize(to_usize(len), 0);
                        layer.file.read_exact_at(&mut buffer, layer.file_offset(at))?;
                        self.write_sparsely(&buffer, at)?;
                        self.mark_allocated(at..at + len)?;
                    }
                    at += len;
                }
            }
        }
        self.flush()
    }

    /// Writes where nothing has been written yet, and leaves clusters of zeros as holes.
    fn write_sparsely(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        for (cluster, at) in bytes.chunks(to_usize(CLUSTER)).zip((offset..).step_by(to_usize(CLUSTER))) {
            if cluster.iter().any(|byte| *byte != 0) {
                self.file.write_all_at(cluster, self.file_offset(at))?;
            }
        }
        Ok(())
    }

    /// The byte ranges of the disk that are allocated in this layer, in order.
    #[doc(hidden)]
    pub fn held_ranges(&self) -> io::Result<Vec<Range<u64>>> {
        let mut ranges = Vec::new();
        let mut next = self.next_table(0)?;
        while let Some(table) = next {
            let mut at = table * ENTRIES * CLUSTER;
            let end = self.len.min((table + 1) * ENTRIES * CLUSTER);
            while at < end {
                let (is_allocated, len) = self.allocation_at(at, end - at)?;
                if is_allocated {
                    ranges.push(at..at + len);
                }
                at += len;
            }
            next = self.next_table(table + 1)?;
        }
        Ok(ranges)
    }

    /// Reads bytes of the disk that are allocated in this layer.
    #[doc(hidden)]
    pub fn read_held(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(bytes, self.file_offset(offset))
    }

    /// Punches a hole over `range` of the disk. Allocated clusters there then read as zeros.
    #[doc(hidden)]
    pub fn free(&self, range: Range<u64>) -> io::Result<()> {
        base::os::files::punch_hole(&self.file, self.file_offset(range.start), range.end - range.start)
    }

    /// The first table from `from` on that is not a hole.
    fn next_table(&self, from: u64) -> io::Result<Option<u64>> {
        let tables = &self.layout.l2;
        match seek(&self.file, SeekFrom::Data((tables.start + from) * CLUSTER)) {
            Err(rustix::io::Errno::NXIO) => Ok(None),
            found => Ok(Some(found? / CLUSTER).filter(|at| tables.contains(at)).map(|at| at - tables.start)),
        }
    }
}

fn damaged() -> io::Error {
    io::Error::new(
        ErrorKind::InvalidData,
        "a layer of the disk is cut short, or another program has written to it",
    )
}
