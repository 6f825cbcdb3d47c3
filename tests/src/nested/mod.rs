//! A Linux host whose KVM works, on a machine where KVM does not.
//!
//! QEMU emulates a processor with AMD-V, or an arm64 one with EL2, and the distribution's kernel runs KVM on it. The
//! host has no network and no QEMU of its own: it holds BusyBox and the files it is given, at the paths they
//! have here, in memory or on an ext4 disk.

mod root;

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use walkdir::WalkDir;

pub use self::root::Linux;
use self::root::Root;
use crate::packages::{QEMU_10, libraries_of, output_of};

/// A kind of host.
struct Board {
    /// Debian's name for its architecture.
    arch: &'static str,
    /// QEMU, with a second serial port.
    qemu: &'static str,
    /// What its kernel calls the two ports.
    console: &'static str,
    job_port: &'static str,
}

const AMD64: Board = Board {
    arch: "amd64",
    qemu: "qemu-system-x86_64 -cpu max -machine q35 -device isa-serial,chardev=job,index=1",
    console: "ttyS0",
    job_port: "ttyS1",
};

const ARM64: Board = Board {
    arch: "arm64",
    qemu: "qemu-system-aarch64 -cpu neoverse-n1 -smp 2 -machine virt,virtualization=on,gic-version=3 \
           -device pci-serial,chardev=job",
    console: "ttyAMA0",
    job_port: "ttyS0",
};

/// A nested host can stop for good while it runs a guest, as if QEMU had lost its timer's interrupt. A
/// byte on its serial port this often raises another.
const NUDGE: Duration = Duration::from_millis(250);

/// How many hosts a benchmark may take.
const MAX_HOSTS: usize = 10;

/// A host to be started.
#[derive(Clone, Default)]
pub struct NestedHost {
    paths: BTreeSet<PathBuf>,
    counts_instructions: bool,
    is_measured: bool,
    is_arm64: bool,
    cpus: Option<u8>,
    linux: Linux,
    has_disk: bool,
}

impl NestedHost {
    /// An arm64 host, with git. Programs for it must be static. The default is x86-64.
    pub fn arm64() -> Self {
        Self { is_arm64: true, ..Self::default() }
    }

    /// Gives it this many processors, each with a thread of this machine.
    pub fn with_cpus(self, cpus: u8) -> Self {
        Self { cpus: Some(cpus), ..self }
    }

    /// Boots this kernel.
    pub fn with_linux(self, linux: Linux) -> Self {
        Self { linux, ..self }
    }

    /// Puts all its files, and so every state directory, on an ext4 disk.
    pub fn with_ext4(self) -> Self {
        Self { has_disk: true, ..self }
    }

    /// Adds a file or a folder.
    pub fn with(mut self, path: impl Into<PathBuf>) -> Self {
        self.paths.insert(path.into());
        self
    }

    /// Adds a program, or a folder, and the shared libraries that are needed by what is in it.
    pub fn with_program(mut self, path: &Path) -> Result<Self> {
        for entry in WalkDir::new(path) {
            let entry = entry?;
            if entry.depth() == 0 || entry.path().extension().is_some_and(|extension| extension == "so") {
                self.paths.extend(libraries_of(entry.path())?.into_iter().map(PathBuf::from));
            }
        }
        Ok(self.with(path))
    }

    /// Makes the host's clock advance 1 ns for each instruction and skip idle time, so that times
    /// taken inside do not depend on this machine. Such a host sometimes stalls under bulk transfers.
    pub fn counting_instructions(self) -> Self {
        Self { is_measured: true, ..self.with_slow_clock() }
    }

    /// Gives it that clock, and otherwise leaves it as it is for tests. Programs with fixed deadlines then meet them.
    pub fn with_slow_clock(self) -> Self {
        Self { counts_instructions: true, ..self }
    }

    /// Runs the shell line `first`, and then a command with those of our variables that steer tests. It shows their
    /// output, and returns their status.
    pub fn show(&self, first: &str, command: impl Iterator<Item = String>) -> Result<ExitCode> {
        let steers = [
            "MICROAGENT_SOAK",
            "MICROAGENT_COLD",
            "MICROAGENT_UNDER_TEST",
            "MICROAGENT_FIXTURES",
            "CARGO_TARGET_DIR",
        ];
        let settings = std::env::vars().filter(|(name, _)| steers.contains(&name.as_str()));
        let words: Vec<_> = settings.map(|(name, value)| format!("{name}={value}")).chain(command).collect();
        let command = shlex::try_join(words.iter().map(String::as_str))?;
        let script = format!("set -e\nexport MICROAGENT_BACKEND=kvm\n{first}\nenv {command}");
        // A test prints only when it ends, and under `make soak` two that take an hour can run side by side.
        let patience = Duration::from_secs(60 * crate::scaled(30, 180) as u64);
        let status = self.run(&script, patience, |line| println!("{line}"))?;
        Ok(status.context("the nested host stopped printing")?.into())
    }

