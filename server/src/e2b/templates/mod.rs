//! Templates: the images and snapshots that sandboxes start from, with their builds and tags.

mod build_log;
mod builder;
mod dockerfile;
mod operators;
mod source;
mod store;
mod uploads;

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use self::build_log::BuildLog;
pub use self::builder::{Builder, start_build};
pub use self::operators::NamedImage;
pub use self::source::{SNAPSHOT_TAG, Source, Startup};
pub use self::store::Templates;
use super::error::{ApiError, Result};
use super::random_bytes;

/// The tag that a name with none stands for.
pub const DEFAULT_TAG: &str = "default";

const MAX_NAME_LEN: usize = 128;
const MAX_TAGS: usize = 100;

/// This is a stored format. A new field needs a default that keeps older templates as they were.
#[derive(Clone, Serialize, Deserialize)]
pub struct Template {
    pub id: String,
    /// Only a snapshot can lack one.
    pub name: Option<String>,
    pub created_at: SystemTime,
    /// Oldest first.
    pub builds: Vec<Build>,
    pub tags: BTreeMap<String, Tag>,
    /// These two are stored only along with another change.
    pub spawn_count: u64,
    pub last_spawned_at: Option<SystemTime>,
    /// Whether it comes from the server's flags or defaults. Callers cannot change it, and it is not stored.
    #[serde(skip)]
    pub is_operators: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Tag {
    pub build: String,
    pub at: SystemTime,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Build {
    /// A UUID.
    pub id: String,
    pub status: Status,
    pub created_at: SystemTime,
    pub finished_at: Option<SystemTime>,
    pub failure: Option<String>,
    /// The tags that move to it once it is ready.
    pub wanted_tags: Vec<String>,
    /// The sandbox that it is a snapshot of.
    pub sandbox: Option<String>,
    pub source: Source,
    #[serde(skip)]
    pub log: BuildLog,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Waiting,
    Building,
    Ready,
    Error,
}

/// Splits `NAME[:TAG]`.
pub fn split_tag(reference: &str) -> (&str, Option<&str>) {
    reference.split_once(':').map_or((reference, None), |(name, tag)| (name, Some(tag)))
}

fn check_name(name: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-/".contains(c);
    if (1..=MAX_NAME_LEN).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(());
    }
    Err(ApiError::invalid(format_args!(
        "\"{name:.200}\" is not a valid name or tag. Use 1 to {MAX_NAME_LEN} letters, digits, dots, underscores and hyphens."
    )))
}

pub fn check_tags(tags: &[String]) -> Result<()> {
    if tags.len() > MAX_TAGS {
        return Err(ApiError::invalid(format_args!("there are over {MAX_TAGS} tags")));
    }
    tags.iter().try_for_each(|tag| check_name(tag))
}

impl Build {
    pub fn new(source: Source, wanted_tags: Vec<String>) -> Self {
        Self {
            id: uuid::Builder::from_random_bytes(random_bytes()).into_uuid().to_string(),
            status: Status::Waiting,
            created_at: SystemTime::now(),
            finished_at: None,
            failure: None,
            wanted_tags,
            sandbox: None,
            source,
            log: BuildLog::default(),
        }
    }
}

impl Template {
    fn new(id: String, name: Option<&str>) -> Self {
        Self {
            id,
            name: name.map(str::to_ascii_lowercase),
            created_at: SystemTime::now(),
            builds: Vec::new(),
            tags: BTreeMap::new(),
            spawn_count: 0,
            last_spawned_at: None,
            is_operators: false,
        }
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.name.iter().chain([&self.id]).any(|own| own.eq_ignore_ascii_case(name))
    }

    /// The finished build with this tag or ID.
    pub fn build(&self, tag: Option<&str>) -> Result<&Build> {
        let tag = tag.unwrap_or(DEFAULT_TAG);
        let id = self.tags.get(tag).map_or(tag, |tag| &tag.build);
        let found = self.builds.iter().find(|build| build.id == id && build.status == Status::Ready);
        found.ok_or_else(|| {
            ApiError::not_found(format_args!(
                "a finished build of {}:{tag}",
                self.name.as_ref().unwrap_or(&self.id)
            ))
        })
    }

    pub fn tagged_builds(&self) -> impl Iterator<Item = (&str, &Build)> {
        self.tags.keys().filter_map(|tag| Some((tag.as_str(), self.build(Some(tag)).ok()?)))
    }

    pub fn assign(&mut self, tags: &[String], build: &str) {
        self.tags
            .extend(tags.iter().map(|tag| (tag.clone(), Tag { build: build.into(), at: SystemTime::now() })));
    }

    /// Adds a build, or replaces the one with its ID. Once it is ready, its tags move to it.
    fn put(&mut self, build: Build) {
        if build.status == Status::Ready {
            self.assign(&build.wanted_tags, &build.id);
        }
        match self.builds.iter_mut().find(|old| old.id == build.id) {
            Some(old) => *old = build,
            None => self.builds.push(build),
        }
    }
}
