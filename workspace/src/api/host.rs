//! This machine, as a place to run workspaces.

use std::fmt::Display;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Once};
use std::{env, io};

use base::debug_log::{self, Destination};
use base::{Progress, Silent};
use rootfs::{Mirror, RegistryOptions};

use crate::assets::home;
use crate::config::Backend;
use crate::error::Cannot;
use crate::guest::Cancel;
use crate::launch::Context;
use crate::policy::{Bounds, Policy};
use crate::state::{Capacity, StateDir};
use crate::{Error, Result};

/// The entry to the library: a state directory and a back end. Hosts in any number of processes
/// can share one directory.
#[derive(Clone)]
pub struct Host {
    pub(crate) context: Context,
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
    debug: bool,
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

    /// Writes the diagnostic log to stderr, unless `MICROAGENT_LOG` names a file for it. There is one log for the
    /// whole program.
    pub fn debug(self, debug: bool) -> Self {
        Self { debug, ..self }
    }

    /// Opens the state directory, and removes the files of runs whose owners were killed.
    pub fn build(self) -> Result<Host> {
        if let Some(file) = open_log(self.debug)? {
            debug_log::start(Destination::File(file, "caller"));
        }

        let state_dir = match self.state_dir.or_else(|| env_var("MICROAGENT_STATE_DIR").map(PathBuf::from)) {
            Some(path) => std::path::absolute(path).cannot("find the state directory")?,
            None => home()?.join(".microagent"),
        };
        let named = self.supervisor.or_else(|| {
            ["MICROAGENT_SUPERVISOR", "MICROAGENT_FIRECRACKER_SUPERVISOR", "MICROAGENT_APPLEVF_SUPERVISOR"]
                .into_iter()
                .find_map(env_var)
                .map(PathBuf::from)
        });
        let supervisor = match named {
            Some(program) => program,
            None if self.supervises_itself => env::current_exe().cannot("find this program")?,
            None => "microagent".into(),
        };

        log::debug!("microagent {}, with its state in {}", crate::VERSION, state_dir.display());
        let context = Context {
            backend: or_env_var(self.backend, "MICROAGENT_BACKEND")?.unwrap_or_default(),
            supervisor,
            capacity: Capacity {
                workspaces: or_env_var(self.capacity.workspaces, "MICROAGENT_MAX_WORKSPACES")?,
                memory_mib: or_env_var(self.capacity.memory_mib, "MICROAGENT_MAX_MEMORY_MIB")?,
            },
            progress: self.progress.unwrap_or_else(|| Arc::new(Silent)),
            registries: RegistryOptions { mirrors: mirrors(&self.mirrors)?, ..self.registries },
            policy: Policy::default(),
            cancel: None,
            is_cold: env_var("MICROAGENT_COLD").is_some_and(|value| value != "0"),
            emulation_noticed: Arc::new(Once::new()),
            state: StateDir::open(state_dir)?,
        };
        Ok(Host { context })
    }
}

/// Where the diagnostic log goes, if it is on.
fn open_log(debug: bool) -> Result<Option<File>> {
    let stderr = || Ok(Some(io::stderr().as_fd().try_clone_to_owned().cannot("open the log")?.into()));
    let value = env_var("MICROAGENT_LOG").unwrap_or_default();
    match value.to_string_lossy().trim().to_lowercase().as_str() {
        "" | "0" | "false" | "off" if !debug => Ok(None),
        "" | "0" | "false" | "off" | "1" | "true" | "on" | "debug" | "stderr" => stderr(),
        path if path.contains(['/', '.']) => {
            let opened = File::options().append(true).create(true).mode(0o600).open(&value);
            opened.map(Some).cannot(format_args!("open {}, which MICROAGENT_LOG names", value.display()))
        }
        other => Err(Error::invalid(
            format!("MICROAGENT_LOG is \"{other:.100}\", which is neither a switch nor a path"),
            "Set it to 1 for stderr, or to a path such as ./microagent.log.",
        )),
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

/// An environment variable, unless it is unset or empty.
fn env_var(name: &str) -> Option<std::ffi::OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// `given`, or else the parsed value of the environment variable `name`.
fn or_env_var<T: FromStr<Err: Display>>(given: Option<T>, name: &str) -> Result<Option<T>> {
    if given.is_some() {
        return Ok(given);
    }
    let Some(text) = env_var(name) else { return Ok(None) };
    let invalid = |error| Error::invalid(format!("{name} is not valid: {error}"), "Correct or unset it.");
    text.to_string_lossy().trim().parse().map(Some).map_err(invalid)
}

impl Host {
    /// Starts from the defaults.
    pub fn builder() -> HostBuilder {
        HostBuilder::default()
    }

    /// Where kernels, images and workspaces are kept.
    pub fn state_dir(&self) -> &Path {
        self.context.state.path()
    }

    /// Returns this host with its notices and progress sent to `progress`.
    pub fn with_progress(self, progress: impl Progress + 'static) -> Self {
        Self { context: Context { progress: Arc::new(progress), ..self.context } }
    }

    /// Returns this host with everything that it runs ending when `cancel` is cancelled.
    pub fn with_cancel(self, cancel: Cancel) -> Self {
        Self { context: Context { cancel: Some(cancel), ..self.context } }
    }

    /// Returns this host restricted for untrusted callers. It sees only workspaces that bounded hosts have made,
    /// and refuses whatever would use more of this machine than `bounds` allow. It does not set up, benchmark or
    /// supervise, manage kernels, replace egress rules or release a quarantine. It only lists, pulls and removes images.
    pub fn within(&self, bounds: &Bounds) -> Result<Self> {
        self.context.policy.check_trusted("changing its limits")?;
        let policy = Policy::bounded(bounds, &self.context.state)?;
        let mut context = self.context.clone();
        context.registries.guard = policy.limits().map(|limits| limits.network.clone() as _);
        Ok(Self { context: Context { policy, ..context } })
    }

    /// Describes what callers may use, in sentences. It is empty unless this host is [bounded](Self::within).
    #[doc(hidden)]
    pub fn describe_limits(&self) -> String {
        self.context.policy.limits().map_or(String::new(), ToString::to_string)
    }
}
