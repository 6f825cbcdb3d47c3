//! Seccomp filters, from tables of system calls.

use std::io;

use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp};
use seccompiler::{SeccompCondition, SeccompFilter, SeccompRule, sock_filter};

/// Stands for the ID of the process that installs the filter. Linux's own IDs are much lower.
pub const OWN_PID: u64 = 0x7fff_c0de;

/// `__X32_SYSCALL_BIT`, which gives each call a second number.
const X32: u32 = 0x4000_0000;

/// A test of the argument at an index. Only its low 32 bits count, as they do for the kernel in every
/// argument that we test.
#[derive(Clone, Copy)]
pub enum Argument {
    Is(u8, u64),
    IsNot(u8, u64),
    /// The bits of the mask, which comes first, have these values.
    Masked(u8, u64, u64),
}

/// Calls by number. Each matches if all the tests of any one of its cases pass, or if it has no case.
pub type Calls = Vec<(libc::c_long, Vec<Vec<Argument>>)>;

/// Whatever their arguments.
pub fn always(numbers: &[libc::c_long]) -> Calls {
    numbers.iter().map(|number| (*number, Vec::new())).collect()
}

/// A case for each value that an argument may have.
pub fn one_of<T: Into<i64> + Copy>(index: u8, values: &[T]) -> Vec<Vec<Argument>> {
    values.iter().map(|value| vec![Argument::Is(index, (*value).into() as u64)]).collect()
}

pub struct Filter(BpfProgram);

impl Filter {
    pub fn new(calls: Calls, matched: SeccompAction, otherwise: SeccompAction) -> io::Result<Self> {
        let condition = |argument| {
            let (index, operator, value) = match argument {
                Argument::Is(index, value) => (index, SeccompCmpOp::Eq, value),
                Argument::IsNot(index, value) => (index, SeccompCmpOp::Ne, value),
                Argument::Masked(index, mask, value) => (index, SeccompCmpOp::MaskedEq(mask), value),
            };
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, value)
        };
        let rule =
            |case: Vec<_>| SeccompRule::new(case.into_iter().map(condition).collect::<Result<_, _>>()?);
        let rules = calls
            .into_iter()
            .map(|(number, cases)| Ok((number, cases.into_iter().map(rule).collect::<Result<_, _>>()?)));
        let compile = || {
            let (rules, arch) =
                (rules.collect::<Result<_, BackendError>>()?, std::env::consts::ARCH.try_into()?);
            BpfProgram::try_from(SeccompFilter::new(rules, otherwise, matched, arch)?)
        };
        Ok(Self([&not_implemented()[..], &compile().map_err(io::Error::other)?].concat()))
    }

    /// For the calling thread, and any that it starts. It does not allocate.
    pub fn install(&mut self) -> io::Result<()> {
        let pid = std::process::id();
        self.0.iter_mut().filter(|step| u64::from(step.k) == OWN_PID).for_each(|step| step.k = pid);
        seccompiler::apply_filter(&self.0).map_err(|_| io::Error::last_os_error())
    }
}

/// Answers ENOSYS to what a table cannot judge. `clone3` has its flags in memory, and the C library
/// falls back on `clone`.
fn not_implemented() -> [sock_filter; 4] {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0),
        step(BPF_JMP | BPF_JGE, X32, 1, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_clone3 as u32, 0, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
    ]
}
