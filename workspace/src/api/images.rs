//! Managing the image store.

use std::path::{Path, PathBuf};

use clap::Args;
use rootfs::{Image, ImageRef, Platform, Pull};
use schemars::JsonSchema;
use serde::Serialize;

use super::host::Host;
use crate::assets::{ImageInfo, cache_dir};
use crate::config::{PullPolicy, checked_disk_mib};
use crate::policy::Access;
use crate::vm::discard_saved_guests_of;
use crate::{Error, ErrorKind, Result};

/// The result of removing or pruning images.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Removal {
    /// The names that were removed.
    pub untagged: Vec<String>,
    /// The digests of the images that were deleted.
    pub deleted: Vec<String>,
    /// The disk space that was freed.
    pub reclaimed_bytes: u64,
}

/// An ext4 file to make from an image.
#[derive(Debug, Clone, Default, Args)]
#[command(about = None, long_about = None)]
pub struct RootfsBuild {
    /// The image, pinned by its digest
    #[arg(long)]
    image: String,

    /// The file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,

    /// Accept a tag, which may give another image tomorrow
    #[arg(long)]
    allow_mutable: bool,

    /// The architecture, such as amd64 or arm64 [default: this host's]
    #[arg(long)]
    arch: Option<String>,

    /// The size of the filesystem [default: just large enough]
    #[arg(long, value_name = "SIZE", value_parser = crate::config::parse_mib )]
    size_mib: Option<u32>,

    /// When to ask the registry: missing, always or never
    #[arg(long, value_name = "WHEN", default_value = "missing")]
    pull: PullPolicy,
}

impl RootfsBuild {
    /// Writes the tree of `image`, which must be pinned by its digest, to `out`.
    pub fn new(image: impl Into<String>, out: impl Into<PathBuf>) -> Self {
        Self { image: image.into(), out: out.into(), ..Self::default() }
    }

    /// Accepts a tag, which may give another image tomorrow.
    pub fn allow_mutable(self, allow_mutable: bool) -> Self {
        Self { allow_mutable, ..self }
    }

    /// Takes the image for this architecture, such as `arm64`, and not the host's.
    pub fn arch(self, arch: impl Into<String>) -> Self {
        Self { arch: Some(arch.into()), ..self }
    }

    /// Makes the filesystem this large, and not just large enough.
    pub fn size_mib(self, size_mib: u32) -> Self {
        Self { size_mib: Some(size_mib), ..self }
    }

    /// Sets when to ask the registry.
    pub fn pull(self, pull: PullPolicy) -> Self {
        Self { pull, ..self }
    }
}

impl Host {
    /// Whether the store has an image of this name. It asks no registry.
    pub fn has_image(&self, image: &str) -> bool {
        let is_stored = |image: rootfs::ImageRef| match &image {
            rootfs::ImageRef::Named(name) => {
                self.context.starter_images().unpack_embedded(&image).is_ok()
                    && self.context.store().has(name).unwrap_or(false)
            }
            _ => false,
        };
        image.parse().is_ok_and(is_stored)
    }

    /// Fetches an image, or brings its tag up to date.
    pub fn pull_image(&self, image: &str) -> Result<ImageInfo> {
        let image: ImageRef = image.parse()?;
        if let Some(path) = image.path() {
            self.context.policy.check_path(path, Access::Read)?;
        }
        self.context.starter_images().unpack_embedded(&image)?;
        Ok(ImageInfo::of(self.context.store().get(&image, Pull::Always)?.listed))
    }

    /// Every name in the store, and then the images that have none.
    pub fn images(&self) -> Result<Vec<ImageInfo>> {
        Ok(self.context.store().list()?.into_iter().map(ImageInfo::of).collect())
    }

    /// Gives an image another name. If the name was another image's, it moves.
    pub fn tag_image(&self, image: &str, name: &str) -> Result<ImageInfo> {
        self.context.policy.check_trusted("tagging images")?;
        let name = name.parse()?;
        Ok(ImageInfo::of(self.context.store().tag(&self.stored_image(image)?, &name)?))
    }

    /// Adds the images in an OCI layout, an OCI archive or the output of `docker save`. With `tag`
    /// there must be one image; without, each keeps its own names.
    pub fn load_images(&self, path: &Path, tag: Option<&str>) -> Result<Vec<ImageInfo>> {
        self.context.policy.check_trusted("loading images")?;
        let tag = tag.map(str::parse).transpose()?;
        Ok(self.context.store().load(path, tag.as_ref())?.into_iter().map(ImageInfo::of).collect())
    }

    /// Writes images to one archive, which OCI tools and `docker load` both read.
    pub fn save_images(&self, images: &[&str], path: &Path) -> Result<Vec<ImageInfo>> {
        self.context.policy.check_trusted("saving images")?;
        let images = images.iter().map(|image| self.stored_image(image)).collect::<Result<Vec<_>>>()?;
        self.context.store().save(&images, path)?;
        Ok(images.into_iter().map(|image| ImageInfo::of(image.listed)).collect())
    }

