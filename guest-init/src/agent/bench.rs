//! Work for `microagent perf` to time. It goes straight to the devices, with no program in between.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::{Duration, Instant};

use protocol::agent::{Answer, DiskBench};
use protocol::frame::{self, CHUNK, Receiver, Stream};
use socket2::Socket;

const PAGE: usize = 4096;

/// A prime, so that stepping by it visits every block of a span before any comes again.
const STRIDE: u64 = 7919;

pub fn disk(bench: DiskBench) -> io::Result<Duration> {
    let DiskBench { span, block, count, write, flush_every } = bench;
    let mut options = File::options();
    let file = options.read(true).write(true).create(true).custom_flags(libc::O_DIRECT).open("/drill")?;
    let mut memory = vec![0x5a; block as usize + PAGE];
    let start = memory.as_ptr().align_offset(PAGE);
    let buffer = &mut memory[start..][..block as usize];

    let blocks = u64::from(span / block);
    let stride = if u64::from(count) == blocks { 1 } else { STRIDE };
    let started = Instant::now();
    for number in 0..count {
        let offset = u64::from(number) * stride % blocks * u64::from(block);
        if write { file.write_all_at(buffer, offset) } else { file.read_exact_at(buffer, offset) }?;
        if (number + 1).is_multiple_of(flush_every) {
            file.sync_data()?;
        }
    }
    Ok(started.elapsed())
}

pub fn stream(frames: &mut Receiver<&Socket>, take: u32, give: u32) -> io::Result<()> {
    let connection = *frames.source();
    let data = vec![0x5a; CHUNK];
    loop {
        let mut taken = 0;
        while taken < take as usize {
            frames.receive::<()>()?.ok_or(io::ErrorKind::UnexpectedEof)?;
            taken += frames.data().len();
        }
        for start in (0..give as usize).step_by(CHUNK) {
            frame::send_data(connection, Stream::Stdout, &data[..CHUNK.min(give as usize - start)])?;
        }
        frame::send(connection, &Answer::Ok(()))?;
    }
}
