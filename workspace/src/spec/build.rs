//! A build that has been checked. Making one creates nothing and fetches nothing.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base::Digest;
use rootfs::{ImageName, Pull};

use super::Spec;
use super::plan::{Plan, PlanContext, PlanKind, both, check_not_secret};
use crate::assets::StarterImage;
use crate::config::{
    Build, Connectivity, Egress, Networking, Profile, PullPolicy, Secrets, Security, check_count,
    host_memory_mib,
};
use crate::error::Cannot;
use crate::policy::{Access, Policy, denied};
use crate::{Error, ErrorKind, Result};

/// Where an image goes that was given no name. An operator's callers may name no other.
const BUILDS: &str = "local/builds/";

/// The first of these that is in the context is its Dockerfile.
const DOCKERFILES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];

const MAX_ARGS: usize = 1000;
const MAX_TAGS: usize = 100;
const MAX_DEFAULT_CPUS: usize = 8;

pub struct BuildPlan {
    /// With no symlink in it.
    pub context: PathBuf,
    pub dockerfile: PathBuf,
    /// Each as `NAME=VALUE`.
    pub args: Vec<String>,
    pub target: Option<String>,
    /// There is at least one.
    pub names: Vec<ImageName>,
    pub no_cache: bool,
    pub pull: Pull,
    /// How long its steps may take together.
    pub timeout: Option<Duration>,
    /// The files that hold secrets, which are left out of the context.
    pub withheld: Vec<PathBuf>,
    /// The guest that the builder runs in.
    pub builder: Plan,
}

impl Build {
    /// As [`Spec::host_paths`]. Every field is named here, so a new one does not compile until it is classified.
    pub(crate) fn host_paths(&mut self) -> Vec<(&mut PathBuf, Access)> {
        #[rustfmt::skip]
        let Self {
            context, file, ca_cert,
            // `BuildPlan::new` checks these.
            tag: _, build_arg: _,
            // These go into the builder's spec, which is held to the limits as any other is.
            secret: _, network: _, egress: _, dns: _, memory: _, cpus: _,
            // These take nothing from the host.
            target: _, no_cache: _, pull: _,
        } = self;
        let read = file.iter_mut().chain(ca_cert).map(|path| (path, Access::Read));
        read.chain([(context, Access::Copy)]).collect()
    }
}

impl BuildPlan {
    pub fn new(context: PlanContext<'_>, build: &Build) -> Result<Self> {
        let policy = context.policy;
        for (path, access) in build.clone().host_paths() {
            policy.check_path(path, access)?;
        }
        if let Some(profile) = policy.limits().and_then(|limits| limits.security)
            && profile != Security::Permissive
        {
            let what = "builds, whose steps have every capability in their guest";
            return Err(denied(what, format_args!("a server without --security {profile}")));
        }

        let folder = context_folder(&build.context)?;
        let dockerfile = match &build.file {
            Some(path) => std::path::absolute(path).cannot("find the Dockerfile")?,
            None => default_dockerfile(&folder)?,
        };
        let args = checked_args(&build.build_arg, policy)?;
        let settings = format!("{:?}", (&folder, &dockerfile, &args, &build.target));
        let builder = builder(context, build)?;
        Ok(Self {
            names: checked_names(&build.tag, Digest::of(settings), policy)?,
            context: folder,
            dockerfile,
            args,
            target: build.target.clone(),
            no_cache: build.no_cache,
            pull: if build.pull { Pull::Always } else { Pull::Missing },
            timeout: None,
            withheld: builder.connectivity.source_files().map(Into::into).collect(),
            builder,
        })
    }

    /// Keeps the secrets of the workspace that will boot the image out of that image.
    pub(super) fn withhold_secrets(&mut self, workspace: &Connectivity) -> Result<()> {
        self.withheld.extend(workspace.source_files().map(Into::into));
        let args = self.args.iter().filter_map(|arg| arg.split_once('='));
        let variables: Vec<_> = args.map(|(name, value)| (name.into(), value.into())).collect();
        check_not_secret(&variables, workspace)
            .map_err(|error| Error::invalid(error, "Take it out of the build's `args`."))
    }