    /// Runs a benchmark's script, which must succeed. After a stall another host runs what `script` then gives, so
    /// `on_line` notes in `progress` what has been done.
    pub fn run_through_stalls<P>(
        &self,
        progress: &mut P,
        patience: Duration,
        script: impl Fn(&P) -> String,
        on_line: impl Fn(&mut P, &str),
    ) -> Result<()> {
        for _ in 0..MAX_HOSTS {
            match self.run(&script(progress), patience, |line| on_line(progress, line))? {
                Some(0) => return Ok(()),
                Some(status) => bail!("the benchmark ended with status {status}"),
                None => println!("The nested host stalled. Starting another for the cases that remain."),
            }
        }
        bail!("the nested host stalled {MAX_HOSTS} times")
    }

    /// Runs a shell script, and passes on each line of its output. Returns its exit status, or
    /// `None` if it printed nothing for as long as `patience`.
    pub fn run(&self, script: &str, patience: Duration, mut on_line: impl FnMut(&str)) -> Result<Option<u8>> {
        let Board { arch, qemu: machine, console: console_port, job_port } =
            if self.is_arm64 { ARM64 } else { AMD64 };
        let fetched = root::fetch(arch, self.linux)?;
        let scratch = tempfile::tempdir()?;
        let [initramfs, disk, console] =
            ["initramfs", "disk", "console"].map(|name| scratch.path().join(name));
        let mut root = Root::default();
        self.paths.iter().try_for_each(|path| root.add(path))?;
        root.overlay(&fetched.join("base"))?;
        if self.is_arm64 {
            root.overlay(&fetched.join("git"))?;
        }
        if self.has_disk {
            root.write_disk(&disk, &initramfs, &fetched.join("base"), script)?;
        } else {
            root.write_initramfs(&initramfs, script)?;
        }

        // QEMU would translate a program again at each new address.
        let mut arguments = format!(
            "console={console_port} job_port={job_port} loglevel=5 panic=-1 mitigations=off norandmaps"
        );
        if self.cpus.is_some() {
            // QEMU's processors share one counter, as a real host's do, but Linux would take them to differ.
            arguments.push_str(" tsc=reliable");
        }
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL"]);
        // Only a later QEMU than 7.2 gives nested guests XSAVE. Benchmarks keep the one that their figures came from.
        if !self.is_measured && !self.is_arm64 {
            // This fetches it, which must not count against `patience`.
            output_of(Command::new(QEMU_10).arg("true"))?;
            qemu.arg(QEMU_10);
        }
        qemu.args(machine.split_whitespace())
            .args("-accel tcg -m 6144 -nodefaults -display none -no-reboot -chardev stdio,id=job".split(' '))
            .args(["-serial", &format!("file:{}", console.display()), "-append", &arguments])
            .args([
                "-kernel".as_ref(),
                fetched.join("vmlinuz").as_os_str(),
                "-initrd".as_ref(),
                initramfs.as_os_str(),
            ]);
        if self.counts_instructions {
            qemu.args(["-icount", "shift=0,sleep=off"]);
        }
        if let Some(cpus) = self.cpus {
            qemu.args(["-smp", &cpus.to_string()]);
        }
        if self.has_disk {
            // The host flushes as it would to any disk, but this machine need not keep what it wrote.
            qemu.args(["-drive", &format!("file={},format=raw,if=virtio,cache=unsafe", disk.display())]);
        }
        let mut qemu = qemu
            .stdin(if self.is_measured { Stdio::null() } else { Stdio::piped() })
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start QEMU")?;
        if let Some(mut serial_port) = qemu.stdin.take() {
            std::thread::spawn(move || {
                while serial_port.write_all(b".").is_ok() {
                    std::thread::sleep(NUDGE);
                }
            });
        }
        let (output, (sender, lines)) = (BufReader::new(qemu.stdout.take().unwrap()), mpsc::channel());
        std::thread::spawn(move || {
            output.split(b'\n').skip(1).map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let stalled = loop {
            match lines.recv_timeout(patience) {
                Ok(line) => on_line(&String::from_utf8_lossy(&line)),
                Err(reason) => break reason == mpsc::RecvTimeoutError::Timeout,
            }
        };
        qemu.kill()?;
        qemu.wait()?;
        let log = String::from_utf8_lossy(&fs::read(console)?).into_owned();
        match log.lines().find_map(|line| line.split_once("job status: ")) {
            Some((_, status)) => Ok(Some(status.trim().parse()?)),
            None if stalled => Ok(None),
            None => bail!("the nested host stopped before its job ended:\n{log}"),
        }
    }
}
