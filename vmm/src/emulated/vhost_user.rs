//! The vhost-user transport: QEMU tells us where memory and queues are, and an [`Engine`] does the
//! rest (QEMU's `docs/interop/vhost-user.rst`).

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use devices::Memory;
use devices::virtio::{Engine, Queue, QueueLayout, Signals};
use parking_lot::{Mutex, MutexGuard};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use vhost::vhost_user::message::*;
use vhost::vhost_user::{
    BackendReqHandler, Error as VhostError, GpuBackend, Result, VhostUserBackendReqHandlerMut,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use vm_memory::{FileOffset, GuestAddress};

use crate::Error;
use crate::error::During;

/// A header is three numbers of 32 bits: the request, its flags and the length of its payload.
const HEADER_LEN: usize = 12;
const VERSION: u32 = 1;

/// Answers QEMU until it closes `socket`. QEMU waits for an answer for ever, so a request that
/// cannot be answered is an error, which stops the machine.
pub fn serve(engine: Arc<Engine>, socket: UnixStream) -> std::result::Result<(), Error> {
    let queues = engine.description().queues;
    let action = format!("serve the device {} to QEMU", engine.description().name);
    let backend = Backend {
        engine,
        features: 0,
        memory: Memory::new(),
        regions: Vec::new(),
        layouts: vec![QueueLayout::default(); queues],
        notifiers: Arc::new(Notifiers((0..queues).map(|_| Mutex::default()).collect())),
        running: 0,
    };

    let backend = Arc::new(std::sync::Mutex::new(backend));
    let mut handler = BackendReqHandler::from_stream(socket.try_clone().during(&action)?, backend);
    loop {
        let handled = peek_flags(&socket).and_then(|flags| match handler.handle_request() {
            // QEMU's network device enables its rings before it sends SET_FEATURES. The vhost crate
            // drops that request, and only that one, with this error. From 8.2, QEMU waits for a reply.
            Err(VhostError::InactiveFeature(_)) => acknowledge_early_enable(&socket, flags),
            handled => handled,
        });
        match handled {
            Ok(()) | Err(VhostError::SocketRetry(_)) => {}
            Err(VhostError::Disconnected | VhostError::SocketBroken(_)) => return Ok(()),
            Err(error) => return Err(io::Error::other(error)).during(&action),
        }
    }
}

/// Waits for the next request, and returns its flags without consuming it.
fn peek_flags(socket: &UnixStream) -> Result<u32> {
    let mut header = [0; HEADER_LEN];
    retry_on_intr(|| recv(socket, &mut header, RecvFlags::PEEK)).map_err(socket_error)?;
    Ok(u32::from_ne_bytes([header[4], header[5], header[6], header[7]]))
}

/// Reports success for SET_VRING_ENABLE, if the request's `flags` ask for a reply.
fn acknowledge_early_enable(socket: &UnixStream, flags: u32) -> Result<()> {
    if flags & VhostUserHeaderFlag::NEED_REPLY.bits() == 0 {
        return Ok(());
    }
    let header = [FrontendReq::SET_VRING_ENABLE.into(), VERSION | VhostUserHeaderFlag::REPLY.bits(), 8];
    let reply = [header.map(u32::to_ne_bytes).as_flattened(), &0u64.to_ne_bytes()].concat();
    retry_on_intr(|| send(socket, &reply, SendFlags::NOSIGNAL)).map(drop).map_err(socket_error)
}

fn socket_error(errno: Errno) -> VhostError {
    match errno {
        Errno::PIPE | Errno::CONNRESET => VhostError::SocketBroken(errno.into()),
        _ => VhostError::SocketError(errno.into()),
    }
}

/// The eventfds of one queue.
#[derive(Default)]
struct QueueNotifiers {
    /// Makes QEMU interrupt the guest.
    call: Option<File>,
    /// Makes QEMU report on its console that the queue has failed.
    error: Option<File>,
}

struct Notifiers(Vec<Mutex<QueueNotifiers>>);

impl Notifiers {
    fn of(&self, queue: u8) -> Result<MutexGuard<'_, QueueNotifiers>> {
        self.0.get(usize::from(queue)).map(Mutex::lock).ok_or(VhostError::InvalidParam)
    }
}

fn notify(eventfd: Option<&File>) {
    if let Some(mut eventfd) = eventfd {
        let _ = eventfd.write(&1u64.to_ne_bytes());
    }
}

impl Signals for Notifiers {
    fn used(&self, queue: usize) {
        notify(self.0[queue].lock().call.as_ref());
    }

    fn broken(&self) {
        self.0.iter().for_each(|queue| notify(queue.lock().error.as_ref()));
    }
}

