//! A nested host's kernel and files: an initramfs that holds them all, or a small one and an ext4 disk.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use cpio::NewcBuilder;
use walkdir::{DirEntry, WalkDir};

use crate::packages::{DEBIAN, cached, output_of};

/// Keeps the kernel of Debian's cloud package, and two sets of modules, each numbered in the order that it
/// loads. Some kernels have some of them built in. It keeps BusyBox too, and git with its libraries.
const FETCH: &str = r#"
for meta in linux-image-$linux-cloud-$arch linux-image-cloud-$arch; do
    package=$("$debian" $source apt-cache depends $meta | grep -o " linux-image-$linux[.].*") && break
done
"$debian" $source apt-get download ${package:?apt offers no Debian cloud kernel of Linux $linux} \
    busybox-static git libc6 libpcre2-8-0 zlib1g
for package in *.deb; do dpkg-deb --extract $package files; done
mkdir -p kept/base/modules/kvm kept/base/modules/disk kept/base/bin kept/git/usr/bin kept/git/lib seen
mv files/boot/vmlinuz-* kept/vmlinuz
keep_module() (
    file=$(find files -name "$(echo $2 | sed 's/[-_]/[-_]/g').ko*")
    [ -n "$file" ] && [ ! -e seen/$2 ] || exit 0
    xz -dcf $file > seen/$2
    for needed in $(tr '\0' '\n' < seen/$2 | sed -n 's/^depends=//p' | tr , ' '); do keep_module $1 $needed; done
    cp seen/$2 kept/base/modules/$1/$((100 + $(ls kept/base/modules/$1 | wc -l)))-$2.ko
)
for module in virtio_pci virtio_blk crc32c_generic ext4; do keep_module disk $module; done
for module in kvm kvm-amd veth loop; do keep_module kvm $module; done
cp $(find files -type f -path '*/bin/busybox') kept/base/bin
cp files/usr/bin/git kept/git/usr/bin
mkdir -p kept/base/usr/lib/git-core
cp files/usr/lib/git-core/git-submodule files/usr/lib/git-core/git-sh-setup files/usr/lib/git-core/git-sh-i18n kept/base/usr/lib/git-core
printf '#!/bin/sh\nexec git upload-pack "$@"\n' | install /dev/stdin kept/base/usr/lib/git-core/git-upload-pack
for library in 'ld-linux-*' libc.so.6 libz.so.1 libpcre2-8.so.0; do
    cp $(find files -path "*-linux-gnu/$library") kept/git/lib
