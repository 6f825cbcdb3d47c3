//! umoci, as the independent judge of what an image's tree should be. Owners, devices and mounts
//! need root, so these go through sudo for anyone else.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::packages::{cached, output_of};

/// The command that runs a shell script as root.
pub fn as_root(script: &str) -> Command {
    let mut command = Command::new(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    command.args(["sh", "-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; umask 022; {script}"), "sh"]);
    command
}

/// Everything about a tree that must survive conversion, one fact to a line.
const DESCRIBE: &str = r#"describe() (
    cd "$1"
    {
        find . -path ./lost+found -prune -o -printf '%p %y %m %U:%G %l\n'
        find . -type f -printf '%p %s bytes, %n links, %T@\n' -exec sha256sum {} +
        find . \( -type b -o -type c \) -exec stat -c '%n %t:%T' {} +
        getfattr -R -P -h -d -m - -e hex . | awk '/^# file/ { file = $0; next } /./ { print file, $0 }'
    } | LC_ALL=C sort
)"#;

fn describe(script: &str, path: &Path) -> Result<String> {
    let scratch = r#"tree=$(mktemp -d); trap 'umount -q $tree || true; rm -rf $tree' EXIT"#;
    let text = output_of(as_root(&format!("{DESCRIBE}\n{scratch}\n{script}")).arg(path))?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// The tree that umoci makes of the image tagged `latest` in `layout`.
pub fn umocis_tree(layout: &Path) -> Result<String> {
    describe(r#"umoci raw unpack --image "$1:latest" $tree/root; describe $tree/root"#, layout)
}

/// The tree that Linux finds in an ext4 file, which must pass `e2fsck`.
pub fn disks_tree(disk: &Path) -> Result<String> {
    describe(r#"e2fsck -fn "$1" >&2; mount -o loop,ro,nodev,nosuid "$1" $tree; describe $tree"#, disk)
}

/// Panics with the first facts on which two trees differ.
#[track_caller]
pub fn assert_same_tree(ours: &str, umocis: &str) {
    let only_in = |a: &str, b: &str| {
        let other: std::collections::HashSet<_> = b.lines().collect();
        a.lines().filter(|line| !other.contains(line)).take(10).collect::<Vec<_>>().join("\n")
    };
    assert!(
        ours == umocis,
        "only ours has:\n{}\nonly umoci's has:\n{}",
        only_in(ours, umocis),
        only_in(umocis, ours)
    );
}

/// An OCI layout of Debian in four layers: the base, Python, Node, and one that deletes.
pub fn layered_debian() -> Result<PathBuf> {
    let build = r#"
        umoci init --layout kept; umoci new --image kept:latest; umoci unpack --image kept:latest work
        layer() { umoci repack --refresh-bundle --image kept:latest work; }
        add() { chroot work/rootfs apt-get install --yes --no-install-recommends $1; chroot work/rootfs apt-get clean; layer; }
        mmdebstrap --variant=apt --skip=cleanup/apt/lists $(. /etc/os-release; echo $VERSION_CODENAME) work/rootfs; layer
        add python3; add nodejs
        rm -r work/rootfs/usr/share/doc work/rootfs/var/lib/apt/lists/*; layer
        umoci gc --layout kept; rm -r work; chown -R --reference=. kept"#;
    let command = as_root(build);
    let words =
        [command.get_program()].into_iter().chain(command.get_args()).map(|word| word.to_str().unwrap());
    cached("layered-debian", &shlex::try_join(words)?)
}
