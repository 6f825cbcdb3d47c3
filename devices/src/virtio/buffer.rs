//! The two halves of a request, as streams over guest memory.
//!
//! The guest can change that memory at any moment, so no Rust reference to it is ever made. Bytes
//! are copied out once, or handed to the host kernel by address.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};

use base::os::files::read_if_cached;
use base::os::memory::{Advice, advise};
use libc::{c_int, iovec};
use vm_memory::bitmap::MS;
use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileSlice};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Fault, Memory};

type Slice<'a> = VolatileSlice<'a, MS<'a, Memory>>;

/// Bounds-checked ranges of guest memory, consumed from the front.
#[derive(Debug)]
pub(super) struct Ranges {
    memory: Memory,
    ranges: VecDeque<(u64, usize)>,
    len: usize,
}

impl Ranges {
    pub fn new(memory: &Memory) -> Self {
        Self { memory: memory.clone(), ranges: VecDeque::new(), len: 0 }
    }

    pub fn push(&mut self, address: GuestAddress, len: usize) -> Result<(), Fault> {
        if len > 0 {
            self.memory.get_slice(address, len).map_err(|_| Fault::Driver("a buffer outside its memory"))?;
            self.ranges.push_back((address.0, len));
            self.len += len;
        }
        Ok(())
    }

    /// The memory behind the first `limit` bytes.
    fn slices(&self, mut limit: usize) -> impl Iterator<Item = Slice<'_>> {
        self.ranges.iter().map_while(move |&(address, len)| {
            let len = len.min(limit);
            if len == 0 {
                return None;
            }
            limit -= len;
            self.memory.get_slice(GuestAddress(address), len).ok()
        })
    }

    /// Drops up to `count` bytes from the front, passing each range to `taken`.
    fn consume(&mut self, mut count: usize, mut taken: impl FnMut(u64, usize)) {
        while count > 0
            && let Some((address, len)) = self.ranges.front_mut()
        {
            let step = count.min(*len);
            taken(*address, step);
            *address += step as u64;
            *len -= step;
            count -= step;
            self.len -= step;
            if *len == 0 {
                self.ranges.pop_front();
            }
        }
    }

    fn advance(&mut self, count: usize) -> usize {
        self.consume(count, |_, _| {});
        count
    }

    /// Runs a vectored system call on the first `limit` bytes, and returns its count.
    fn system_call(&self, limit: usize, call: impl Fn(*const iovec, c_int) -> isize) -> io::Result<usize> {
        let vector = |slice: Slice<'_>| iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        };
        let vectors: Vec<iovec> = self.slices(limit).map(vector).collect();
        let count = c_int::try_from(vectors.len()).map_err(io::Error::other)?;
        loop {
            match usize::try_from(call(vectors.as_ptr(), count)).map_err(|_| io::Error::last_os_error()) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}

/// Repeats `step(offset, bytes_left)` until it has moved `len` bytes.
fn repeat_at(
    offset: u64,
    len: usize,
    mut step: impl FnMut(i64, usize) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        let at = i64::try_from(offset.saturating_add(done as u64)).map_err(io::Error::other)?;
        match step(at, len - done)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            moved => done += moved,
        }
    }
    Ok(())
}

/// The part of a request that the device reads.
#[derive(Debug)]
pub struct Reader(pub(super) Ranges);

#[expect(unsafe_code, reason = "the kernel copies straight from guest memory")]
impl Reader {
    /// The number of bytes not yet read.
    pub fn remaining(&self) -> usize {
        self.0.len
    }

    /// Copies out a structure, so that the guest cannot change it after it is checked.
    #[doc(hidden)]
    pub fn get<T: FromBytes + IntoBytes>(&mut self) -> Result<T, Fault> {
        let mut value = T::new_zeroed();
        self.read_exact(value.as_mut_bytes()).map_err(|_| Fault::Driver("a request that is too short"))?;
        Ok(value)
    }

    /// Writes the next `len` bytes to `file` at `offset`.
    pub fn copy_to_file(&mut self, file: impl AsFd, offset: u64, len: usize) -> io::Result<()> {
        let fd = file.as_fd().as_raw_fd();
        repeat_at(offset, len, |at, left| {
            // SAFETY: the vectors lie in guest memory, which `self` keeps mapped.
            let count =
                self.0.system_call(left, |vectors, n| unsafe { libc::pwritev(fd, vectors, n, at) })?;
            Ok(self.0.advance(count))
        })
    }

