//! What Docker and Podman need in order to work in a guest with no settings of their own.

pub mod runc;
mod storage;
mod trust;

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{AtFlags, Mode, OFlags, open, statat};

pub use self::storage::{mount_existing_storage, remove_runtime_files};
use crate::cgroup;

/// Where packages and static builds put these programs.
const PROGRAM_FOLDERS: [&str; 3] = ["/usr/bin", "/usr/sbin", "/usr/local/bin"];

struct Engine {
    /// The engine is installed if any of these is.
    programs: &'static [&'static str],
    /// The folders that hold its layers, each with its name on the writable disk.
    storage: &'static [(&'static str, &'static str)],
    /// What it keeps under `/run`, and expects to be gone after a boot.
    runtime_files: &'static [&'static str],
    set_trust: fn(bool),
    is_prepared: AtomicBool,
}

static ENGINES: [Engine; 2] = [
    Engine {
        programs: &["dockerd", "containerd"],
        storage: &[("/var/lib/docker", "docker"), ("/var/lib/containerd", "containerd")],
        runtime_files: &["docker", "docker.pid", "docker.sock", "containerd", "runc"],
        set_trust: trust::set_for_docker,
        is_prepared: AtomicBool::new(false),
    },
    Engine {
        programs: &["podman", "buildah"],
        storage: &[("/var/lib/containers/storage", "podman")],
        runtime_files: &["containers", "libpod", "podman", "crun", "netns"],
        set_trust: trust::set_for_podman,
        is_prepared: AtomicBool::new(false),
    },
];

static HAS_AUTHORITIES: AtomicBool = AtomicBool::new(false);

/// Whether a command has started with the privileges to run containers.
static ARE_ALLOWED: AtomicBool = AtomicBool::new(false);

impl Engine {
    fn is_in(&self, folders: &[OwnedFd]) -> bool {
        let has =
            |program: &&str| folders.iter().any(|folder| statat(folder, *program, AtFlags::empty()).is_ok());
        self.programs.iter().any(has)
    }
}

/// Prepares for the engines that are installed, before a command starts that could run one.
pub fn prepare_for_command() {
    ARE_ALLOWED.store(true, Ordering::Relaxed);
    prepare_for_new_engines();
}

/// A command may install an engine and then start it, so this is also called while commands run.
pub fn prepare_for_new_engines() {
    if !ARE_ALLOWED.load(Ordering::Relaxed) {
        return;
    }
    let open_folder =
        |path: &&str| open(*path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).ok();
    let folders: Vec<_> = PROGRAM_FOLDERS.iter().filter_map(open_folder).collect();
    for engine in &ENGINES {
        if !engine.is_prepared.load(Ordering::Acquire) && engine.is_in(&folders) {
            storage::provide(engine);
            cgroup::offer_all_controllers();
            (engine.set_trust)(HAS_AUTHORITIES.load(Ordering::Relaxed));
            engine.is_prepared.store(true, Ordering::Release);
        }
    }
}

/// Makes new containers trust the guest's extra authorities, or stops that.
pub fn adopt_authorities(has_authorities: bool) {
    HAS_AUTHORITIES.store(has_authorities, Ordering::Relaxed);
    for engine in ENGINES.iter().filter(|engine| storage::was_provided(engine)) {
        (engine.set_trust)(has_authorities);
    }
}
