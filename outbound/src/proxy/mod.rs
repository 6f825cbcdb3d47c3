//! The host's proxies, as `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY` name them.

mod error;
mod no_proxy;
mod tunnel;

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use url::Url;

pub use self::error::{ProxyError, ProxyFault};
use self::no_proxy::NoProxy;

/// The variable by which a user lets the proxy resolve the names that this host cannot.
pub const TRUST_PROXY: &str = "MICROAGENT_TRUST_PROXY";

const SOCKS_PORT: u16 = 1080;

/// Which variable applies to a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    /// `HTTP_PROXY`, or else `ALL_PROXY`.
    Http,
    /// `HTTPS_PROXY`, or else `ALL_PROXY`.
    Https,
}

/// All of the host's proxy settings. It has no `Debug`, since they may hold a password.
#[derive(Clone)]
pub struct Proxies {
    http: Option<Proxy>,
    https: Option<Proxy>,
    no_proxy: NoProxy,
    is_trusted: bool,
}

/// One proxy.
#[derive(Clone)]
pub struct Proxy {
    /// The environment variable that named it, in the user's upper or lower case.
    variable: String,
    protocol: Protocol,
    url: Url,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Http,
    HttpOverTls,
    Socks4,
    Socks5,
}

impl Proxies {
    /// Reads this process's environment.
    pub fn from_env() -> Result<Self, ProxyError> {
        Self::from_variables(|name| std::env::var_os(name).map(|value| value.to_string_lossy().into()))
    }

    /// A variable that applies but cannot be parsed is an error, so that no connection bypasses the proxy.
    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self, ProxyError> {
        let read = |name: &str| {
            [name.to_lowercase(), name.into()].into_iter().find_map(|spelling| {
                let value = variable(&spelling)?.trim().to_owned();
                (!value.is_empty()).then_some((spelling, value))
            })
        };
        let proxy = |name: &str| {
            let found = read(name).or_else(|| read("ALL_PROXY"));
            found.map(|(spelling, value)| Proxy::parse(spelling, &value)).transpose()
        };

        Ok(Self {
            http: proxy("HTTP_PROXY")?,
            https: proxy("HTTPS_PROXY")?,
            no_proxy: NoProxy::parse(&read("NO_PROXY").unwrap_or_default().1),
            is_trusted: variable(TRUST_PROXY).is_some_and(|value| value.trim() == "1"),
        })
    }

    /// The proxy for a host, which is a name or an address. Loopback never has one.
    pub fn find(&self, scheme: Scheme, host: &str, port: u16) -> Option<&Proxy> {
        let host = host.trim_matches(['[', ']']);
        let is_loopback = host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback());
        if is_loopback || self.no_proxy.matches(host, port) {
            return None;
        }

        match scheme {
            Scheme::Http => self.http.as_ref(),
            Scheme::Https => self.https.as_ref(),
        }
    }

    /// The proxy for a request.
    pub fn find_for(&self, url: &Url) -> Option<&Proxy> {
        let scheme = if url.scheme() == "https" { Scheme::Https } else { Scheme::Http };
        self.find(scheme, url.host_str()?, url.port_or_known_default()?)
    }

    /// Whether the user has set [`TRUST_PROXY`], to say that the proxies keep their clients off private
    /// networks.
    pub fn are_trusted(&self) -> bool {
        self.is_trusted
    }
}

