//! Connections whose HTTP requests are parsed, to check each Host header or to substitute secrets.

use std::io;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;

use super::{CONNECT_TIMEOUT, Flow, unless_server_sends_first};
use crate::relay::copy::{self, Stream};
use crate::relay::http::{self, Request, Upgrade};
use crate::relay::proxy::Forwarder;
use crate::relay::sniffer::{Protocol, Sniffed, Sniffer};
use crate::relay::websocket;
use crate::rules::{Claim, Denial, Name, Verdict};
use crate::secrets::{Interceptor, Masks};

impl Flow<'_> {
    /// Judges the Host of every request. A tunnel through the guest's own proxy may lead to a secret's host.
    pub(super) async fn check_requests(
        &self,
        guest: impl Stream + 'static,
        remote: impl Stream + 'static,
        forwarder: Option<Forwarder>,
    ) -> io::Result<()> {
        let check = |request: &mut Request, claim: Claim| {
            let by_name = matches!(self.judge(claim.clone())?, Verdict::Allow { by_name: true, .. });
            let refuse = |rule: &str, remedy: &str| Err(self.refuse(rule.into(), remedy));
            match (request.method().as_str(), &forwarder) {
                ("CONNECT", _) if by_name => refuse(
                    "it asks for a tunnel, which could lead anywhere",
                    "If this is a proxy that the guest may use, allow its address.",
                ),
                // CONNECT would use the proxy's credentials, and TRACE would echo them.
                (method @ ("CONNECT" | "TRACE"), Some(_)) => refuse(
                    &format!("{method} is not passed to the host's proxy"),
                    "Add the host to NO_PROXY, and start it again.",
                ),
                (_, Some(forwarder)) if !forwarder.can_forward(&claim) => refuse(
                    "the host's proxy made no tunnel, and is given only the connection's own name, if all its addresses are allowed",
                    "Allow the name exactly, or add it to NO_PROXY and start it again.",
                ),
                (_, Some(forwarder)) => forwarder.forward(request, &self.to, &claim),
                (_, None) => Ok(()),
            }
        };

        let masks = forwarder.as_ref().map_or_else(Masks::default, Forwarder::masks);
        let Some(Upgrade { mut guest, remote }) = self.relay(guest, remote, check, &masks).await? else {
            return Ok(());
        };

        let mut sniffer = Sniffer::default();
        let mut remote = BufReader::new(remote);
        let sniffed = unless_server_sends_first(sniffer.read(&mut guest, true), remote.fill_buf()).await?;
        match self.secret_host(&sniffed) {
            Some((interceptor, host)) => {
                self.intercept(interceptor, host, sniffer.rewind(guest), remote).await
            }
            None => copy::bidirectional(sniffer.rewind(guest), remote, self.slot.buffer_size).await,
        }
    }

    pub(super) fn secret_host(&self, sniffed: &Sniffed) -> Option<(&Interceptor, Name)> {
        let (Some(interceptor), (Protocol::Tls, Claim::Name(host))) = (&self.dispatcher.interceptor, sniffed)
        else {
            return None;
        };
        interceptor.has_secrets_for(host).then(|| (&**interceptor, host.clone()))
    }

    /// Terminates the guest's TLS to a secret's host and relays its requests, once the host's certificate is
    /// verified.
    pub(super) async fn intercept(
        &self,
        interceptor: &Interceptor,
        host: Name,
        guest: impl Stream + 'static,
        remote: impl Stream + 'static,
    ) -> io::Result<()> {
        let named = Claim::Name(host.clone());
        let added_roots = self.dispatcher.rules.borrow().authorities.clone();
        let remote = timeout(CONNECT_TIMEOUT, interceptor.connect(&host, added_roots, remote)).await?;
        let remote = remote.map_err(|error| self.deny(&named, server_handshake_denial(&error)))?;

        let check = |request: &mut Request, claim| {
            if claim != named || request.method() == hyper::Method::CONNECT {
                let rule = format!("its request is not for {host}, which is its TLS server name");
                let remedy = format!("Send only requests with the header Host: {host} on this connection.");
                return Err(self.deny(&claim, Denial { rule, remedy }));
            }
            interceptor.substitute(&host, request.headers_mut());
            let len = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
            if len.sum::<usize>() > http::MAX_HEAD {
                let rule = format!("with its secrets, its headers are over {} KiB", http::MAX_HEAD >> 10);
                return Err(self.refuse(rule, "Send each placeholder in fewer headers."));
            }
            Ok(())
        };

        let guest = interceptor
            .accept(&host, guest)
            .await
            .map_err(|error| self.deny(&named, client_handshake_denial(&error)))?;
        match self.relay(guest, remote, check, interceptor.masks()).await? {
            Some(upgrade) => websocket::serve(upgrade, interceptor.masks()).await,
            None => Ok(()),
        }
    }

    async fn relay(
        &self,
        guest: impl Stream + 'static,
        remote: impl Stream + 'static,
        check: impl Fn(&mut Request, Claim) -> io::Result<()> + Sync,
        masks: &Masks,
    ) -> io::Result<Option<Upgrade>> {
        let unreadable = |why: String| {
            let (headers, kib) = (http::MAX_HEADERS, http::MAX_HEAD >> 10);
            let remedy = format!("Speak HTTP/1 with one Host, and at most {headers} headers in {kib} KiB.");
            self.refuse(format!("its HTTP has to be read, and {why}"), &remedy)
        };
        http::relay(guest, remote, check, unreadable, masks).await
    }
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// Why the handshake with a secret's host failed.
fn server_handshake_denial(error: &io::Error) -> Denial {
    let remedy = match tls_error(error) {
        Some(rustls::Error::InvalidCertificate(fault)) if outbound::tls::is_unknown_authority(fault) => {
            "If you trust whoever signed its certificate, run `microagent egress add WORKSPACE --ca-cert FILE`, \
             or give that flag to `run` or `create`."
        }
        _ => "Have it serve a current certificate for that name, over TLS 1.2 or later.",
    };
    Denial { rule: format!("a secret's host must prove its name: {error}"), remedy: remedy.into() }
}

/// Why the handshake with the guest's client failed. Some that reject a certificate send no alert, and only close.
fn client_handshake_denial(error: &io::Error) -> Denial {
    let (rule, remedy) = match tls_error(error) {
        Some(rustls::Error::NoApplicationProtocol | rustls::Error::PeerIncompatible(_)) => (
            "a secret's host is reached only by HTTP/1.1 over TLS 1.2 or later, which the client does not offer",
            "Turn off the client's HTTP/2 or gRPC, or use --secret-deliver.",
        ),
        _ => (
            "the client did not accept the workspace's certificate for this secret's host",
            "Have it trust /usr/local/share/ca-certificates/microagent.crt, or use --secret-deliver if it pins \
             certificates.",
        ),
    };
    Denial { rule: rule.into(), remedy: remedy.into() }
}
