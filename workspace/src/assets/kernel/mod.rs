//! The guest kernels that a host keeps.
//!
//! ```text
//! kernels/HEX.vmlinux   a kernel, named by its SHA-256
//! kernels/HEX.json      where it came from
//! kernels/HEX.stamp     its cached hash, valid while the file is unchanged
//! kernels/HEX.failed    the kernel with this configuration could not be provided
//! kernels/default.json  the record of the default kernel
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

impl Record {
    /// Whether an earlier release provided it. A kernel that the user installed, or built from a source of their own,
    /// is theirs to replace.
    fn is_outdated(&self) -> bool {
        let has_old_configuration =
            self.configuration.is_some_and(|built_with| built_with != Digest::of(OWN.configuration));
        has_old_configuration && !self.source.starts_with(build::FROM_TARBALL)
    }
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

/// A kernel whose hash matches the expected one.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct VerifiedKernel {
    /// Its file.
    pub path: PathBuf,
    /// Its SHA-256.
    pub sha256: String,
}

/// The kernels of one state directory.
pub struct Kernels<'a> {
    pub state: &'a StateDir,
    pub progress: &'a dyn Progress,
}

impl Kernels<'_> {
    pub fn build(&self, source: Option<&Path>) -> Result<KernelInfo> {
        let record = self.build_with(source, &Packages::new(self.progress, false))?;
        Ok(self.describe(&record, true))
    }

    pub fn export(&self, arch: Option<&str>, source: Option<&Path>, folder: &Path) -> Result<()> {
        let architecture = arch.map_or(Ok(OWN), Architecture::named)?;
        build::export(architecture, source, folder, &Packages::new(self.progress, false), self.progress)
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
        let default_hash = || {
            self.default_sha256()?.ok_or_else(|| {
                Error::new(ErrorKind::NotFound, "no kernel is installed", "Run `microagent setup`.")
            })
        };
        let path = match path {
            Some(path) => path.to_owned(),
            None => self.file(default_hash()?, "vmlinux"),
        };
        let expected = match sha256 {
            Some(text) => parse_sha256(text)?,
            None => match self.recorded_hash(&path) {
                Some(recorded) => recorded,
                None => default_hash()?,
            },
        };

        let actual = hash_file(&open(&path)?).cannot(format_args!("read {}", path.display()))?;
        expect_hash(path.display(), expected, actual)?;
        Ok(VerifiedKernel { path, sha256: actual.hex() })
    }

    pub fn list(&self) -> Result<Vec<KernelInfo>> {
        let default = self.default_record()?.map(|record| record.sha256);
        let mut kernels = Vec::new();
        for entry in fs::read_dir(self.kernels_dir()).into_iter().flatten().flatten() {
            let path = entry.path();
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
                let sha256 = match self.default_record()? {
                    Some(record) => record.sha256,
                    None => self.install_default(&Packages::new(self.progress, false))?.sha256,
                };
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

    /// Ensures that there is a default kernel. One that we built or unpacked is replaced if it is damaged or out of
    /// date. One that the user installed is left alone.
    pub fn provide(&self, packages: &Packages<'_>) -> Result<KernelInfo> {
        let should_keep = |record: &Record| {
            let Some(built_with) = record.configuration else { return true };
            let is_current = match embedded_kernel() {
                Some((built, _)) => built.sha256 == record.sha256,
                None => built_with == Digest::of(OWN.configuration),
            };
            is_current && self.verify(None, None).is_ok()
        };
        let record = match self.default_record()? {
            Some(record) if should_keep(&record) => record,
            _ => self.install_default(packages)?,
        };
        Ok(self.describe(&record, true))
    }

    /// Whether the default kernel is one that an earlier release provided.
    pub fn is_outdated(&self) -> bool {
        self.default_record().is_ok_and(|record| record.is_some_and(|record| record.is_outdated()))
    }

    /// Replaces such a kernel. If that fails the old one still boots, and only `setup` tries again.
    pub fn upgrade_if_outdated(&self) {
        if !self.is_outdated() {
            return;
        }
        let failure_mark = self.file(Digest::of(OWN.configuration), "failed");
        let reason = match failure_mark.exists() {
            true => String::new(),
            false => match self.install_default(&Packages::new(self.progress, false)) {
                Ok(_) => return,
                Err(error) => format!(" ({error})"),
            },
        };
        let _ = fs::write(failure_mark, "");
        self.progress.notice(&format!(
            "the kernel is from an earlier release, and cannot run containers. It could not be replaced{reason}. \
             `microagent setup` tries again"
        ));
    }

    /// Installs the embedded kernel, or builds one if none is embedded.
    fn install_default(&self, packages: &Packages<'_>) -> Result<Record> {
        let Some((built, packed)) = embedded_kernel() else { return self.build_with(None, packages) };
        self.install(packed.open()?, built.source, Some(built.sha256), Some(Digest::of(OWN.configuration)))
    }

    /// Removes partial files that are over an hour old. Nothing locks this folder, so only age shows that a
    /// writer died.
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

        let mut store = || {
            let mut file = AtomicWriteFile::open(self.file(sha256, "vmlinux"))?;
            std::io::Seek::rewind(&mut copy)?;
            std::io::copy(&mut copy, file.as_file_mut())?;
            file.commit()
        };
        store().cannot(&action)?;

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
        KernelInfo {
            path: self.file(record.sha256, "vmlinux"),
            sha256: record.sha256.hex(),
            source: base::text::printable(&record.source),
            installed_at: record.installed_at.clone(),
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
