//! Pausing a machine, and saving it so that others can be restored from it.

use std::fs::File;
use std::sync::Arc;

use devices::virtio::Engine;
use devices::{Memory, Saved};
use serde::{Deserialize, Serialize};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::Error;
use crate::bus::Bus;
use crate::error::During;
use crate::memory::layers::{self, Extents};
use crate::memory::working_set::WorkingSet;
use crate::processors::Processor;

const FORMAT: u32 = 1;

/// A saved machine.
#[derive(Debug)]
pub struct Snapshot {
    pub(crate) state: State,
    pub(crate) layers: Vec<File>,
    pub(crate) working_set: WorkingSet,
    pub(crate) is_watched: bool,
}

/// The JSON part of a snapshot. Later releases must still read it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct State {
    pub format: u32,
    pub architecture: String,
    pub memory_mib: u32,
    pub memory: Vec<Extents>,
    pub devices: Vec<Saved>,
    pub vcpus: Vec<Saved>,
    pub vm: Saved,
}

impl Snapshot {
    /// `state` is from [`Controls::save`], and `layers` are the files of its memory, lowest first.
    /// They are mapped, not read, and must never change.
    pub fn new(state: &str, layers: Vec<File>) -> Result<Self, Error> {
        let state: State = serde_json::from_str(state).map_err(|error| Error::Snapshot(error.to_string()))?;
        let fault = if state.format > FORMAT {
            format!("it has format {}, which is from a later release", state.format)
        } else if state.architecture != std::env::consts::ARCH {
            format!("it was saved on {}", state.architecture)
        } else if state.memory.len() != layers.len()
            || !(1..=crate::MAX_CPUS.into()).contains(&state.vcpus.len())
        {
            "its number of memory layers or vCPUs is wrong".into()
        } else {
            return Ok(Self { state, layers, working_set: WorkingSet::default(), is_watched: false });
        };
        Err(Error::Snapshot(fault))
    }

    /// The memory in MiB and the number of vCPUs of the machine that `state` describes, if it can be read.
    pub fn size_of(state: &str) -> Option<(u32, usize)> {
        serde_json::from_str(state).ok().map(|state: State| (state.memory_mib, state.vcpus.len()))
    }

    /// Has the machine note which pages it touches, for [`Controls::save_working_set`]. It is then slower to restore.
    pub fn watched(self, is_watched: bool) -> Self {
        Self { is_watched, ..self }
    }

    /// Has the pages that are listed in `file` mapped before the guest runs. A damaged list only costs time.
    pub fn with_working_set(self, file: &File) -> Self {
        Self { working_set: WorkingSet::read_from(file).unwrap_or_default(), ..self }
    }
}

/// Pauses, resumes and saves a [`Machine`](crate::Machine) from any one thread.
pub struct Controls {
    pub(crate) engines: Vec<Arc<Engine>>,
    /// `None` on the emulated back end, where QEMU runs the vCPUs.
    pub(crate) core: Option<Core>,
    pub(crate) is_paused: bool,
}

/// All of a machine but its virtio devices.
pub(crate) struct Core {
    pub processors: Vec<Processor>,
    pub bus: Arc<Bus>,
    pub save_vm: Box<dyn Fn() -> Result<Saved, Error> + Send>,
    pub memory: Memory,
    /// The layers that its memory was restored from.
    pub base: Vec<Extents>,
}

impl Controls {
    /// Stops the vCPUs and then the devices. When emulated it stops only the devices.
    pub fn pause(&mut self) {
        if let Some(core) = &self.core {
            Processor::pause_all(&core.processors);
        }
        self.engines.iter().for_each(|engine| engine.set_paused(true));
        self.is_paused = true;
    }

    /// Resumes the devices and then the vCPUs. The guest's clocks have kept running.
    pub fn resume(&mut self) {
        self.is_paused = false;
        self.engines.iter().for_each(|engine| engine.set_paused(false));
        if let Some(core) = &self.core {
            core.processors.iter().for_each(Processor::resume);
        }
    }

    /// Saves a paused machine, and returns its state. Its memory is then the lowest `kept` of the
    /// layers that it was restored from, and over them the new `layer`, which is not yet synced.
    pub fn save(&self, kept: usize, layer: &File) -> Result<String, Error> {
        self.save_layer(kept, layer, false)
    }

    /// The same. With `is_shared` the layer is larger, and quicker to restore.
    #[doc(hidden)]
    pub fn save_layer(&self, kept: usize, layer: &File, is_shared: bool) -> Result<String, Error> {
        let unsupported = |why: &str| Error::Unsupported(format!("a machine cannot be saved {why}"));
        let core = self.core.as_ref().ok_or_else(|| unsupported("when it is emulated"))?;
        let base = core.base.split_at_checked(kept).filter(|_| self.is_paused);
        let (kept, folded) =
            base.ok_or_else(|| unsupported("while it runs, or over layers that it lacks"))?;

        let devices = core.bus.save();
        let vcpus = core.processors.iter().map(Processor::save).collect::<Result<_, _>>()?;
        let vm = (core.save_vm)()?;
        let top =
            layers::save(&core.memory, kept, folded, is_shared, layer).during("save the guest's memory")?;

        let architecture = std::env::consts::ARCH.into();
        let memory = [kept, &[top]].concat();
        let memory_mib = (core.memory.iter().map(GuestMemoryRegion::len).sum::<u64>() >> 20) as u32;
        let state = State { format: FORMAT, architecture, memory_mib, memory, devices, vcpus, vm };
        serde_json::to_string(&state).during("save the machine")
    }

    /// Lists in `file` the pages that a machine has touched since it was restored from a [watched](Snapshot::watched)
    /// snapshot. Nothing of their contents is written.
    pub fn save_working_set(&self, file: &File) -> Result<(), Error> {
        let Some(core) = &self.core else { return Ok(()) };
        WorkingSet::of(&core.memory).and_then(|set| set.write_to(file)).during("list the guest's pages")
    }
}
