//! A Linux host whose KVM works, on a machine where KVM does not.
//!
//! QEMU emulates a processor with AMD-V, or an arm64 one with EL2, and the distribution's kernel runs KVM on it. The
//! host has no disk, no network and no QEMU of its own: it holds BusyBox and the files it is given,
//! in memory, at the paths they have here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use cpio::NewcBuilder;
use walkdir::{DirEntry, WalkDir};

use crate::packages::{DEBIAN, cached, libraries_of};

/// Keeps the kernel of Debian's cloud package, and the modules for KVM and veth in the order that they load. Some
/// kernels have some of them built in. It keeps BusyBox too, and git with its libraries, in trees of their own.
const FETCH: &str = r#"
for meta in linux-image-6.12-cloud-$arch linux-image-cloud-$arch; do
    package=$("$debian" $arch apt-cache depends $meta | grep -o ' linux-image-.*') && break
done
"$debian" $arch apt-get download ${package:?apt offers no Debian cloud kernel} busybox-static git libc6 libpcre2-8-0 zlib1g
for package in *.deb; do dpkg-deb --extract $package files; done
mkdir -p kept/base/modules kept/base/bin kept/git/usr/bin kept/git/lib
mv files/boot/vmlinuz-* kept/vmlinuz
for module in 1:irqbypass 2:ccp 3:kvm 4:kvm-amd 5:veth; do
    for file in $(find files -name "${module#*:}.ko*"); do xz -dcf $file > kept/base/modules/${module%:*}.ko; done
done
cp $(find files -type f -path '*/bin/busybox') kept/base/bin
cp files/usr/bin/git kept/git/usr/bin
for library in 'ld-linux-*' libc.so.6 libz.so.1 libpcre2-8.so.0; do
    cp $(find files -path "*-linux-gnu/$library") kept/git/lib
done
"#;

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

