//! New workspaces that go on from a snapshot, or from another workspace as it is now.

use std::num::NonZero;
use std::path::Path;

use rootfs::{LockedFolder, RunConfig};
use serde::Serialize;

use super::draft::Draft;
use super::start::Resumption;
use crate::process::{SecretValues, Tenure, open_quiet_disk};
use crate::spec::{Plan, checked_name};
use crate::state::{Base, Folder, Manifest, Record, SavedMachine};
use crate::{Error, Event, Fork, Host, ImageInfo, Result, Start, State, Status, Workspace};

const MAX_CHILDREN: usize = 256;

/// What [`Workspace::fork`] made.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Forked {
    /// Whether they go on with their parent's memory. If not, they have booted afresh on its disks.
    pub memory: bool,
    /// Each of them, in the order that they were named.
    pub workspaces: Vec<Status>,
}

impl Workspace {
    /// Makes and starts workspaces with these names, each of which goes on from where this one is now. They
    /// owe nothing to it afterwards. If one cannot start, none is left.
    pub fn fork(&self, names: impl IntoIterator<Item = impl Into<String>>, fork: &Fork) -> Result<Forked> {
        let (remote, host) = (self.remote("fork")?, &self.host);
        // A plan can be large, so each is made only as it is needed.
        let plan =
            |name: &String| Plan::new(host, &fork.spec(&self.name, name.clone(), &self.caller), &[], "fork");
        let checked = |name: String| checked_name("--name", &name);
        let names = names
            .into_iter()
            .take(MAX_CHILDREN + 1)
            .map(Into::into)
            .map(checked)
            .collect::<Result<Vec<_>>>()?;
        if !(1..=MAX_CHILDREN).contains(&names.len()) {
            return Err(Error::invalid(
                format!("a fork makes 1 to {MAX_CHILDREN} workspaces"),
                "Give that many names.",
            ));
        }
        let parent = remote.folder.definition()?;
        plan(&names[0])?.inherit(parent, Default::default(), false)?;
        let claims = names.iter().map(|name| host.claim(name)).collect::<Result<Vec<_>>>()?;
        let (snapshot, secrets) = self.capture(&remote, false, fork.includes_secrets())?;
        let memory = Manifest::read(snapshot.path(), &remote.folder)?.has_memory;

        let work = parking_lot::Mutex::new(names.iter().zip(claims));
        let (made, next) = (parking_lot::Mutex::new(Vec::new()), || work.lock().next());
        let worker = || {
            while let Some((name, scratch)) = next() {
                let plan = &plan(name)?;
                let draft = host.draft_heir(plan, scratch, &remote.folder, snapshot.path(), false)?;
                let (child, owner) = (
                    host.workspace(&plan.name)?.caller(self.caller.clone()),
                    host.keep(draft.scratch, draft.record)?,
                );
                made.lock().push(child.clone());
                let secrets =
                    if plan.connectivity.secrets.is_empty() { secrets.clone() } else { SecretValues::new() };
                let resumption = Resumption { memory: draft.memory, secrets };
                child.launch(
                    &host.kept_folder(&plan.name),
                    owner,
                    &Start::default(),
                    Tenure::Detached,
                    resumption,
                )?;
            }
            Ok(())
        };
        let worker = || worker().inspect_err(|_: &Error| work.lock().by_ref().for_each(drop));
        let helpers = if names.len() == 1 {
            0
        } else {
            std::thread::available_parallelism().map_or(1, NonZero::get) - 1
        };
        let started = std::thread::scope(|scope| {
            let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, worker).ok();
            let helpers: Vec<_> = (0..helpers.min(names.len() - 1)).filter_map(spawn).collect();
            let own = worker();
            helpers
                .into_iter()
                .map(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .fold(own, Result::and)
        });
        started.inspect_err(|_| made.lock().iter().for_each(|child| _ = child.delete(true)))?;

        // The children exist, whether or not their parent still does.
        let _ = self.note_event(&remote, &format!("it was forked into {:.500}", names.join(", ")));
        let workspaces = names.iter().map(|name| host.workspace(name)?.status()).collect::<Result<_>>()?;
        Ok(Forked { memory, workspaces })
    }
}