impl Proxy {
    fn parse(variable: String, text: &str) -> Result<Self, ProxyError> {
        let fail = |fault| ProxyError { variable: variable.clone(), fault };
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let scheme = scheme.to_ascii_lowercase();
        let (scheme, protocol) = match scheme.as_str() {
            "http" => ("http", Protocol::Http),
            "https" => ("https", Protocol::HttpOverTls),
            "socks4" | "socks4a" => (&*scheme, Protocol::Socks4),
            "socks5" | "socks5h" => (&*scheme, Protocol::Socks5),
            // GNOME's settings write this.
            "socks" => ("socks5h", Protocol::Socks5),
            _ => return Err(fail(ProxyFault::UnknownScheme)),
        };

        let mut url = Url::parse(&format!("{scheme}://{rest}")).map_err(|_| fail(ProxyFault::NotAUrl))?;
        // A `/`, `?` or `#` in a password ends the host early, and leaves the real one after it.
        if url.host_str().is_none_or(str::is_empty) || url[url::Position::BeforePath..].contains('@') {
            return Err(fail(ProxyFault::NotAUrl));
        }
        let port = url.port_or_known_default().unwrap_or(SOCKS_PORT);
        url.set_port(Some(port)).map_err(|()| fail(ProxyFault::NotAUrl))?;
        Ok(Self { variable, protocol, url })
    }

    /// The variable that names it.
    pub fn variable(&self) -> &str {
        &self.variable
    }

    /// Its address, with any password.
    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Whether it takes requests such as `GET http://NAME/`, which a SOCKS proxy does not.
    pub fn speaks_http(&self) -> bool {
        matches!(self.protocol, Protocol::Http | Protocol::HttpOverTls)
    }

    /// Whether it expects names. As with curl, `socks4://` and `socks5://` ask for addresses.
    pub fn expects_names(&self) -> bool {
        !matches!(self.url.scheme(), "socks4" | "socks5")
    }

    /// What follows `Basic` in its `Proxy-Authorization` header.
    pub fn basic_credentials(&self) -> Option<String> {
        self.login().map(|(user, password)| BASE64_STANDARD.encode(format!("{user}:{password}")))
    }

    /// An error that names this proxy.
    pub fn error(&self, fault: ProxyFault) -> ProxyError {
        ProxyError { variable: self.variable.clone(), fault }
    }

    fn login(&self) -> Option<(String, String)> {
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (user, password) = (self.url.username(), self.url.password());
        if user.is_empty() && password.is_none() {
            return None;
        }
        Some((decoded(user), decoded(password.unwrap_or_default())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn for_https(variables: &[(&str, &str)]) -> Result<Proxy, ProxyError> {
        let variable = |name: &str| variables.iter().find(|set| set.0 == name).map(|set| set.1.to_owned());
        Ok(Proxies::from_variables(variable)?.find(Scheme::Https, "a.com", 443).unwrap().clone())
    }

    #[test]
    fn a_configured_proxy_is_never_skipped() {
        for (variables, expected) in [
            (&[("HTTPS_PROXY", ""), ("https_proxy", "http://p:1")][..], "http://p:1/"),
            (&[("https_proxy", " "), ("HTTPS_PROXY", "p:1\r")], "http://p:1/"),
            (&[("REQUEST_METHOD", "GET"), ("all_proxy", "HTTP://p:1")], "http://p:1/"),
            (&[("ALL_PROXY", "socks://127.0.0.1:7890/")], "socks5h://127.0.0.1:7890/"),
            (&[("ALL_PROXY", "socks5://[::1]")], "socks5://[::1]:1080"),
            (&[("ALL_PROXY", "unused://p"), ("HTTP_PROXY", "p:2"), ("HTTPS_PROXY", "p:1")], "http://p:1/"),
        ] {
            assert_eq!(for_https(variables).unwrap().url().as_str(), expected);
        }
    }

    #[test]
    fn a_login_is_decoded_and_never_shown() {
        let proxy = for_https(&[("ALL_PROXY", "http://corp%5Cme:p@ss%2F@p:1")]).unwrap();
        assert_eq!(proxy.login().unwrap(), ("corp\\me".into(), "p@ss/".into()));

        for text in
            ["http://me:my/secret@p:1", "http://me:1#secret@p:1", "secret://p", "socks5://", "p:secret"]
        {
            let error = for_https(&[("http_proxy", text)]).err().unwrap();
            let said = format!("{error}. {}", error.remedy());
            assert!(said.starts_with("the proxy in http_proxy ") && !said.contains("secret"), "{said}");
        }
    }
}
