//! `boot KERNEL INITRAMFS` runs Linux with this crate alone, and shows its console until it powers off.

use std::error::Error;
use std::fs::{self, File};

use microagent_vmm::{Boot, MachineBuilder, Native};

fn main() -> Result<(), Box<dyn Error>> {
    let paths: Vec<_> = std::env::args_os().skip(1).collect();
    let [kernel, initramfs] = &paths[..] else { return Err("usage: boot KERNEL INITRAMFS".into()) };

    let boot = Boot::new(File::open(kernel)?).initramfs(fs::read(initramfs)?).arguments("quiet");
    let (mut machine, _controls) = MachineBuilder::new().boot(Native::open()?, boot, std::io::stdout())?;
    Ok(machine.wait()?)
}
