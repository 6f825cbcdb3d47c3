//! Checks whether this host can run workspaces.

use schemars::JsonSchema;
use serde::Serialize;
use vmm::confinement::Layer as Confinement;

use super::host::Host;
use crate::assets::{KernelInfo, StarterImage, embedded_kernel, require_tools};
use crate::config::{Backend, Isolation, host_memory_mib};
use crate::policy::Policy;
use crate::vm::SelectedBackend;
use crate::{Error, ErrorKind, Result};

/// How well something works, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// It works fully.
    Ok,
    /// Workspaces run, but less well than they could.
    Degraded,
    /// Workspaces cannot run.
    Failed,
}

/// The result of one check.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked: `backend`, `kernel`, `image`, `boot` or `confinement`.
    pub check: &'static str,
    /// The outcome of the check.
    pub verdict: Verdict,
    /// What was found.
    pub message: String,
    /// How to fix it, if the check did not pass.
    pub remediation: Option<String>,
}

/// What kind of machine this is.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct HostFacts {
    /// The host's operating system.
    pub os: &'static str,
    /// The host's CPU architecture.
    pub arch: &'static str,
    /// The release of the host's kernel.
    pub release: String,
    /// The number of CPUs that we may use.
    pub cpus: usize,
    /// The memory that we may use: all of it, or the limit of our cgroup.
    pub memory_mib: u64,
}

impl HostFacts {
    pub(crate) fn gather() -> Self {
        Self {
            os: std::env::consts::OS,
            arch: std::env::consts::ARCH,
            release: rustix::system::uname().release().to_string_lossy().into_owned(),
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            memory_mib: host_memory_mib(),
        }
    }
}

/// The state of a host.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Whether workspaces can run.
    pub ok: bool,
    /// The worst verdict among the findings.
    pub verdict: Verdict,
    /// The back end that would run workspaces.
    pub backend: Option<Backend>,
    /// What would isolate guests from the host.
    pub isolation: Option<Isolation>,
    /// The sandbox layers available for the host processes that serve guests.
    #[schemars(with = "Vec<String>")]
    pub confinement: Vec<Confinement>,
    /// The host's system, CPUs and memory.
    pub host: HostFacts,
    /// The default kernel.
    pub kernel: Option<KernelInfo>,
    /// The result of each check.
    pub findings: Vec<Finding>,
}

impl Finding {
    /// A check that passed with the message in `result`, or that failed with `verdict`.
    fn new(check: &'static str, result: Result<String>, verdict: Verdict) -> Self {
        match result {
            Ok(message) => Self { check, verdict: Verdict::Ok, message, remediation: None },
            Err(error) => Self {
                check,
                verdict,
                message: error.to_string(),
                remediation: Some(error.remediation().into()),
            },
        }
    }
}

impl Host {
    /// Checks the back end, the kernel and the starter image, and boots a guest if they allow it.
    /// It builds nothing, and installs only what is embedded in this program.
    pub fn doctor(&self) -> Diagnosis {
        let selected = SelectedBackend::select(self.context.backend);
        let kernels = self.context.kernels();
        let unpacked = embedded_kernel().map(|_| {
            kernels.upgrade_if_outdated();
            kernels.open_to_boot(None)
        });
        let verified = unpacked.transpose().and_then(|_| self.verify_kernel(None, None));
        // A guest that is given this kernel by its path does not replace it first.
        let outdated =
            verified.as_ref().ok().filter(|_| kernels.is_outdated()).map(|kernel| kernel.path.clone());
        let kernel = verified.map(|kernel| format!("SHA-256 {}, as recorded", kernel.sha256));
        let image = self.check_starter_image();
        let has_image = image.is_ok();
        let mut findings = vec![
            check_backend(&selected),
            Finding::new("kernel", kernel, Verdict::Failed),
            Finding::new("image", image, Verdict::Degraded),
        ];

        if outdated.is_some() {
            let message = "the kernel is from an earlier release, and cannot run containers";
            let error = Error::new(ErrorKind::Unsupported, message, "Run `microagent setup`.");
            findings.push(Finding::new("kernel", Err(error), Verdict::Degraded));
        }

        if has_image && findings.iter().all(|finding| finding.verdict != Verdict::Failed) {
            let mut trusted = self.clone();
            trusted.context.policy = Policy::default();
            let booted = trusted.test_boot(outdated).map(|run| {
                let time: std::time::Duration = run.phases.iter().map(|(_, time)| *time).sum();
                format!("a guest ran a command in {} ms", time.as_millis())
            });
            let mut finding = Finding::new("boot", booted, Verdict::Failed);
            if let Some(remedy) = &mut finding.remediation {
                remedy.push_str(" `microagent doctor --debug` shows how far the boot gets.");
            }
            findings.push(finding);
        }

        let confinement = vmm::confinement::available();
        findings.push(check_confinement(&confinement));
        let verdict = findings.iter().map(|finding| finding.verdict).max().unwrap_or(Verdict::Ok);
        Diagnosis {
            ok: verdict != Verdict::Failed,
            verdict,
            backend: selected.as_ref().ok().map(SelectedBackend::backend),
            isolation: selected.as_ref().ok().map(SelectedBackend::isolation),
            confinement,
            host: HostFacts::gather(),
            kernel: self.kernels().into_iter().flatten().find(|kernel| kernel.default),
            findings,
        }
    }

    fn check_starter_image(&self) -> Result<String> {
        let name = StarterImage::Busybox.name();
        self.context.starter_images().unpack_embedded(&name.parse()?)?;
        if !self.context.store().has(&name.parse()?)? {
            let message = format!("{name} is missing, so no guest was booted");
            return Err(Error::new(ErrorKind::NotFound, message, "Run `microagent setup`."));
        }
        Ok(format!("{name} is present"))
    }
}

fn check_confinement(layers: &[Confinement]) -> Finding {
    let active = layers.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let hides_files =
        layers.iter().any(|layer| matches!(layer, Confinement::Landlock | Confinement::Sandbox));
    let found = if hides_files {
        Ok(active)
    } else {
        let message = format!("{active}, but no Landlock, without which QEMU can reach your files");
        Err(Error::invalid(message, "Use Linux 5.13 or later, with landlock in its lsm= parameter."))
    };
    Finding::new("confinement", found, Verdict::Degraded)
}

fn check_backend(selected: &Result<SelectedBackend>) -> Finding {
    let usable = selected.as_ref().map_err(Error::clone).and_then(|selected| {
        require_tools(selected.needs(), "the emulated back end")?;
        Ok(selected)
    });
    match usable {
        Ok(SelectedBackend::Emulated(reason)) => {
            let reason = reason.as_ref().map_or("it was asked for".into(), ToString::to_string);
            let message = format!("guests are emulated, which is slower and a weaker boundary ({reason})");
            let remedy =
                "For untrusted code, use a host with KVM: bare metal, or a VM with nested virtualisation.";
            Finding::new("backend", Err(Error::invalid(message, remedy)), Verdict::Degraded)
        }
        usable => {
            let name = if cfg!(target_os = "macos") { "Hypervisor.framework" } else { "KVM" };
            Finding::new("backend", usable.map(|_| format!("{name} is usable")), Verdict::Failed)
        }
    }
}
