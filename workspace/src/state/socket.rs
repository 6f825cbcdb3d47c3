//! The sockets on which a workspace's supervisor and its waker listen.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;
use std::{fs, io};

use super::workspace_dir::WorkspaceDir;
use crate::Result;
use crate::error::Cannot;

/// The byte that tells a waker to exit.
pub const DISMISS: u8 = b'e';

const DISMISS_TIMEOUT: Duration = Duration::from_secs(10);

/// A socket in a workspace's folder, and its name there.
pub struct FolderSocket<'a>(&'a WorkspaceDir, &'static str);

impl WorkspaceDir {
    /// Its supervisor's control socket.
    pub fn socket(&self) -> FolderSocket<'_> {
        FolderSocket(self, "control.sock")
    }

    pub fn waker_socket(&self) -> FolderSocket<'_> {
        FolderSocket(self, "waker.sock")
    }

    /// Ends the process that holds a suspended workspace's ports, if there is one, and waits until it has let them go.
    pub fn dismiss_waker(&self) {
        let _ = self.waker_socket().connect().and_then(|mut waker| {
            base::os::sockets::set_read_timeout(&waker, Some(DISMISS_TIMEOUT))?;
            waker.write_all(&[DISMISS]).and_then(|()| waker.read(&mut [0]))
        });
        self.waker_socket().remove();
    }
}

impl FolderSocket<'_> {
    pub fn listen(&self) -> Result<UnixListener> {
        self.remove();
        base::os::sockets::with_short_path(self.0.path(), self.1, UnixListener::bind)
            .cannot(format_args!("listen in {}", self.0.path().display()))
    }

    /// Connects without blocking. It fails with `WouldBlock` if the listener has stopped accepting.
    pub fn connect(&self) -> io::Result<UnixStream> {
        base::os::sockets::with_short_path(self.0.path(), self.1, base::os::sockets::connect_at_once)
    }

    pub fn remove(&self) {
        let _ = fs::remove_file(self.0.path().join(self.1));
    }
}
