//! `shout KERNEL INITRAMFS` is the `boot` example with one more device, that of `docs/tutorial.md`. It traces the
//! machine to `trace.jsonl`.

mod shout;

use std::error::Error;
use std::fs::{self, File};

use devices::Tracer;
use microagent_vmm::{Boot, MachineBuilder, Native};

fn main() -> Result<(), Box<dyn Error>> {
    let paths: Vec<_> = std::env::args_os().skip(1).collect();
    let [kernel, initramfs] = &paths[..] else { return Err("usage: shout KERNEL INITRAMFS".into()) };

    let builder =
        MachineBuilder::new().device(shout::Shout).tracer(Tracer::new(File::create("trace.jsonl")?));
    let boot = Boot::new(File::open(kernel)?).initramfs(fs::read(initramfs)?).arguments("quiet");
    let (mut machine, _controls) = builder.boot(Native::open()?, boot, std::io::stdout())?;
    Ok(machine.wait()?)
}
