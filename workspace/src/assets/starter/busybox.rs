//! `local/busybox`, from the static BusyBox that is embedded in this program, or else the distribution's.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use rootfs::RunConfig;
use tar::{EntryType, Header};

use crate::assets::distribution::Distribution;
use crate::assets::embedded::embedded_busybox;
use crate::assets::packages::Packages;
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

const PACKAGE: &str = "busybox-static";
const PASSWD: &str = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/home:/bin/false\n";
const GROUP: &str = "root:x:0:\ntty:x:5:\nnogroup:x:65534:\n";

/// Writes the image's one layer into `scratch`.
pub fn make(scratch: &Path, packages: &Packages<'_>) -> Result<(PathBuf, RunConfig)> {
    let (binary, applets) = match embedded_busybox() {
        Some((packed, applets)) => {
            let mut binary = Vec::new();
            io::copy(&mut packed.open()?, &mut binary).cannot("unpack BusyBox")?;
            (binary, applets.into())
        }
        None => find(scratch, packages)?,
    };
    let layer = scratch.join("busybox.tar");
    write_layer(&layer, &binary, &applets).cannot("write the BusyBox layer")?;
    Ok((layer, RunConfig { cmd: vec!["sh".into()], ..RunConfig::default() }))
}

/// Finds a static BusyBox from the distribution. Returns the binary, and the paths of its applets.
fn find(scratch: &Path, packages: &Packages<'_>) -> Result<(Vec<u8>, String)> {
    // The package is not installed, since that would replace the host's own BusyBox.
    let candidates = match packages.offered(PACKAGE)? {
        Some(version) => {
            let files = packages.unpack(PACKAGE, &version, scratch)?;
            vec![files.join("usr/bin/busybox"), files.join("bin/busybox")]
        }
        // Alpine's static one has a name of its own.
        None => ["busybox", "busybox.static"].into_iter().flat_map(which::which_all).flatten().collect(),
    };

    let is_static =
        |binary: &Vec<u8>| goblin::elf::Elf::parse(binary).is_ok_and(|elf| elf.interpreter.is_none());
    let found = candidates.into_iter().find_map(|path| Some((fs::read(&path).ok().filter(is_static)?, path)));
    let (binary, path) = found.ok_or_else(|| {
        let remedy = match Distribution::of_this_host() {
            // Installing Debian's package would replace the host's own BusyBox.
            Distribution::Debian | Distribution::Other => {
                "Run `microagent setup --yes`, or put a statically linked busybox on PATH.".into()
            }
            distribution => distribution.remedy(&[PACKAGE]),
        };
        Error::new(ErrorKind::Unsupported, "local/busybox needs a static BusyBox, and none was found", remedy)
    })?;

    let applets = Command::new(path).arg("--list-full").output().cannot("list BusyBox's commands")?.stdout;
    Ok((binary, String::from_utf8_lossy(&applets).into()))
}

fn write_layer(path: &Path, binary: &[u8], applets: &str) -> io::Result<()> {
    let header = |kind, mode, len: usize| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(len as u64);
        header.set_uid(0);
        header.set_gid(0);
        header
    };
    let mut layer = tar::Builder::new(File::create(path)?);
    let plain = ["dev", "proc", "sys", "home", "run"].map(|name| (name, 0o755));
    for (name, mode) in plain.into_iter().chain([("root", 0o700), ("tmp", 0o1777), ("var/tmp", 0o1777)]) {
        layer.append_data(&mut header(EntryType::Directory, mode, 0), name, io::empty())?;
    }
    let files = [
        ("bin/busybox", 0o755, binary),
        ("etc/passwd", 0o644, PASSWD.as_bytes()),
        ("etc/group", 0o644, GROUP.as_bytes()),
    ];
    for (name, mode, contents) in files {
        layer.append_data(&mut header(EntryType::Regular, mode, contents.len()), name, contents)?;
    }
    for applet in applets.lines().filter(|applet| applet.contains('/') && *applet != "bin/busybox") {
        layer.append_link(&mut header(EntryType::Symlink, 0o777, 0), applet, "/bin/busybox")?;
    }
    layer.finish()
}
