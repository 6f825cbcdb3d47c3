//! The settings of one host, which every step of a launch takes.

use std::path::PathBuf;
use std::sync::{Arc, Once};

use base::Progress;
use rootfs::{RegistryOptions, Store};

use crate::Result;
use crate::assets::{Kernels, StarterImages, require_tools};
use crate::config::Backend;
use crate::guest::{Cancel, CancellableGuest, Guest};
use crate::policy::Policy;
use crate::spec::PlanContext;
use crate::state::{Capacity, StateDir, WorkspaceDir};
use crate::vm::SelectedBackend;

#[derive(Clone)]
pub struct Context {
    pub state: StateDir,
    pub backend: Backend,
    /// The program that supervises each VM.
    pub supervisor: PathBuf,
    pub progress: Arc<dyn Progress>,
    pub registries: RegistryOptions,
    pub policy: Policy,
    pub cancel: Option<Cancel>,
    pub capacity: Capacity,
    /// Whether warm starts are turned off.
    pub is_cold: bool,
    pub emulation_noticed: Arc<Once>,
}

impl Context {
    pub fn store(&self) -> Store<'_> {
        Store::new(self.state.path().join("images"), &self.registries, &*self.progress)
    }

    /// `guest`, for work that this context's cancellation ends.
    pub fn cancellable(&self, guest: Arc<dyn Guest>) -> Arc<dyn Guest> {
        match self.cancel.clone() {
            Some(cancel) => Arc::new(CancellableGuest { guest, cancel }),
            None => guest,
        }
    }

    pub fn kernels(&self) -> Kernels<'_> {
        Kernels { state: &self.state, progress: &*self.progress }
    }

    pub fn starter_images(&self) -> StarterImages<'_> {
        StarterImages { state: &self.state, store: self.store(), progress: &*self.progress }
    }

    pub fn plan_context(&self) -> PlanContext<'_> {
        PlanContext { state: &self.state, policy: &self.policy, progress: &*self.progress }
    }

    /// The folder of a workspace that this host may act on.
    pub fn find(&self, name: &str) -> Result<WorkspaceDir> {
        self.policy.find(&self.state, name)
    }

    pub fn check_not_cancelled(&self) -> Result<()> {
        self.cancel.as_ref().map_or(Ok(()), Cancel::check)
    }

    /// The back end for a guest that is about to start. A fallback to emulation gives a notice, once.
    pub fn select_backend(&self) -> Result<SelectedBackend> {
        let selected = SelectedBackend::select(self.backend)?;
        require_tools(selected.needs(), "the emulated back end")?;
        if let SelectedBackend::Emulated(Some(reason)) = &selected {
            let notice = format!("using the emulated back end, a slower and weaker boundary ({reason})");
            self.emulation_noticed.call_once(|| self.progress.notice(&notice));
        }
        Ok(selected)
    }
}