/// Job output has a serial port to itself, so that it is never mixed with the kernel's.
const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox mkdir -p /proc /sys /dev /tmp /root /etc /sbin /usr/bin /usr/sbin
/bin/busybox --install -s
export HOME=/root PATH=/usr/bin:/bin:/usr/sbin:/sbin
chmod 1777 /tmp
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mkdir /dev/pts /dev/shm
mount -t devpts none /dev/pts
mount -t tmpfs none /dev/shm
echo root:x:0:0::/root:/bin/sh > /etc/passwd
echo 127.0.0.1 localhost > /etc/hosts
echo nameserver 127.0.0.1 > /etc/resolv.conf
ip link set lo up
for module in /modules/*; do insmod $module; done
exec 3<> /dev/$job_port
stty raw -echo <&3
cat <&3 > /dev/null &
# This ends the line of nudges that were echoed until now.
echo >&3
mkfifo /output
cat /output >&3 &
printer=$!
sh /job < /dev/null > /output 2>&1 3>&-
status=$?
wait $printer
# Setting the mode waits until everything written has been sent.
stty raw <&3
echo "job status: $status" > /dev/kmsg
poweroff -f
"#;

/// A nested host can stop for good while it runs a guest, as if QEMU had lost its timer's interrupt. A
/// byte on its serial port this often raises another.
const NUDGE: Duration = Duration::from_millis(250);

/// A host to be started.
#[derive(Clone, Default)]
pub struct NestedHost {
    paths: BTreeSet<PathBuf>,
    counts_instructions: bool,
    is_measured: bool,
    is_arm64: bool,
}

impl NestedHost {
    /// An arm64 host, with git. Programs for it must be static. The default is x86-64.
    pub fn arm64() -> Self {
        Self { is_arm64: true, ..Self::default() }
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
        let steers = ["MICROAGENT_SOAK", "MICROAGENT_COLD", "MICROAGENT_UNDER_TEST", "CARGO_TARGET_DIR"];
        let settings = std::env::vars().filter(|(name, _)| steers.contains(&name.as_str()));
        let words: Vec<_> = settings.map(|(name, value)| format!("{name}={value}")).chain(command).collect();
        let command = shlex::try_join(words.iter().map(String::as_str))?;
        let script = format!("set -e\nexport MICROAGENT_BACKEND=kvm\n{first}\nenv {command}");
        // A test prints only when it ends, and under `make soak` two that take an hour can run side by side.
        let patience = Duration::from_secs(60 * crate::scaled(30, 180) as u64);
        let status = self.run(&script, patience, |line| println!("{line}"))?;
        Ok(status.context("the nested host stopped printing")?.into())
    }

    /// Runs a shell script, and passes on each line of its output. Returns its exit status, or
    /// `None` if it printed nothing for as long as `patience`.
    pub fn run(&self, script: &str, patience: Duration, mut on_line: impl FnMut(&str)) -> Result<Option<u8>> {
        let Board { arch, qemu: machine, console: console_port, job_port } =
            if self.is_arm64 { ARM64 } else { AMD64 };
        let fetched = cached(&format!("nested-{arch}"), &format!("arch={arch} debian='{DEBIAN}'{FETCH}"))?;
        let scratch = tempfile::tempdir()?;
        let (initramfs, console) = (scratch.path().join("initramfs"), scratch.path().join("console"));
        self.pack(&initramfs, &fetched, script)?;

        // QEMU would translate a program again at each new address.
        let arguments = format!(
            "console={console_port} job_port={job_port} loglevel=5 panic=-1 mitigations=off norandmaps"
        );
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL"])
            .args(machine.split_whitespace())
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
        if !self.is_measured && !self.is_arm64 {
            // QEMU 7.2's CMPXCHG16B can leave an operand in the flags register, which panics Linux's allocator.
            // Benchmarks keep the instruction, since real processors have it.
            qemu.args(["-cpu", "max,-cx16"]);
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

    fn pack(&self, archive: &Path, fetched: &Path, script: &str) -> Result<()> {
        let mut files = BTreeMap::new();
        // These caches are of no use there, and an archive would hold every hole of a blank disk.
        let is_wanted =
            |entry: &DirEntry| !["blanks", "warm"].iter().any(|cache| entry.file_name() == *cache);
        let walk = |path| WalkDir::new(path).follow_links(true).into_iter().filter_entry(is_wanted);
        for entry in self.paths.iter().flat_map(walk) {
            let path = entry?.into_path();
            files.extend(path.is_file().then(|| (path.clone(), path)));
        }
        for tree in ["base"].into_iter().chain(self.is_arm64.then_some("git")).map(|name| fetched.join(name))
        {
            for entry in WalkDir::new(&tree).into_iter().flatten().filter(|entry| entry.file_type().is_file())
            {
                files.insert(Path::new("/").join(entry.path().strip_prefix(&tree)?), entry.into_path());
            }
        }
        let mut archive = BufWriter::new(File::create(archive)?);
        let mut add = |entry: NewcBuilder, len: u64, mut contents: &mut dyn Read| -> Result<()> {
            let mut entry = entry.write(&mut archive, len.try_into()?);
            io::copy(&mut contents, &mut entry)?;
            Ok(entry.finish().map(drop)?)
        };
        let entry = |path: &Path, mode| NewcBuilder::new(&path.to_string_lossy()).mode(mode);
        for folder in files.keys().flat_map(|path| path.ancestors().skip(1)).collect::<BTreeSet<_>>() {
            add(entry(folder, 0o040_755), 0, &mut io::empty())?;
        }
        for (inside, outside) in &files {
            let metadata = outside.metadata()?;
            // Python uses a module's bytecode only if the source has kept its time.
            let dated = entry(inside, metadata.mode()).mtime(metadata.mtime().try_into()?);
            add(dated, metadata.len(), &mut File::open(outside)?)?;
        }
        for (path, text) in [("/init", INIT), ("/job", script)] {
            add(entry(Path::new(path), 0o100_755), text.len() as u64, &mut text.as_bytes())?;
        }
        Ok(cpio::newc::trailer(archive)?.flush()?)
    }
}
