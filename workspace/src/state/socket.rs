//! The socket on which a workspace's supervisor listens.

use std::os::unix::net::{UnixListener, UnixStream};
use std::{fs, io};

use super::workspace_dir::WorkspaceDir;
use crate::Result;
use crate::error::Cannot;

const SOCKET: &str = "control.sock";

/// A workspace's control socket.
pub struct ControlSocket<'a>(pub(super) &'a WorkspaceDir);

impl WorkspaceDir {
    pub fn socket(&self) -> ControlSocket<'_> {
        ControlSocket(self)
    }
}

impl ControlSocket<'_> {
    pub fn listen(&self) -> Result<UnixListener> {
        self.remove();
        base::os::sockets::with_short_path(self.0.path(), SOCKET, UnixListener::bind)
            .cannot(format_args!("listen in {}", self.0.path().display()))
    }

    /// Connects without blocking. It fails with `WouldBlock` if the supervisor has stopped accepting.
    pub fn connect(&self) -> io::Result<UnixStream> {
        base::os::sockets::with_short_path(self.0.path(), SOCKET, base::os::sockets::connect_at_once)
    }

    pub fn remove(&self) {
        let _ = fs::remove_file(self.0.path().join(SOCKET));
    }
}
