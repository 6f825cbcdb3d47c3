//! Accepts a client's requests, and starts a task for each channel.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use protocol::tunnel::{Endpoint, Listener};
use russh::server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session};
use russh::{Channel, ChannelId, MethodKind, Pty, SshId};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::forwarding::{self, Forwarded, RemoteListener};
use super::host_key::HostKey;
use super::session::{self, Login};
use super::{DEFAULT_USER, Destination, SshOptions};
use crate::Result;
use crate::error::Cannot;
use crate::state::StateDir;

type Handled<T = ()> = Result<T, russh::Error>;

struct Connection {
    login: Login,
    options: SshOptions,
    sessions: Arc<parking_lot::Mutex<JoinSet<()>>>,
    /// Dropping one tells its session that the client has closed it.
    open_sessions: HashMap<ChannelId, oneshot::Sender<()>>,
    /// What `ssh -R` has asked for, by the guest's port.
    listeners: HashMap<u32, RemoteListener>,
}

/// Returns once the client has gone, and its commands have ended. Whoever holds the other end of `stream` could
/// already run any command in the workspace, so no login is asked for.
pub fn serve(
    state: &StateDir,
    destination: Arc<dyn Destination>,
    options: SshOptions,
    stream: UnixStream,
) -> Result<()> {
    let mut config = Config::default();
    config.server_id = SshId::Standard(format!("SSH-2.0-microagent_{}", crate::VERSION).into());
    config.methods = [MethodKind::None][..].into();
    config.keys = vec![HostKey::open(state)?.key];
    config.inactivity_timeout = None;

    let sessions = Arc::<parking_lot::Mutex<JoinSet<()>>>::default();
    let login = Login { destination, user: None, forwards_agent: options.forward_agent };
    let connection = Connection {
        login,
        options,
        sessions: sessions.clone(),
        open_sessions: HashMap::new(),
        listeners: HashMap::new(),
    };

    // Each session and each listener keeps threads for as long as it lasts.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime =
        runtime.max_blocking_threads(4 * config.max_channels).enable_all().build().cannot("serve SSH")?;
    let served = runtime.block_on(async {
        stream.set_nonblocking(true)?;
        let stream = tokio::net::UnixStream::from_std(stream)?;
        let served =
            async { russh::server::run_stream(Arc::new(config), stream, connection).await?.await }.await;
        let sessions = std::mem::take(&mut *sessions.lock());
        sessions.join_all().await;
        match served {
            Ok(()) | Err(russh::Error::IO(_) | russh::Error::Disconnect | russh::Error::HUP) => Ok(()),
            Err(error) => Err(io::Error::other(error)),
        }
    });
    runtime.shutdown_background();
    served.cannot("serve SSH")
}

impl Handler for Connection {
    type Error = russh::Error;

    async fn auth_none(&mut self, user: &str) -> Handled<Auth> {
        self.login.user = (user != DEFAULT_USER).then(|| user.into());
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        session: &mut Session,
    ) -> Handled {
        reply.accept().await;
        let mut sessions = self.sessions.lock();
        while sessions.try_join_next().is_some() {}
        let (is_open, closed) = oneshot::channel();
        self.open_sessions.retain(|_, is_open| !is_open.is_closed());
        self.open_sessions.insert(channel.id(), is_open);
        sessions.spawn(session::run(self.login.clone(), channel, closed, session.handle()));
        Ok(())
    }

    async fn channel_close(&mut self, id: ChannelId, _: &mut Session) -> Handled {
        self.open_sessions.remove(&id);
        Ok(())
    }

    // A session's task is given these requests too, and carries them out.

    async fn pty_request(
        &mut self,
        id: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> Handled {
        session.channel_success(id)
    }

    async fn env_request(&mut self, id: ChannelId, _: &str, _: &str, session: &mut Session) -> Handled {
        session.channel_success(id)
    }

    async fn shell_request(&mut self, id: ChannelId, session: &mut Session) -> Handled {
        session.channel_success(id)
    }

    async fn exec_request(&mut self, id: ChannelId, _: &[u8], session: &mut Session) -> Handled {
        session.channel_success(id)
    }

    async fn subsystem_request(&mut self, id: ChannelId, name: &str, session: &mut Session) -> Handled {
        if name == session::SFTP { session.channel_success(id) } else { session.channel_failure(id) }
    }

    async fn x11_request(
        &mut self,
        id: ChannelId,
        _: bool,
        _: &str,
        _: &str,
        _: u32,
        session: &mut Session,
    ) -> Handled {
        session.channel_failure(id)
    }

    async fn agent_request(&mut self, _: ChannelId, _: &mut Session) -> Handled<bool> {
        Ok(self.options.forward_agent)
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Handled {
        let Ok(port) = port.try_into() else { return Ok(()) };
        let endpoint = if host.eq_ignore_ascii_case("localhost") {
            Endpoint::Loopback(port)
        } else {
            Endpoint::Host(host.into(), port)
        };
        tokio::spawn(forwarding::connect(self.login.destination.clone(), endpoint, channel, reply));
        Ok(())
    }

    async fn channel_open_direct_streamlocal(
        &mut self,
        channel: Channel<Msg>,
        path: &str,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Handled {
        tokio::spawn(forwarding::connect(
            self.login.destination.clone(),
            Endpoint::Path(path.into()),
            channel,
            reply,
        ));
        Ok(())
    }

    /// The guest listens on its loopback, whatever the address, as sshd does by default.
    async fn tcpip_forward(&mut self, address: &str, port: &mut u32, session: &mut Session) -> Handled<bool> {
        let (true, Ok(wanted)) = (self.options.remote_forward, (*port).try_into()) else { return Ok(false) };
        let destination = self.login.destination.clone();
        let opened = RemoteListener::open(
            destination,
            Listener::Loopback(wanted),
            Forwarded::Port(address.into()),
            session.handle(),
        );
        let Ok(listener) = opened.await else { return Ok(false) };
        if wanted == 0 {
            *port = listener.port();
        }
        self.listeners.insert(*port, listener);
        Ok(true)
    }

    async fn cancel_tcpip_forward(&mut self, _: &str, port: u32, _: &mut Session) -> Handled<bool> {
        Ok(self.listeners.remove(&port).is_some())
    }
}
