//! The guest's disks, by their serial numbers. Device names depend on the order of probing, which
//! differs between back ends.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Disks(BTreeMap<String, String>);

impl Disks {
    pub fn find() -> io::Result<Self> {
        let named = |entry: fs::DirEntry| {
            let serial = fs::read_to_string(entry.path().join("serial")).ok()?;
            Some((serial, format!("/dev/{}", entry.file_name().display())))
        };
        Ok(Self(fs::read_dir("/sys/block")?.flatten().filter_map(named).collect()))
    }

    /// After a warm start a disk is empty until the kernel has dealt with the interrupt that says
    /// otherwise. That comes before the host's first word, so this seldom has to wait.
    pub fn path(&self, serial: &str) -> Result<&str> {
        let path = self.0.get(serial).with_context(|| format!("no disk has the serial number {serial}"))?;
        let started = Instant::now();
        while File::open(path)?.seek(SeekFrom::End(0))? == 0 && started.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
        Ok(path)
    }
}
