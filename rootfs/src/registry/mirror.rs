//! Registry mirrors, which are tried before the registry itself.

use std::str::FromStr;

use reqwest::Url;

use crate::reference::DOCKER_HUB;

/// A mirror, parsed from `[REGISTRY=]URL`. The default registry is Docker Hub.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mirror {
    /// The registry that it stands in for.
    pub(crate) registry: String,
    /// Its own `HOST[:PORT]`.
    pub(crate) host: String,
    /// What goes before each repository's name, as the project of a Harbor proxy cache does. It ends in `/`.
    pub(crate) prefix: String,
    /// `http` or `https`, if the URL said which.
    pub(crate) scheme: Option<String>,
}

/// An error never quotes the text, which may hold a password.
impl FromStr for Mirror {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains('@') {
            return Err("it holds a login, which belongs in `docker login`");
        }
        let (registry, address) = text.split_once('=').unwrap_or((DOCKER_HUB, text));
        let registry = match registry.trim().to_ascii_lowercase().as_str() {
            "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.to_owned(),
            name if !name.contains('/') && (name.contains(['.', ':']) || name == "localhost") => {
                name.to_owned()
            }
            _ => return Err("what comes before its = is not a registry's HOST[:PORT]"),
        };

        let (scheme, rest) = match address.trim().split_once("://") {
            Some((scheme, rest)) => (Some(scheme.to_ascii_lowercase()), rest),
            None => (None, address.trim()),
        };
        let url = Url::parse(&format!("{}://{rest}", scheme.as_deref().unwrap_or("https"))).ok();
        let is_plain = |url: &Url| {
            matches!(url.scheme(), "http" | "https") && url.query().is_none() && url.fragment().is_none()
        };
        let url = url.filter(is_plain).ok_or("its address is not an http or https URL")?;

        let folders = url.path().split('/').filter(|name| !name.is_empty()).skip_while(|name| *name == "v2");
        let prefix = folders.flat_map(|name| [name, "/"]).collect();
        Ok(Self { registry, host: url.authority().into(), prefix, scheme })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_gives_its_registry_host_and_prefix() {
        for (text, expected) in [
            ("https://mirror.example/", ["docker.io", "mirror.example", ""]),
            (" mirror.example:5000/v2/ ", ["docker.io", "mirror.example:5000", ""]),
            ("index.docker.io=HTTP://Harbor.example/v2/hub", ["docker.io", "harbor.example", "hub/"]),
            ("Quay.io = harbor.example/a/b/", ["quay.io", "harbor.example", "a/b/"]),
        ] {
            let mirror: Mirror = text.parse().unwrap();
            assert_eq!([mirror.registry, mirror.host, mirror.prefix], expected);
        }
        for text in ["", "ftp://a.example", "https://me:pass@a.example", "quay=a.example", "a.example/?b=c"] {
            assert!(text.parse::<Mirror>().is_err(), "{text}");
        }
    }
}
