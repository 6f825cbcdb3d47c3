//! The parts of the OCI image specification's documents that we act on. Docker's have the same shape.

use std::collections::BTreeMap;
use std::fmt;

use base::Digest;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};

use crate::Error;
use crate::error::Result;
use crate::limits::MAX_LAYERS;

pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
pub const DOCKER_MANIFEST_TYPE: &str = "application/vnd.docker.distribution.manifest.v2+json";
pub const DOCKER_INDEX_TYPE: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
pub const REF_NAME: &str = "org.opencontainers.image.ref.name";
pub const CONTAINERD_NAME: &str = "io.containerd.image.name";
pub const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";
pub const LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";

/// containerd and BuildKit put these on the entries of signatures, attestations and other referrers.
const REFERRER_ANNOTATIONS: [&str; 2] = ["io.containerd.manifest.subject", "vnd.docker.reference.type"];

/// The `artifactType`s that mean an image. A missing one does too.
const IMAGE_TYPES: [&str; 2] = [CONFIG_TYPE, "application/vnd.docker.container.image.v1+json"];

/// Go writes an empty list or map as `null`.
fn or_default<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

pub fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| Error::Corrupt(format!("its {what} is not valid: {error}")))
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, skip_serializing)]
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_default", skip_serializing)]
    pub annotations: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "or_default", skip_serializing)]
    artifact_type: String,
}

impl Descriptor {
    pub fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        Self {
            media_type: media_type.into(),
            digest,
            size,
            platform: None,
            annotations: BTreeMap::new(),
            artifact_type: String::new(),
        }
    }

    /// Whether this entry of an index is an image, and not a statement about one.
    pub fn is_image(&self) -> bool {
        !REFERRER_ANNOTATIONS.iter().any(|mark| self.annotations.contains_key(*mark))
            && (self.artifact_type.is_empty() || IMAGE_TYPES.contains(&self.artifact_type.as_str()))
            && self.platform.as_ref().is_none_or(|platform| platform.os != "unknown")
    }

    pub fn check(&self, (digest, size): (Digest, u64)) -> Result<()> {
        if size != self.size {
            let found = if size > self.size { "more".into() } else { size.to_string() };
            Err(Error::Corrupt(format!(
                "the blob {} should have {} bytes, and has {found}",
                self.digest, self.size
            )))
        } else if digest != self.digest {
            Err(Error::Corrupt(format!("the blob {} has the digest {digest}", self.digest)))
        } else {
            Ok(())
        }
    }
}

/// What an image's programs run on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    variant: String,
}

impl Platform {
    /// What guests on this host run. That is Linux on a Mac too.
    pub fn of_guests() -> Self {
        Self::linux(std::env::consts::ARCH)
    }

    /// Linux on `architecture`, by Go's name for it or the kernel's.
    pub fn linux(architecture: &str) -> Self {
        let given = Self { os: "linux".into(), architecture: architecture.into(), variant: String::new() };
        Self { variant: String::new(), ..given.normalised() }
    }

    /// This platform with its names normalised as containerd does. An architecture's base variant is empty.
    fn normalised(&self) -> Self {
        let [os, architecture, variant] =
            [&self.os, &self.architecture, &self.variant].map(|name| name.to_ascii_lowercase());
        let (architecture, variant) = match (architecture.as_str(), variant.trim_start_matches('v')) {
            ("amd64" | "x86_64" | "x86-64", "1") => ("amd64", ""),
            ("x86_64" | "x86-64", level) => ("amd64", level),
            ("arm64" | "aarch64", "8" | "8.0") => ("arm64", ""),
            ("aarch64", level) => ("arm64", level),
            ("i386", _) => ("386", ""),
            ("armhf", _) | ("arm", "") => ("arm", "7"),
            ("armel", _) => ("arm", "6"),
            other => other,
        };
        let variant = if variant.is_empty() { String::new() } else { format!("v{variant}") };
        Self { os, architecture: architecture.into(), variant }
    }

    pub(crate) fn require(&self, host: &Self) -> Result<()> {
        if !self.runs_on(host) {
            return Err(Error::Platform { found: self.to_string(), wanted: host.to_string() });
        }
        Ok(())
    }

    fn runs_on(&self, host: &Self) -> bool {
        let (own, host) = (self.normalised(), host.normalised());
        own.os == host.os && own.architecture == host.architecture
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.variant.is_empty() { "" } else { "/" };
        write!(f, "{}/{}{slash}{}", self.os, self.architecture, self.variant)
    }
}

/// Enough of a manifest or an index to tell which it is, since the media type is optional. Read as
/// a generic value, a hostile document would take 60 times its size.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outline {
    schema_version: Option<u64>,
    pub manifests: Option<IgnoredAny>,
}

#[derive(Debug, Deserialize)]
pub struct Index {
    #[serde(default, deserialize_with = "or_default")]
    pub manifests: Vec<Descriptor>,
}

