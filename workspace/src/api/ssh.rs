//! Reaching a workspace with SSH clients.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use protocol::agent::{Account, AgentRequest};

use super::host::Host;
use super::workspace::Workspace;
use crate::Result;
use crate::config::Exec;
use crate::error::Cannot;
use crate::guest::{AGENT_TIMEOUT, Agent, Guest, Process};
use crate::launch::Context;
use crate::ssh::{self, Destination, HOST_SUFFIX, SshOptions};
use crate::state::Definition;

impl Host {
    /// A stanza for `~/.ssh/config`, with which OpenSSH's clients reach `NAME.microagent`. It is for the workspace
    /// called `name`, or else for all. Its ProxyCommand is the [supervisor](crate::HostBuilder::supervisor) program,
    /// which must be the `microagent` command.
    pub fn ssh_config(&self, name: Option<&str>, options: SshOptions) -> Result<String> {
        let workspace = name.map(|name| self.ssh_destination(name)).transpose()?;
        Ok(ssh::stanza(workspace.as_ref().map(Workspace::name), &client_settings(&self.context, options)?))
    }

    /// The workspace that `NAME` or `NAME.microagent` stands for.
    #[doc(hidden)]
    pub fn ssh_destination(&self, name: &str) -> Result<Workspace> {
        self.workspace(name.strip_suffix(HOST_SUFFIX).unwrap_or(name))
    }
}

impl Workspace {
    /// OpenSSH's `ssh`, set to connect to this workspace with no stanza, as `user` or else its own.
    /// More flags and a command can be added.
    pub fn ssh_command(&self, user: Option<&str>, options: SshOptions) -> Result<Command> {
        self.folder()?;
        let mut command = Command::new("ssh");
        // Of two values for a setting, OpenSSH takes the first.
        command.args(user.into_iter().flat_map(|user| ["-l", user]));
        for setting in client_settings(&self.context, options)? {
            command.args(["-o", &setting]);
        }
        command.arg(format!("{}{HOST_SUFFIX}", self.name));
        Ok(command)
    }

    /// Serves the SSH client at the other end of `stream`, until that disconnects. It is asked for no login, and its
    /// user name is that of a user in the guest, or `microagent` for the workspace's own.
    pub fn serve_ssh(&self, stream: UnixStream, options: SshOptions) -> Result<()> {
        // While this lasts, the workspace is not idle.
        let guest = self.running_guest("connect to")?;
        // A workspace that cannot be used fails now, with its reason, and not as a broken connection.
        Agent(&*guest).ask::<Account>(&AgentRequest::Account("0".into()), AGENT_TIMEOUT)?;
        ssh::serve(&self.context.state, Arc::new(self.clone()), options, stream)
    }
}

impl Destination for Workspace {
    fn definition(&self) -> Result<Definition> {
        self.folder()?.definition()
    }

    fn guest(&self) -> Result<Arc<dyn Guest>> {
        Ok(self.running_guest("connect to")?)
    }

    fn spawn(&self, exec: &Exec) -> Result<Process> {
        Self::spawn(self, exec)
    }
}

fn client_settings(context: &Context, options: SshOptions) -> Result<Vec<String>> {
    context.policy.check_trusted("SSH")?;
    ssh::client_settings(&context.state, context.backend, &lasting_path(context)?, options)
}

/// A path at which another process will find the supervisor's program.
fn lasting_path(context: &Context) -> Result<PathBuf> {
    let is_own = base::os::process::own_program().is_ok_and(|own| own == context.supervisor);
    let program = if is_own {
        std::env::current_exe()
    } else {
        which::which(&context.supervisor).map_err(std::io::Error::other)
    };
    program.cannot("find the microagent program")
}
