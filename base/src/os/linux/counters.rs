//! Counts what the kernel does for this thread, and for every thread and process that it starts afterwards.

use std::{fs, io};

use perf_event::events::Software;
use perf_event::{Builder, Counter};

/// From `linux/perf_event.h`.
const PERF_TYPE_TRACEPOINT: u32 = 2;

/// A guest's access to a page that the host has not yet mapped for it.
const GUEST_FAULT: &str =
    if cfg!(target_arch = "x86_64") { "kvm/kvm_page_fault" } else { "kvm/kvm_guest_fault" };

/// The kernel's counters of VM exits, page faults, system calls and fsyncs.
pub struct Counters(Vec<Quantity>);

struct Quantity {
    name: &'static str,
    /// It is the sum of these.
    counters: Vec<Counter>,
    last_total: u64,
}

impl Counters {
    /// Starts counting. This needs root, and tracefs. Guests' exits and faults are counted only `with_kvm`.
    pub fn open(with_kvm: bool) -> io::Result<Self> {
        let mut quantities = Vec::new();
        let mut add = |name, counters| quantities.push(Quantity { name, counters, last_total: 0 });
        if with_kvm {
            add("VM exits", vec![tracepoint("kvm/kvm_exit")?]);
            add("guest faults", vec![tracepoint(GUEST_FAULT)?]);
        }
        add("system calls", vec![tracepoint("raw_syscalls/sys_enter")?]);
        add("host faults", vec![start(Builder::new().kind(Software::PAGE_FAULTS))?]);
        add(
            "fsyncs",
            vec![tracepoint("syscalls/sys_enter_fsync")?, tracepoint("syscalls/sys_enter_fdatasync")?],
        );
        Ok(Self(quantities))
    }

    /// The name of each quantity, and how much it has grown since the last call.
    pub fn take(&mut self) -> io::Result<Vec<(&'static str, u64)>> {
        let mut counts = Vec::new();
        for quantity in &mut self.0 {
            let total = quantity.counters.iter_mut().map(Counter::read).sum::<io::Result<u64>>()?;
            counts.push((quantity.name, total.saturating_sub(quantity.last_total)));
            quantity.last_total = total;
        }
        Ok(counts)
    }
}

fn tracepoint(name: &str) -> io::Result<Counter> {
    let path = format!("/sys/kernel/tracing/events/{name}/id");
    let id = fs::read_to_string(&path)
        .map_err(|error| io::Error::new(error.kind(), format!("{path}: {error}")))?;
    let mut builder = Builder::new();
    builder.attrs_mut().type_ = PERF_TYPE_TRACEPOINT;
    builder.attrs_mut().config = id.trim().parse().map_err(io::Error::other)?;
    start(builder)
}

fn start(mut builder: Builder<'_>) -> io::Result<Counter> {
    builder.inherit(true).include_kernel().enabled(true);
    builder.build()
}
