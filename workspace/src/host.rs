//! This machine, as a place to run workspaces.

use std::env;
use std::fmt::Display;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Once};

use base::{LockedFolder, Progress, Silent};
use rootfs::{Mirror, RegistryOptions, Store};

use crate::backend::Selected;
use crate::bounds::Fence;
use crate::capacity::Capacity;
use crate::error::Cannot;
use crate::{Backend, Cancel, Error, ErrorKind, Result};

/// The entry to the library: a state directory and a back end. Hosts in any number of processes
/// can share one directory.
#[derive(Clone)]
pub struct Host {
    state_dir: PathBuf,
    pub(crate) backend: Backend,
    pub(crate) supervisor: PathBuf,
    pub(crate) progress: Arc<dyn Progress>,
    pub(crate) registries: RegistryOptions,
    pub(crate) fence: Option<Arc<Fence>>,
    pub(crate) cancel: Option<Cancel>,
    pub(crate) capacity: Capacity,
    /// Whether no guest starts warm.
    pub(crate) is_cold: bool,
    emulation_noticed: Arc<Once>,
}

/// Settings for a [`Host`].
#[derive(Default)]
pub struct HostBuilder {
    state_dir: Option<PathBuf>,
    backend: Option<Backend>,
    supervisor: Option<PathBuf>,
    supervises_itself: bool,
    capacity: Capacity,
    registries: RegistryOptions,
    mirrors: Vec<String>,
    progress: Option<Arc<dyn Progress>>,
}

impl HostBuilder {
    /// Where kernels, images and workspaces are kept. The default is `MICROAGENT_STATE_DIR`, or
    /// else `~/.microagent`.
    pub fn state_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { state_dir: Some(path.into()), ..self }
    }

    /// What runs guests. The default is `MICROAGENT_BACKEND`, or else [`Backend::Auto`].
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// The `microagent` program that supervises each VM. The default is `MICROAGENT_SUPERVISOR`, or
    /// else `microagent` from `PATH`.
    pub fn supervisor(self, program: impl Into<PathBuf>) -> Self {
        Self { supervisor: Some(program.into()), ..self }
    }

    /// Makes this program the supervisor when no other is named, so that no `microagent` need be
    /// installed. Its `main` must start with [`serve_if_helper`](crate::serve_if_helper).
    pub fn supervise_with_this_program(self) -> Self {
        Self { supervises_itself: true, ..self }
    }

    /// Refuses to start a VM while this many are live in the state directory. The default is
    /// `MICROAGENT_MAX_WORKSPACES`, or else no limit.
    pub fn max_workspaces(mut self, count: u64) -> Self {
        self.capacity.workspaces = Some(count);
        self
    }

    /// Refuses to start a VM that would bring the live ones' memory past this. The default is
    /// `MICROAGENT_MAX_MEMORY_MIB`, or else the host's memory.
    pub fn max_memory_mib(mut self, mib: u64) -> Self {
        self.capacity.memory_mib = Some(mib);
        self
    }

    /// Allows plain HTTP to a registry, given as `HOST` or `HOST:PORT`. Loopback always may use it.
    pub fn insecure_registry(mut self, registry: impl Into<String>) -> Self {
        self.registries.insecure.push(registry.into());
        self
    }

    /// Trusts the certificate authorities in a PEM file for registries, besides the system's.
    pub fn registry_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.registries.authorities.push(path.into());
        self
    }

    /// Pulls from a mirror, given as `[REGISTRY=]URL`, before that registry. The default is Docker Hub.
    pub fn registry_mirror(mut self, mirror: impl Into<String>) -> Self {
        self.mirrors.push(mirror.into());
        self
    }

    /// Receives notices and the progress of slow work. By default nothing does.
    pub fn progress(self, progress: impl Progress + 'static) -> Self {
        Self { progress: Some(Arc::new(progress)), ..self }
    }

    /// Opens the state directory, and removes the files of runs whose owners were killed.
    pub fn build(self) -> Result<Host> {
        let state_dir = match self.state_dir.or_else(|| setting("MICROAGENT_STATE_DIR").map(PathBuf::from)) {
            Some(path) => std::path::absolute(path).cannot("find the state directory")?,
            None => home()?.join(".microagent"),
        };
        let named = ["SUPERVISOR", "FIRECRACKER_SUPERVISOR", "APPLEVF_SUPERVISOR"].into_iter();
        let named = named.filter_map(|name| setting(&format!("MICROAGENT_{name}"))).map(PathBuf::from);
        let supervisor = match self.supervisor.into_iter().chain(named).next() {
            None if self.supervises_itself => env::current_exe().cannot("find this program")?,
            program => program.unwrap_or_else(|| "microagent".into()),
        };
        let host = Host {
            state_dir,
            backend: or_setting(self.backend, "MICROAGENT_BACKEND")?.unwrap_or_default(),
            supervisor,
            capacity: Capacity {
                workspaces: or_setting(self.capacity.workspaces, "MICROAGENT_MAX_WORKSPACES")?,
                memory_mib: or_setting(self.capacity.memory_mib, "MICROAGENT_MAX_MEMORY_MIB")?,
            },
            progress: self.progress.unwrap_or_else(|| Arc::new(Silent)),
            registries: RegistryOptions { mirrors: mirrors(&self.mirrors)?, ..self.registries },
            fence: None,
            cancel: None,
            is_cold: setting("MICROAGENT_COLD").is_some_and(|value| value != "0"),
            emulation_noticed: Arc::new(Once::new()),
        };
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&host.state_dir);
        created.cannot(format_args!("create the state directory {}", host.state_dir.display()))?;
        LockedFolder::collect_abandoned(&host.runs_dir());
        Ok(host)
    }
}

