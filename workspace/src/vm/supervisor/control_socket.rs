//! The control socket: each client has a thread, and makes one request.

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use serde::Serialize;

use super::events::{SupervisorEvent, spawn};
use super::machine_client::MachineClient;
use super::vm_control::VmControl;
use crate::Result;
use crate::vm::channel::Channel;
use crate::vm::messages::Request;

pub fn serve(listener: UnixListener, control: Arc<VmControl>) -> Result<()> {
    let accept = move || {
        for client in listener.incoming() {
            let control = control.clone();
            match client {
                Ok(client) => _ = spawn(move || serve_client(&Channel::new(client), &control)),
                // The process is out of descriptors until a client disconnects.
                Err(_) => thread::sleep(Duration::from_millis(50)),
            }
        }
    };
    spawn(accept).map(drop)
}

fn serve_client(client: &Channel, control: &VmControl) -> io::Result<()> {
    let VmControl { machine_client, network, events, .. } = control;
    match client.receive()? {
        Request::Open { port, protocol: protocol::VERSION } => {
            if port == protocol::EXEC_PORT {
                network.forget_recent_denials();
            }
            return machine_client.connect_client(port, client.socket().try_clone()?);
        }
        Request::Open { .. } => return Ok(()),
        Request::End(stop_request) => _ = events.send(SupervisorEvent::End(*stop_request)),
        Request::ReloadRules => return client.send(&network.reload_rules()),
        Request::Pause(event) => return reply(client, machine_client, control.pause(event)),
        Request::Resume(event) => return reply(client, machine_client, control.resume(event)),
        Request::Quarantine(event) => return client.send(&control.quarantine(event)),
        Request::Save(request) => return reply(client, machine_client, control.save(&request)),
        Request::Suspend(event) => {
            if let failed @ Err(_) = control.suspend(&event, false) {
                return reply(client, machine_client, failed);
            }
        }
        Request::ChangePorts(change) => return client.send(&network.ports.change(change)),
        Request::ReplaceSecrets(values) => {
            return reply(client, machine_client, control.replace_secrets(values));
        }
        Request::Watch => {}
    }

    // The client learns that the supervisor has exited when this closes, so keep it open until the client leaves.
    client.receive()
}

/// Sends `outcome`, unless the request failed because the VM is ending. The connection then closes once the end is
/// recorded, and the client reports a conflict with the recorded reason.
fn reply<T: Serialize>(
    client: &Channel,
    machine_client: &MachineClient,
    outcome: Result<T>,
) -> io::Result<()> {
    if outcome.is_err() && machine_client.is_ending() { client.receive() } else { client.send(&outcome) }
}
