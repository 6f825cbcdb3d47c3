//! Asks a registry, or first its mirrors, for an image's manifest.

use base::{Digest, versioned};

use super::{Store, Tag};
use crate::error::Result;
use crate::oci::Platform;
use crate::registry::{Access, Registry};
use crate::source::{Source, choose_manifest};
use crate::{Error, ImageName};

/// A name, and the digest of the index or manifest that its registry gave for it.
#[derive(Clone, Copy)]
pub struct Pulled<'a> {
    pub name: &'a ImageName,
    pub root: Digest,
}

impl Store<'_> {
    /// Calls `work` with the manifest of `name` and the source of its blobs. If a mirror fails at any point,
    /// the next is tried, and last the registry.
    pub(super) fn pull<T>(
        &self,
        name: &ImageName,
        work: impl Fn(&dyn Source, Vec<u8>, Option<Pulled<'_>>) -> Result<T>,
    ) -> Result<T> {
        let pull_from = |mirror| {
            let registry = Registry::connect(name, mirror, Access::Pull, self.registries, self.progress)?;
            let (root, manifest) = match self.unchanged(&registry, name)? {
                Some(stored) => stored,
                None => {
                    let root = registry.document(&name.version)?;
                    (Digest::of(&root), choose_manifest(&registry, root, &self.platform)?)
                }
            };
            work(&registry, manifest, Some(Pulled { name, root }))
        };

        let is_its_registry =
            |registry: &str| name.registry.as_ref().is_some_and(|its| its.eq_ignore_ascii_case(registry));
        for mirror in self.registries.mirrors.iter().filter(|mirror| is_its_registry(&mirror.registry)) {
            match pull_from(Some(mirror)) {
                // An I/O error in the store would recur with any other source.
                outcome @ (Ok(_) | Err(Error::Io(..))) => return outcome,
                Err(error) => self.progress.notice(&format!("skipping the mirror {}: {error}", mirror.host)),
            }
        }
        pull_from(None)
    }

    /// The root's digest and the stored manifest, if `name` still stands for them. This asks with HEAD, which
    /// Docker Hub does not count as a pull.
    fn unchanged(&self, registry: &Registry<'_>, name: &ImageName) -> Result<Option<(Digest, Vec<u8>)>> {
        let Some(digest) = self.look_up(name)?.filter(|_| self.platform == Platform::of_guests()) else {
            return Ok(None);
        };
        let root = versioned::read::<Tag>(&self.tag_path(name))?.and_then(|tag| tag.root).unwrap_or(digest);
        if registry.current_digest(&name.version)? != Some(root) {
            return Ok(None);
        }
        Ok(self.document(digest).ok().map(|manifest| (root, manifest)))
    }
}
