//! What a run, a start, an exec and a fork each ask of the host's kernel.

use std::time::Duration;

use base::os::counters::Counters;

use super::report::Sample;
use super::temporary::{Temporary, run_true};
use super::trials::check_success;
use crate::api::host::Host;
use crate::api::status::Status;
use crate::config::{Backend, Exec};
use crate::spec::{Fork, Spec, Start};
use crate::{Error, ErrorKind, Result};

/// Lets the last operation's teardown finish, so that the next is not charged for it.
const SETTLING_TIME: Duration = Duration::from_millis(200);

pub fn sample(host: &Host, spec: &Spec) -> Result<(Sample, Status)> {
    let with_kvm = host.context.select_backend()?.backend() == Backend::Kvm;
    let mut counters = Counters::open(with_kvm).map_err(cannot_count)?;
    let mut sample = Sample::new();
    let mut count = |name: &'static str, operation: &dyn Fn() -> Result<()>| {
        std::thread::sleep(SETTLING_TIME);
        counters.take().map_err(cannot_count)?;
        operation()?;
        let counts = counters.take().map_err(cannot_count)?;
        sample.extend(counts.into_iter().map(|(unit, count)| (name, unit, count as f64)));
        Ok::<_, Error>(())
    };

    let run = spec.clone().entrypoint("true");
    count("run", &|| check_success(&host.spawn(&run, &Exec::default())?.wait()?.exit))?;

    let parent = Temporary::create(host, spec)?;
    count("start", &|| parent.launch(&Start::default().cold(spec.cold)).map(drop))?;
    // The first command also reads its program from the disk.
    run_true(&parent)?;
    count("exec", &|| run_true(&parent))?;

    let child = Temporary::named(host)?;
    count("fork", &|| parent.fork([child.name()], &Fork::default()).map(drop))?;
    Ok((sample, parent.status()?))
}

fn cannot_count(error: std::io::Error) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("cannot read the kernel's counters: {error}"),
        "Run this as root on Linux, with tracefs mounted on /sys/kernel/tracing.",
    )
}
