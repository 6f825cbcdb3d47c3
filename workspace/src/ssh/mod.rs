//! An SSH server for one client, on a stream that the caller holds. It runs on the host, and turns each channel into a
//! command or a tunnel in the guest, so an image needs no sshd and the host no listening port.

mod client_config;
mod forwarding;
mod host_key;
mod server;
mod session;

use std::sync::Arc;

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

pub use self::client_config::{HOST_SUFFIX, client_settings, stanza};
pub use self::server::serve;
use crate::Result;
use crate::config::Exec;
use crate::guest::{Guest, Process};
use crate::state::Definition;

/// The login name that stands for the workspace's own user.
const DEFAULT_USER: &str = "microagent";

/// What an SSH client may ask for besides sessions and `-L`. Each gives the guest a way to the client's side.
#[derive(Debug, Clone, Copy, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct SshOptions {
    /// Let the workspace use your SSH agent's keys while you are connected
    #[arg(short = 'A', long)]
    forward_agent: bool,

    /// Allow `ssh -R`, by which the workspace reaches ports on your side
    #[arg(long)]
    remote_forward: bool,
}

impl SshOptions {
    /// Lets the workspace use the client's SSH agent while that is connected.
    pub fn forward_agent(self, forward_agent: bool) -> Self {
        Self { forward_agent, ..self }
    }

    /// Allows `ssh -R`, by which the workspace reaches ports on the client's side.
    pub fn remote_forward(self, remote_forward: bool) -> Self {
        Self { remote_forward, ..self }
    }
}

/// The workspace that a client is connected to. Each method blocks, and wakes it if need be.
pub trait Destination: Send + Sync {
    fn definition(&self) -> Result<Definition>;
    fn guest(&self) -> Result<Arc<dyn Guest>>;
    fn spawn(&self, exec: &Exec) -> Result<Process>;
}

/// Runs `work`, which blocks, off the runtime's thread.
async fn unblocked<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let finished = tokio::task::spawn_blocking(work).await;
    finished.unwrap_or_else(|error| Err(crate::Error::io("cannot serve an SSH request", &error.into())))
}
