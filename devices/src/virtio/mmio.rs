//! The virtio-mmio transport, version 2 (virtio 1.2, section 4.2).

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;

use super::{Engine, Queue, QueueLayout, Signals};
use crate::{Fault, Interrupt, Memory, Registers, Saved, json};

/// The size of one device's register window.
pub const WINDOW_LEN: u64 = 0x1000;

/// The register that a driver writes to announce requests. A hypervisor may route such writes
/// straight to [`Engine::doorbell`].
pub const NOTIFY_OFFSET: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"uagt");
const QUEUE_SIZE: u32 = 256;

// Each status holds the bits of those before it (section 3.1.1).
const ACKNOWLEDGED: u32 = VIRTIO_CONFIG_S_ACKNOWLEDGE;
const NEGOTIATING: u32 = ACKNOWLEDGED | VIRTIO_CONFIG_S_DRIVER;
const NEGOTIATED: u32 = NEGOTIATING | VIRTIO_CONFIG_S_FEATURES_OK;
const RUNNING: u32 = NEGOTIATED | VIRTIO_CONFIG_S_DRIVER_OK;

/// One device's registers.
pub struct Transport {
    engine: Arc<Engine>,
    memory: Memory,
    irq: Arc<InterruptState>,
    setup: Mutex<Setup>,
}

/// What the driver has written since the last reset.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Setup {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    features: u64,
    selected: usize,
    queues: Vec<QueueSetup>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct QueueSetup {
    layout: QueueLayout,
    ready: bool,
}

/// The transport's state. This is stored in snapshots, so it must stay compatible.
#[derive(Serialize, Deserialize)]
struct Snapshot {
    id: u32,
    config: Vec<u8>,
    setup: Setup,
    causes: u32,
    needs_reset: bool,
    device: Option<Saved>,
}

/// State shared with the device's thread. It takes no lock, so a vCPU that acknowledges an
/// interrupt never waits for a slow request.
struct InterruptState {
    interrupt: Box<dyn Interrupt>,
    causes: AtomicU32,
    needs_reset: AtomicBool,
}

impl Signals for InterruptState {
    fn used(&self, _queue: usize) {
        self.causes.fetch_or(VIRTIO_MMIO_INT_VRING, SeqCst);
        self.interrupt.raise();
    }

    fn broken(&self) {
        self.needs_reset.store(true, SeqCst);
        self.config_changed();
    }
}

impl InterruptState {
    fn config_changed(&self) {
        self.causes.fetch_or(VIRTIO_MMIO_INT_CONFIG, SeqCst);
        self.interrupt.raise();
    }
}

impl Setup {
    fn new(engine: &Engine) -> Self {
        Self { queues: vec![QueueSetup::default(); engine.description().queues], ..Self::default() }
    }
}

/// Replaces the low (`page` 0) or high (`page` 1) half of `target`.
fn set_half(target: &mut u64, page: u32, value: u32) {
    if page < 2 {
        *target = *target & !(0xffff_ffff << (32 * page)) | u64::from(value) << (32 * page);
    }
}

fn half(value: u64, page: u32) -> u32 {
    let shifted = if page < 2 { value >> (32 * page) } else { 0 };
    (shifted & 0xffff_ffff) as u32
}

impl Transport {
    /// Exposes `engine` to a guest with this memory and interrupt line.
    pub fn new(engine: Arc<Engine>, memory: Memory, interrupt: impl Interrupt + 'static) -> Self {
        let irq =
            InterruptState { interrupt: Box::new(interrupt), causes: 0.into(), needs_reset: false.into() };
        Self { setup: Mutex::new(Setup::new(&engine)), engine, memory, irq: Arc::new(irq) }
    }

    fn load(&self, register: u32) -> u32 {
        let device = self.engine.description();
        let setup = self.setup.lock();
        let queue = setup.queues.get(setup.selected);
        match register {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => device.id,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => half(device.features, setup.device_features_page),
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |_| QUEUE_SIZE),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(|queue| queue.ready).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.irq.causes.load(SeqCst),
            VIRTIO_MMIO_STATUS if self.irq.needs_reset.load(SeqCst) => {
                setup.status | VIRTIO_CONFIG_S_NEEDS_RESET
            }
            VIRTIO_MMIO_STATUS => setup.status,
            // A length of all ones says that there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        }
    }

