//! The vhost-user transport: QEMU tells us where memory and queues are, and an [`Engine`] does the
//! rest (QEMU's `docs/interop/vhost-user.rst`).

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use devices::Memory;
use devices::virtio::{Engine, Queue, QueueLayout, Signals};
use parking_lot::Mutex;
use vhost::vhost_user::message::*;
use vhost::vhost_user::{
    BackendReqHandler, Error as VhostError, GpuBackend, Result, VhostUserBackendReqHandlerMut,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use vm_memory::{FileOffset, GuestAddress};

use crate::Error;
use crate::error::During;

/// Answers QEMU until it closes `socket`.
pub fn serve(engine: Arc<Engine>, socket: UnixStream) -> std::result::Result<(), Error> {
    let queues = engine.description().queues;
    let action = format!("serve the device {} to QEMU", engine.description().name);
    let backend = Backend {
        engine,
        features: 0,
        memory: Memory::new(),
        regions: Vec::new(),
        layouts: vec![QueueLayout::default(); queues],
        calls: Arc::new(Calls((0..queues).map(|_| Mutex::new(None)).collect())),
        running: 0,
    };
    let mut handler = BackendReqHandler::from_stream(socket, Arc::new(std::sync::Mutex::new(backend)));
    loop {
        match handler.handle_request() {
            // QEMU 7.2 enables rings before it has set the feature that allows it to.
            Ok(()) | Err(VhostError::InactiveFeature(_) | VhostError::SocketRetry(_)) => {}
            Err(VhostError::Disconnected | VhostError::SocketBroken(_)) => return Ok(()),
            Err(error) => return Err(io::Error::other(error)).during(&action),
        }
    }
}

/// For each queue, the eventfd that makes QEMU interrupt the guest.
struct Calls(Vec<Mutex<Option<File>>>);

impl Signals for Calls {
    fn used(&self, queue: usize) {
        if let Some(mut call) = self.0[queue].lock().as_ref() {
            let _ = call.write(&1u64.to_ne_bytes());
        }
    }

    /// vhost-user has no way to say it. The driver's requests just go unanswered.
    fn broken(&self) {}
}

struct Backend {
    engine: Arc<Engine>,
    features: u64,
    memory: Memory,
    regions: Vec<VhostUserMemoryRegion>,
    layouts: Vec<QueueLayout>,
    calls: Arc<Calls>,
    /// A bit for each queue in service.
    running: u64,
}

impl Backend {
    fn layout(&mut self, index: u32) -> Result<&mut QueueLayout> {
        self.layouts.get_mut(index as usize).ok_or(VhostError::InvalidParam)
    }

    /// QEMU names rings by their addresses in its own process.
    fn guest_address(&self, address: u64) -> Result<u64> {
        let translate = |region: &VhostUserMemoryRegion| {
            let offset =
                address.checked_sub(region.user_addr).filter(|offset| *offset < region.memory_size)?;
            offset.checked_add(region.guest_phys_addr)
        };
        self.regions.iter().find_map(translate).ok_or(VhostError::InvalidParam)
    }
}

/// Refuses requests that belong to protocol features we do not offer.
macro_rules! not_offered {
    ($(fn $name:ident($($argument:ty),*) -> $output:ty;)*) => {
        $(fn $name(&mut self, $(_: $argument),*) -> Result<$output> {
            Err(VhostError::InvalidOperation(stringify!($name)))
        })*
    };
}

impl VhostUserBackendReqHandlerMut for Backend {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.reset_device()
    }

    fn reset_device(&mut self) -> Result<()> {
        self.running = 0;
        self.engine.reset();
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(self.engine.description().features | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.features = features & self.engine.description().features;
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        let device = self.engine.description();
        // QEMU keeps a network device's configuration itself, and warns if it is offered ours.
        let has_config = !device.config.is_empty() && device.id != VIRTIO_ID_NET;
        Ok(if has_config { VhostUserProtocolFeatures::CONFIG } else { VhostUserProtocolFeatures::empty() })
    }

    fn set_protocol_features(&mut self, _features: u64) -> Result<()> {
        Ok(())
    }

    fn get_config(&mut self, offset: u32, size: u32, _flags: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let mut config = vec![0; size as usize];
        self.engine.description().read_config(offset.into(), &mut config);
        Ok(config)
    }

    /// Our configuration spaces are read-only, so a write is ignored.
    fn set_config(&mut self, _offset: u32, _data: &[u8], _flags: VhostUserConfigFlags) -> Result<()> {
        Ok(())
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _postcopy: Option<bool>,
    ) -> Result<Option<Vec<u64>>> {
        let range = |(region, file): (&VhostUserMemoryRegion, File)| {
            let backing = FileOffset::new(file, region.mmap_offset);
            (GuestAddress(region.guest_phys_addr), region.memory_size as usize, Some(backing))
        };
        let mut ranges: Vec<_> = regions.iter().zip(files).map(range).collect();
        ranges.sort_by_key(|(start, ..)| *start);
        self.memory = Memory::from_ranges_with_files(ranges)
            .map_err(|error| VhostError::ReqHandlerError(io::Error::other(error)))?;
        self.regions = regions.to_vec();
        Ok(None)
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        self.layout(index)?.size = size;
        Ok(())
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _flags: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _log: u64,
    ) -> Result<()> {
        let addresses =
            [self.guest_address(descriptors)?, self.guest_address(available)?, self.guest_address(used)?];
        let layout = self.layout(index)?;
        [layout.descriptors, layout.available, layout.used] = addresses;
        Ok(())
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.layout(index)?.position = base as u16;
        Ok(())
    }

    /// This message starts a queue.
    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        let layout = *self.layout(index.into())?;
        let queue = Queue::new(layout, &self.memory, self.features)
            .map_err(|fault| VhostError::ReqHandlerError(io::Error::other(fault)))?;
        self.engine.start(index.into(), queue, self.features, self.calls.clone(), kick.map(Into::into));
        self.running |= 1 << index;
        Ok(())
    }

    /// This message stops one. QEMU stops them all when the driver resets the device.
    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let unstarted = self.layout(index)?.position;
        let position = self.engine.stop(index as usize).map_or(unstarted, |queue| queue.position());
        self.running &= !(1 << index);
        if self.running == 0 {
            self.engine.reset();
        }
        Ok(VhostUserVringState::new(index, position.into()))
    }

    fn set_vring_call(&mut self, index: u8, call: Option<File>) -> Result<()> {
        *self.calls.0.get(usize::from(index)).ok_or(VhostError::InvalidParam)?.lock() = call;
        // The queue may have signalled the descriptor that this one replaces.
        if self.running & 1 << index != 0 {
            self.calls.used(index.into());
        }
        Ok(())
    }

    fn set_vring_err(&mut self, _index: u8, _fd: Option<File>) -> Result<()> {
        Ok(())
    }

    /// QEMU enables every queue that it starts, for the device types we serve.
    fn set_vring_enable(&mut self, _index: u32, _enable: bool) -> Result<()> {
        Ok(())
    }

    not_offered! {
        fn get_queue_num() -> u64;
        fn set_gpu_socket(GpuBackend) -> ();
        fn get_shared_object(VhostUserSharedMsg) -> File;
        fn get_inflight_fd(&VhostUserInflight) -> (VhostUserInflight, File);
        fn set_inflight_fd(&VhostUserInflight, File) -> ();
        fn get_max_mem_slots() -> u64;
        fn add_mem_region(&VhostUserSingleMemoryRegion, File, Option<bool>) -> Option<u64>;
        fn remove_mem_region(&VhostUserSingleMemoryRegion) -> ();
        fn set_device_state_fd(VhostTransferStateDirection, VhostTransferStatePhase, File) -> Option<File>;
        fn check_device_state() -> ();
        fn get_shmem_config() -> VhostUserShMemConfig;
        fn set_log_base(&VhostUserLog, File) -> ();
    }
}
