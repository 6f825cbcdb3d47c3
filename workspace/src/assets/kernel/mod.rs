//! The guest kernels that a host keeps.
//!
//! ```text
//! kernels/HEX.vmlinux   a kernel, named by its SHA-256
//! kernels/HEX.json      where it came from
//! kernels/HEX.stamp     how the file looked when it was last hashed
//! kernels/default.json  the record of the one that boots
//! ```

mod architecture;
mod build;
mod config;
mod fetch;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use atomic_write_file::AtomicWriteFile;
use base::{Digest, Progress, versioned};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::architecture::{Architecture, OWN};
use self::fetch::fetch;
use super::embedded::embedded_kernel;
use super::packages::Packages;
use crate::error::Cannot;
use crate::state::{StateDir, hash_file, hash_if_changed};
use crate::{Error, ErrorKind, Result};

pub use self::build::Built;

const DEFAULT_RECORD: &str = "default.json";

/// Far more than a kernel with all its debugging information.
const MAX_LEN: u64 = 2 << 30;

/// An installed kernel.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct KernelInfo {
    /// Its file.
    pub path: PathBuf,
    /// The SHA-256 that the file must have.
    pub sha256: String,
    /// The source that it was built from, or the place it was installed from.
    pub source: String,
    /// When it was installed, in RFC 3339 form.
    pub installed_at: String,
    /// Whether workspaces boot it.
    pub default: bool,
}

/// Where to get a kernel that is already built.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum KernelSource {
    /// A file on this host.
    File(PathBuf),
    /// An HTTP or HTTPS address.
    Url(String),
}

#[derive(Serialize, Deserialize)]
struct Record {
    sha256: Digest,
    source: String,
    installed_at: String,
    /// For a kernel that we built, the hash of its configuration.
    configuration: Option<Digest>,
}

fn parse_sha256(text: &str) -> Result<Digest> {
    text.parse().map_err(|reason| Error::invalid(reason, "Give the hash as `sha256sum` prints it."))
}

fn expect_hash(what: impl std::fmt::Display, expected: Digest, actual: Digest) -> Result<()> {
    let message = format!("{what} has SHA-256 {}, but should have {}", actual.hex(), expected.hex());
    let remedy = "Do not boot it. Replace it with `microagent kernel build` or `microagent kernel install`.";
    if actual == expected { Ok(()) } else { Err(Error::invalid(message, remedy)) }
}

fn open(path: &Path) -> Result<File> {
    File::open(path).map_err(|error| {
        let failure = Error::io(format_args!("cannot open the kernel {}", path.display()), &error);
        Error::new(failure.kind(), failure, "Check the path, or run `microagent kernel build`.")
    })
}

/// A kernel that has the hash that it should.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct VerifiedKernel {
    /// Its file.
    pub path: PathBuf,
    /// That hash.
    pub sha256: String,
}

/// The kernels of one state directory.
pub struct Kernels<'a> {
    pub state: &'a StateDir,
    pub progress: &'a dyn Progress,
}

