//! Builds templates, one at a time: an image first, and then a snapshot if there is a command to start.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use microagent::frontend::Object;
use microagent::{Bounds, Cancel, Error, Host, NewSnapshot, Progress};
use parking_lot::Mutex;
use serde::Deserialize;

use super::dockerfile::{self, Dockerfile, LINE_BREAK, Step};
use super::operators::{BASE, E2B_BASE_IMAGE};
use super::uploads::Uploads;
use super::{Build, SNAPSHOT_TAG, Source, Status, split_tag};
use crate::e2b::error::{ApiError, Result, refuse_unknown};
use crate::e2b::sandboxes::{LABEL, boot};
use crate::e2b::{Server, new_id};

/// The start of the name of each image that is built here.
const IMAGES: &str = "local/builds/e2b-";

const MAX_STEPS: usize = 1000;
const MAX_PENDING: usize = 32;

/// The longest that Linux lets one argument be.
const MAX_COMMAND_LEN: usize = 128 << 10;

const BUILD_TIMEOUT: Duration = Duration::from_secs(2 * 3600);

/// How long a cancelled build gets to clean up when the server ends.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Builder {
    operator: Host,
    bounds: Option<Bounds>,
    /// Holds the uploads and the builds' contexts. A context cannot be in the state directory.
    folder: PathBuf,
    pub uploads: Uploads,
    /// Held during a build.
    turn: Mutex<()>,
    /// What ends each build that is running or waiting for its turn, by its ID.
    pending: Mutex<HashMap<String, Cancel>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Recipe {
    from_image: Option<String>,
    from_template: Option<String>,
    force: Option<bool>,
    #[serde(default)]
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    unknown: Object,
}

/// Checks the recipe, and builds it on a thread of its own.
pub fn start_build(server: &Arc<Server>, template: &str, build_id: &str, recipe: Recipe) -> Result<()> {
    refuse_unknown(&recipe.unknown)?;
    if recipe.steps.len() > MAX_STEPS {
        return Err(ApiError::invalid(format_args!("the template has over {MAX_STEPS} steps")));
    }
    let Source { image, mut startup, .. } =
        match (recipe.from_template.as_deref(), recipe.from_image.as_deref()) {
            (None, Some(image)) if image != E2B_BASE_IMAGE => Source::of_image(image),
            (parent, _) => {
                let (name, tag) = split_tag(parent.unwrap_or(BASE));
                server.templates.get(name)?.build(tag)?.source.clone()
            }
        };
    let image = image
        .ok_or_else(|| ApiError::unsupported("building on a snapshot", "Name a template or an image."))?;
    let dockerfile = dockerfile::write(&image, &recipe.steps, &mut startup, build_id)?;
    startup.start_command = recipe.start_cmd.or(startup.start_command);
    startup.ready_command = recipe.ready_cmd.or(startup.ready_command);

    if startup.start_command.iter().chain(&startup.ready_command).any(|line| line.len() > MAX_COMMAND_LEN) {
        return Err(ApiError::invalid(format_args!(
            "the start or ready command is over {} KiB",
            MAX_COMMAND_LEN >> 10
        )));
    }

    let (cancel, mut pending) = (Cancel::default(), server.builder.pending.lock());
    if pending.len() >= MAX_PENDING {
        return Err(ApiError::new(
            axum::http::StatusCode::TOO_MANY_REQUESTS,
            format_args!("{MAX_PENDING} builds are waiting"),
        ));
    }
    let (template, mut build) = server.templates.change(template, |template| {
        let waiting =
            template.builds.iter_mut().find(|build| build.id == build_id && build.status == Status::Waiting);
        let build =
            waiting.ok_or_else(|| ApiError::not_found("a build with that ID that has not started"))?;
        (build.status, build.source.startup) = (Status::Building, startup);
        Ok((template.id.clone(), build.clone()))
    })?;

    pending.insert(build.id.clone(), cancel.clone());
    drop(pending);

    let (server, runtime) = (server.clone(), tokio::runtime::Handle::current());
    let work = move || {
        let builder = &server.builder;
        let _turn = builder.turn.lock();
        let late = cancel.clone();
        let timer = runtime.spawn(async move {
            tokio::time::sleep(BUILD_TIMEOUT).await;
            late.cancel();
        });
        let built = builder.build(&template, &mut build, (&dockerfile, recipe.force == Some(true)), cancel);
        timer.abort();
        builder.pending.lock().remove(&build.id);
        build.status = if built.is_ok() { Status::Ready } else { Status::Error };
        (build.failure, build.finished_at) =
            (built.err().map(|error| error.message), Some(SystemTime::now()));

        let (source, has_failed) = (build.source.clone(), build.failure.is_some());
        let stored = server.templates.change(&template, |template| {
            template.put(build);
            Ok(())
        });
        if has_failed || stored.is_err() {
            let _ = builder.discard(&source);
        }
    };
    std::thread::Builder::new()
        .spawn(work)
        .map(drop)
        .map_err(|error| Error::io("cannot start the build", &error).into())
}

