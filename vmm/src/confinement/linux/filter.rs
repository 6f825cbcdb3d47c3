//! Seccomp filters, from tables of system calls (the kernel's `Documentation/userspace-api/seccomp_filter.rst`).
//!
//! Linux runs a new filter once for every system call that exists, to learn which it can skip. So ours do a
//! binary search: a linear list takes four times as long to install, at every start.

use std::io;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_long};
use libc::{SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, sock_filter};

/// Stands for the ID of the process that installs the filter. Linux's own IDs are much lower.
pub const OWN_PID: i32 = 0x7fff_c0de;

/// `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`. Another architecture's calls have other numbers.
const ARCHITECTURE: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };

/// `__X32_SYSCALL_BIT`, which gives each call a second number.
const X32: u32 = 0x4000_0000;

// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

/// A test of the argument at an index. Only its low 32 bits count, as they do for the kernel in every
/// argument that we test.
#[derive(Clone)]
pub enum Test {
    OneOf(u32, Vec<i32>),
    IsNot(u32, i32),
    /// `Masked(index, mask, value)` passes if `argument & mask == value`.
    Masked(u32, i32, i32),
}

/// System calls by number. A call matches if it passes all the tests of any entry for it.
pub type Calls = Vec<(c_long, Vec<Test>)>;

/// Entries that match these system calls whatever their arguments.
pub fn always(numbers: &[c_long]) -> Calls {
    numbers.iter().map(|number| (*number, Vec::new())).collect()
}

pub struct Filter(Vec<sock_filter>);

fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset)
}

/// Skips `if_so` instructions if the comparison holds, and `if_not` otherwise.
fn jump(comparison: u32, value: u32, if_so: usize, if_not: usize) -> sock_filter {
    let [jt, jf] = [if_so, if_not].map(|len| len.try_into().expect("a jump spans at most 255 instructions"));
    sock_filter { jt, jf, ..instruction(BPF_JMP | comparison, value) }
}

impl Filter {
    /// `matched` and `otherwise` are `SECCOMP_RET_` actions.
    pub fn new(mut calls: Calls, matched: u32, otherwise: u32) -> Self {
        let start = [
            load(ARCH),
            jump(BPF_JEQ, ARCHITECTURE, 1, 0),
            instruction(BPF_RET, SECCOMP_RET_KILL_PROCESS),
            load(NUMBER),
            // `clone3` has its flags in memory, where no filter can see them. The C library falls back on `clone`.
            jump(BPF_JGE, X32, 1, 0),
            jump(BPF_JEQ, libc::SYS_clone3 as u32, 0, 1),
            instruction(BPF_RET, SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        ];

        calls.sort_by_key(|(number, _)| *number);
        let by_number: Vec<_> = calls.chunk_by(|one, other| one.0 == other.0).collect();
        let actions = [matched, otherwise].map(|action| instruction(BPF_RET, action));
        Self([&start[..], &search(&by_number, actions)].concat())
    }

    /// Installs the filter for the calling thread, and any that it starts. It does not allocate.
    #[expect(unsafe_code, reason = "seccomp")]
    pub fn install(&mut self) -> io::Result<()> {
        let pid = std::process::id();
        for instruction in &mut self.0 {
            if instruction.k == OWN_PID as u32 {
                instruction.k = pid;
            }
        }

        let program = libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_mut_ptr() };
        // SAFETY: `program` describes our instructions, which the kernel copies.
        let result =
            unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

/// Compiles a binary search of `calls`. It expects the call's number to be loaded, and always returns an action.
fn search(
    calls: &[&[(c_long, Vec<Test>)]],
    actions @ [matched, otherwise]: [sock_filter; 2],
) -> Vec<sock_filter> {
    if calls.len() > 4 {
        let (low, high) = calls.split_at(calls.len() / 2);
        let below = search(low, actions);
        return [vec![jump(BPF_JGE, high[0][0].0 as u32, below.len(), 0)], below, search(high, actions)]
            .concat();
    }

    let match_call = |entries: &&[(c_long, Vec<Test>)]| {
        let mut body: Vec<_> =
            entries.iter().flat_map(|(_, tests)| tests.iter().rfold(vec![matched], guard)).collect();
        if entries.iter().all(|(_, tests)| !tests.is_empty()) {
            body.push(otherwise);
        }
        [vec![jump(BPF_JEQ, entries[0].0 as u32, 0, body.len())], body].concat()
    };
    calls.iter().flat_map(match_call).chain([otherwise]).collect()
}

/// Compiles `test`, which falls through to `rest` if it passes and jumps past `rest` if not.
fn guard(rest: Vec<sock_filter>, test: &Test) -> Vec<sock_filter> {
    let (index, comparisons) = match test {
        Test::OneOf(index, values) => {
            let compare = |(value, left): (&i32, usize)| {
                jump(BPF_JEQ, *value as u32, left, if left == 0 { rest.len() } else { 0 })
            };
            (index, values.iter().zip((0..values.len()).rev()).map(compare).collect())
        }
        Test::IsNot(index, value) => (index, vec![jump(BPF_JEQ, *value as u32, rest.len(), 0)]),
        Test::Masked(index, mask, value) => (
            index,
            vec![instruction(BPF_ALU | BPF_AND, *mask as u32), jump(BPF_JEQ, *value as u32, 0, rest.len())],
        ),
    };
    [vec![load(ARGUMENTS + 8 * index)], comparisons, rest].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the filter in the real kernel. Each call is harmless, and fails with an errno of our own if it matches.
    #[test]
    #[expect(unsafe_code, reason = "system calls by number")]
    fn a_call_matches_only_with_the_arguments_of_one_of_its_entries() {
        const MATCHED: i32 = 999;
        let absent = 1000..1040;
        let tested = vec![
            (1007, vec![Test::OneOf(0, vec![1, -2, OWN_PID]), Test::IsNot(1, 5)]),
            (1007, vec![Test::Masked(2, 0b110, 0b100)]),
        ];
        let calls = [always(&absent.clone().step_by(3).collect::<Vec<_>>()), tested].concat();
        let check = move || {
            rustix::thread::set_no_new_privs(true).unwrap();
            Filter::new(calls, SECCOMP_RET_ERRNO | MATCHED as u32, libc::SECCOMP_RET_ALLOW)
                .install()
                .unwrap();
            let pid = i64::from(std::process::id());
            for (number, a, b, c) in absent
                .flat_map(|n| [0, 1, -2, pid].map(|a| [4i64, 5].map(|b| [0i64, 5, 6].map(|c| (n, a, b, c)))))
                .flatten()
                .flatten()
            {
                // SAFETY: no system call has such a number.
                unsafe { libc::syscall(number, a, b, c) };
                let expected = number % 3 == 1 || number == 1007 && (a != 0 && b != 5 || c == 5);
                assert_eq!(
                    io::Error::last_os_error().raw_os_error() == Some(MATCHED),
                    expected,
                    "{number} {a} {b} {c}"
                );
            }
        };
        std::thread::spawn(check).join().unwrap();
    }
}
