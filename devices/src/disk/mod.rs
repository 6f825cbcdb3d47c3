//! What a block device reads and writes: a raw file, under any number of copy-on-write layers.
//!
//! Only the top of that stack is ever written, so disks can share all the rest.

mod qcow2;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{RwLock, RwLockUpgradableReadGuard};

pub use self::qcow2::{Backing, Layer};
use self::qcow2::{CLUSTER, to_usize};
use crate::{Reader, Writer};

/// A handle to a disk. Clones share the same files. Any number of threads can read and flush it while one writes.
#[derive(Debug, Clone)]
pub struct Disk(Arc<RwLock<Stack>>);

#[derive(Debug)]
struct Stack {
    base: File,
    base_len: u64,
    layers: Vec<Layer>,
    /// Present while the file under the top layer has writes that are not durable. These read-only files then take the
    /// place of all that is under the top.
    lower_after_flush: Option<(File, Vec<Layer>)>,
    /// A machine that was killed can have left data under the top layer that the host has not yet written out.
    is_lower_synced: AtomicBool,
}

impl Disk {
    /// The raw file `base`, under `layers`, which are given lowest first. None may be shorter than
    /// what is under it.
    pub fn new(base: File, layers: Vec<Layer>) -> io::Result<Self> {
        let is_lower_synced = layers.is_empty().into();
        Ok(Self(Arc::new(RwLock::new(Stack {
            base_len: base.metadata()?.len(),
            base,
            layers,
            lower_after_flush: None,
            is_lower_synced,
        }))))
    }

    /// The disk's length in bytes.
    pub fn size(&self) -> u64 {
        let stack = self.0.read();
        stack.layers.last().map_or(stack.base_len, |top| top.len)
    }

    /// Makes every write so far durable.
    pub fn flush(&self) -> io::Result<()> {
        self.flush_covered()?;
        let stack = self.0.read();
        stack.flush_top_of(&stack.layers)
    }

    /// Writes to the top layer of `next` from now on. That must be empty, and the files under it must be this disk's,
    /// or have the same contents. Nothing is synced, so they are whole only after
    /// [`flush_covered`](Self::flush_covered).
    #[doc(hidden)]
    pub fn cover(&self, next: Self) -> io::Result<()> {
        let next = Arc::into_inner(next.0).map(RwLock::into_inner);
        let Stack { base, mut layers, .. } = next.ok_or(io::ErrorKind::ResourceBusy)?;
        let top = layers.pop().ok_or(io::ErrorKind::InvalidInput)?;

        self.flush_covered()?;
        let stack = &mut *self.0.write();
        stack.layers.push(top);
        stack.lower_after_flush = Some((base, layers));
        Ok(())
    }

    /// Makes durable all that is under the top layer. After a [`cover`](Self::cover), it closes the files that were written.
    #[doc(hidden)]
    pub fn flush_covered(&self) -> io::Result<()> {
        // One thread at a time has this kind of lock, and reads and writes go on beside it.
        let stack = self.0.upgradable_read();
        let Some((_, lower)) = stack.layers.split_last() else { return Ok(()) };
        if !stack.is_lower_synced.load(Ordering::Relaxed) {
            lower.iter().map(|layer| &layer.file).chain([&stack.base]).try_for_each(File::sync_data)?;
            stack.is_lower_synced.store(true, Ordering::Relaxed);
        }
        if stack.lower_after_flush.is_none() {
            return Ok(());
        }
        stack.flush_top_of(lower)?;

        let stack = &mut *RwLockUpgradableReadGuard::upgrade(stack);
        if let Some((base, mut layers)) = stack.lower_after_flush.take() {
            layers.extend(stack.layers.pop());
            (stack.base, stack.layers) = (base, layers);
        }
        Ok(())
    }

    pub(crate) fn read(&self, offset: u64, output: &mut Writer) -> io::Result<()> {
        self.read_with(offset, output, |output, file, at, len| output.copy_from_file(file, at, len))
    }