impl Builder {
    pub fn new(operator: Host, bounds: Option<Bounds>) -> microagent::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("microagent-e2b-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir();
        let folder = folder.map_err(|error| Error::io("cannot make a temporary folder", &error))?.keep();
        Ok(Self {
            operator,
            bounds,
            uploads: Uploads::new(folder.join("uploads")),
            folder,
            turn: Mutex::default(),
            pending: Mutex::default(),
        })
    }

    /// Ends one build, or all.
    pub fn cancel(&self, build: Option<&str>) {
        let pending = self.pending.lock();
        pending
            .iter()
            .filter(|(id, _)| build.is_none_or(|build| build == *id))
            .for_each(|(_, cancel)| cancel.cancel());
    }

    /// Removes the uploads, once any build has ended.
    pub fn clear(&self) {
        let _turn = self.turn.try_lock_for(CLEANUP_TIMEOUT);
        let _ = fs::remove_dir_all(&self.folder);
    }

    /// Removes what a build has made. An image that a sandbox still uses is left for `microagent images prune`.
    pub fn discard(&self, source: &Source) -> Result<()> {
        if let Some(holder) = &source.snapshot {
            self.host(None)?.workspace(holder)?.delete(true)?;
        }
        if let Some(image) = source.image.as_ref().filter(|image| image.starts_with(IMAGES)) {
            let _ = self.operator.remove_images(&[image]);
        }
        Ok(())
    }

    /// The callers' host, which may also read `context`.
    fn host(&self, context: Option<&std::path::Path>) -> microagent::Result<Host> {
        match &self.bounds {
            Some(bounds) => {
                self.operator.within(&context.into_iter().fold(bounds.clone(), Bounds::allow_path))
            }
            None => Ok(self.operator.clone()),
        }
    }

    /// Records in `build.source` whatever it makes, even if it then fails.
    fn build(
        &self,
        template: &str,
        build: &mut Build,
        (dockerfile, no_cache): (&Dockerfile, bool),
        cancel: Cancel,
    ) -> Result<()> {
        // The builder's cache goes by the context's path, so each template keeps one.
        let context = self.folder.join(template);
        let _ = fs::remove_dir_all(&context);
        let written = fs::create_dir_all(&context)
            .and_then(|()| fs::write(context.join("Dockerfile"), &dockerfile.text));
        written.map_err(|error| Error::io("cannot write the build's context", &error))?;
        dockerfile.hashes.iter().try_for_each(|hash| self.uploads.link(hash, &context))?;

        let host = self.host(Some(&context))?.with_progress(build.log.clone()).with_cancel(cancel);
        let image = format!("{IMAGES}{}", build.id);
        let built = host.build_image(
            &microagent::Build::new(&context).tag(&image).arg(LINE_BREAK, "\n").no_cache(no_cache),
        );
        let _ = fs::remove_dir_all(&context);
        built?;
        build.source.image = Some(image);
        if !build.source.startup.has_commands() {
            return Ok(());
        }

        build.log.output("Running the start command");
        let fresh = build.source.clone();
        let workspace = host.create(&fresh.spec().name(new_id()).label(LABEL, "template"))?;
        build.source.snapshot = Some(workspace.name().into());
        boot(&workspace, &fresh)?;
        build.source.has_memory = workspace.snapshot(&NewSnapshot::default().tag(SNAPSHOT_TAG))?.memory;
        workspace.kill()?;
        Ok(())
    }
}