    /// Writes up to `limit` bytes to `stream` in one system call, and returns how many.
    pub fn send_to(&mut self, stream: impl AsFd, limit: usize) -> io::Result<usize> {
        let fd = stream.as_fd().as_raw_fd();
        // SAFETY: the vectors lie in guest memory, which `self` keeps mapped.
        let count = self.0.system_call(limit, |vectors, n| unsafe { libc::writev(fd, vectors, n) })?;
        Ok(self.0.advance(count))
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut count = 0;
        for slice in self.0.slices(buffer.len()) {
            count += slice.copy_to(buffer.get_mut(count..).unwrap_or_default());
        }
        Ok(self.0.advance(count))
    }
}

/// The part of a request that the device writes. This is a device's only way to change guest memory.
#[derive(Debug)]
pub struct Writer(pub(super) Ranges);

#[expect(unsafe_code, reason = "the kernel copies straight into guest memory")]
impl Writer {
    /// The number of bytes not yet written.
    pub fn remaining(&self) -> usize {
        self.0.len
    }

    /// Writes a structure.
    #[doc(hidden)]
    pub fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> Result<(), Fault> {
        self.write_all(value.as_bytes()).map_err(|_| Fault::Driver("too little room for the reply"))
    }

    /// Sets aside up to `len` bytes, to be written in any order with what follows them.
    pub fn reserve(&mut self, len: usize) -> Writer {
        let mut front = Ranges::new(&self.0.memory);
        self.0.consume(len, |address, len| {
            front.ranges.push_back((address, len));
            front.len += len;
        });
        Writer(front)
    }

    /// Fills the next `len` bytes from `file` at `offset`.
    pub fn copy_from_file(&mut self, file: impl AsFd, offset: u64, len: usize) -> io::Result<()> {
        let fd = file.as_fd().as_raw_fd();
        repeat_at(offset, len, |at, left| {
            // SAFETY: the vectors lie in guest memory, which `self` keeps mapped and nothing borrows.
            let count = self.0.system_call(left, |vectors, n| unsafe { libc::preadv(fd, vectors, n, at) })?;
            Ok(self.0.advance(count))
        })
    }

    /// The same, but it stops with `WouldBlock` at the first byte that the host does not have in memory.
    pub(crate) fn copy_from_cache(&mut self, file: impl AsFd, offset: u64, len: usize) -> io::Result<()> {
        let fd = file.as_fd().as_raw_fd();
        repeat_at(offset, len, |at, left| {
            // SAFETY: the vectors lie in guest memory, which `self` keeps mapped and nothing borrows.
            match self.0.system_call(left, |vectors, n| unsafe { read_if_cached(fd, vectors, n, at) })? {
                // Linux 5.9 and 5.10 report a miss as the end of the file.
                0 => Err(ErrorKind::WouldBlock.into()),
                count => Ok(self.0.advance(count)),
            }
        })
    }

    /// Reads up to `limit` bytes from `stream` in one system call, and returns how many.
    pub fn receive_from(&mut self, stream: impl AsFd, limit: usize) -> io::Result<usize> {
        let fd = stream.as_fd().as_raw_fd();
        // SAFETY: the vectors lie in guest memory, which `self` keeps mapped and nothing borrows.
        let count = self.0.system_call(limit, |vectors, n| unsafe { libc::readv(fd, vectors, n) })?;
        Ok(self.0.advance(count))
    }

    /// Returns every whole page of the remaining buffer to the host. The pages' contents are lost.
    pub fn release(&mut self) {
        let page = rustix::param::page_size();
        for slice in self.0.slices(self.0.len) {
            let start = slice.ptr_guard_mut().as_ptr();
            let skipped = start.align_offset(page);
            let len = slice.len().saturating_sub(skipped) / page * page;
            // SAFETY: the pages lie in guest memory, which stays mapped and which nothing borrows.
            unsafe { advise(start.wrapping_add(skipped), len, Advice::Unneeded) };
        }
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut count = 0;
        for slice in self.0.slices(bytes.len()) {
            slice.copy_from(bytes.get(count..).unwrap_or_default());
            count += slice.len();
        }
        Ok(self.0.advance(count))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
