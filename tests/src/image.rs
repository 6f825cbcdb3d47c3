//! Makes small images, well-formed and otherwise.

use std::fs;
use std::io::Write;
use std::path::Path;

use base::Digest;
use serde_json::{Value, json};
use tar::{EntryType, Header};

const OCI: &str = "application/vnd.oci.image";

/// A static BusyBox.
pub fn busybox() -> Vec<u8> {
    fs::read(crate::packages::busybox()).unwrap()
}

/// One layer.
pub struct Layer(tar::Builder<Vec<u8>>);

impl Default for Layer {
    fn default() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }
}

impl Layer {
    /// A layer with BusyBox as each of `programs` in `/bin`, and nothing else.
    pub fn with_programs(programs: &[&str]) -> Self {
        let layer = Self::default().file("bin/busybox", 0o755, busybox());
        programs.iter().fold(layer, |layer, name| layer.symlink(&format!("bin/{name}"), "busybox"))
    }

    fn header(kind: EntryType, mode: u32, owner: u64) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_size(0);
        header.set_mtime(1_700_000_000);
        header
    }

    /// Adds a file that root owns.
    pub fn file(mut self, path: &str, mode: u32, contents: impl AsRef<[u8]>) -> Self {
        let mut header = Self::header(EntryType::Regular, mode, 0);
        header.set_size(contents.as_ref().len() as u64);
        self.0.append_data(&mut header, path, contents.as_ref()).unwrap();
        self
    }

    /// Adds a folder.
    pub fn folder(mut self, path: &str, owner: u64) -> Self {
        self.0.append_data(&mut Self::header(EntryType::Directory, 0o755, owner), path, &[][..]).unwrap();
        self
    }

    /// Adds any entry, under exactly this name, with these PAX records.
    pub fn entry(
        mut self,
        path: &str,
        kind: EntryType,
        (mode, owner): (u32, u64),
        records: &[(&str, &[u8])],
    ) -> Self {
        let mut header = Self::header(kind, mode, owner);
        header.set_device_major(1).and_then(|()| header.set_device_minor(300)).unwrap();
        header.set_path("named-by-pax").unwrap();
        header.set_cksum();
        self.0.append_pax_extensions(records.iter().copied().chain([("path", path.as_bytes())])).unwrap();
        self.0.append(&header, &[][..]).unwrap();
        self
    }

    /// Adds a symbolic link.
    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.link(EntryType::Symlink, path, target)
    }

    /// Adds a hard link.
    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.link(EntryType::Link, path, target)
    }

    fn link(mut self, kind: EntryType, path: &str, target: &str) -> Self {
        self.0.append_link(&mut Self::header(kind, 0o777, 0), path, target).unwrap();
        self
    }

    /// The tar stream.
    pub fn into_tar(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

/// An image's layers, as tar streams, and its configuration.
pub struct Image {
    layers: Vec<Vec<u8>>,
    /// The whole configuration document, for tests to alter.
    pub config: Value,
}

impl Image {
    /// An image for this host whose run configuration is `config`.
    pub fn new(layers: impl IntoIterator<Item = Layer>, config: Value) -> Self {
        Self::from_tars(layers.into_iter().map(Layer::into_tar).collect(), config)
    }

    /// The same, from bytes that need not be valid.
    pub fn from_tars(layers: Vec<Vec<u8>>, config: Value) -> Self {
        let rootfs =
            json!({ "type": "layers", "diff_ids": layers.iter().map(Digest::of).collect::<Vec<_>>() });
        Self {
            layers,
            config: json!({ "os": "linux", "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }, "config": config, "rootfs": rootfs }),
        }
    }

    /// Writes an OCI layout with gzipped layers, tagged `latest`. Returns the manifest's digest.
    pub fn write_layout(&self, folder: &Path) -> Digest {
        self.write_encoded(folder, "+gzip", gzip)
    }

    /// The same, with layers made by `encode`, whose media type ends in `suffix`.
    pub fn write_encoded(&self, folder: &Path, suffix: &str, encode: impl Fn(&[u8]) -> Vec<u8>) -> Digest {
        fs::create_dir_all(folder.join("blobs/sha256")).unwrap();
        let blob = |kind: &str, bytes: &[u8]| {
            fs::write(folder.join("blobs/sha256").join(Digest::of(bytes).hex()), bytes).unwrap();
            json!({ "mediaType": format!("{OCI}.{kind}"), "digest": Digest::of(bytes), "size": bytes.len() })
        };
        let layers: Vec<_> =
            self.layers.iter().map(|tar| blob(&format!("layer.v1.tar{suffix}"), &encode(tar))).collect();
        let config = blob("config.v1+json", self.config.to_string().as_bytes());
        let media_type = format!("{OCI}.manifest.v1+json");
        let manifest =
            json!({ "schemaVersion": 2, "mediaType": media_type, "config": config, "layers": layers })
                .to_string();
        let mut entry = blob("manifest.v1+json", manifest.as_bytes());
        entry["annotations"] = json!({ "org.opencontainers.image.ref.name": "latest" });
        fs::write(folder.join("index.json"), json!({ "schemaVersion": 2, "manifests": [entry] }).to_string())
            .unwrap();
        fs::write(folder.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        Digest::of(manifest)
    }

    /// What `docker save` would write for this image under the name `tag`.
    pub fn docker_archive(&self, tag: &str) -> Vec<u8> {
        let names: Vec<_> = (0..self.layers.len()).map(|index| format!("{index}/layer.tar")).collect();
        let manifest = json!([{ "Config": "config.json", "RepoTags": [tag], "Layers": names }]);
        let archive = names
            .iter()
            .zip(&self.layers)
            .fold(Layer::default(), |archive, (name, tar)| archive.file(name, 0o644, tar));
        archive
            .file("config.json", 0o644, self.config.to_string())
            .file("manifest.json", 0o644, manifest.to_string())
            .into_tar()
    }
}

/// Compresses `bytes`, quickly.
pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
