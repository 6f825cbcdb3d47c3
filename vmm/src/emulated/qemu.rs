//! QEMU's command line. It is given descriptors, never paths.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use command_fds::CommandFdExt;
use rustix::fs::{MemfdFlags, memfd_create};
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_NET, VIRTIO_ID_RNG, VIRTIO_ID_VSOCK};

use super::board::{self, CPU, MACHINE, PROGRAM};
use crate::confinement::{ON_STDIN, confine_emulator};
use crate::error::During;
use crate::{Boot, Error};

/// The virtio slots of QEMU's `microvm`. Its arm64 machine has more.
const SLOTS: usize = 8;

/// The command that boots a guest whose devices have these virtio IDs, and a socket for each
/// device to be served on. The guest's console is the command's stdout, and its stdin must be left as it is.
/// It starts [confined](crate::confinement).
pub fn command(boot: Boot, device_ids: &[u32]) -> Result<(Command, Vec<UnixStream>), Error> {
    boot.check()?;
    if device_ids.len() > SLOTS || device_ids.iter().filter(|id| **id == VIRTIO_ID_NET).count() > 1 {
        return Err(Error::Unsupported(format!(
            "the emulated back end has at most {SLOTS} devices, and one network"
        )));
    }

    // QEMU does not see our devices write to memory, and could run code that it translated from a
    // page's earlier contents. `init_on_alloc` makes the guest itself write each page before reuse.
    let boot = boot.arguments(&format!("init_on_alloc=1 {}", board::kernel_arguments()));
    let mut initramfs =
        File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC).during("store the initramfs in a memfd")?);
    initramfs.write_all(&boot.initramfs).during("store the initramfs in a memfd")?;

    let program = which::which(PROGRAM).map_err(|_| std::io::ErrorKind::NotFound).during("find QEMU")?;
    let mut qemu = Command::new(program);
    confine_emulator(&mut qemu, &boot.kernel, boot.memory_mib).during("confine QEMU")?;
    // With a thread for each vCPU, QEMU 7.2 can go on running code that another vCPU has rewritten.
    // Linux patches itself as it boots, and then panics on a stale breakpoint.
    qemu.args([
        "-accel",
        "tcg,thread=single",
        "-cpu",
        CPU,
        "-machine",
        &format!("{MACHINE},memory-backend=ram"),
    ])
    .args(["-smp", &boot.cpus.to_string(), "-m", &boot.memory_mib.to_string()])
    .args(["-object", &format!("memory-backend-memfd,id=ram,size={}M,share=on", boot.memory_mib)])
    .args(["-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"])
    .args(["-chardev", "file,id=console,path=/proc/self/fd/1,append=on", "-serial", "chardev:console"])
    .stdin(Stdio::null())
    .args(["-sandbox", "on,obsolete=deny,spawn=deny,elevateprivileges=deny"])
    .args(["-global", "virtio-mmio.force-legacy=false", "-append", &boot.command_line])
    .args(["-kernel", &format!("/proc/self/fd/{}", boot.kernel.as_raw_fd())])
    .args(["-initrd", &format!("/proc/self/fd/{}", initramfs.as_raw_fd())]);

    let mut inherited: Vec<OwnedFd> = vec![boot.kernel.into(), initramfs.into()];
    let mut sockets = Vec::new();
    for (slot, id) in device_ids.iter().enumerate() {
        let (ours, theirs) = UnixStream::pair().during("make a vhost-user socket")?;
        let source = if *id == VIRTIO_ID_NET {
            qemu.stdin(OwnedFd::from(theirs));
            ON_STDIN.into()
        } else {
            let source = format!("fd={}", theirs.as_raw_fd());
            inherited.push(theirs.into());
            source
        };
        qemu.args(["-chardev", &format!("socket,id=slot{slot},{source}")]);
        qemu.args(front_end(*id, &format!("slot{slot}"))?);
        sockets.push(ours);
    }
    qemu.preserved_fds(inherited);
    Ok((qemu, sockets))
}

/// QEMU 7.2 has a vhost-user front end for each of a few device types, and none for the rest.
fn front_end(id: u32, socket: &str) -> Result<Vec<String>, Error> {
    let device = |kind: &str| Ok(vec!["-device".into(), format!("{kind},chardev={socket}")]);
    match id {
        VIRTIO_ID_BLOCK => device("vhost-user-blk,num-queues=1"),
        VIRTIO_ID_RNG => device("vhost-user-rng"),
        VIRTIO_ID_VSOCK => device("vhost-user-vsock-device"),
        // QEMU has this device's configuration space and control queue, so it is told to match ours.
        VIRTIO_ID_NET => {
            let mac = devices::net::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
            let disabled = "ctrl_vq=off,ctrl_rx=off,ctrl_rx_extra=off,ctrl_vlan=off,ctrl_mac_addr=off,\
                         ctrl_guest_offloads=off,guest_announce=off,gso=off,status=off";
            Ok(vec![
                "-netdev".into(),
                format!("vhost-user,id={socket},chardev={socket}"),
                "-device".into(),
                format!("virtio-net-device,netdev={socket},mac={mac},{disabled}"),
            ])
        }
        _ => {
            Err(Error::Unsupported(format!("the emulated back end does not support virtio device type {id}")))
        }
    }
}
