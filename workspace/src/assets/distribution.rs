//! What each system calls the packages that we need, and how its users install them.

use std::fs;

/// A family of systems that share package names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Distribution {
    Debian,
    Fedora,
    Arch,
    Alpine,
    MacOs,
    Other,
}

/// Debian's name for a package, and then Fedora's, Arch's and Alpine's. An empty name means that there is none.
const NAMES: [(&str, [&str; 3]); 14] = [
    ("qemu-system-x86", ["qemu-system-x86-core", "qemu-system-x86", "qemu-system-x86_64"]),
    ("qemu-system-arm", ["qemu-system-aarch64-core", "qemu-system-aarch64", "qemu-system-aarch64"]),
    ("busybox-static", ["busybox", "busybox", "busybox-static"]),
    ("make", ["make"; 3]),
    ("gcc", ["gcc"; 3]),
    ("flex", ["flex"; 3]),
    ("bison", ["bison"; 3]),
    ("bc", ["bc"; 3]),
    ("xz-utils", ["xz"; 3]),
    ("libc6-dev", ["glibc-devel", "glibc", "musl-dev"]),
    ("linux-libc-dev", ["kernel-headers", "linux-api-headers", "linux-headers"]),
    ("libelf-dev", ["elfutils-libelf-devel", "libelf", "elfutils-dev"]),
    ("gcc-aarch64-linux-gnu", ["gcc-aarch64-linux-gnu", "aarch64-linux-gnu-gcc", ""]),
    ("gcc-x86-64-linux-gnu", ["gcc-x86_64-linux-gnu", "", ""]),
];

impl Distribution {
    pub fn of_this_host() -> Self {
        if cfg!(target_os = "macos") {
            return Self::MacOs;
        }
        let release =
            fs::read_to_string("/etc/os-release").or_else(|_| fs::read_to_string("/usr/lib/os-release"));
        Self::from_os_release(&release.unwrap_or_default())
    }

    /// See os-release(5). `ID_LIKE` lists the systems that a derivative is made from.
    fn from_os_release(text: &str) -> Self {
        let values =
            text.lines().filter_map(|line| line.strip_prefix("ID=").or(line.strip_prefix("ID_LIKE=")));
        let mut ids = values.flat_map(|value| value.split([' ', '"', '\'']));
        let known = ids.find_map(|id| match id {
            "debian" | "ubuntu" => Some(Self::Debian),
            "fedora" | "rhel" => Some(Self::Fedora),
            "arch" => Some(Self::Arch),
            "alpine" => Some(Self::Alpine),
            _ => None,
        });
        known.unwrap_or(Self::Other)
    }

    /// What to tell a user who lacks these packages, which are given by Debian's names.
    pub fn remedy(self, packages: &[&str]) -> String {
        let debian_names = packages.join(" ");
        let (column, install) = match self {
            Self::Debian => {
                return format!("Run `microagent setup --yes`, or `sudo apt-get install {debian_names}`.");
            }
            Self::MacOs => {
                return format!(
                    "macOS has no {debian_names}. Use an image from a registry, such as `busybox` or `debian`."
                );
            }
            Self::Other => {
                return format!(
                    "Install what Debian calls {debian_names}. Where there is apt, `microagent setup --yes` does that."
                );
            }
            Self::Fedora => (0, "dnf install"),
            Self::Arch => (1, "pacman -S --needed"),
            Self::Alpine => (2, "apk add"),
        };

        let own_name = |package: &&str| {
            let (_, names) = NAMES.iter().find(|(debian, _)| debian == package)?;
            Some(names[column]).filter(|name| !name.is_empty())
        };
        match packages.iter().find(|package| own_name(package).is_none()) {
            None => {
                let names: Vec<_> = packages.iter().filter_map(own_name).collect();
                format!("Run `sudo {install} {}`.", names.join(" "))
            }
            Some(&("mmdebstrap" | "debian-archive-keyring" | "uidmap")) => {
                "Use an image from a registry instead, such as `debian`.".into()
            }
            Some(package) => format!("Do this on Debian or Ubuntu, which have {package}."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remedy_names_the_hosts_own_packages() {
        let remedy = |release, packages: &[&str]| Distribution::from_os_release(release).remedy(packages);
        let wanted = ["qemu-system-x86", "libelf-dev"];
        for (release, expected) in [
            (
                "ID=linuxmint\nID_LIKE=\"ubuntu debian\"\n",
                "`sudo apt-get install qemu-system-x86 libelf-dev`",
            ),
            ("VERSION_ID=42\nID=fedora\n", "`sudo dnf install qemu-system-x86-core elfutils-libelf-devel`"),
            ("ID=manjaro\r\nID_LIKE=arch\r\n", "`sudo pacman -S --needed qemu-system-x86 libelf`"),
            ("ID=alpine\n", "`sudo apk add qemu-system-x86_64 elfutils-dev`"),
            ("ID=nixos\n", "what Debian calls qemu-system-x86 libelf-dev"),
        ] {
            assert!(remedy(release, &wanted).contains(expected), "{}", remedy(release, &wanted));
        }
        assert!(remedy("ID=arch", &["mmdebstrap", "uidmap"]).contains("from a registry"));
    }
}