impl Kernels<'_> {
    pub fn build(&self, source: Option<&Path>) -> Result<KernelInfo> {
        Ok(self.describe(&self.build_with(source, &Packages::new(self.progress, false))?, true))
    }

    pub fn export(&self, arch: Option<&str>, source: Option<&Path>, folder: &Path) -> Result<()> {
        let (architecture, progress) = (arch.map_or(Ok(OWN), Architecture::named)?, self.progress);
        build::export(architecture, source, folder, &Packages::new(progress, false), progress)
    }

    pub fn install_from(&self, source: &KernelSource, sha256: Option<&str>) -> Result<KernelInfo> {
        let expected = sha256.map(parse_sha256).transpose()?;
        let record = match source {
            KernelSource::File(path) => self.install(open(path)?, path.display().to_string(), expected, None),
            KernelSource::Url(_) if expected.is_none() => {
                Err(Error::invalid("a kernel from a URL must be checked", "Give its hash with --sha256."))
            }
            KernelSource::Url(url) => {
                let download = fetch::fetch(url, self.progress)?;
                let origin = download.origin.clone();
                self.install(download, origin, expected, None)
            }
        };
        Ok(self.describe(&record?, true))
    }

    pub fn verify(&self, path: Option<&Path>, sha256: Option<&str>) -> Result<VerifiedKernel> {
        let default = || {
            let none =
                || Error::new(ErrorKind::NotFound, "no kernel is installed", "Run `microagent setup`.");
            self.default_record()?.map(|record| record.sha256).ok_or_else(none)
        };
        let path = path
            .map_or_else(|| default().map(|sha256| self.file(sha256, "vmlinux")), |path| Ok(path.into()))?;
        let expected =
            sha256.map_or_else(|| self.recorded_hash(&path).map_or_else(default, Ok), parse_sha256)?;
        let actual = hash_file(&open(&path)?).cannot(format_args!("read {}", path.display()))?;
        expect_hash(path.display(), expected, actual).map(|()| VerifiedKernel { path, sha256: actual.hex() })
    }

    pub fn list(&self) -> Result<Vec<KernelInfo>> {
        let default = self.default_record()?.map(|record| record.sha256);
        let mut kernels = Vec::new();
        for path in fs::read_dir(self.kernels_dir()).into_iter().flatten().flatten().map(|entry| entry.path())
        {
            if path.extension() == Some("json".as_ref()) && !path.ends_with(DEFAULT_RECORD) {
                let record = versioned::read::<Record>(&path)?;
                kernels.extend(record.map(|record| self.describe(&record, Some(record.sha256) == default)));
            }
        }
        kernels.sort_by(|a, b| a.installed_at.cmp(&b.installed_at));
        Ok(kernels)
    }

    /// The kernel at `path`, or the default one, which is unpacked or built if there is none. An installed
    /// kernel must still have its recorded hash, which is returned with it.
    pub fn open_to_boot(&self, path: Option<&Path>) -> Result<(File, Option<Digest>)> {
        let (path, recorded) = match path {
            Some(path) => (path.to_owned(), self.recorded_hash(path)),
            None => {
                let build = || self.obtain(&Packages::new(self.progress, false));
                let sha256 = self.default_record()?.map_or_else(build, Ok)?.sha256;
                (self.file(sha256, "vmlinux"), Some(sha256))
            }
        };
        let file = open(&path)?;
        if let Some(expected) = recorded {
            let actual = hash_if_changed(&file, &self.file(expected, "stamp")).cannot("read the kernel")?;
            expect_hash(path.display(), expected, actual)?;
        }
        vmm::check_kernel(&file)?;
        Ok((file, recorded))
    }

    /// The hash that the default kernel was installed with.
    pub fn default_sha256(&self) -> Result<Option<Digest>> {
        Ok(self.default_record()?.map(|record| record.sha256))
    }

    /// Whether a kernel with this hash has been built or installed here.
    pub fn has(&self, sha256: Digest) -> bool {
        self.file(sha256, "json").exists()
    }

    /// Makes sure of a sound default kernel. One of our own is replaced if this program would make
    /// another; one that the user installed is left alone.
    pub fn provide(&self, packages: &Packages<'_>) -> Result<KernelInfo> {
        let is_current = |record: &Record, built_with| {
            embedded_kernel().map_or(built_with == Digest::of(OWN.configuration), |(built, _)| {
                built.sha256 == record.sha256
            })
        };
        let keep = |record: &Record| {
            record
                .configuration
                .is_none_or(|built_with| is_current(record, built_with) && self.verify(None, None).is_ok())
        };
        let record = self.default_record()?.filter(keep).map_or_else(|| self.obtain(packages), Ok)?;
        Ok(self.describe(&record, true))
    }

    /// Installs the kernel that this program carries, and builds one if it carries none.
    fn obtain(&self, packages: &Packages<'_>) -> Result<Record> {
        let Some((built, packed)) = embedded_kernel() else { return self.build_with(None, packages) };
        self.install(packed.open()?, built.source, Some(built.sha256), Some(Digest::of(OWN.configuration)))
    }

    /// Nothing locks this folder, so only a file's age shows that its writer has gone.
    pub fn collect_half_installed(&self) {
        let age = |path: &PathBuf| path.metadata().ok()?.modified().ok()?.elapsed().ok();
        for path in versioned::half_written(&self.kernels_dir()) {
            if age(&path).is_some_and(|age| age > Duration::from_secs(3600)) {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn build_with(&self, source: Option<&Path>, packages: &Packages<'_>) -> Result<Record> {
        let built = build::build(OWN, source, packages, self.progress)?;
        self.install(
            open(&built.path)?,
            built.source,
            Some(built.sha256),
            Some(Digest::of(OWN.configuration)),
        )
    }

    fn install(
        &self,
        kernel: impl Read,
        source: String,
        expected: Option<Digest>,
        configuration: Option<Digest>,
    ) -> Result<Record> {
        let folder = self.kernels_dir();
        let action = format!("copy the kernel into {}", folder.display());
        let mut copy =
            fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder)).cannot(&action)?;
        let (sha256, len) = Digest::copy(kernel.take(MAX_LEN), &copy).cannot(&action)?;
        if len == MAX_LEN {
            return Err(Error::invalid(format!("{source} is 2 GiB or more"), "Check that it is a kernel."));
        }
        expect_hash(&source, expected.unwrap_or(sha256), sha256)?;
        vmm::check_kernel(&copy)?;

        let mut keep = || {
            let mut file = AtomicWriteFile::open(self.file(sha256, "vmlinux"))?;
            std::io::Seek::rewind(&mut copy)?;
            std::io::copy(&mut copy, file.as_file_mut())?;
            file.commit()
        };
        keep().cannot(&action)?;
        let record =
            Record { sha256, source, installed_at: base::text::timestamp(SystemTime::now()), configuration };
        versioned::write(&self.file(sha256, "json"), &record)?;
        versioned::write(&folder.join(DEFAULT_RECORD), &record)?;
        Ok(record)
    }

    /// The hash that `path` must have, if it is an installed kernel.
    fn recorded_hash(&self, path: &Path) -> Option<Digest> {
        let path = path.canonicalize().ok()?;
        let sha256 = path.file_stem()?.to_str()?.parse().ok()?;
        (self.file(sha256, "vmlinux").canonicalize().ok()? == path).then_some(sha256)
    }

    fn default_record(&self) -> Result<Option<Record>> {
        Ok(versioned::read(&self.kernels_dir().join(DEFAULT_RECORD))?)
    }

    fn describe(&self, record: &Record, default: bool) -> KernelInfo {
        let (source, installed_at) = (base::text::printable(&record.source), record.installed_at.clone());
        KernelInfo {
            path: self.file(record.sha256, "vmlinux"),
            sha256: record.sha256.hex(),
            source,
            installed_at,
            default,
        }
    }

    fn kernels_dir(&self) -> PathBuf {
        self.state.path().join("kernels")
    }

    pub fn file(&self, sha256: Digest, extension: &str) -> PathBuf {
        self.kernels_dir().join(format!("{}.{extension}", sha256.hex()))
    }
}
