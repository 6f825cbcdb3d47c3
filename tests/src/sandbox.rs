//! Runs the real program against a state directory of its own, and watches what it leaves behind.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::symlink;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;
use tempfile::TempDir;
use walkdir::WalkDir;

/// Only a hang takes this long.
const TIMEOUT: Duration = Duration::from_secs(900);

/// Waits for `condition`, and panics if it never holds.
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TIMEOUT, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// A folder to work in, with a state directory under it. When a test that has one passes, its
/// workspaces are deleted, and then no process or workspace file may remain.
pub struct Sandbox {
    folder: TempDir,
}

impl Sandbox {
    /// With no kernel or image.
    pub fn empty() -> Self {
        Self { folder: tempfile::tempdir().unwrap() }
    }

    /// With the kernel and the starter images. Its warm starts are shared, which saves most tests a boot.
    pub fn ready() -> Self {
        Self::with_fixtures_but(&["warm"])
    }

    /// The same, with no image.
    pub fn with_only_a_kernel() -> Self {
        Self::with_fixtures_but(&["warm", "images"])
    }

    fn with_fixtures_but(left_out: &[&str]) -> Self {
        let (sandbox, fixtures) = (Self::empty(), crate::fixtures());
        assert!(fixtures.exists(), "the fixtures are missing: run `make fixtures`");
        for entry in WalkDir::new(&fixtures)
            .into_iter()
            .filter_entry(|entry| left_out.iter().all(|name| entry.file_name() != *name))
            .map(Result::unwrap)
        {
            let copy = sandbox.state().join(entry.path().strip_prefix(&fixtures).unwrap());
            if entry.file_type().is_dir() { fs::create_dir(copy) } else { symlink(entry.path(), copy) }
                .unwrap();
        }
        fs::create_dir_all(fixtures.join("warm"))
            .and_then(|()| symlink(fixtures.join("warm"), sandbox.path("state/warm")))
            .unwrap();
        sandbox
    }

    /// With the kernel and the starter images, for a test that counts or damages warm starts.
    pub fn with_own_warm_cache() -> Self {
        let sandbox = Self::ready();
        fs::remove_file(sandbox.state().join("warm")).unwrap();
        sandbox
    }

    /// Replaces the links to the fixtures' smallest image with a copy. A guest locks its image's disk against removal,
    /// so while the disk is shared, other tests decide whether it is in use.
    pub fn with_own_busybox(self) -> Self {
        let listed = self.cli("images list").json(0);
        let mut images = listed["images"].as_array().unwrap().iter();
        let busybox = images.find(|image| image["image_ref"] == "local/busybox:latest").unwrap();
        let disk = Path::new(busybox["output_path"].as_str().unwrap());
        let shared = fs::read_link(disk).unwrap();
        fs::remove_file(disk).and_then(|()| fs::copy(shared, disk)).unwrap();
        self
    }

    /// A path in the working folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The state directory.
    pub fn state(&self) -> PathBuf {
        self.path("state")
    }

    /// The kernel of the fixtures.
    pub fn fixture_kernel() -> PathBuf {
        let record: Value =
            serde_json::from_slice(&fs::read(crate::fixtures().join("kernels/default.json")).unwrap())
                .unwrap();
        crate::fixtures()
            .join(format!("kernels/{}.vmlinux", &record["sha256"].as_str().unwrap()["sha256:".len()..]))
    }

    /// `microagent ARGS`, on the back end that `MICROAGENT_BACKEND` names, or else `emulated`.
    pub fn command(&self, args: &[impl AsRef<OsStr>]) -> Command {
        let mut command = self.program(crate::program());
        command.args(args);
        command
    }