done
"#;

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
ln -s /proc/self/fd /dev/fd
mount -t devpts none /dev/pts
mount -t tmpfs none /dev/shm
echo root:x:0:0::/root:/bin/sh > /etc/passwd
echo 127.0.0.1 localhost > /etc/hosts
echo nameserver 127.0.0.1 > /etc/resolv.conf
ip link set lo up
for module in /modules/kvm/*; do insmod $module; done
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

/// The `/init` of a host with a disk. The disk's files belong to whoever made it.
const MOUNT_DISK: &str = r#"#!/bin/busybox sh
set -e
/bin/busybox mkdir -p /dev /disk
/bin/busybox --install -s /bin
mount -t devtmpfs none /dev
for module in /modules/disk/*; do insmod $module; done
until [ -e /dev/vda ]; do sleep 0.1; done
mount -t ext4 -o noinit_itable /dev/vda /disk
chown -R 0:0 /disk
exec switch_root /disk /init
"#;

/// It is sparse.
const DISK_SIZE: &str = "32G";

/// A line of Debian's kernels.
#[derive(Debug, Clone, Copy, Default)]
pub enum Linux {
    /// Debian 12's own.
    V6_1,
    /// Debian 13's own, which 12 offers too.
    #[default]
    V6_12,
}

/// The cached folder with `vmlinuz`, and the trees `base` and `git`.
pub fn fetch(arch: &str, linux: Linux) -> Result<PathBuf> {
    let (version, source) = match linux {
        Linux::V6_1 => ("6.1", format!("{arch}/bookworm")),
        Linux::V6_12 => ("6.12", arch.into()),
    };
    let settings = format!("arch={arch} linux={version} source={source} debian='{DEBIAN}'");
    // A change to the script must not find what the old one kept.
    let revision = base::Digest::of(FETCH).hex();
    cached(&format!("nested-{arch}-{version}-{revision:.8}"), &format!("{settings}{FETCH}"))
}

/// The files of a root filesystem.
#[derive(Default)]
pub struct Root {
    /// Each one's path inside, and its path here.
    files: BTreeMap<PathBuf, PathBuf>,
}

impl Root {
    /// Adds a file or a folder, at the path that it has here.
    pub fn add(&mut self, path: &Path) -> Result<()> {
        // These caches are of no use there, and an archive would hold every hole of a blank disk.
        let is_wanted =
            |entry: &DirEntry| !["blanks", "warm"].iter().any(|cache| entry.file_name() == *cache);
        for entry in WalkDir::new(path).follow_links(true).into_iter().filter_entry(is_wanted) {
            let path = entry?.into_path();
            self.files.extend(path.is_file().then(|| (path.clone(), path)));
        }
        Ok(())
    }

    /// Adds what is in `tree`, at the top.
    pub fn overlay(&mut self, tree: &Path) -> Result<()> {
        for entry in WalkDir::new(tree).into_iter().flatten().filter(|entry| entry.file_type().is_file()) {
            self.files.insert(Path::new("/").join(entry.path().strip_prefix(tree)?), entry.into_path());
        }
        Ok(())
    }

    /// Writes an initramfs that holds everything, and runs `job`.
    pub fn write_initramfs(&self, initramfs: &Path, job: &str) -> Result<()> {
        self.write_archive(initramfs, &[("/init", INIT), ("/job", job)])
    }

    /// Writes a disk that holds everything and runs `job`, and an initramfs of the tree `base` that mounts it.
    pub fn write_disk(&self, disk: &Path, initramfs: &Path, base: &Path, job: &str) -> Result<()> {
        let staging = tempfile::tempdir()?;
        for (inside, outside) in &self.files {
            let copy = staging.path().join(inside.strip_prefix("/")?);
            fs::create_dir_all(copy.parent().unwrap())?;
            fs::copy(outside, &copy)?;
            File::open(copy)?.set_modified(outside.metadata()?.modified()?)?;
        }
        fs::write(staging.path().join("job"), job)?;
        fs::write(staging.path().join("init"), INIT)?;
        for path in [staging.path(), &staging.path().join("init")] {
            fs::set_permissions(path, PermissionsExt::from_mode(0o755))?;
        }

        let mut format = Command::new("/sbin/mke2fs");
        format.args(["-q", "-t", "ext4", "-E", "lazy_itable_init,lazy_journal_init", "-d"]);
        output_of(format.arg(staging.path()).arg(disk).arg(DISK_SIZE))?;

        let mut first = Self::default();
        first.overlay(base)?;
        first.write_archive(initramfs, &[("/init", MOUNT_DISK)])
    }

    fn write_archive(&self, archive: &Path, scripts: &[(&str, &str)]) -> Result<()> {
        let files = &self.files;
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
        for (inside, outside) in files {
            let metadata = outside.metadata()?;
            // Python uses a module's bytecode only if the source has kept its time.
            let dated = entry(inside, metadata.mode()).mtime(metadata.mtime().try_into()?);
            add(dated, metadata.len(), &mut File::open(outside)?)?;
        }
        for (path, text) in scripts {
            add(entry(Path::new(path), 0o100_755), text.len() as u64, &mut text.as_bytes())?;
        }
        Ok(cpio::newc::trailer(archive)?.flush()?)
    }
}
