//! Builds the guest kernel, once for each source and configuration.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use base::{Amount, Digest, Progress, ScratchFolder, versioned};
use serde::{Deserialize, Serialize};

use super::architecture::Architecture;
use super::{config, expect_hash, fetch, parse_sha256};
use crate::assets::cache::cache_dir;
use crate::assets::packages::{Packages, Tool, run_step};
use crate::error::Cannot;
use crate::state::hash_file;
use crate::{Error, ErrorKind, Result};

const PACKAGE: &str = "linux-source-6.12";
const UPSTREAM: &str = "https://cdn.kernel.org/pub/linux/kernel/v6.x/linux-6.12.112.tar.xz";
const UPSTREAM_SHA256: &str = "164dc9d1f6c93c61a15e1f071c48379b467f2b17c469cce7223471968208ed03";

/// How the identity of a source that the user gave begins.
pub const FROM_TARBALL: &str = "tarball ";

/// About how many lines `make` prints.
const BUILD_STEPS: u64 = 2000;

const TOOLS: [Tool; 9] = [
    Tool { sign: "make", package: "make" },
    Tool { sign: "gcc", package: "gcc" },
    Tool { sign: "flex", package: "flex" },
    Tool { sign: "bison", package: "bison" },
    Tool { sign: "bc", package: "bc" },
    Tool { sign: "xz", package: "xz-utils" },
    Tool { sign: "/usr/include/stdio.h", package: "libc6-dev" },
    Tool { sign: "/usr/include/linux/types.h", package: "linux-libc-dev" },
    Tool { sign: "/usr/include/gelf.h", package: "libelf-dev" },
];

/// A kernel in the cache.
#[derive(Serialize, Deserialize)]
pub struct Built {
    #[serde(skip)]
    pub path: PathBuf,
    pub source: String,
    pub sha256: Digest,
}

enum Source<'a> {
    Tarball(&'a Path),
    /// The distribution's package, of this version.
    Package(String),
    Upstream,
}

impl<'a> Source<'a> {
    fn choose(tarball: Option<&'a Path>, packages: &Packages<'_>) -> Result<Self> {
        Ok(match tarball {
            Some(path) => Self::Tarball(path),
            None => packages.offered(PACKAGE)?.map_or(Self::Upstream, Self::Package),
        })
    }

    /// Text that changes whenever the source does.
    fn identity(&self) -> Result<String> {
        Ok(match self {
            Self::Tarball(path) => {
                let digest = File::open(path).and_then(|file| hash_file(&file));
                format!("{FROM_TARBALL}{}", digest.cannot(format_args!("read {}", path.display()))?)
            }
            Self::Package(version) => format!("{PACKAGE} {version}"),
            Self::Upstream => UPSTREAM.into(),
        })
    }

    fn tarball(&self, scratch: &Path, packages: &Packages<'_>, progress: &dyn Progress) -> Result<PathBuf> {
        match self {
            Self::Tarball(path) => std::path::absolute(path).cannot("find the source"),
            Self::Package(version) => {
                Ok(packages.unpack(PACKAGE, version, scratch)?.join(format!("usr/src/{PACKAGE}.tar.xz")))
            }
            Self::Upstream => {
                let path = scratch.join("linux.tar.xz");
                let download = fetch::fetch(UPSTREAM, progress)?;
                let (digest, _) = File::create(&path)
                    .and_then(|file| Digest::copy(download, file))
                    .cannot("download Linux")?;
                expect_hash(UPSTREAM, parse_sha256(UPSTREAM_SHA256)?, digest)?;
                Ok(path)
            }
        }
    }
}

/// Builds a kernel, and copies it into `folder` with its build record, full configuration and source tarball.
pub fn export(
    architecture: &Architecture,
    tarball: Option<&Path>,
    folder: &Path,
    packages: &Packages<'_>,
    progress: &dyn Progress,
) -> Result<()> {
    let action = format!("write to {}", folder.display());
    let scratch = fs::create_dir_all(folder).and_then(|()| tempfile::tempdir_in(folder)).cannot(&action)?;
    let built = build(architecture, tarball, packages, progress)?;
    let source = Source::choose(tarball, packages)?.tarball(scratch.path(), packages, progress)?;

    let files = ["vmlinux", "build.json", "config"].map(|name| built.path.with_file_name(name));
    let temp_path = scratch.path().join("draft");
    for file in files.iter().chain([&source]) {
        fs::copy(file, &temp_path).cannot(&action)?;
        fs::rename(&temp_path, folder.join(file.file_name().unwrap_or_default())).cannot(&action)?;
    }
    Ok(())
}