    /// Any program, in the environment that [`command`](Self::command) has.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.env("MICROAGENT_STATE_DIR", self.state()).env("MICROAGENT_BACKEND", Self::backend());
        command.env("GIT_CONFIG_GLOBAL", self.path("gitconfig")).env("GIT_CONFIG_NOSYSTEM", "1");
        command
            .env("XDG_CONFIG_HOME", self.path("config"))
            .env("DOCKER_CONFIG", self.path("docker"))
            .env_remove("MICROAGENT_OUTPUT")
            .env_remove("MICROAGENT_MODE");
        command
    }

    /// The back end under test.
    pub fn backend() -> String {
        std::env::var("MICROAGENT_BACKEND").unwrap_or("emulated".into())
    }

    /// Starts `command` in a session of its own, whose terminal is its stdin if that is one.
    pub fn start(&self, command: &mut Command) -> Running {
        let new_session = || {
            rustix::process::setsid()?;
            let _ = rustix::process::ioctl_tiocsctty(rustix::stdio::stdin());
            Ok(())
        };
        #[expect(unsafe_code, reason = "code between fork and exec")]
        // SAFETY: the closure only makes system calls.
        let mut child = unsafe { command.pre_exec(new_session) }.spawn().unwrap();
        Running { stdout: child.stdout.take().map(BufReader::new), child }
    }

    /// Runs `microagent ARGS` to its end.
    pub fn microagent(&self, args: &[impl AsRef<OsStr>]) -> Finished {
        self.start(&mut self.command(args)).finish()
    }

    /// The command that runs `script` in a tiny busybox guest.
    pub fn script(&self, flags: &[&str], script: &str) -> Command {
        self.command(&[&["run", "--profile", "tiny"], flags, &["local/busybox", "sh", "-c", script]].concat())
    }

    /// Runs [`script`](Self::script) to its end.
    pub fn sh(&self, flags: &[&str], script: &str) -> Finished {
        self.start(&mut self.script(flags, script)).finish()
    }

    /// Runs `microagent ARGS` with a filesystem of `kib` KiB on a folder of the state directory, and
    /// then prints any file that is left on it.
    #[cfg(target_os = "linux")]
    pub fn with_small_disk(&self, folder: &str, kib: u32, args: &[&str]) -> Finished {
        let folder = self.state().join(folder);
        fs::create_dir_all(&folder).unwrap();
        let script = format!(
            r#"mount -t tmpfs -o size={kib}k none "$0" && "$@"; status=$?; find "$0" -type f; exit $status"#
        );
        let mut command = self.program("unshare");
        command.args(["-r", "-m", "sh", "-c", &script]).arg(folder).arg(crate::program()).args(args);
        self.start(&mut command).finish()
    }

    /// The live processes that our commands started, and their command lines. They are known by their
    /// working folder, since in a long test process and session IDs come round again.
    #[cfg(target_os = "linux")]
    pub fn processes(&self) -> Vec<(Pid, String)> {
        let describe = |path: &Path| {
            let pid = Pid::from_raw(path.file_name()?.to_str()?.parse().ok()?)?;
            let line = || fs::read_to_string(path.join("cmdline")).unwrap_or_default().replace('\0', " ");
            fs::read_link(path.join("cwd")).ok()?.starts_with(&self.folder).then(|| (pid, line()))
        };
        fs::read_dir("/proc").unwrap().filter_map(|entry| describe(&entry.ok()?.path())).collect()
    }

    /// The live processes that our commands started, and their command lines.
    #[cfg(target_os = "macos")]
    pub fn processes(&self) -> Vec<(Pid, String)> {
        let printed = |command: &mut Command| String::from_utf8(command.output().unwrap().stdout).unwrap();
        let (listing, folder) = (
            printed(Command::new("lsof").args(["-d", "cwd", "-F", "pn"])),
            self.folder.path().canonicalize().unwrap(),
        );
        let describe = |entry: &str| {
            let (id, working) = (entry.lines().next()?, entry.lines().last()?.strip_prefix('n')?);
            let line = || printed(Command::new("ps").args(["-o", "command=", "-p", id]));
            Pid::from_raw(id.parse().ok()?)
                .filter(|_| Path::new(working).starts_with(&folder))
                .map(|pid| (pid, line()))
        };
        format!("\n{listing}").split("\np").filter_map(describe).collect()
    }

    /// The descriptors, threads and resident KiB of the one process whose command line holds `word`. Only its own
    /// and its shared writable pages count, since the build and the filesystem decide how much of a program is mapped.
    #[cfg(target_os = "linux")]
    pub fn holdings(&self, word: &str) -> [usize; 3] {
        let process = PathBuf::from(format!("/proc/{}", self.process(word).as_raw_pid()));
        let count = |folder| fs::read_dir(process.join(folder)).unwrap().count();
        let kib = |mapping: &str| {
            let field = if mapping.contains(" rw-s ") { "Rss:" } else { "Anonymous:" };
            mapping.split_whitespace().skip_while(|word| *word != field).nth(1)?.parse::<usize>().ok()
        };
        let mappings = fs::read_to_string(process.join("smaps")).unwrap();
        [count("fd"), count("task"), mappings.split("VmFlags:").filter_map(kib).sum()]
    }

    /// The one process whose command line holds `word`.
    pub fn process(&self, word: &str) -> Pid {
        let matching: Vec<_> = self.processes().into_iter().filter(|(_, line)| line.contains(word)).collect();
        assert_eq!(matching.len(), 1, "{matching:?}");
        matching[0].0
    }

    /// Everything under a folder of the state directory.
    pub fn files(&self, folder: &str) -> Vec<PathBuf> {
        let entries = WalkDir::new(self.state().join(folder)).min_depth(1).sort_by_file_name();
        entries.into_iter().flatten().map(|entry| entry.into_path()).collect()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if thread::panicking() {
            self.processes().into_iter().for_each(|(pid, _)| _ = kill_process(pid, Signal::KILL));
            return;
        }
        for workspace in fs::read_dir(self.state().join("workspaces")).into_iter().flatten().flatten() {
            self.microagent(&["delete".as_ref(), "--force".as_ref(), workspace.file_name().as_os_str()])
                .exited(0);
        }
        eventually("every process has ended", || self.processes().is_empty());
        assert_eq!(
            ["runs", "workspaces", "images/staging"].map(|folder| self.files(folder)).concat(),
            [] as [PathBuf; 0]
        );
    }
}

