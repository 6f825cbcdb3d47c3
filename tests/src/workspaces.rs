//! Shorthand for tests of workspaces that outlast a command.

use std::fs::{self, File};
use std::io::Read;
use std::process::Stdio;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use serde_json::Value;

use crate::{Finished, Running, Sandbox};

impl Sandbox {
    /// Runs `microagent LINE`, whose words are split as a shell would split them.
    pub fn cli(&self, line: &str) -> Finished {
        self.launch(line).finish()
    }

    /// Starts the same.
    pub fn launch(&self, line: &str) -> Running {
        self.start(&mut self.command(&shlex::split(line).unwrap()))
    }

    /// Starts the same on a terminal of 30 rows and 100 columns, and returns the terminal's other end.
    pub fn launch_on_terminal(&self, line: &str) -> (Running, File) {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        tcsetwinsize(&master, Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let peer = || Stdio::from(ioctl_tiocgptpeer(&master, flags).unwrap());
        (self.start(self.command(&shlex::split(line).unwrap()).stdin(peer()).stdout(peer())), master)
    }

    /// Creates a tiny busybox workspace.
    pub fn create(&self, name: &str, flags: &str) -> Value {
        self.cli(&format!("create {name} --image local/busybox --profile tiny {flags}")).json(0)
    }

    /// A sandbox with such a workspace, called `w`, running.
    pub fn with_workspace(flags: &str) -> Self {
        let sandbox = Self::ready();
        sandbox.create("w", flags);
        sandbox.cli("start w").json(0);
        sandbox
    }

    /// Runs a script in `w`.
    pub fn inside(&self, script: &str) -> Finished {
        self.microagent(&["exec", "w", "--", "sh", "-c", script])
    }

    /// The status of `w`.
    pub fn status(&self) -> Value {
        self.cli("status w").json(0)
    }

    /// One field of each of a workspace's events.
    pub fn history(&self, name: &str, pointer: &str) -> Vec<String> {
        let events = self.cli(&format!("events {name}")).json(0);
        let field = |event: &Value| event.pointer(pointer).unwrap().as_str().unwrap_or_default().to_owned();
        events["events"].as_array().unwrap().iter().map(field).collect()
    }

    /// Writes a file in the working folder, making its parents.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    /// Reads a file in the working folder.
    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }
}

/// Reads up to and including `marker`.
pub fn read_until(source: &mut impl Read, marker: &str) -> String {
    let (mut seen, mut byte) = (Vec::new(), [0]);
    while !seen.ends_with(marker.as_bytes()) {
        let read = source.read_exact(&mut byte);
        assert!(read.is_ok(), "{marker:?} never came: {}", String::from_utf8_lossy(&seen));
        seen.extend(byte);
    }
    String::from_utf8_lossy(&seen).into()
}
