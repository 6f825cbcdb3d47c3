//! A damaged snapshot is refused, or gives a machine whose memory is as it says and can be saved again.

#![no_main]

#[path = "../../net/src/link.rs"]
#[expect(dead_code, unused_imports, reason = "only one message is sent")]
mod link;
#[path = "../../vmm/src/kvm/x86_64/state.rs"]
#[expect(dead_code, reason = "only its stored formats are used")]
mod state;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::mpsc;
use std::time::Duration;

use arbitrary::Arbitrary;
use devices::balloon::Balloon;
use devices::block::{Access, Block};
use devices::disk::Disk;
use devices::net::Net;
use devices::serial::Serial;
use devices::vsock::Vsock;
use devices::{Memory, Registers, Saved, Tracer, json};
use microagent_fuzz::input::{Number, stream};
use microagent_fuzz::{ignore_broken_pipes, memory_file};
use net::GATEWAY;
use net::gateway::Gateway;
use serde::Serialize;
use serde::de::DeserializeOwned;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};
use vmm::hypervisor::{Exit, Hypervisor, Kicker, Origin, Vcpu, Vm};
use vmm::{Controls, Error, Machine, MachineBuilder, Snapshot};
use zerocopy::IntoBytes;

const PAGE: u64 = 4096;
const HUGE_PAGE: u64 = 2 << 20;

/// The pages that are compared.
const WATCHED: u64 = 24;

/// Decodes KVM's state, and checks that it would be stored without loss.
fn decode<T: Serialize + DeserializeOwned>(saved: Saved) -> Result<Saved, Error> {
    let state: T = serde_json::from_value(saved).map_err(|error| Error::Snapshot(error.to_string()))?;
    assert_eq!(json!(serde_json::from_value::<T>(json!(state)).unwrap()), json!(state));
    Ok(json!(state))
}

/// Its processors do nothing. It passes on each machine's memory, and how that was at the start.
struct Idle(mpsc::Sender<(Memory, Vec<u8>)>);

struct IdleVcpu(Saved, mpsc::Sender<()>, mpsc::Receiver<()>);

impl Hypervisor for Idle {
    type Vm = Self;

    fn create_vm(self, memory: &Memory, _: u8) -> Result<Self, Error> {
        self.0.send((memory.clone(), watched(memory))).unwrap();
        Ok(self)
    }
}

impl Vm for Idle {
    type Vcpu = IdleVcpu;

    fn create_vcpu(&self, _: u8, origin: Origin) -> Result<IdleVcpu, Error> {
        let (Origin::Saved(saved), (kick, kicks)) = (origin, mpsc::channel()) else { unreachable!() };
        Ok(IdleVcpu(decode::<state::VcpuState>(saved)?, kick, kicks))
    }

    fn save(&self) -> Result<Saved, Error> {
        Ok(json!({ "interrupt_controllers": ["AQ=="], "clock": 1 }))
    }

    fn restore(&self, saved: Saved) -> Result<(), Error> {
        decode::<state::VmState>(saved).map(drop)
    }

    fn interrupt(&self, _: u32) {}
}

impl Vcpu for IdleVcpu {
    fn run(&mut self) -> Result<Exit<'_>, Error> {
        Ok(self.2.recv().map_or(Exit::Stopped, |()| Exit::Kicked))
    }

    fn settle(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn save(&self) -> Result<Saved, Error> {
        Ok(self.0.clone())
    }

    fn kicker(&self) -> Kicker {
        let kick = self.1.clone();
        Box::new(move || _ = kick.send(()))
    }
}

fn watched(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; (WATCHED * PAGE) as usize];
    memory.read_slice(&mut bytes, GuestAddress(0)).map(|()| bytes).unwrap()
}

