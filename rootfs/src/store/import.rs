//! Images that come from this host, and are given names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use base::Digest;
use flate2::write::GzEncoder;
use serde_json::{Map, Value, json};

use super::{Image, Listed, Store, open_blob};
use crate::error::{At, Result};
use crate::oci::{self, CONFIG_TYPE, Config, Descriptor, LAYER_TYPE, Manifest, RootFs};
use crate::source::{Local, Source, choose_manifest};
use crate::{Error, ImageName, RunConfig};

impl Store<'_> {
    /// Adds the images in a folder or an archive: one under `tag`, or all under their own names.
    pub fn load(&self, path: &Path, tag: Option<&ImageName>) -> Result<Vec<Listed>> {
        let _shared = self.lock(File::lock_shared)?;
        let source = Local::open(path, &self.root)?;
        let wanted = match tag {
            Some(tag) => vec![(source.find(None)?, vec![tag.clone()])],
            None => source.images().iter().map(|image| (image, image.references())).collect(),
        };
        if wanted.iter().any(|(_, names)| names.is_empty()) {
            return Err(Error::Ambiguous(format!("an image in {} has no name", path.display())));
        }

        let mut loaded = Vec::new();
        for (image, mut names) in wanted {
            let manifest = choose_manifest(&source, source.root(image)?, &self.platform)?;
            let image = self.add(&source, manifest, None)?;
            image.listed.platform.require(&self.platform)?;
            names.dedup();
            for name in names {
                loaded.push(self.tag(&image, &name)?);
            }
        }
        Ok(loaded)
    }

    /// Adds an image whose one layer is the uncompressed tar file at `layer`.
    pub fn import(&self, layer: &Path, config: RunConfig, name: &ImageName) -> Result<Listed> {
        let _shared = self.lock(File::lock_shared)?;
        let (digest, size) = Digest::copy(open_blob(layer)?, std::io::sink()).at(layer)?;
        let rootfs = RootFs { kind: "layers".into(), diff_ids: vec![digest] };
        let json = json!(Config::new(&self.platform, config, rootfs)).to_string();
        let config = Descriptor::new(CONFIG_TYPE, Digest::of(&json), json.len() as u64);
        let manifest = Manifest::new(config, vec![Descriptor::new(LAYER_TYPE, digest, size)]);
        self.tag(&self.add(&Imported { layer, config: json }, manifest.to_json(), None)?, name)
    }

    /// Adds `base` with one more layer, the uncompressed tar file at `layer`. A compressed copy is
    /// made beside that file.
    pub fn extend(&self, base: &Image, layer: &Path, comment: &str, name: &ImageName) -> Result<Listed> {
        let _shared = self.lock(File::lock_shared)?;
        let packed = layer.with_extension("gz");
        let pack = || {
            let mut gzip = GzEncoder::new(File::create(&packed)?, flate2::Compression::new(3));
            let (diff_id, _) = Digest::copy(File::open(layer)?, &mut gzip)?;
            gzip.finish()?;
            Ok((diff_id, Digest::copy(File::open(&packed)?, std::io::sink())?))
        };
        let (diff_id, (digest, size)) = pack().at(&packed)?;

        // The configuration is edited as text, so that labels, ports and all else carry over.
        let mut config: Map<String, Value> =
            oci::parse("configuration", &self.document(base.manifest.config.digest)?)?;
        let diff_ids = config.get_mut("rootfs").and_then(|rootfs| rootfs.get_mut("diff_ids"));
        if let Some(ids) = diff_ids.and_then(Value::as_array_mut) {
            ids.push(json!(diff_id));
        }
        if let Some(history) = config.get_mut("history").and_then(Value::as_array_mut) {
            history.push(json!({ "created_by": comment }));
        }

        let json = Value::from(config).to_string();
        let mut manifest = base.manifest.clone().into_oci();
        manifest.config = Descriptor::new(CONFIG_TYPE, Digest::of(&json), json.len() as u64);
        manifest.layers.push(Descriptor::new(&format!("{LAYER_TYPE}+gzip"), digest, size));
        if let Some(damaged) = base.manifest.layers.iter().find(|blob| !self.is_intact(blob)) {
            return Err(Error::DamagedBlob(damaged.digest));
        }
        self.tag(&self.add(&Imported { layer: &packed, config: json }, manifest.to_json(), None)?, name)
    }
}

struct Imported<'a> {
    layer: &'a Path,
    config: String,
}

impl Source for Imported<'_> {
    fn blob(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        if descriptor.media_type == CONFIG_TYPE {
            Ok(Box::new(self.config.as_bytes()))
        } else {
            open_blob(self.layer)
        }
    }
}
