//! Confinement on Linux: seccomp, Landlock, capabilities and resource limits.

mod emulator;
mod filter;
mod machine;
mod violation;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreated, RulesetError, Scope};
use rustix::process::Resource;
use rustix::thread::{self, CapabilitySet, CapabilitySets};

pub(crate) use self::emulator::{ON_STDIN, confine_emulator};
use self::filter::Filter;
pub use self::violation::forbidden_call;
use super::{HEADROOM, Layer, longest_file, lower};
use crate::Error;
use crate::error::During;

/// The newest Landlock that we have tested. An older kernel enforces the part that it knows.
const LANDLOCK: ABI = ABI::V6;

/// Confines this process to running a machine with this much memory and no disk longer than `disk_len`.
///
/// Call it before starting any thread. A system call that a machine does not need then ends the
/// process, and [`forbidden_call`] names it.
pub fn confine(memory_mib: u32, disk_len: u64) -> Result<Vec<Layer>, Error> {
    machine::run_lazy_initialization();
    violation::install_sigsys_handler().during("confine the machine")?;

    let memory = u64::from(memory_mib) << 20;
    let mut restrictions = Restrictions {
        ruleset: deny_all().map_err(io::Error::other).during("confine the machine")?.into(),
        limits: vec![
            (Resource::Data, memory + HEADROOM),
            // Under QEMU each device maps the guest's memory, twice for a moment.
            (Resource::As, 16 * memory + HEADROOM),
            (Resource::Fsize, longest_file(memory_mib, disk_len)),
        ],
        filters: vec![machine::filter()],
    };
    restrictions.apply().during("confine the machine")?;
    Ok(layers(restrictions.ruleset.is_some()))
}

/// The layers that a machine has on this host.
pub fn available() -> Vec<Layer> {
    layers(deny_all().is_ok_and(|ruleset| Option::<OwnedFd>::from(ruleset).is_some()))
}

fn layers(has_landlock: bool) -> Vec<Layer> {
    let all = [Layer::Seccomp, Layer::Landlock, Layer::NoCapabilities, Layer::ResourceLimits];
    all.into_iter().filter(|layer| has_landlock || *layer != Layer::Landlock).collect()
}

fn deny_all() -> Result<RulesetCreated, RulesetError> {
    Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK))?
        .handle_access(AccessNet::from_all(LANDLOCK))?
        .scope(Scope::from_all(LANDLOCK))?
        .create()
}

/// All the confinement layers, prepared so that applying them takes only system calls.
struct Restrictions {
    /// Absent if the kernel has no Landlock.
    ruleset: Option<OwnedFd>,
    limits: Vec<(Resource, u64)>,
    filters: Vec<Filter>,
}

impl Restrictions {
    /// It takes no lock and does not allocate, so it can run between fork and exec.
    fn apply(&mut self) -> io::Result<()> {
        let zeroed = [Resource::Core, Resource::Msgqueue, Resource::Rtprio].map(|resource| (resource, 0));
        for (resource, limit) in self.limits.iter().chain(&zeroed) {
            lower(*resource, *limit)?;
        }

        // With this, not even root gets its capabilities back by starting a program.
        thread::set_no_new_privs(true)?;
        let empty = CapabilitySet::empty();
        thread::set_capabilities(
            None,
            CapabilitySets { effective: empty, permitted: empty, inheritable: empty },
        )?;

        if let Some(ruleset) = &self.ruleset {
            restrict_self(ruleset)?;
        }
        self.filters.iter_mut().try_for_each(Filter::install)
    }
}

#[expect(unsafe_code, reason = "the crate's own call consumes its ruleset, and may allocate")]
fn restrict_self(ruleset: &OwnedFd) -> io::Result<()> {
    // SAFETY: the call takes a descriptor and flags, and touches no memory.
    let result = unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