impl Host {
    /// The workspace and the folder of the snapshot that a plan names.
    pub(super) fn find_snapshot(
        &self,
        (name, tag): &(String, String),
    ) -> Result<(Folder, std::path::PathBuf)> {
        let parent = self.find(name)?;
        parent.check_not_quarantined("use a snapshot of")?;
        parent.snapshot(tag).map(|path| (parent, path))
    }

    pub(super) fn draft_from_snapshot(
        &self,
        plan: &Plan,
        snapshot: &(String, String),
        is_run: bool,
    ) -> Result<Draft> {
        let (parent, path) = self.find_snapshot(snapshot)?;
        let mut draft = self.draft_heir(plan, self.claim(&plan.name)?, &parent, &path, is_run)?;
        if let Some(memory) = &draft.memory {
            self.check_restorable(memory, memory)?;
            if !is_run || plan.may_keep(&draft.definition) {
                SavedMachine::link(memory, &Folder::at(draft.scratch.path()).origin())?;
                draft.record.resumes = true;
            }
        }
        if let (true, Base::Image { digest, image_ref, resolved_ref, .. }) = (is_run, &draft.definition.base)
        {
            let listed = self.store().by_digest(*digest)?.listed;
            draft.image = Some(ImageInfo::of(rootfs::Listed {
                image_ref: image_ref.clone(),
                resolved_ref: resolved_ref.clone(),
                ..listed
            }));
        }
        Ok(draft)
    }

    /// Lays out a workspace on the disks of the snapshot at `path`, with the settings of `parent`.
    fn draft_heir(
        &self,
        plan: &Plan,
        scratch: LockedFolder,
        parent: &Folder,
        path: &Path,
        is_run: bool,
    ) -> Result<Draft> {
        let (folder, selected) = (Folder::at(scratch.path()), self.select_backend()?);
        let (manifest, inherited) = (Manifest::read(path, parent)?, parent.definition()?);
        (!plan.spec.cold).then(|| manifest.check_unchanged(path)).transpose()?;
        let rules = parent.rules(&inherited.connectivity.rules)?;
        let mut definition = self.bound(plan.inherit(inherited, rules, is_run)?)?;
        let Manifest { resources, formatted_mib, kernel_sha256, init_sha256, .. } = manifest;
        definition.resources = resources;
        let identity = plan.spec.caller.identify(&plan.name, &definition.creator, selected.backend())?;
        let detail = match &plan.snapshot {
            Some((name, tag)) if !tag.is_empty() => format!("created from the snapshot {name}:{tag}"),
            _ => format!("forked from {}", parent.name()),
        };
        let event = Event::new(&identity, State::Prepared, &plan.spec.caller.detail(&detail));
        let mut record = Record { formatted_mib, ..Record::prepared(event, resources, kernel_sha256) };

        // This keeps the image from being removed until the new workspace pins it.
        let _image = matches!(definition.base, Base::Image { .. })
            .then(|| open_quiet_disk(&self.base_path(&definition)))
            .transpose()?;
        let base = self.verified_base(parent, &definition)?;
        let (kernel, current_sha256) = self.verified_kernel(parent, &definition, &record)?;
        folder.adopt_disks(&manifest.disks, path)?;
        crate::folders::share_baselines(&definition, path, folder.path())?;
        folder.write_definition(&definition)?;
        folder.inherit_from(parent, plan.connectivity.secrets.is_empty())?;
        let memory = (manifest.has_memory && !plan.spec.cold).then(|| path.into());
        match memory {
            Some(_) => (record.init_sha256, record.holds_secrets) = (init_sha256, manifest.holds_secrets),
            None => record.kernel_sha256 = Some(current_sha256),
        }
        Ok(Draft {
            scratch,
            definition,
            record,
            selected,
            kernel,
            base,
            config: RunConfig::default(),
            image: None,
            memory,
        })
    }
}
