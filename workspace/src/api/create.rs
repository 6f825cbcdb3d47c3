//! Creating a workspace atomically, and dry runs of that.

use std::path::Path;

use rootfs::{ImageRef, Pull};
use schemars::JsonSchema;
use serde::Serialize;

use super::artifacts::Artifacts;
use super::host::Host;
use super::network::{Mediation, Network, SecretInfo};
use super::workspace::Workspace;
use crate::config::{PullPolicy, Resources, Text};
use crate::spec::{Plan, PlanKind, Spec, name_in_file};
use crate::state::Manifest;
use crate::vm::SelectedBackend;
use crate::{Error, Result};

/// What [`Host::create`] would make.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct DryRun {
    /// The workspace's name.
    pub name: String,
    /// The image, or the path of the root filesystem.
    pub image: String,
    /// The memory, CPUs and disk.
    pub resources: Resources,
    /// When the registry would be asked for the image.
    pub pull: PullPolicy,
    /// Whether the setup guest would boot its kernel instead of being restored.
    pub cold: bool,
    /// What would be copied in, each as `SRC:DST`.
    pub copy: Vec<String>,
    /// The shell lines that would run once, at creation.
    pub setup: Vec<String>,
    /// The workspace's volumes and outputs.
    pub artifacts: Artifacts,
    /// The network settings.
    pub network: Network,
    /// The vsock channel to a mediator service on the host, if there is one.
    pub mediation: Option<Mediation>,
    /// The secrets that the workspace may use.
    pub secrets: Vec<SecretInfo>,
}

impl Host {
    /// Makes a workspace, without starting it. On first use this fetches the image and provides the
    /// kernel. If the spec has files or setup lines, a guest boots to apply them.
    pub fn create(&self, spec: &Spec) -> Result<Workspace> {
        let mut plan = Plan::new(self.context.plan_context(), spec, &[], PlanKind::Workspace)?;
        self.context.build_for(&mut plan, None)?;
        self.context.create(&plan)?;
        self.workspace(&plan.name)
    }

    /// Makes the checks that [`create`](Self::create) makes first. It creates nothing, and asks no registry.
    pub fn dry_run(&self, spec: &Spec) -> Result<DryRun> {
        let mut plan = Plan::new(self.context.plan_context(), spec, &[], PlanKind::Workspace)?;
        SelectedBackend::select(self.context.backend)?.check_volumes(plan.volumes.len())?;
        if self.context.state.locate(&plan.name).is_ok() {
            return Err(self.context.policy.name_taken(&self.context.state, &plan.name));
        }

        let mut inherited_image = None;
        if let Some(snapshot) = &plan.snapshot {
            let (parent, path) = self.context.find_snapshot(snapshot)?;
            let resources = Manifest::read(&path, &parent)?.resources;
            let inherited = parent.definition()?;
            let rules = parent.rules(&inherited.connectivity.rules)?;
            let child = self.context.policy.restrict_definition(plan.inherit(inherited, rules, false)?)?;
            plan.volumes = child.volumes;
            plan.artifacts = child.artifacts;
            plan.connectivity = child.connectivity;
            plan.resources = resources;
            inherited_image = Some(child.base.describe());
        }

        if let Some(image) = plan.image.as_ref().filter(|_| plan.build.is_none()) {
            self.context.starter_images().unpack_embedded(image)?;
            let is_in_registry = matches!(image, ImageRef::Named(name) if !name.is_local());
            if !is_in_registry {
                self.context.store().resolve(image, Pull::Never)?;
            }
        }

        let image = plan.image.as_ref().map(ToString::to_string);
        let rootfs = plan.spec.rootfs.as_ref().map(|path| path.display().to_string());
        Ok(DryRun {
            image: image.or(rootfs).or(inherited_image).unwrap_or_default(),
            resources: plan.resources,
            pull: plan.spec.pull.unwrap_or_default(),
            cold: plan.spec.cold,
            copy: plan
                .spec
                .copy
                .iter()
                .map(|file| format!("{}:{}", file.source.display(), file.target))
                .collect(),
            setup: plan.spec.setup.iter().map(Text::lossy).collect(),
            artifacts: Artifacts::of(&plan.volumes, &plan.artifacts),
            network: plan.connectivity.describe(&plan.connectivity.rules),
            mediation: plan.connectivity.describe_mediation(),
            secrets: plan.connectivity.describe_secrets(),
            name: plan.name,
        })
    }

    /// The workspace that a `microagent.yaml` names. It is created if there is none.
    pub fn workspace_from_file(&self, path: impl AsRef<Path>) -> Result<Workspace> {
        let path = path.as_ref();
        let Some(name) = name_in_file(path, self.context.plan_context())? else {
            let remedy = "Add a line such as `name: app` to it, or give the workspace's name.";
            return Err(Error::invalid(format!("{} has no name", path.display()), remedy));
        };
        match self.context.state.locate(&name) {
            Ok(_) => self.workspace(&name),
            Err(_) => self.create(&Spec::default().file(path)),
        }
    }
}
