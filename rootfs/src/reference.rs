//! The ways to name an image.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::str::FromStr;

use base::Digest;

use crate::Error;
use crate::error::Result;

const LOCAL: &str = "local";
pub const DOCKER_HUB: &str = "docker.io";

/// Where an image is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ImageRef {
    /// In the store, or else in a registry.
    Named(ImageName),
    /// In a folder or an archive.
    Path(ImagePath),
}

/// `oci:`, `oci-archive:` or `docker-archive:`, a path, and perhaps `:TAG` or `@DIGEST`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ImagePath {
    scheme: String,
    pub(crate) path: PathBuf,
    pub(crate) version: Option<Version>,
}

impl ImageRef {
    /// Whether it names a digest, and so can only ever give one image.
    pub fn is_pinned(&self) -> bool {
        match self {
            Self::Named(name) => name.digest().is_some(),
            Self::Path(path) => matches!(path.version, Some(Version::Digest(_))),
        }
    }

    /// The folder or archive, if it is one.
    pub fn path(&self) -> Option<&std::path::Path> {
        if let Self::Path(at) = self { Some(&at.path) } else { None }
    }

    /// This reference, pinned to `digest`.
    pub fn pinned(&self, digest: Digest) -> Self {
        match self {
            Self::Named(name) => Self::Named(name.pinned(digest)),
            Self::Path(path) => {
                Self::Path(ImagePath { version: Some(Version::Digest(digest)), ..path.clone() })
            }
        }
    }
}

impl FromStr for ImageRef {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((scheme @ ("oci" | "oci-archive" | "docker-archive"), location)) = text.split_once(':')
        else {
            return text.parse().map(Self::Named);
        };
        let invalid = |reason| Error::Reference(text.into(), reason);
        let (location, digest) =
            location.rsplit_once("@sha256:").map_or((location, None), |(at, hex)| (at, Some(hex)));
        let (path, tag) = location.split_once(':').unwrap_or((location, ""));
        if path.is_empty() {
            return Err(invalid("the path is empty".into()));
        }
        let digest = digest.map(str::parse).transpose().map_err(invalid)?.map(Version::Digest);
        let version = digest.or_else(|| (!tag.is_empty()).then(|| Version::Tag(tag.into())));
        Ok(Self::Path(ImagePath { scheme: scheme.into(), path: path.into(), version }))
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => name.fmt(f),
            Self::Path(ImagePath { scheme, path, version }) => {
                write!(f, "{scheme}:{}", path.display())?;
                version.iter().try_for_each(|version| version.fmt(f))
            }
        }
    }
}

/// A repository with a tag or a digest. It displays in full, with Docker's defaults filled in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ImageName {
    /// `None` for a name that starts with `local/`.
    pub(crate) registry: Option<String>,
    pub(crate) repository: String,
    pub(crate) version: Version,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => write!(f, ":{tag}"),
            Self::Digest(digest) => write!(f, "@{digest}"),
        }
    }
}

impl ImageName {
    /// Whether it is in `local/`, and so never goes to a registry.
    pub fn is_local(&self) -> bool {
        self.registry.is_none()
    }

    /// The digest that the name pins, if it does.
    pub fn digest(&self) -> Option<Digest> {
        if let Version::Digest(digest) = self.version { Some(digest) } else { None }
    }

    /// This name's repository, pinned to `digest`.
    pub fn pinned(&self, digest: Digest) -> Self {
        Self { version: Version::Digest(digest), ..self.clone() }
    }
}

/// Whether `text` starts and ends with a `letter`, and has only those and `marks` between.
fn is_word(text: &str, letter: fn(char) -> bool, marks: &str) -> bool {
    text.starts_with(letter) && text.ends_with(letter) && text.chars().all(|c| letter(c) || marks.contains(c))
}

/// Parsed by hand, since oci-spec's parser compiles a regular expression, which takes longer than booting a
/// guest.
impl FromStr for ImageName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |reason: &str| Error::Reference(text.into(), reason.into());
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) =
            name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let (registry, repository) = match name.split_once('/') {
            Some((LOCAL, _)) => (None, name.to_owned()),
            Some((DOCKER_HUB | "index.docker.io", path)) => (Some(DOCKER_HUB), on_docker_hub(path)),
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => {
                (Some(host), path.to_owned())
            }
            _ => (Some(DOCKER_HUB), on_docker_hub(name)),
        };

        let is_host = |host: &str| {
            let (host, port) =
                host.rsplit_once(':').filter(|_| !host.ends_with(']')).unwrap_or((host, "443"));
            let is_ipv6 =
                host.strip_prefix('[').and_then(|host| host.strip_suffix(']')?.parse::<Ipv6Addr>().ok());
            (is_ipv6.is_some() || is_word(host, |c| c.is_ascii_alphanumeric(), ".-"))
                && port.parse::<u16>().is_ok()
        };
        if !registry.is_none_or(is_host) {
            return Err(invalid("its registry is not a host name"));
        }
        let is_part = |part| is_word(part, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "._-");
        if name.len() > 255 || !repository.split('/').all(is_part) {
            return Err(invalid("a repository has up to 255 lower-case letters, digits and separators"));
        }
        let in_tag = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if !(1..=128).contains(&tag.len()) || tag.starts_with(['.', '-']) || !tag.chars().all(in_tag) {
            return Err(invalid("a tag has 1 to 128 letters, digits, dots, underscores and hyphens"));
        }

        let version = match digest {
            Some(digest) => Version::Digest(digest.parse().map_err(|reason: String| invalid(&reason))?),
            None => Version::Tag(tag.into()),
        };
        Ok(Self { registry: registry.map(str::to_ascii_lowercase), repository, version })
    }
}

fn on_docker_hub(path: &str) -> String {
    if path.contains('/') { path.into() } else { format!("library/{path}") }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(registry) = &self.registry {
            write!(f, "{registry}/")?;
        }
        write!(f, "{}{}", self.repository, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_completed_as_docker_does() {
        let pinned = format!("ghcr.io/a/b@{}", Digest::of(""));
        for (typed, full) in [
            ("ubuntu", "docker.io/library/ubuntu:latest"),
            ("a/b:1.2", "docker.io/a/b:1.2"),
            ("localhost:5000/b", "localhost:5000/b:latest"),
            ("index.docker.io/a", "docker.io/library/a:latest"),
            ("[::1]:5000/b:V_1", "[::1]:5000/b:V_1"),
            ("local/busybox", "local/busybox:latest"),
            (&pinned.replace('@', ":tag@"), &pinned),
        ] {
            assert_eq!(typed.parse::<ImageName>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn paths_may_carry_a_tag_or_a_digest() {
        let digest = Digest::of("");
        for (text, version) in [
            ("oci:a/b".into(), None),
            ("docker-archive:a/b:x:1".into(), Some(Version::Tag("x:1".into()))),
            (format!("oci:a/b@{digest}"), Some(Version::Digest(digest))),
        ] {
            let reference: ImageRef = text.parse().unwrap();
            assert_eq!(reference.to_string(), text);
            assert!(matches!(reference, ImageRef::Path(at) if at.path == *"a/b" && at.version == version));
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in
            ["", "Ubuntu", "a b", "oci:", "a@sha256:12", "../x", "a:", "a/../b", "h.io:x/a", "u@h.io/a"]
        {
            assert!(matches!(text.parse::<ImageRef>(), Err(Error::Reference(..))), "{text:?}");
        }
    }
}
