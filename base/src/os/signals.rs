//! Signal settings that a program inherits from whatever started it.

/// Unblocks every signal in this thread and those that it starts, and makes children waitable again
/// if the parent had SIGCHLD ignored.
#[expect(unsafe_code, reason = "the signal mask")]
pub fn reset_inherited() {
    // SAFETY: `sigemptyset` fills the set before it is read, and no handler is installed.
    unsafe {
        let mut none = std::mem::MaybeUninit::uninit();
        libc::sigemptyset(none.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, none.as_ptr(), std::ptr::null_mut());
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
    }
}