struct Backend {
    engine: Arc<Engine>,
    features: u64,
    memory: Memory,
    regions: Vec<VhostUserMemoryRegion>,
    layouts: Vec<QueueLayout>,
    notifiers: Arc<Notifiers>,
    /// A bit for each running queue.
    running: u64,
}

impl Backend {
    fn layout(&mut self, index: u32) -> Result<&mut QueueLayout> {
        self.layouts.get_mut(index as usize).ok_or(VhostError::InvalidParam)
    }

    /// Starts a queue, or restarts a running one with the current memory table.
    fn start(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        self.stop(index.into())?;
        let layout = *self.layout(index.into())?;
        let queue = Queue::new(layout, &self.memory, self.features)
            .map_err(|fault| VhostError::ReqHandlerError(io::Error::other(fault)))?;
        self.engine.start(index.into(), queue, self.features, self.notifiers.clone(), kick.map(Into::into));
        self.running |= 1 << index;
        Ok(())
    }

    /// Stops a queue if it is running, and returns its position.
    fn stop(&mut self, index: u32) -> Result<u16> {
        let stopped = self.engine.stop(index as usize);
        let layout = self.layout(index)?;
        layout.position = stopped.map_or(layout.position, |queue| queue.position());
        let position = layout.position;
        self.running &= !(1 << index);
        Ok(position)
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
        let running = self.running;
        for index in (0..64).filter(|index| running & 1 << index != 0) {
            self.start(index, None)?;
        }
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

    /// This message starts a queue. With no descriptor it asks us to poll, which QEMU never does.
    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        self.start(index, Some(kick.ok_or(VhostError::InvalidOperation("polling a queue"))?))
    }

    /// This message stops a queue. QEMU stops them all when the driver resets the device.
    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let position = self.stop(index)?;
        if self.running == 0 {
            self.engine.reset();
        }
        Ok(VhostUserVringState::new(index, position.into()))
    }

    fn set_vring_call(&mut self, index: u8, call: Option<File>) -> Result<()> {
        self.notifiers.of(index)?.call = call;
        // The queue may have signalled the descriptor that this one replaces.
        if self.running & 1 << index != 0 {
            self.notifiers.used(index.into());
        }
        Ok(())
    }

    fn set_vring_err(&mut self, index: u8, error: Option<File>) -> Result<()> {
        self.notifiers.of(index)?.error = error;
        Ok(())
    }

    /// A started queue counts as enabled. With one queue pair, QEMU enables each queue as it starts it,
    /// and disables it only just before it stops it.
    fn set_vring_enable(&mut self, index: u32, _enable: bool) -> Result<()> {
        self.layout(index).map(drop)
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

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::time::Duration;

    use devices::Tracer;
    use devices::entropy::Entropy;

    use super::*;

    fn message(request: FrontendReq, flags: VhostUserHeaderFlag, payload: &[u8]) -> Vec<u8> {
        let header = [request.into(), VERSION | flags.bits(), payload.len() as u32];
        [header.map(u32::to_ne_bytes).as_flattened(), payload].concat()
    }

    #[test]
    fn an_early_enable_is_answered_only_if_it_asks_and_a_bad_request_is_an_error() {
        use FrontendReq::{GET_FEATURES, SET_PROTOCOL_FEATURES, SET_VRING_ENABLE, SET_VRING_KICK};
        const PLAIN: VhostUserHeaderFlag = VhostUserHeaderFlag::empty();
        const NO_DESCRIPTOR: u64 = 0x100;

        let engine = Arc::new(Engine::new(Box::new(Entropy::default()), &Tracer::default()).unwrap());
        let (mut qemu, ours) = UnixStream::pair().unwrap();
        qemu.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let server = std::thread::spawn(move || serve(engine, ours));

        let enable_first_queue = [0u32, 1].map(u32::to_ne_bytes).concat();
        let reply_ack = VhostUserProtocolFeatures::REPLY_ACK.bits().to_ne_bytes();
        let requests = [
            message(GET_FEATURES, PLAIN, &[]),
            message(SET_PROTOCOL_FEATURES, PLAIN, &reply_ack),
            message(SET_VRING_ENABLE, PLAIN, &enable_first_queue),
            message(SET_VRING_ENABLE, VhostUserHeaderFlag::NEED_REPLY, &enable_first_queue),
            message(SET_VRING_KICK, PLAIN, &NO_DESCRIPTOR.to_ne_bytes()),
        ];
        qemu.write_all(&requests.concat()).unwrap();

        let mut replies = Vec::new();
        qemu.read_to_end(&mut replies).unwrap();
        let after_features = &replies[HEADER_LEN + 8..];
        assert_eq!(after_features, message(SET_VRING_ENABLE, VhostUserHeaderFlag::REPLY, &[0; 8]));
        assert!(server.join().unwrap().unwrap_err().to_string().contains("polling a queue"));
    }
}
