//! Takes names and images out of the store. An image whose disk is open, or that the caller
//! says is pinned, is never removed.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base::{Digest, ScratchFolder, versioned};

use super::Store;
use crate::error::{At, Result};
use crate::oci::Manifest;
use crate::{Error, ImageName};

/// Lists the images that must stay although nothing has them open.
pub type Pinned<'a> = &'a dyn Fn() -> Result<Vec<Digest>>;

/// What a removal removed.
#[derive(Debug, Clone, Default)]
pub struct Reclaimed {
    /// The names that are gone.
    pub untagged: Vec<String>,
    /// The images that are gone.
    pub deleted: Vec<Digest>,
    /// The disk space that was freed.
    pub bytes: u64,
}

impl Reclaimed {
    fn remove(&mut self, path: &Path) -> Result<()> {
        self.bytes += path.symlink_metadata().at(path)?.blocks() * 512;
        fs::remove_file(path).at(path)
    }
}

impl Store<'_> {
    /// Removes each name, and its image if that was the last. A digest, or 12 or more of its first
    /// digits, stands for all of an image's names. If any cannot be removed, none is.
    pub fn remove(&self, targets: &[&str], pinned: Pinned<'_>) -> Result<Reclaimed> {
        let _exclusive = self.lock(File::lock)?;
        let in_use = self.in_use(pinned)?;
        let mut kept = self.tags()?;
        let mut removed_tags = Vec::new();
        let mut images = Vec::new();
        for target in targets {
            let (name, digest) = self.identify(target)?;
            let is_target = |(tagged, image): &mut (ImageName, Digest)| {
                *image == digest && name.as_ref().is_none_or(|name| name == tagged)
            };
            removed_tags.extend(kept.extract_if(.., is_target));
            if kept.iter().all(|(_, image)| *image != digest) {
                if in_use.contains(&digest) {
                    return Err(Error::InUse(target.to_string()));
                }
                images.push(digest);
            }
        }
        self.sweep(&removed_tags, &kept, |digest| images.contains(&digest))
    }

    /// Removes the images that have no name, or with `all` those that do as well, and whatever
    /// interrupted pulls have left.
    pub fn prune(&self, all: bool, pinned: Pinned<'_>) -> Result<Reclaimed> {
        let _exclusive = self.lock(File::lock)?;
        let in_use = self.in_use(pinned)?;
        let (removed_tags, kept): (Vec<_>, Vec<_>) =
            self.tags()?.into_iter().partition(|(_, digest)| all && !in_use.contains(digest));
        let mut reclaimed = self.sweep(&removed_tags, &kept, |digest| {
            kept.iter().all(|(_, named)| *named != digest) && !in_use.contains(&digest)
        })?;

        for (_, folder) in self.files("staging") {
            let files = fs::read_dir(folder).into_iter().flatten().flatten();
            reclaimed.bytes +=
                files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum::<u64>();
        }
        for path in versioned::half_written(&self.root.join("tags")) {
            reclaimed.remove(&path)?;
        }
        ScratchFolder::collect_abandoned(&self.root.join("staging"));
        Ok(reclaimed)
    }

    /// The image that `target` refers to, and the name too if `target` is one of its names and not a digest.
    fn identify(&self, target: &str) -> Result<(Option<ImageName>, Digest)> {
        let digits = target.strip_prefix("sha256:").unwrap_or(target).to_ascii_lowercase();
        let mut images = self.files("disks").into_iter().map(|(digest, _)| digest);
        if let Some(digest) = images.find(|digest| digits.len() >= 12 && digest.hex().starts_with(&digits)) {
            return Ok((None, digest));
        }
        let name: ImageName = target.parse()?;
        let digest = self.look_up(&name)?.ok_or_else(|| Error::not_stored(&name))?;
        Ok((self.tag_path(&name).exists().then_some(name), digest))
    }

    /// Whoever pins an image has it open until the pin is in place, so open disks are counted first.
    fn in_use(&self, pinned: Pinned<'_>) -> Result<HashSet<Digest>> {
        let is_open = |path: &Path| File::open(path).is_ok_and(|disk| disk.try_lock().is_err());
        let open = self.files("disks").into_iter().filter(|(_, path)| is_open(path));
        let mut in_use: HashSet<_> = open.map(|(digest, _)| digest).collect();
        in_use.extend(pinned()?);
        Ok(in_use)
    }

    /// Removes names, then disks, then blobs, so that nothing ever refers to what is gone.
    fn sweep(
        &self,
        removed_tags: &[(ImageName, Digest)],
        kept_tags: &[(ImageName, Digest)],
        should_delete: impl Fn(Digest) -> bool,
    ) -> Result<Reclaimed> {
        let mut reclaimed = Reclaimed::default();
        let disks = self.files("disks");
        let mut images: Vec<_> = disks
            .iter()
            .map(|(digest, _)| *digest)
            .chain(removed_tags.iter().chain(kept_tags).map(|tag| tag.1))
            .collect();
        images.sort();
        images.dedup();
        let (deleted, kept): (Vec<_>, Vec<_>) = images.into_iter().partition(|digest| should_delete(*digest));
        reclaimed.deleted = deleted;

        let mut needed: HashSet<_> = kept.iter().copied().collect();
        for image in &kept {
            needed.extend(Manifest::parse(&self.document(*image)?)?.blobs().iter().map(|blob| blob.digest));
        }

        for (name, _) in removed_tags {
            reclaimed.remove(&self.tag_path(name))?;
            reclaimed.untagged.push(name.to_string());
        }
        for (digest, path) in disks.into_iter().chain(self.files("blobs")) {
            if !needed.contains(&digest) {
                reclaimed.remove(&path)?;
            }
        }
        Ok(reclaimed)
    }
}