    fn store(&self, register: u32, value: u32) {
        let setup = &mut *self.setup.lock();
        match register {
            VIRTIO_MMIO_QUEUE_NOTIFY => self.engine.ring(),
            VIRTIO_MMIO_INTERRUPT_ACK => _ = self.irq.causes.fetch_and(!value, SeqCst),
            VIRTIO_MMIO_STATUS => self.set_status(setup, value),
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => setup.device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => setup.driver_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES if setup.status == NEGOTIATING => {
                set_half(&mut setup.features, setup.driver_features_page, value);
            }
            VIRTIO_MMIO_QUEUE_SEL => setup.selected = value as usize,
            _ => self.store_to_queue(setup, register, value),
        }
    }

    fn store_to_queue(&self, setup: &mut Setup, register: u32, value: u32) {
        let Some(QueueSetup { layout, ready }) = setup.queues.get_mut(setup.selected) else { return };
        match register {
            VIRTIO_MMIO_QUEUE_READY if value == 0 => {
                *ready = false;
                self.engine.stop(setup.selected);
            }
            // A queue is described between FEATURES_OK and DRIVER_OK, and frozen once it is ready.
            _ if setup.status != NEGOTIATED || *ready => {}
            VIRTIO_MMIO_QUEUE_READY => *ready = true,
            VIRTIO_MMIO_QUEUE_NUM if value <= QUEUE_SIZE => layout.size = value,
            VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut layout.descriptors, 0, value),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut layout.descriptors, 1, value),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut layout.available, 0, value),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut layout.available, 1, value),
            VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut layout.used, 0, value),
            VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut layout.used, 1, value),
            _ => {}
        }
    }

    /// Follows the initialisation sequence, and ignores any step out of it.
    fn set_status(&self, setup: &mut Setup, status: u32) {
        let acceptable = setup.features & !self.engine.description().features == 0
            && setup.features & 1 << VIRTIO_F_VERSION_1 != 0;
        match (setup.status, status) {
            (_, 0) => {
                self.engine.reset();
                self.irq.causes.store(0, SeqCst);
                self.irq.needs_reset.store(false, SeqCst);
                *setup = Setup::new(&self.engine);
            }
            (0, ACKNOWLEDGED) | (ACKNOWLEDGED, NEGOTIATING) => setup.status = status,
            (NEGOTIATING, NEGOTIATED) if acceptable => setup.status = status,
            (NEGOTIATED, RUNNING) => {
                setup.status = status;
                if let Err(fault) = self.start_queues(setup) {
                    self.engine.tracer().record("fault", || json!({ "reason": fault.to_string() }));
                    self.irq.broken();
                }
            }
            _ => setup.status |= status & VIRTIO_CONFIG_S_FAILED,
        }
    }

    /// Starts every ready queue, or none.
    fn start_queues(&self, setup: &Setup) -> Result<(), Fault> {
        let mut queues = Vec::new();
        for (index, queue) in setup.queues.iter().enumerate().filter(|(_, queue)| queue.ready) {
            queues.push((index, Queue::new(queue.layout, &self.memory, setup.features)?));
        }
        for (index, queue) in queues {
            self.engine.start(index, queue, setup.features, self.irq.clone(), None);
        }
        Ok(())
    }
}

impl Registers for Transport {
    fn read(&self, offset: u64, data: &mut [u8]) {
        match (u32::try_from(offset), <&mut [u8; 4]>::try_from(&mut *data)) {
            (Ok(at @ VIRTIO_MMIO_CONFIG..), _) => {
                self.engine.description().read_config((at - VIRTIO_MMIO_CONFIG).into(), data);
            }
            (Ok(register), Ok(word)) => *word = self.load(register).to_le_bytes(),
            _ => data.fill(0),
        }
        self.engine.tracer().record("register_read", || describe_access(offset, data));
    }

    fn write(&self, offset: u64, data: &[u8]) {
        self.engine.tracer().record("register_write", || describe_access(offset, data));
        if let (Ok(register), Ok(word)) = (u32::try_from(offset), data.try_into()) {
            self.store(register, u32::from_le_bytes(word));
        }
    }

