//! Builds an image from a Dockerfile, by running BuildKit in a guest.
//!
//! [`inputs`] lists the context without what [`dockerignore`] names, and writes it and the [`dockerfile`] to a
//! disk. The guest boots with that and with the disk of its [`cache`]. [`registry`] serves it base images from the
//! store, [`buildkit`] runs the build, and the result is read into the store as a stranger's image would be.

mod buildkit;
mod cache;
mod dockerfile;
mod dockerignore;
mod image_names;
mod inputs;
mod registry;
mod report;
mod withheld;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base::{Amount, Digest};
use rootfs::{ImageRef, Listed, Pull};

pub use self::cache::clear_caches;
use self::cache::{Cache, LastBuild};
use self::dockerfile::Dockerfile;
use self::inputs::Inputs;
use self::registry::Registry;
use self::withheld::Withheld;
use crate::Result;
use crate::config::{StoredVolume, VolumeKind};
use crate::launch::{Context, Purpose};
use crate::spec::{BuildPlan, Plan};
use crate::state::{Definition, Event, State, WorkspaceDir};
use crate::vm::{Lifetime, StopRequest, SupervisorHandle};

/// A guest in which the builder's daemon answers.
struct BuilderVm {
    guest: Arc<SupervisorHandle>,
    folder: WorkspaceDir,
    definition: Definition,
}

impl Context {
    /// Builds the image that `plan` boots, if it asks for that.
    pub fn build_for(&self, plan: &mut Plan, timeout: Option<Duration>) -> Result<()> {
        let Some(build) = plan.build.take() else { return Ok(()) };
        if self.state.locate(&plan.name).is_ok() {
            return Err(self.policy.name_taken(&self.state, &plan.name));
        }
        // Another build may move the name at any time.
        let built = self.build(BuildPlan { timeout, ..*build })?;
        plan.image = Some(built[0].resolved_ref.parse()?);
        Ok(())
    }

    /// Returns the image under each of its names. It has none of them until it is whole.
    pub fn build(&self, mut plan: BuildPlan) -> Result<Vec<Listed>> {
        let private = self.policy.limits().into_iter().flat_map(|limits| &limits.paths.private);
        let withheld = Withheld::new(
            plan.withheld.iter().chain(private).map(PathBuf::as_path).chain([self.state.path()]),
        );
        let dockerfile = Dockerfile::read(self, &plan, &withheld)?;

        let builder = self.starter_images().provide_builder()?;
        plan.builder.image = Some(builder.listed.resolved_ref.parse()?);
        let cache = Cache::lock(self, &plan.context, builder.listed.disk_sha256)?;
        let inputs = Inputs::gather(dockerfile, &plan, &withheld, &*self.progress)?;
        if let Some(images) = self.reuse_last_build(&plan, &inputs, &cache) {
            self.progress.output("Nothing has changed since the last build.");
            return Ok(images);
        }

        let vm = self.boot_builder(&plan, &inputs, &cache)?;
        let registry = Registry::new(self, plan.pull);
        let built = registry.serve_during(&*vm.guest, || buildkit::run(self, &vm, &plan, &inputs));
        let stored = built
            .map_err(|error| registry.explain(error))
            .and_then(|root| self.store_result(&vm, root, &plan));

        if cache.bytes() > buildkit::KEPT_BYTES {
            buildkit::prune(self, &vm);
        }
        // The steps that succeeded are kept, even if a later one failed. A cache that is not written out is discarded.
        let _ = vm.guest.finish(StopRequest::at_once(State::Stopped, "its build has ended"));
        if let (Ok(images), Some(inputs)) = (&stored, inputs.fingerprint)
            && !registry.served_triggers()
        {
            cache.record(&LastBuild { inputs, bases: registry.served(), image: images[0].digest });
        }
        cache.release();
        stored
    }

    /// The builder would take every step from its cache, and so give the same image. That needs no guest.
    fn reuse_last_build(&self, plan: &BuildPlan, inputs: &Inputs, cache: &Cache) -> Option<Vec<Listed>> {
        let last =
            cache.last_build().filter(|last| Some(last.inputs) == inputs.fingerprint && !plan.no_cache)?;
        let store = self.store();
        let is_unchanged = |(name, digest): &(String, Digest)| {
            let pull = if plan.pull == Pull::Always { Pull::Always } else { Pull::Never };
            let found = name.parse::<ImageRef>().and_then(|reference| store.find(&reference, pull));
            found.is_ok_and(|image| image.listed.digest == *digest)
        };
        if !last.bases.iter().all(is_unchanged) {
            return None;
        }
        let image = store.by_digest(last.image).ok()?;
        plan.names.iter().map(|name| store.tag(&image, name).ok()).collect()
    }

    fn boot_builder(&self, plan: &BuildPlan, inputs: &Inputs, cache: &Cache) -> Result<BuilderVm> {
        let mut draft = self.draft(&plan.builder, true)?;
        let folder = draft.boot.folder.clone();
        cache.attach(&folder.disk())?;
        inputs.write_disk(&folder.bundle(0), &buildkit::settings_files(), &*self.progress)?;

        let definition = &mut draft.boot.definition;
        definition.dockerd = Some(buildkit::daemon_argv());
        definition.extras.add_host.push(format!("{}=127.0.0.1", image_names::HOST));
        definition.volumes.push(StoredVolume {
            name: "inputs".into(),
            kind: VolumeKind::Bundle,
            source: plan.context.clone(),
            mountpoint: inputs::MOUNTPOINT.into(),
            read_only: true,
            exclude: Vec::new(),
            include: Vec::new(),
            is_file: false,
            is_detached: false,
        });
        let definition = definition.clone();

        let _task = self.progress.begin("Starting the builder", Amount::Unknown);
        let Event { identity, detail, .. } = draft.boot.record.event.clone();
        let purpose = Purpose::Work { lifetime: Lifetime::Throwaway, is_durable: true, identity, detail };
        Ok(BuilderVm { guest: draft.launch_throwaway(self, purpose)?.supervisor, folder, definition })
    }

    fn store_result(&self, vm: &BuilderVm, root: Digest, plan: &BuildPlan) -> Result<Vec<Listed>> {
        Ok(self.store().add_built(root, &|blob| buildkit::open_blob(vm, blob), &plan.names)?)
    }
}