pub fn build(
    architecture: &Architecture,
    tarball: Option<&Path>,
    packages: &Packages<'_>,
    progress: &dyn Progress,
) -> Result<Built> {
    if !cfg!(target_os = "linux") {
        let remedy = "Run `microagent kernel build --arch arm64 --out DIR` on Linux, and here `microagent kernel install --from DIR/vmlinux`.";
        return Err(Error::new(
            ErrorKind::Unsupported,
            "the guest kernel can be built only on Linux",
            remedy,
        ));
    }

    let source = Source::choose(tarball, packages)?;
    let identity = source.identity()?;
    let cache = cache_dir()?;
    let key = Digest::of(format!("{identity}\n{}", architecture.configuration)).hex();
    let output_dir = cache.join("kernels").join(&key);
    let builds = cache.join("builds");

    ScratchFolder::collect_abandoned(&builds);
    let lock =
        ScratchFolder::acquire(&builds.join(&key)).cannot(format_args!("create {}", builds.display()))?;
    let path = output_dir.join("vmlinux");
    let record = output_dir.join("build.json");
    let hash = |path: &Path| File::open(path).and_then(|file| hash_file(&file));
    if let Ok(Some(built)) = versioned::read::<Built>(&record)
        && hash(&path).is_ok_and(|actual| actual == built.sha256)
    {
        return Ok(Built { path, ..built });
    }

    let tools = [&TOOLS, architecture.cross_compiler().as_slice()].concat();
    packages.provide(&tools, "building the guest kernel")?;
    progress.notice(&format!("building the guest kernel from {identity}; this takes some minutes, once"));
    let tree = tempfile::tempdir_in(lock.path()).cannot("make a scratch folder")?;
    compile(architecture, &source.tarball(lock.path(), packages, progress)?, tree.path(), progress)?;

    let move_to_cache = || {
        fs::create_dir_all(&output_dir)?;
        fs::rename(tree.path().join(".config"), output_dir.join("config"))?;
        fs::rename(tree.path().join(architecture.product), &path)?;
        hash(&path)
    };
    let built = Built { sha256: move_to_cache().cannot("keep the kernel")?, source: identity, path };
    versioned::write(&record, &built)?;
    Ok(built)
}

fn compile(architecture: &Architecture, tarball: &Path, tree: &Path, progress: &dyn Progress) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.args(["--extract", "--strip-components=1", "--no-same-owner", "--file"])
        .arg(tarball)
        .current_dir(tree);
    run_step(progress, "Unpacking Linux", Amount::Unknown, tar)?;

    let jobs = std::thread::available_parallelism().map_or(1, usize::from);
    let make = |label, target: &str, amount| {
        let mut make = Command::new("make");
        make.args([&format!("-j{jobs}"), &format!("ARCH={}", architecture.make_name), target])
            .current_dir(tree);
        if let Some(gcc) = architecture.cross_compiler() {
            make.arg(format!("CROSS_COMPILE={}", gcc.sign.trim_end_matches("gcc")));
        }
        // Keep the host's name, user and clock out of the kernel, so that the build is reproducible.
        make.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).envs([
            ("KBUILD_BUILD_TIMESTAMP", "1970-01-01"),
            ("KBUILD_BUILD_USER", "microagent"),
            ("KBUILD_BUILD_HOST", "microagent"),
            ("KBUILD_BUILD_VERSION", "1"),
        ]);
        run_step(progress, label, amount, make)
    };

    let path = tree.join(".config");
    make("Configuring Linux", "tinyconfig", Amount::Unknown)?;
    let appended = File::options()
        .append(true)
        .open(&path)
        .and_then(|mut file| file.write_all(architecture.configuration.as_bytes()));
    appended.cannot("configure Linux")?;
    make("Configuring Linux", "olddefconfig", Amount::Unknown)?;

    let actual = fs::read_to_string(&path).cannot("configure Linux")?;
    let dropped = config::dropped(architecture.configuration, &actual);
    if !dropped.is_empty() {
        let message = format!("the kernel's configuration dropped {}", dropped.join(", "));
        return Err(Error::invalid(
            message,
            "Build from Linux 6.12 with --source, or enable what those options depend on.",
        ));
    }
    make("Compiling Linux", architecture.make_target, Amount::Items(BUILD_STEPS))
}
