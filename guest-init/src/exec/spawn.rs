//! Starts a program without copying init. `std::process::Command` must `fork` to set a cgroup and a
//! terminal, and in a guest the page faults that follow cost more than all the rest of a command.

#![expect(unsafe_code, reason = "clone and execve")]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;

use protocol::exec::Command;
use rustix::process::Pid;

/// A command's arguments and environment, as `execve` takes them.
pub struct Program {
    /// The paths to try, in the order of `PATH`.
    candidates: Vec<CString>,
    argv: Vec<CString>,
    env: Vec<CString>,
}

struct ChildArgs<'a> {
    candidates: &'a [CString],
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    prepare: &'a dyn Fn() -> io::Result<()>,
    failure: Cell<Option<i32>>,
}

impl Program {
    pub fn new(command: &Command, home: &str) -> io::Result<Self> {
        let given = command.env.iter().map(|(name, value)| (&name[..], &value[..]));
        let mut env = BTreeMap::from([(&b"HOME"[..], home.as_bytes())]);
        env.extend(given);

        let name = command.argv.first().filter(|name| !name.is_empty()).ok_or(io::ErrorKind::NotFound)?;
        let path = env.get(&b"PATH"[..]).filter(|_| !name.contains(&b'/')).copied().unwrap_or_default();
        let join_name =
            |folder: &[u8]| if folder.is_empty() { name.clone() } else { [folder, name].join(&b'/') };
        Ok(Self {
            candidates: path
                .split(|byte| *byte == b':')
                .map(join_name)
                .map(CString::new)
                .collect::<Result<_, _>>()?,
            argv: command.argv.iter().cloned().map(CString::new).collect::<Result<_, _>>()?,
            env: env
                .iter()
                .map(|(name, value)| CString::new([*name, value].join(&b'=')))
                .collect::<Result<_, _>>()?,
        })
    }

    /// Runs `prepare` in a new process, and then the program. Returns once that has begun.
    ///
    /// # Safety
    ///
    /// `prepare` shares this thread's memory, so it must not allocate, lock or unwind.
    pub unsafe fn start(&self, prepare: &dyn Fn() -> io::Result<()>) -> io::Result<Pid> {
        #[repr(align(16))]
        struct Stack(#[expect(dead_code, reason = "only its address is used")] [u8; 32 << 10]);

        let pointers =
            |words: &[CString]| words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
        let argv = pointers(&self.argv);
        let env = pointers(&self.env);
        let args = ChildArgs { candidates: &self.candidates, argv, env, prepare, failure: Cell::new(None) };

        let mut stack = MaybeUninit::<Stack>::uninit();
        let top = stack.as_mut_ptr().wrapping_add(1);
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: with CLONE_VFORK this thread sleeps until the child has stopped using `stack` and `args`.
        let pid = unsafe { libc::clone(child, top.cast(), flags, (&raw const args).cast_mut().cast()) };
        match (Pid::from_raw(pid.max(0)), args.failure.get()) {
            (Some(pid), None) => Ok(pid),
            (_, Some(errno)) => Err(io::Error::from_raw_os_error(errno)),
            (None, _) => Err(io::Error::last_os_error()),
        }
    }
}

extern "C" fn child(args: *mut c_void) -> c_int {
    // SAFETY: `start` passed this, and is asleep.
    let args = unsafe { &*args.cast::<ChildArgs<'_>>() };
    // SAFETY: the child has signal handlers of its own. Rust ignores SIGPIPE, and programs must not.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let error = (args.prepare)().err().unwrap_or_else(|| args.execute());
    args.failure.set(Some(error.raw_os_error().unwrap_or(libc::EIO)));
    127
}

impl ChildArgs<'_> {
    /// Tries each candidate as `execvp` does, and returns only if none can run.
    fn execute(&self) -> io::Error {
        let mut reason = libc::ENOENT;
        for candidate in self.candidates {
            // SAFETY: each is a C string, or a list of them that ends with null.
            unsafe { libc::execve(candidate.as_ptr(), self.argv.as_ptr(), self.env.as_ptr()) };
            let error = io::Error::last_os_error();
            match error.raw_os_error() {
                Some(libc::ENOENT | libc::ENOTDIR) => {}
                Some(libc::EACCES) => reason = libc::EACCES,
                _ => return error,
            }
        }
        io::Error::from_raw_os_error(reason)
    }
}