/// A command that has been started.
pub struct Running {
    /// Its process.
    pub child: Child,
    /// Its output, if that is a pipe.
    pub stdout: Option<BufReader<ChildStdout>>,
}

impl Running {
    /// Reads one line, which must be `expected`.
    #[track_caller]
    pub fn expect_line(&mut self, expected: &str) {
        let mut line = String::new();
        self.stdout.as_mut().unwrap().read_line(&mut line).unwrap();
        if line.is_empty() {
            let _ = self.child.stderr.as_mut().map(|stderr| stderr.read_to_string(&mut line));
        }
        assert_eq!(line.trim_end(), expected);
    }

    /// Gives it a line on its stdin.
    pub fn go_on(&mut self) {
        std::io::Write::write_all(self.child.stdin.as_mut().unwrap(), b"\n").unwrap();
    }

    /// Signals its process group, as a terminal does.
    pub fn signal(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for its end. Its stdin, if any, stays open until then.
    pub fn finish(mut self) -> Finished {
        fn drain(source: Option<impl Read + Send + 'static>) -> thread::JoinHandle<Vec<u8>> {
            thread::spawn(move || {
                let mut bytes = Vec::new();
                source.map(|mut source| source.read_to_end(&mut bytes).unwrap());
                bytes
            })
        }
        let (stdout, stderr) = (drain(self.stdout), drain(self.child.stderr.take()));
        eventually("the command has ended", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        let code = status.code().unwrap_or_else(|| -status.signal().unwrap());
        Finished {
            code,
            stdout: stdout.join().unwrap(),
            stderr: String::from_utf8_lossy(&stderr.join().unwrap()).into(),
        }
    }
}

/// A command that has ended.
pub struct Finished {
    /// Its exit status, or minus the signal that killed it.
    pub code: i32,
    /// What it printed.
    pub stdout: Vec<u8>,
    /// What it printed to stderr.
    pub stderr: String,
}

impl Finished {
    /// Its output, given that it exited with `code`.
    #[track_caller]
    pub fn exited(&self, code: i32) -> &str {
        let text = str::from_utf8(&self.stdout).unwrap_or("(not text)");
        assert_eq!(self.code, code, "stdout: {text:.2000}\nstderr: {}", self.stderr);
        text
    }

    /// Its output, given that it succeeded and said nothing on stderr.
    #[track_caller]
    pub fn ok(&self) -> &str {
        let text = self.exited(0);
        assert_eq!(self.stderr, "");
        text
    }

    /// Its output as JSON, given that it exited with `code`.
    #[track_caller]
    pub fn json(&self, code: i32) -> Value {
        serde_json::from_str(self.exited(code)).unwrap()
    }

    /// Checks that it exited with `code`, printed nothing, and said all of `words` on stderr.
    #[track_caller]
    pub fn failed(&self, code: i32, words: &[&str]) {
        assert_eq!(self.exited(code), "");
        for word in words {
            assert!(self.stderr.contains(word), "{word:?} is not in: {}", self.stderr);
        }
    }
}