    /// Uploads an image to the registry that `name` is in. Its digest does not change.
    pub fn push_image(&self, image: &str, name: &str) -> Result<ImageInfo> {
        self.context.policy.check_trusted("pushing images")?;
        let image = self.stored_image(image)?;
        let name: rootfs::ImageName = name.parse()?;
        self.context.store().push(&image, &name)?;
        let resolved_ref = name.pinned(image.listed.digest).to_string();
        Ok(ImageInfo { image_ref: name.to_string(), resolved_ref, ..ImageInfo::of(image.listed) })
    }

    /// Removes names, and each image whose last name that was. A digest, or its first 12 digits,
    /// stands for all of an image's names. An image in use is a conflict, and then nothing is removed.
    pub fn remove_images(&self, images: &[&str]) -> Result<Removal> {
        // An untrusted caller may remove only what can be pulled again.
        let is_local_or_digest = |text: &&str| {
            let digits = text.trim_start_matches("sha256:");
            let is_digest = digits.len() >= 12 && digits.chars().all(|c| c.is_ascii_hexdigit());
            is_digest
                || text
                    .parse::<rootfs::ImageName>()
                    .is_ok_and(|name| name.is_local() || name.digest().is_some())
        };
        if images.iter().any(is_local_or_digest) {
            self.context.policy.check_trusted("removing a local image, or one by its digest")?;
        }
        Ok(self.finish_removal(self.context.store().remove(images, &|| self.pinned_images())?))
    }

    /// Removes the images that have no name, or with `all` every image, except those in use.
    pub fn prune_images(&self, all: bool) -> Result<Removal> {
        self.context.policy.check_trusted("pruning images")?;
        Ok(self.finish_removal(self.context.store().prune(all, &|| self.pinned_images())?))
    }

    /// Removes whatever nothing refers to: the files of killed runs, pulls and builds, the build cache, and the
    /// images that have no name and are not in use.
    pub fn collect_garbage(&self) -> Result<Removal> {
        self.context.policy.check_trusted("collecting garbage")?;
        let scratch_parents = [self.context.state.runs_dir(), self.state_dir().join("slots")];
        let builds = cache_dir().map(|cache| cache.join("builds"));
        for parent in scratch_parents.into_iter().chain(builds) {
            base::ScratchFolder::collect_abandoned(&parent);
        }
        self.context.kernels().collect_half_installed();
        self.context.state.reclaim_workspace_space(&*self.context.progress);
        let cache_bytes = crate::build::clear_caches(&self.context.state);
        let removal = self.prune_images(false)?;
        Ok(Removal { reclaimed_bytes: removal.reclaimed_bytes + cache_bytes, ..removal })
    }

    /// Writes an image's tree as a plain ext4 file. The same image always gives the same bytes.
    pub fn build_rootfs(&self, build: &RootfsBuild) -> Result<ImageInfo> {
        self.context.policy.check_trusted("building filesystems")?;
        let reference: ImageRef = build.image.parse()?;
        if let Some(size_mib) = build.size_mib {
            checked_disk_mib(size_mib)?;
        }
        let platform = build.arch.as_deref().map_or_else(Platform::of_guests, Platform::linux);
        let store = self.context.store().for_platform(platform);

        if !(reference.is_pinned() || build.allow_mutable) {
            let advice = match store.resolve(&reference, build.pull.for_store()) {
                Ok(pinned) => format!("Pin its current digest with --image {pinned}"),
                Err(error) => format!("Its digest could not be found ({error}). Give one"),
            };
            let message = format!("{reference} is not pinned, so it may give another image tomorrow");
            return Err(Error::new(
                ErrorKind::PolicyDenied,
                message,
                format!("{advice}, or pass --allow-mutable."),
            ));
        }

        let image = store.get(&reference, build.pull.for_store())?;
        let (sha256, size_bytes) = store.write_filesystem(&image, &build.out, build.size_mib)?;
        Ok(ImageInfo {
            output_path: build.out.clone(),
            size_bytes,
            rootfs_sha256: sha256.hex(),
            ..ImageInfo::of(image.listed)
        })
    }

    /// Removes the saved guests of the images that were deleted, since those hold parts of their files.
    fn finish_removal(&self, reclaimed: rootfs::Reclaimed) -> Removal {
        for image in &reclaimed.deleted {
            discard_saved_guests_of(&self.context.state.warm_dir(), *image);
        }
        let deleted = reclaimed.deleted.iter().map(ToString::to_string).collect();
        Removal { untagged: reclaimed.untagged, deleted, reclaimed_bytes: reclaimed.bytes }
    }

    /// The images that workspaces were created from. If one cannot be read, nothing is removed.
    fn pinned_images(&self) -> Result<Vec<base::Digest>, rootfs::Error> {
        let mut pinned = Vec::new();
        let folders = self
            .context
            .state
            .folders()
            .map_err(|error| rootfs::Error::Io(self.state_dir().into(), error))?;
        for folder in folders.iter().filter(|folder| !folder.is_temporary()) {
            pinned.extend(folder.definition_if_any()?.and_then(|definition| definition.base.image_digest()));
        }
        Ok(pinned)
    }

    /// Finds an image in the store, without asking a registry.
    fn stored_image(&self, image: &str) -> Result<Image> {
        Ok(self.context.store().find(&image.parse()?, Pull::Never)?)
    }
}