impl Index {
    /// The image for `host`. Of several variants, it takes the lowest.
    pub fn entry_for(&self, host: &Platform) -> Result<&Descriptor> {
        let images = self.manifests.iter().filter(|entry| entry.is_image());
        let fits = images.clone().filter(|entry| entry.platform.as_ref().is_none_or(|p| p.runs_on(host)));
        let lowest = fits.min_by_key(|entry| {
            (entry.platform.is_none(), entry.platform.as_ref().map(|p| p.normalised().variant))
        });
        lowest.ok_or_else(|| {
            let platforms = images.flat_map(|entry| &entry.platform);
            let found: Vec<_> = platforms.take(20).map(Platform::to_string).collect();
            let found = if found.is_empty() { "no platform".into() } else { found.join(", ") };
            Error::Platform { found, wanted: host.to_string() }
        })
    }
}

#[derive(Debug, Clone, Deserialize)]
pub struct Manifest {
    #[serde(default, rename = "mediaType")]
    media_type: Option<String>,
    pub config: Descriptor,
    #[serde(default, deserialize_with = "or_default")]
    pub layers: Vec<Descriptor>,
}

impl Manifest {
    pub fn new(config: Descriptor, layers: Vec<Descriptor>) -> Self {
        Self { media_type: None, config, layers }
    }

    pub fn media_type(&self) -> &'static str {
        if self.media_type.as_deref() == Some(DOCKER_MANIFEST_TYPE) {
            DOCKER_MANIFEST_TYPE
        } else {
            MANIFEST_TYPE
        }
    }

    /// The configuration, and each layer once.
    pub fn blobs(&self) -> Vec<&Descriptor> {
        let mut seen = std::collections::HashSet::new();
        [&self.config].into_iter().chain(&self.layers).filter(|blob| seen.insert(blob.digest)).collect()
    }

    /// Converts Docker's media types to OCI's. The blobs do not change.
    pub fn into_oci(mut self) -> Self {
        self.config.media_type = CONFIG_TYPE.into();
        for layer in &mut self.layers {
            let compression = ["gzip", "zstd"].into_iter().find(|name| layer.media_type.ends_with(name));
            layer.media_type = compression.map_or(LAYER_TYPE.into(), |name| format!("{LAYER_TYPE}+{name}"));
        }
        Self::new(self.config, self.layers)
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        if parse::<Outline>("manifest", json)?.schema_version == Some(1) {
            return Err(Error::Unsupported("it has Docker's retired schema 1 manifest".into()));
        }
        let manifest: Self = parse("manifest", json)?;
        if manifest.layers.len() > MAX_LAYERS {
            return Err(Error::TooLarge(format!("it has more than {MAX_LAYERS} layers")));
        }

        let is_tar = |kind: &str| {
            [".tar", ".tar+gzip", ".tar+zstd", ".tar.gzip", ".tar.zstd"].iter().any(|s| kind.ends_with(s))
        };
        if manifest.layers.iter().any(|layer| {
            manifest.layers.iter().any(|twin| twin.digest == layer.digest && twin.size != layer.size)
        }) {
            return Err(Error::Corrupt("its manifest gives one layer two sizes".into()));
        }
        match manifest.layers.iter().find(|layer| !is_tar(&layer.media_type)) {
            Some(layer) => {
                Err(Error::Unsupported(format!("{:?} is not a filesystem layer", layer.media_type)))
            }
            None => Ok(manifest),
        }
    }

    pub fn to_json(&self) -> Vec<u8> {
        let Self { config, layers, .. } = self;
        let document = serde_json::json!({ "schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": layers });
        document.to_string().into_bytes()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Config {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    #[serde(default, skip_serializing)]
    variant: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub config: RunConfig,
    #[serde(default)]
    pub rootfs: RootFs,
}

impl Config {
    pub fn new(platform: &Platform, config: RunConfig, rootfs: RootFs) -> Self {
        Self {
            os: platform.os.clone(),
            architecture: platform.architecture.clone(),
            variant: None,
            config,
            rootfs,
        }
    }

    pub fn platform(&self) -> Platform {
        let variant = self.variant.clone().unwrap_or_default();
        let given = Platform { os: self.os.clone(), architecture: self.architecture.clone(), variant };
        Platform { variant: given.variant.clone(), ..given.normalised() }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RootFs {
    #[serde(default, rename = "type")]
    pub kind: String,
    #[serde(default, deserialize_with = "or_default")]
    pub diff_ids: Vec<Digest>,
}

/// How an image's author means it to be run.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct RunConfig {
    /// `USER[:GROUP]`, or empty for root.
    #[serde(deserialize_with = "or_default")]
    pub user: String,
    /// `NAME=VALUE` entries.
    #[serde(deserialize_with = "or_default")]
    pub env: Vec<String>,
    /// The arguments that go before every command.
    #[serde(deserialize_with = "or_default")]
    pub entrypoint: Vec<String>,
    /// The command when none is given.
    #[serde(deserialize_with = "or_default")]
    pub cmd: Vec<String>,
    /// The working directory, or empty for the root.
    #[serde(deserialize_with = "or_default")]
    pub working_dir: String,
    /// The signal that asks its programs to end, by name or number, or empty for SIGTERM.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub stop_signal: String,
}
