//! The host's own HTTP proxies, as `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY` name them.

use std::io;
use std::net::IpAddr;

use hyper::Request;
use hyper::header::PROXY_AUTHORIZATION;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::rules::{Claim, Destination, Name};
use crate::secrets::Masks;

const MAX_REPLY: usize = 8 << 10;

pub struct Proxies(Matcher);

pub struct Proxy(Intercept);

impl Proxies {
    pub fn from_env() -> io::Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// A proxy that was meant and cannot be read is an error, so that nothing goes round it.
    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> io::Result<Self> {
        let read = |name: &str| {
            let values = [name.to_lowercase(), name.into()].map(|name| variable(&name).unwrap_or_default());
            values.iter().map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
        };
        let proxy = |name: &str| match read(name) {
            Some(url) if Self(Matcher::builder().all(&url).build()).find("http", "a").is_none() => {
                let message = format!("{name} is not a URL such as http://proxy.example:3128");
                Err(io::Error::new(io::ErrorKind::InvalidInput, message))
            }
            url => Ok(url.unwrap_or_default()),
        };
        let builder = Matcher::builder().all(proxy("ALL_PROXY")?).no(read("NO_PROXY").unwrap_or_default());
        Ok(Self(builder.http(proxy("HTTP_PROXY")?).https(proxy("HTTPS_PROXY")?).build()))
    }

    pub fn could_resolve(&self, name: &Name) -> bool {
        ["http", "https"].iter().any(|scheme| self.find(scheme, name.as_str()).is_some())
    }

    /// The proxy for `to`, unless `NO_PROXY` has its name or its address, or it is on this host.
    pub fn choose(&self, to: &Destination, is_plain_http: bool) -> Option<Proxy> {
        let is_here =
            |address: IpAddr| address.is_loopback() || to.reserved.is_some() && super::local::is_own(address);
        let by_scheme = |scheme| {
            let hosts = to.address.map(bracketed).into_iter().chain(to.names.first().map(Name::to_string));
            hosts.map(|host| self.find(scheme, &host)).reduce(Option::and)?
        };
        let proxy = match to.port {
            port if is_plain_http || port == 80 => by_scheme("http"),
            443 => by_scheme("https"),
            _ => by_scheme("https").or_else(|| by_scheme("http")),
        };
        proxy.filter(|_| !to.address.is_some_and(is_here)).map(Proxy)
    }

    fn find(&self, scheme: &str, host: &str) -> Option<Intercept> {
        self.0.intercept(&format!("{scheme}://{host}/").parse().ok()?)
    }
}

impl Proxy {
    pub async fn connect(&self) -> io::Result<TcpStream> {
        let uri = self.0.uri();
        if uri.scheme_str() != Some("http") {
            return Err(io::Error::other("it is not an http:// proxy"));
        }
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        TcpStream::connect((host, uri.port_u16().unwrap_or(80))).await
    }

    /// Asks for the address that was checked, so that the proxy cannot resolve the name to another.
    pub async fn tunnel(&self, to: &Destination) -> io::Result<TcpStream> {
        let (mut stream, target) = (self.connect().await?, authority(to, None));
        let credentials = self.0.basic_auth().and_then(|value| value.to_str().ok());
        let credentials =
            credentials.map_or(String::new(), |value| format!("Proxy-Authorization: {value}\r\n"));
        stream
            .write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{credentials}\r\n").as_bytes())
            .await?;
        // What follows the reply is the server's, so none of it may be read.
        let mut reply = Vec::new();
        while !(reply.ends_with(b"\n\r\n") || reply.ends_with(b"\n\n")) && reply.len() < MAX_REPLY {
            reply.push(stream.read_u8().await?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut response = httparse::Response::new(&mut headers);
        match response.parse(&reply).ok().filter(httparse::Status::is_complete).and(response.code) {
            Some(200..300) => Ok(stream),
            Some(code) => Err(io::Error::other(format!("it answered CONNECT {target} with status {code}"))),
            None => Err(io::Error::other("its answer is not HTTP")),
        }
    }

    /// A proxy's error pages may quote the request, with the credentials that were added to it.
    pub fn masks(&self) -> Masks {
        let credentials = self.0.basic_auth().and_then(|value| value.as_bytes().strip_prefix(b"Basic "));
        // Squid quotes them in a URL too, where the padding is escaped.
        Masks::of(credentials.and_then(|text| text.split(|byte| *byte == b'=').next()).into_iter())
    }

    /// Turns a request for `to` into one that asks this proxy for it.
    pub fn forward<B>(&self, request: &mut Request<B>, to: &Destination, claim: &Claim) -> io::Result<()> {
        let path =
            request.uri().path_and_query().map(|path| path.as_str()).filter(|path| path.starts_with('/'));
        let name = to.names.iter().find(|name| matches!(claim, Claim::Name(claimed) if claimed == *name));
        let authority = authority(to, name);
        let host = authority.strip_suffix(":80").unwrap_or(&authority);
        *request.uri_mut() =
            format!("http://{host}{}", path.unwrap_or("/")).parse().map_err(io::Error::other)?;
        // Some proxies go where the Host says.
        request.headers_mut().insert("host", host.parse().map_err(io::Error::other)?);
        request.headers_mut().remove(PROXY_AUTHORIZATION);
        request.headers_mut().extend(self.0.basic_auth().map(|value| (PROXY_AUTHORIZATION, value.clone())));
        Ok(())
    }
}

fn authority(to: &Destination, name: Option<&Name>) -> String {
    let host =
        name.map(Name::to_string).or(to.address.map(bracketed)).or(to.names.first().map(Name::to_string));
    format!("{}:{}", host.unwrap_or_default(), to.port)
}

fn bracketed(address: IpAddr) -> String {
    if address.is_ipv6() { format!("[{address}]") } else { address.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(variables: &[(&str, &str)]) -> io::Result<Option<String>> {
        let variable = |name: &str| variables.iter().find(|set| set.0 == name).map(|set| set.1.to_owned());
        Ok(Proxies::from_variables(variable)?.find("https", "a.com").map(|proxy| proxy.uri().to_string()))
    }

    #[test]
    fn a_proxy_that_was_meant_is_never_passed_over() {
        for variables in [
            &[("HTTPS_PROXY", ""), ("https_proxy", "http://p:1")][..],
            &[("https_proxy", " "), ("HTTPS_PROXY", "p:1\r")],
            &[("REQUEST_METHOD", "GET"), ("all_proxy", "http://p:1")],
        ] {
            assert_eq!(proxy(variables).unwrap().unwrap(), "http://p:1/");
        }
        let error = proxy(&[("HTTP_PROXY", "http://me:my secret@p:1")]).unwrap_err().to_string();
        assert!(error.starts_with("HTTP_PROXY is not a URL") && !error.contains("secret"));
    }
}