fn mirrors(texts: &[String]) -> Result<Vec<Mirror>> {
    let invalid = |fault| {
        Error::invalid(
            format!("a --registry-mirror is not valid: {fault}"),
            "Give one such as https://mirror.example or quay.io=https://mirror.example/quay.",
        )
    };
    texts.iter().filter(|text| !text.trim().is_empty()).map(|text| text.parse().map_err(invalid)).collect()
}

#[doc(hidden)]
impl From<&outbound::ProxyError> for Error {
    fn from(error: &outbound::ProxyError) -> Self {
        use outbound::ProxyFault::{Forbidden, LoginNeeded, LoginRefused, LoginUnsupported};
        let kind = match error.fault {
            _ if error.may_pass() => ErrorKind::Transient,
            Forbidden(..) | LoginNeeded | LoginRefused | LoginUnsupported => ErrorKind::PolicyDenied,
            _ => ErrorKind::Permanent,
        };
        Self::new(kind, error, error.remedy())
    }
}

fn setting(name: &str) -> Option<std::ffi::OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn or_setting<T: FromStr<Err: Display>>(given: Option<T>, name: &str) -> Result<Option<T>> {
    let invalid = |error| Error::invalid(format!("{name} is not valid: {error}"), "Correct or unset it.");
    let from_environment =
        || setting(name).map(|text| text.to_string_lossy().trim().parse().map_err(invalid));
    given.map(Ok).or_else(from_environment).transpose()
}

fn home() -> Result<PathBuf> {
    env::home_dir().ok_or_else(|| Error::invalid("this user has no home folder", "Set HOME."))
}

/// Where slow builds are kept, so that another state directory need not repeat them.
pub(crate) fn cache_dir() -> Result<PathBuf> {
    let base = setting("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Ok(base.map_or_else(|| home().map(|home| home.join(".cache")), Ok)?.join("microagent"))
}

impl Host {
    /// Starts from the defaults.
    pub fn builder() -> HostBuilder {
        HostBuilder::default()
    }

    /// Where kernels, images and workspaces are kept.
    pub fn state_dir(&self) -> &Path {
        &self.state_dir
    }

    /// This host, with its notices and progress going elsewhere.
    pub fn with_progress(self, progress: impl Progress + 'static) -> Self {
        Self { progress: Arc::new(progress), ..self }
    }

    /// This host, with all that it runs ending when `cancel` says so.
    pub fn with_cancel(self, cancel: Cancel) -> Self {
        Self { cancel: Some(cancel), ..self }
    }

    pub(crate) fn store(&self) -> Store<'_> {
        Store::new(self.state_dir.join("images"), &self.registries, &*self.progress)
    }

    /// The back end for a guest that is about to start. Emulation is never chosen in silence.
    pub(crate) fn select_backend(&self) -> Result<Selected> {
        let selected = self.backend.select()?;
        crate::tools::require(selected.needs(), "the emulated back end")?;
        if let Selected::Emulated(Some(reason)) = &selected {
            let notice = format!("using the emulated back end, a slower and weaker boundary ({reason})");
            self.emulation_noticed.call_once(|| self.progress.notice(&notice));
        }
        Ok(selected)
    }
}