    fn save(&self) -> Saved {
        let (mut setup, (positions, device)) = (self.setup.lock().clone(), self.engine.save());
        for (queue, position) in setup.queues.iter_mut().zip(positions) {
            queue.layout.position = position.unwrap_or(0);
        }

        let description = self.engine.description();
        let causes = self.irq.causes.load(SeqCst);
        let needs_reset = self.irq.needs_reset.load(SeqCst);
        json!(Snapshot {
            id: description.id,
            config: description.config.clone(),
            setup,
            causes,
            needs_reset,
            device
        })
    }

    fn restore(&self, saved: Saved) -> io::Result<()> {
        let Snapshot { id, config, mut setup, causes, needs_reset, device } = serde_json::from_value(saved)?;
        let ours = self.engine.description();
        let lacks_features = setup.status & NEGOTIATED == NEGOTIATED && setup.features & !ours.features != 0;
        if id != ours.id || setup.queues.len() > ours.queues || lacks_features {
            return Err(io::Error::other(format!(
                "the snapshot has a different kind of device in the slot of {}",
                ours.name
            )));
        }

        // A device may have gained queues since the guest was saved.
        setup.queues.resize_with(ours.queues, QueueSetup::default);

        if let Some(device) = device.filter(|device| !device.is_null()) {
            self.engine.restore(device)?;
        }
        self.irq.causes.store(causes, SeqCst);
        self.irq.needs_reset.store(needs_reset, SeqCst);

        if setup.status & RUNNING == RUNNING && !needs_reset {
            self.start_queues(&setup).map_err(io::Error::other)?;
            // This interrupt tells the guest that a disk which was empty in the snapshot now has a size.
            if config != ours.config {
                self.irq.config_changed();
            }
        }
        *self.setup.lock() = setup;
        Ok(())
    }
}

fn describe_access(offset: u64, data: &[u8]) -> serde_json::Value {
    let value = data.iter().take(8).rfold(0, |value, byte| value << 8 | u64::from(*byte));
    let register = match u32::try_from(offset).unwrap_or(u32::MAX) {
        VIRTIO_MMIO_MAGIC_VALUE => "MagicValue",
        VIRTIO_MMIO_VERSION => "Version",
        VIRTIO_MMIO_DEVICE_ID => "DeviceID",
        VIRTIO_MMIO_VENDOR_ID => "VendorID",
        VIRTIO_MMIO_DEVICE_FEATURES => "DeviceFeatures",
        VIRTIO_MMIO_DEVICE_FEATURES_SEL => "DeviceFeaturesSel",
        VIRTIO_MMIO_DRIVER_FEATURES => "DriverFeatures",
        VIRTIO_MMIO_DRIVER_FEATURES_SEL => "DriverFeaturesSel",
        VIRTIO_MMIO_QUEUE_SEL => "QueueSel",
        VIRTIO_MMIO_QUEUE_NUM_MAX => "QueueNumMax",
        VIRTIO_MMIO_QUEUE_NUM => "QueueNum",
        VIRTIO_MMIO_QUEUE_READY => "QueueReady",
        VIRTIO_MMIO_QUEUE_NOTIFY => "QueueNotify",
        VIRTIO_MMIO_INTERRUPT_STATUS => "InterruptStatus",
        VIRTIO_MMIO_INTERRUPT_ACK => "InterruptACK",
        VIRTIO_MMIO_STATUS => "Status",
        VIRTIO_MMIO_QUEUE_DESC_LOW | VIRTIO_MMIO_QUEUE_DESC_HIGH => "QueueDesc",
        VIRTIO_MMIO_QUEUE_AVAIL_LOW | VIRTIO_MMIO_QUEUE_AVAIL_HIGH => "QueueDriver",
        VIRTIO_MMIO_QUEUE_USED_LOW | VIRTIO_MMIO_QUEUE_USED_HIGH => "QueueDevice",
        VIRTIO_MMIO_CONFIG_GENERATION => "ConfigGeneration",
        VIRTIO_MMIO_CONFIG.. => "Config",
        _ => "unknown",
    };
    json!({ "register": register, "offset": offset, "value": value })
}
