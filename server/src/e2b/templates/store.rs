//! The table of templates, with one file for each.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use axum::http::StatusCode;
use base::versioned;
use microagent::{Error, Host, Progress, StarterImage};
use parking_lot::Mutex;

use super::operators::{self, NamedImage};
use super::{Build, Source, Status, Template, check_name, check_tags, split_tag};
use crate::e2b::error::{ApiError, Result};
use crate::e2b::new_id;

const MAX_TEMPLATES: usize = 10_000;
const MAX_BUILDS: usize = 1000;

pub struct Templates {
    host: Host,
    folder: PathBuf,
    /// By ID.
    table: Mutex<Table>,
}

type Table = BTreeMap<String, Template>;

/// An operator's template hides a caller's of the same name.
fn find<'a>(table: &'a Table, name: &str) -> Result<&'a Template> {
    let found = table
        .get(name)
        .or_else(|| table.values().filter(|one| one.is_called(name)).max_by_key(|one| one.is_operators));
    found.ok_or_else(|| ApiError::not_found(format_args!("the template {name}")))
}

fn changeable(template: &Template) -> Result<Template> {
    if template.is_operators {
        let message = format_args!(
            "the template {} belongs to the server's operator. Choose another name.",
            template.id
        );
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    Ok(template.clone())
}

impl Templates {
    pub fn load(
        host: &Host,
        folder: PathBuf,
        given: &[NamedImage],
        log: &dyn Progress,
    ) -> microagent::Result<Self> {
        let mut table = Table::new();
        let paths = fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "json")) {
            match versioned::read::<Template>(&path) {
                Ok(stored) => table.extend(stored.map(|template| (template.id.clone(), template))),
                Err(error) => log.notice(&format!("a template is left out: {error}")),
            }
        }
        let builds = table.values_mut().flat_map(|template| &mut template.builds);
        for build in builds.filter(|build| build.status == Status::Building) {
            (build.status, build.failure) = (Status::Error, Some("the server ended during the build".into()));
        }
        table.extend(
            operators::templates(host, given, log)?
                .into_iter()
                .map(|template| (template.id.clone(), template)),
        );
        Ok(Self { host: host.clone(), folder, table: Mutex::new(table) })
    }

    pub fn all(&self) -> Vec<Template> {
        self.table.lock().values().cloned().collect()
    }

    pub fn get(&self, name: &str) -> Result<Template> {
        find(&self.table.lock(), name).cloned()
    }

    /// The ID, the name and the source of what a new sandbox asks for, which counts as one use.
    pub fn resolve(&self, reference: &str) -> Result<(String, Option<String>, Source)> {
        let (name, tag) = split_tag(reference);
        let mut table = self.table.lock();
        let Some(template) =
            find(&table, name).ok().map(|template| template.id.clone()).and_then(|id| table.get_mut(&id))
        else {
            drop(table);
            return Ok((reference.into(), None, self.image(reference)?));
        };
        let source = template.build(tag)?.source.clone();
        (template.spawn_count, template.last_spawned_at) =
            (template.spawn_count + 1, Some(SystemTime::now()));

        let interpreter = StarterImage::CodeInterpreter.name();
        if source.image.as_deref() == Some(interpreter) && !self.host.has_image(interpreter) {
            let message = "the template has not been made. Run `microagent setup --image code-interpreter`.";
            return Err(ApiError::new(StatusCode::NOT_FOUND, message));
        }
        Ok((template.id.clone(), template.name.clone(), source))
    }

    /// The name of a template that was never built here must not fetch a stranger's image, so a registry must be named.
    fn image(&self, reference: &str) -> Result<Source> {
        let names_registry = reference.split_once('/').is_some_and(|(host, _)| host.contains(['.', ':']));
        if names_registry || self.host.has_image(reference) {
            return Ok(Source::of_image(reference));
        }
        let message = format_args!(
            "the template {reference:.200} was not found. Build it, give the server --template NAME=IMAGE, or name an image \
             with its registry, as in docker.io/library/python:3."
        );
        Err(ApiError::new(StatusCode::NOT_FOUND, message))
    }

    /// Makes the checks of [`add_build`](Self::add_build), and returns the template that would get the build.
    pub fn check_can_add(&self, name: Option<&str>, tags: &[String]) -> Result<Template> {
        Self::target(&self.table.lock(), name, tags)
    }

    /// Adds to the template with this name, or to a new one.
    pub fn add_build(&self, name: Option<&str>, build: Build) -> Result<Template> {
        let mut table = self.table.lock();
        let mut template = Self::target(&table, name, &build.wanted_tags)?;
        template.put(build);
        self.save(&mut table, template.clone()).map(|()| template)
    }

    pub fn change<T>(&self, name: &str, change: impl FnOnce(&mut Template) -> Result<T>) -> Result<T> {
        let mut table = self.table.lock();
        let mut template = changeable(find(&table, name)?)?;
        let outcome = change(&mut template)?;
        self.save(&mut table, template).map(|()| outcome)
    }

    /// Removes a template, or only one tag if it has others. Returns the builds that went.
    pub fn remove(&self, name: &str, tag: Option<&str>) -> Result<Vec<Build>> {
        let mut table = self.table.lock();
        let mut template = changeable(find(&table, name)?)?;
        if let Some(tag) = tag {
            let id = template.build(Some(tag))?.id.clone();
            template.tags.remove(tag);
            if !template.tags.is_empty()
                || template.builds.iter().any(|build| build.status == Status::Building)
            {
                let is_tagged = template.tags.values().any(|tag| tag.build == id);
                let removed = template.builds.extract_if(.., |build| build.id == id && !is_tagged).collect();
                return self.save(&mut table, template).map(|()| removed);
            }
        }
        fs::remove_file(self.path(&template))
            .map_err(|error| Error::io("cannot remove the template", &error))?;
        table.remove(&template.id);
        Ok(template.builds)
    }

    fn target(table: &Table, name: Option<&str>, tags: &[String]) -> Result<Template> {
        name.map(check_name).transpose()?;
        check_tags(tags)?;
        let template = match name.and_then(|name| find(table, name).ok()) {
            Some(template) => changeable(template)?,
            None if table.len() < MAX_TEMPLATES => Template::new(new_id(), name),
            None => {
                return Err(ApiError::invalid(format_args!(
                    "there are {MAX_TEMPLATES} templates and snapshots. Delete some."
                )));
            }
        };
        if template.builds.len() >= MAX_BUILDS {
            return Err(ApiError::invalid(format_args!(
                "the template has {MAX_BUILDS} builds. Delete it, or use another name."
            )));
        }
        Ok(template)
    }

    fn path(&self, template: &Template) -> PathBuf {
        self.folder.join(format!("{}.json", template.id))
    }

    fn save(&self, table: &mut Table, template: Template) -> Result<()> {
        versioned::write(&self.path(&template), &template).map_err(Error::from)?;
        table.insert(template.id.clone(), template);
        Ok(())
    }
}