/// The gateway has a caller waiting, and vsock has data for the connection that lives on.
fn devices() -> io::Result<MachineBuilder> {
    let ((vsock, muxer), (relay, link)) = (Vsock::new()?, UnixDatagram::pair()?);
    let [(control, offered), (_, caller)] = [UnixStream::pair()?, UnixStream::pair()?];
    io::Write::write_all(&mut &control, b"request").and(muxer.accept_once(1, offered))?;
    link::send(relay, &link::ToGateway::Incoming(link::RELAYS_IDS.start, 80), &[], Some(caller.as_fd()))?;
    let disk = Block::new(Disk::new(memory_file(1 << 20), Vec::new())?, "disk", Access::Throwaway)?;
    Ok(MachineBuilder::new()
        .device(disk)
        .device(vsock)
        .device(Net::new(Gateway::new(link)?))
        .device(Balloon::default()))
}

/// A running machine, in which every queue has the same request waiting four times.
fn sound_snapshot() -> (Saved, Vec<File>) {
    let layout = json!({ "size": 8, "descriptors": 0, "available": 128, "used": 256, "position": 0 });
    let ports = |host| json!({ "host": host, "guest": 9 });
    let bookmark =
        json!({ "forwarded": 1, "forwarded_told": 1, "sent": 1, "guest_forwarded": 1, "guest_buffer": 99 });
    let own_states = [
        json!(null),
        json!({ "next_token": 1 << 30, "connections": [[ports(1), bookmark], [ports(2), null]] }),
        json!({ "last_port": 40_000, "connections": [{ "guest_port": 9, "peer": "198.51.100.10:80" }] }),
        json!(null),
    ];
    let virtio = devices().unwrap().descriptions().into_iter().zip(own_states).map(|(kind, device)| {
        let queues = vec![json!({ "layout": layout, "ready": true }); kind.queues];
        json!({
            "id": kind.id, "config": [], "causes": 0, "needs_reset": false, "device": device,
            "setup": {
                "status": 15, "features": kind.features | 1 << 32, "queues": queues,
                "device_features_page": 0, "driver_features_page": 0, "selected": 0,
            },
        })
    });
    let serial = Serial::new(Box::new(io::sink()), || {}, &Tracer::default()).save();
    let vcpu = json!({
        "cpuid": ["AQ=="], "tsc_khz": 1, "mp_state": 0, "registers": "AQID", "special": "",
        "xsave": "", "xcrs": "", "debug": "", "lapic": "", "msrs": [[16, 1]], "events": "",
    });
    let state = json!({
        "format": 1, "architecture": std::env::consts::ARCH, "memory_mib": 8,
        "memory": [[[0, 4 * PAGE], [8 * PAGE, 10 * PAGE]], [[2 * PAGE, 3 * PAGE], [9 * PAGE, 12 * PAGE]]],
        "devices": Vec::from_iter(virtio.chain([serial])), "vcpus": [vcpu],
        "vm": { "interrupt_controllers": ["AQ=="], "clock": 1 },
    });
    let layers = [memory_file(0), memory_file(0)];
    layers.iter().zip(0..).for_each(|(file, from)| file.write_all_at(&stream(from, 8 * 4096), 0).unwrap());
    // 64 bytes to read, and then room for 8 sectors and a status, from the third page on.
    let mut rings = [0u32; 128];
    rings[..8].copy_from_slice(&[384, 0, 64, 0x1_0001, 2 * 4096, 0, 4097, 2]);
    rings[32] = 4 << 16;
    // To vsock it is a reset, which needs no answer, so its buffers are left for the host's data.
    rings[103] = 3 << 16;
    layers[0].write_all_at(rings.as_bytes(), 0).unwrap();
    (state, layers.into())
}

#[derive(Debug, Arbitrary)]
enum Edit {
    Number(Number),
    Page(u8),
    Mebibyte(u8),
    /// The largest number of 1, 2, 4 or 8 bytes.
    Largest(u8),
    Text(String),
    Flag(Option<bool>),
    /// Gives a list its first item again, at its end.
    Repeat,
    Shorten,
    Reverse,
}