    /// The build that a spec asks for, if any. Its steps reach no more than the workspace could.
    pub(super) fn for_workspace(context: PlanContext<'_>, spec: &Spec) -> Result<Option<Self>> {
        let Some(mut build) = spec.build.clone().map(|option| option.0) else { return Ok(None) };
        if spec.image.is_some() || spec.rootfs.is_some() {
            return Err(both("--build", if spec.image.is_some() { "--image" } else { "--rootfs" }));
        }
        if build.network.is_none() && build.egress == Egress::default() {
            build.network = spec.networking.mode();
            build.egress = spec.networking.egress.clone();
            build.dns.clone_from(&spec.networking.dns);
        }
        let larger_memory = spec.memory.filter(|size| size.0 > Profile::Large.resources().memory_mib);
        build.memory = build.memory.or(larger_memory);
        build.ca_cert.extend_from_slice(&spec.networking.ca_cert);

        let mut plan = Self::new(context, &build)?;
        if let Some(pull @ (PullPolicy::Always | PullPolicy::Never)) = spec.pull {
            plan.pull = pull.for_store();
        }
        Ok(Some(plan))
    }
}

fn context_folder(path: &Path) -> Result<PathBuf> {
    let folder = path.canonicalize().cannot(format_args!("open the context {}", path.display()))?;
    if !folder.is_dir() {
        let message = format!("the context {} is not a folder", path.display());
        return Err(Error::invalid(message, "Give the folder, and name the Dockerfile with --file."));
    }
    Ok(folder)
}

fn default_dockerfile(folder: &Path) -> Result<PathBuf> {
    let found = DOCKERFILES.iter().map(|name| folder.join(name)).find(|path| path.symlink_metadata().is_ok());
    found.ok_or_else(|| {
        let message = format!("there is no Dockerfile in {}", folder.display());
        Error::new(ErrorKind::NotFound, message, "Write one, or name it with --file.")
    })
}

/// As in Docker, a name alone takes its value from the environment, and is left out if that has none.
fn checked_args(given: &[String], policy: &Policy) -> Result<Vec<String>> {
    check_count("build arguments", given.len(), MAX_ARGS)?;
    let mut args = Vec::new();
    for text in given {
        if text.starts_with('=') || text.is_empty() || text.contains('\0') {
            return Err(Error::invalid("a build argument has no name, or holds a NUL", "Give NAME=VALUE."));
        }
        if text.contains('=') {
            args.push(text.clone());
        } else {
            policy.check_trusted("a build argument that takes its value from the host")?;
            args.extend(std::env::var(text).ok().map(|value| format!("{text}={value}")));
        }
    }
    Ok(args)
}

fn checked_names(tags: &[String], settings: Digest, policy: &Policy) -> Result<Vec<ImageName>> {
    check_count("tags", tags.len(), MAX_TAGS)?;
    if tags.is_empty() {
        return Ok(vec![format!("{BUILDS}{}", settings.short()).parse()?]);
    }

    let check = |tag: &String| {
        let name: ImageName = tag.parse()?;
        if name.digest().is_some() {
            let message = format!("--tag {tag} has a digest, and a new image has none yet");
            return Err(Error::invalid(message, "Give a name and a tag."));
        }
        // Any other name could replace an image that the operator, or the builder itself, boots.
        if policy.limits().is_some() && !tag.starts_with(BUILDS) {
            let message = format!("this server allows only names under {BUILDS}");
            return Err(Error::new(ErrorKind::PolicyDenied, message, format!("Give {BUILDS}NAME.")));
        }
        Ok(name)
    };
    tags.iter().map(check).collect()
}

fn builder(context: PlanContext<'_>, build: &Build) -> Result<Plan> {
    let secret = build.secrets()?;
    let names = secret.iter().map(|text| text.split('=').next().unwrap_or_default().to_owned());
    let networking = Networking {
        network: build.network,
        egress: build.egress.clone(),
        dns: build.dns.clone(),
        ca_cert: build.ca_cert.clone(),
        secrets: Secrets { secret_deliver: names.collect(), secret, ..Secrets::default() },
        ..Networking::default()
    };

    let large = Profile::Large.resources();
    let half_the_host = u32::try_from(host_memory_mib() / 2).unwrap_or(u32::MAX);
    let host_cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let spec = Spec { networking, ..Spec::new(StarterImage::Docker.name()) }
        .workdir("/")
        .hostname("builder")
        .disk_mib(large.disk_mib)
        .memory_mib(build.memory.map_or(large.memory_mib.min(half_the_host), |size| size.0))
        .cpus(build.cpus.map_or(host_cpus.min(MAX_DEFAULT_CPUS) as u32, |count| count.0));

    let mut plan = Plan::new(context, &spec, &[], PlanKind::Builder)?;
    // An operator's `permissive` profile adds the current folder.
    plan.volumes.clear();
    Ok(plan)
}
