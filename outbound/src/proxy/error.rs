//! Why a proxy could not be used. No message holds its address or its password.

use std::io;

/// A proxy's failure.
#[derive(Debug, thiserror::Error)]
#[error("the proxy in {variable} {fault}")]
pub struct ProxyError {
    pub(super) variable: String,
    /// What went wrong.
    pub fault: ProxyFault,
}

/// The ways in which a proxy fails.
#[derive(Debug, thiserror::Error)]
pub enum ProxyFault {
    /// Its variable is not a valid URL.
    #[error("is not a URL")]
    NotAUrl,
    /// Its variable names a protocol that is not spoken here.
    #[error("has an unknown scheme")]
    UnknownScheme,
    /// It is `https://`, and a tunnel needs a plain connection.
    #[error("is an https:// proxy, which guests cannot use")]
    NeedsTls,
    /// The connection to the proxy failed.
    #[error("cannot be reached: {0}")]
    Unreachable(io::Error),
    /// It did not answer a request for this `HOST:PORT` in time.
    #[error("gave no answer for {0}")]
    Silent(String),
    /// It does not speak the protocol that its scheme names.
    #[error("does not speak {0}")]
    WrongProtocol(&'static str),
    /// Its variable has no login, and it wants one.
    #[error("wants a login")]
    LoginNeeded,
    /// Its variable has a login that it does not take.
    #[error("refused the login")]
    LoginRefused,
    /// It takes only NTLM, Kerberos or the like.
    #[error("takes no plain password, but only logins such as NTLM or Kerberos")]
    LoginUnsupported,
    /// Its own rules forbid this `HOST:PORT`, as its answer says.
    #[error("does not allow {0} ({1})")]
    Forbidden(String, String),
    /// It could not connect to this `HOST:PORT`, as its answer says.
    #[error("could not reach {0} ({1})")]
    Failed(String, String),
}

impl ProxyError {
    /// What the user can do about it.
    pub fn remedy(&self) -> String {
        let variable = &self.variable;
        match &self.fault {
            ProxyFault::NotAUrl | ProxyFault::UnknownScheme => format!(
                "Set {variable} to a URL such as http://proxy.example:3128 or socks5://127.0.0.1:1080, \
                 with any password percent-encoded."
            ),
            ProxyFault::NeedsTls => format!("Start {variable} with http://, which still tunnels HTTPS."),
            ProxyFault::Unreachable(_) => format!("Start the proxy, or correct or unset {variable}."),
            ProxyFault::Silent(_) | ProxyFault::WrongProtocol(_) => {
                format!(
                    "Check the port in {variable}, and whether its scheme should be http:// or socks5://."
                )
            }
            ProxyFault::LoginNeeded | ProxyFault::LoginRefused => {
                format!("Put the right USER:PASSWORD@ before the host in {variable}, percent-encoded.")
            }
            ProxyFault::LoginUnsupported => {
                format!(
                    "Run a local proxy that logs in for you, such as Cntlm or Px, and name it in {variable}."
                )
            }
            ProxyFault::Forbidden(..) => {
                "Ask the proxy's administrator to allow it, or add the host to NO_PROXY.".into()
            }
            ProxyFault::Failed(..) => "Check the host's name, or add it to NO_PROXY.".into(),
        }
    }

    /// Whether the same request may succeed later, with nothing changed.
    pub fn may_pass(&self) -> bool {
        matches!(self.fault, ProxyFault::Unreachable(_) | ProxyFault::Silent(_) | ProxyFault::Failed(..))
    }
}
