//! The host's [`Proxies`] and [trusted certificate authorities](tls), for every outbound connection: a
//! guest's, an image pull's or a download's.

mod proxy;
pub mod tls;

pub use self::proxy::{Proxies, Proxy, ProxyError, ProxyFault, Scheme, TRUST_PROXY};