/// Edits the value that comes after `skip` others, each before its parts.
fn edit(value: &mut Saved, skip: &mut usize, how: &Edit) {
    *skip = skip.wrapping_sub(1);
    match (*skip == usize::MAX, how, value) {
        (true, Edit::Number(number), value) => *value = json!(number.get()),
        (true, Edit::Page(number), value) => *value = json!(u64::from(*number) * PAGE),
        (true, Edit::Mebibyte(number), value) => *value = json!(u64::from(number % 8) << 20),
        (true, Edit::Largest(size), value) => *value = json!(u64::MAX >> (64 - (8 << (size % 4)))),
        (true, Edit::Text(text), value) => *value = json!(text),
        (true, Edit::Flag(flag), value) => *value = json!(flag),
        (true, Edit::Repeat, Saved::Array(items)) => items.extend(items.first().cloned()),
        (true, Edit::Shorten, Saved::Array(items)) => _ = items.pop(),
        (true, Edit::Reverse, Saved::Array(items)) => items.reverse(),
        (_, _, Saved::Array(items)) => items.iter_mut().for_each(|item| edit(item, skip, how)),
        (_, _, Saved::Object(fields)) => fields.values_mut().for_each(|field| edit(field, skip, how)),
        _ => {}
    }
}

/// Checks that the memory is that of the layers, each over those before it.
fn restore(state: &str, layers: &[File]) -> Result<(Machine, Controls, Memory, Vec<u8>), Error> {
    let snapshot = Snapshot::new(state, Vec::from_iter(layers.iter().map(|file| file.try_clone().unwrap())))?;
    let (sender, memories) = mpsc::channel();
    let (machine, controls) = devices().unwrap().restore(Idle(sender), snapshot, io::sink())?;
    let ((memory, at_start), mut expected) = (memories.recv().unwrap(), vec![0; (WATCHED * PAGE) as usize]);
    let extents = serde_json::from_str::<Saved>(state).unwrap()["memory"].take();
    for (file, extents) in layers.iter().zip(serde_json::from_value::<Vec<Vec<(u64, u64)>>>(extents).unwrap())
    {
        extents.into_iter().fold(0, |offset, (start, end)| {
            // A run that holds a huge page is aligned in the file as in memory.
            let is_long = start.next_multiple_of(HUGE_PAGE) + HUGE_PAGE <= end;
            let offset = offset + if is_long { start.wrapping_sub(offset) % HUGE_PAGE } else { 0 };
            let [from, to] = [start, end].map(|address| address.min(WATCHED * PAGE) as usize);
            file.read_exact_at(&mut expected[from..to], offset).unwrap();
            offset + end - start
        });
    }
    assert!(at_start == expected, "the memory is not what the snapshot says");
    Ok((machine, controls, memory, at_start))
}

#[derive(Debug, Arbitrary)]
struct Input {
    edits: Vec<(u8, Edit)>,
    /// Bytes for the rings and the request.
    pokes: Vec<(u16, u8)>,
    top_layer_len: Option<Number>,
    /// Text to put into the state.
    insertion: Option<(u16, String)>,
    kept: u8,
}

libfuzzer_sys::fuzz_target!(init: ignore_broken_pipes(), |input: Input| {
    let (mut state, mut layers) = sound_snapshot();
    input.edits.iter().for_each(|(place, how)| edit(&mut state, &mut usize::from(*place), how));
    input.pokes.iter().for_each(|(at, byte)| layers[0].write_all_at(&[*byte], u64::from(at % 512)).unwrap());
    input.top_layer_len.inspect(|len| layers[1].set_len(len.up_to(16 << 20) as u64).unwrap());
    let mut text = state.to_string();
    if let Some((at, insertion)) = &input.insertion {
        text.insert_str(text.floor_char_boundary(usize::from(*at) % text.len()), insertion);
    }
    let Ok((_machine, mut controls, memory, _)) = restore(&text, &layers) else {
        return assert!(
            !input.edits.is_empty() || input.top_layer_len.is_some() || input.insertion.is_some()
        );
    };
    // The devices take their first turns on threads of their own.
    std::thread::sleep(Duration::from_micros(100));
    controls.pause();
    // Saving takes time for each page that the guest could have.
    if !memory.address_in_range(GuestAddress(64 << 20)) {
        layers.truncate(usize::from(input.kept % 3));
        let top = memory_file(0);
        let saved = controls.save(layers.len(), &top).unwrap();
        layers.push(top);
        let (.., restored) = restore(&saved, &layers).unwrap();
        assert!(restored == watched(&memory), "saving lost some of the memory");
    }
});
