//! What a block device reads and writes: a raw file, under any number of copy-on-write layers.
//!
//! Only the top of that stack is ever written, so disks can share all the rest.

mod qcow2;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;

pub use self::qcow2::{Backing, Layer};
use self::qcow2::{CLUSTER, index};
use crate::{Reader, Writer};

/// A disk. Its clones are the same disk.
#[derive(Debug, Clone)]
pub struct Disk(Arc<Mutex<Stack>>);

#[derive(Debug)]
struct Stack {
    base: File,
    base_len: u64,
    layers: Vec<Layer>,
}

impl Disk {
    /// The raw file `base`, under `layers`, which are given lowest first. None may be shorter than
    /// what is under it.
    pub fn new(base: File, layers: Vec<Layer>) -> io::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(Stack { base_len: base.metadata()?.len(), base, layers }))))
    }

    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        let stack = self.0.lock();
        stack.layers.last().map_or(stack.base_len, |top| top.len)
    }

    /// Makes every write so far durable.
    pub fn flush(&self) -> io::Result<()> {
        let stack = &mut *self.0.lock();
        stack.layers.last_mut().map_or_else(|| stack.base.sync_data(), Layer::flush)
    }

    /// Takes over the files of `other`, which must hold the same bytes.
    #[doc(hidden)]
    pub fn replace(&self, other: Self) {
        std::mem::swap(&mut *self.0.lock(), &mut *other.0.lock());
    }

    pub(crate) fn read(&self, mut offset: u64, output: &mut Writer) -> io::Result<()> {
        let stack = &mut *self.0.lock();
        while output.remaining() > 0 {
            let (place, len) = stack.find(offset, output.remaining() as u64)?;
            match place {
                Some((file, at)) => output.copy_from_file(file, at, index(len))?,
                None => _ = io::copy(&mut io::repeat(0).take(len), output)?,
            }
            offset += len;
        }
        Ok(())
    }

    pub(crate) fn write(&self, offset: u64, input: &mut Reader) -> io::Result<()> {
        let (stack, len) = (&mut *self.0.lock(), input.remaining());
        let end = offset + len as u64;
        if !stack.layers.is_empty() {
            [offset, end]
                .into_iter()
                .filter(|edge| edge % CLUSTER != 0)
                .try_for_each(|edge| stack.raise(edge))?;
        }
        match stack.layers.last_mut() {
            Some(top) => {
                input.copy_to_file(&top.file, top.place_of(offset), len).and_then(|()| top.hold(offset..end))
            }
            None => input.copy_to_file(&stack.base, offset, len),
        }
    }

    /// Frees the top's space. The range then reads as zeros, but for parts of clusters that only lower layers hold.
    pub(crate) fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        let stack = &mut *self.0.lock();
        let Some(top) = stack.layers.last() else {
            return base::os::files::punch_hole(&stack.base, offset, len);
        };
        top.free(offset..offset + len)?;

        // The top takes over, as holes, whatever the files under it have there. Their space can then be freed too.
        let (mut at, end) = (offset.next_multiple_of(CLUSTER), (offset + len) / CLUSTER * CLUSTER);
        while at < end {
            let (place, len) = stack.find(at, end - at)?;
            let has_data = |(file, start): (&File, u64)| {
                rustix::fs::seek(file, rustix::fs::SeekFrom::Data(start)).is_ok_and(|data| data < start + len)
            };
            if place.is_some_and(has_data) {
                stack.layers.last_mut().map_or(Ok(()), |top| top.hold(at..at + len))?;
            }
            at += len;
        }
        Ok(())
    }
}

impl Stack {
    /// Where the bytes from `offset` are, unless they are zeros, and how many of `len` are there.
    fn find(&mut self, offset: u64, mut len: u64) -> io::Result<(Option<(&File, u64)>, u64)> {
        for layer in self.layers.iter_mut().rev() {
            let is_held;
            (is_held, len) = layer.run(offset, len)?;
            if is_held {
                return Ok((Some((&layer.file, layer.place_of(offset))), len));
            }
        }
        Ok(match self.base_len.saturating_sub(offset) {
            0 => (None, len),
            left => (Some((&self.base, offset)), len.min(left)),
        })
    }

    /// Copies the cluster around `offset` to the top, before a part of it is written.
    fn raise(&mut self, offset: u64) -> io::Result<()> {
        let (start, mut cluster) = (offset / CLUSTER * CLUSTER, vec![0; index(CLUSTER)]);
        if let (Some((file, at)), len) = self.find(start, CLUSTER)? {
            file.read_exact_at(cluster.get_mut(..index(len)).unwrap_or_default(), at)?;
        }
        let Some(top) = self.layers.last_mut() else { return Ok(()) };
        top.file.write_all_at(&cluster, top.place_of(start)).and_then(|()| top.hold(start..start + CLUSTER))
    }
}