    /// Reads as far as the host has the data in memory, and then fails with `WouldBlock`.
    pub(crate) fn read_cached(&self, offset: u64, output: &mut Writer) -> io::Result<()> {
        self.read_with(offset, output, |output, file, at, len| output.copy_from_cache(file, at, len))
    }

    fn read_with(
        &self,
        mut offset: u64,
        output: &mut Writer,
        copy: fn(&mut Writer, &File, u64, usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let stack = self.0.read();
        while output.remaining() > 0 {
            let (location, len) = stack.find(offset, output.remaining() as u64)?;
            match location {
                Some((file, at)) => copy(output, file, at, to_usize(len))?,
                None => _ = io::copy(&mut io::repeat(0).take(len), output)?,
            }
            offset += len;
        }
        Ok(())
    }

    pub(crate) fn write(&self, offset: u64, input: &mut Reader) -> io::Result<()> {
        let stack = self.0.read();
        let len = input.remaining();
        let end = offset + len as u64;

        if !stack.layers.is_empty() {
            for edge in [offset, end] {
                if edge % CLUSTER != 0 {
                    stack.copy_up(edge)?;
                }
            }
        }

        match stack.layers.last() {
            Some(top) => {
                input.copy_to_file(&top.file, top.file_offset(offset), len)?;
                top.mark_allocated(offset..end)
            }
            None => input.copy_to_file(&stack.base, offset, len),
        }
    }

    /// Frees the range in the top layer. It then reads as zeros, except for partial clusters that only lower
    /// layers have.
    pub(crate) fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        let stack = self.0.read();
        let Some(top) = stack.layers.last() else {
            return base::os::files::punch_hole(&stack.base, offset, len);
        };
        top.free(offset..offset + len)?;

        // Clusters that have data in lower files become allocated holes in the top layer, so that their space
        // in the lower files can be freed too.
        let mut at = offset.next_multiple_of(CLUSTER);
        let end = (offset + len) / CLUSTER * CLUSTER;
        while at < end {
            let (location, len) = stack.find(at, end - at)?;
            let has_data = |(file, start): (&File, u64)| {
                rustix::fs::seek(file, rustix::fs::SeekFrom::Data(start)).is_ok_and(|data| data < start + len)
            };
            if location.is_some_and(has_data) {
                top.mark_allocated(at..at + len)?;
            }
            at += len;
        }
        Ok(())
    }
}

impl Stack {
    /// Flushes the last of `layers`, or else the base.
    fn flush_top_of(&self, layers: &[Layer]) -> io::Result<()> {
        layers.last().map_or_else(|| self.base.sync_data(), Layer::flush)
    }

    /// Returns the file and file offset of the data at `offset` (`None` if it reads as zeros), and how many of
    /// the `len` bytes are contiguous there.
    fn find(&self, offset: u64, mut len: u64) -> io::Result<(Option<(&File, u64)>, u64)> {
        for layer in self.layers.iter().rev() {
            let is_allocated;
            (is_allocated, len) = layer.allocation_at(offset, len)?;
            if is_allocated {
                return Ok((Some((&layer.file, layer.file_offset(offset))), len));
            }
        }
        Ok(match self.base_len.saturating_sub(offset) {
            0 => (None, len),
            left => (Some((&self.base, offset)), len.min(left)),
        })
    }

    /// Copies the cluster around `offset` to the top, before a part of it is written.
    fn copy_up(&self, offset: u64) -> io::Result<()> {
        let start = offset / CLUSTER * CLUSTER;
        let mut cluster = vec![0; to_usize(CLUSTER)];
        if let (Some((file, at)), len) = self.find(start, CLUSTER)? {
            file.read_exact_at(cluster.get_mut(..to_usize(len)).unwrap_or_default(), at)?;
        }

        let Some(top) = self.layers.last() else { return Ok(()) };
        top.file.write_all_at(&cluster, top.file_offset(start))?;
        top.mark_allocated(start..start + CLUSTER)
    }
}
