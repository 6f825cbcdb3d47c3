//! `secret`.

use microagent::frontend::RefreshSecretsRequest;
use microagent::{Host, Result};
use serde_json::json;

use crate::render::Format;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Read a running workspace's secrets from their sources again
    Refresh(RefreshSecretsRequest),
}

pub fn run(host: &Host, Verb::Refresh(request): Verb, format: Format) -> Result<u8> {
    let refreshed = request.run(host)?;
    format
        .print(&json!({ "ok": true, "refreshed": refreshed }), || {
            format!("Refreshed {}", refreshed.join(", "))
        })
        .map(|()| 0)
}
