//! `microagent.yaml`. Whatever a caller sets directly wins over it.

mod network;
mod yaml;

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::Path;

use self::yaml::{Document, Field};
use super::Spec;
use super::plan::PlanContext;
use crate::config::{
    CPUS, DISK_MIB, Health, MEMORY_MIB, PlacedFile, Probe, Variable, Volume, VolumeKind, checked_name,
    guest_path, read_text, within,
};
use crate::error::Cannot;
use crate::policy::{Access, Policy};
use crate::sync::Patterns;
use crate::{Error, Result};

/// A script is passed to the shell as one argument, and Linux limits those to 128 KiB.
const MAX_SCRIPT_KIB: u64 = 127;

impl Spec {
    /// This spec over its file, if it has one. `words` are a run's command.
    pub(crate) fn with_file(
        self,
        words: &[OsString],
        is_run: bool,
        context: PlanContext<'_>,
    ) -> Result<Self> {
        let Some(path) = &self.file else { return Ok(self) };
        let mut file = read(path, context.policy)?;
        // A run leaves the file's name to the workspace that has it, and its ports too while that is live.
        if let Some(namesake) =
            file.name.as_ref().filter(|_| is_run).and_then(|name| context.state.locate(name).ok())
        {
            file.name = None;
            let is_live = namesake.observe().is_ok_and(|(record, _)| record.state().is_live());
            if is_live && !std::mem::take(&mut file.networking.publish).is_empty() {
                let name = namesake.name();
                context
                    .progress
                    .notice(&format!("{name} has the file's ports, so this run does not publish them"));
            }
        }
        if self.profile.is_some() {
            (file.memory, file.cpus, file.size_mib) = (None, None, None);
        }
        file.service.take_if(|_| !self.commands_given(words).is_empty() || self.entrypoint.is_some());
        if self.exec.is_some() || self.service.is_some() || self.image_command {
            (file.entrypoint, file.entrypoint_is_line) = (None, false);
        }
        file.artifact.retain(|(theirs, _)| self.artifact.iter().all(|(ours, _)| ours != theirs));
        file.image.take_if(|_| self.rootfs.is_some());
        let given: Vec<_> = self.volume.iter().chain(&self.disk).chain(&self.bundle).collect();
        let replaces = |ours: &Volume, theirs: &Volume| {
            ours.mountpoint == theirs.mountpoint || ours.name.is_some() && ours.name == theirs.name
        };
        file.volume.retain(|theirs| !given.iter().any(|ours| replaces(ours, theirs)));

        let mut merged = Self {
            entrypoint_is_line: self.entrypoint.is_none() && file.entrypoint_is_line,
            name: self.name.or(file.name),
            image: self.image.or(file.image),
            profile: self.profile.or(file.profile),
            restart: self.restart.or(file.restart),
            entrypoint: self.entrypoint.or(file.entrypoint),
            service: self.service.or(file.service),
            shell: self.shell.or(file.shell),
            hostname: self.hostname.or(file.hostname),
            user: self.user.or(file.user),
            workdir: self.workdir.or(file.workdir),
            memory: self.memory.or(file.memory),
            cpus: self.cpus.or(file.cpus),
            size_mib: self.size_mib.or(file.size_mib),
            health: self.health.or(file.health),
            setup: [file.setup, self.setup].concat(),
            files: [file.files, self.files].concat(),
            volume: [file.volume, self.volume].concat(),
            artifact: [file.artifact, self.artifact].concat(),
            networking: self.networking.over(file.networking),
            ..self
        };
        merged.security_options.security =
            merged.security_options.security.or(file.security_options.security);
        merged.environment.declared = file.environment.declared;
        Ok(merged)
    }
}

/// The name that a `microagent.yaml` gives its workspace.
pub fn name_in_file(path: &Path, policy: &Policy) -> Result<Option<String>> {
    Ok(read(path, policy)?.name)
}

fn read(path: &Path, policy: &Policy) -> Result<Spec> {
    let document = Document::read(path, policy)?;
    let mut top = document.root().section()?;
    let entrypoint = top.read("entrypoint", |field| field.text())?;
    let has_entrypoint = entrypoint.is_some();
    let service = |field: Field<'_>| match has_entrypoint {
        true => Err(field.blame(Error::invalid("there is an entrypoint too", "Give one or the other."))),
        false => field.text().map(Into::into),
    };
    let mut spec = Spec {
        name: top.read("name", |field| field.with(checked_name))?,
        image: top.read("image", |field| image(&field))?,
        profile: top.read("profile", |field| field.with(|_, text| text.parse()))?,
        restart: top.read("restart", |field| field.with(|_, text| text.parse()))?,
        entrypoint_is_line: entrypoint.as_ref().is_some_and(|text| text.trim().contains(char::is_whitespace)),
        entrypoint: entrypoint.map(|text| text.trim().into()),
        service: top.read("service", service)?,
        shell: top.read("shell", |field| field.text())?,
        hostname: top.read("hostname", |field| field.with(checked_name))?,
        user: top.read("user", |field| field.text())?,
        workdir: top.read("workdir", |field| field.with(guest_path))?,
        setup: [top.read_all("setup", setup_step)?, top.read_all("setupFiles", |field| script(&field))?]
            .concat(),
        files: top.read_all("files", placed_file)?,
        health: top.read("health", health)?,
        volume: [
            top.read_all("volumes", any_volume)?,
            top.read_all("disks", |field| volume(field, VolumeKind::Disk))?,
            top.read_all("bundles", |field| volume(field, VolumeKind::Bundle))?,
        ]
        .concat(),
        artifact: top.read_all("outputs", output)?,
        networking: network::read(&mut top)?,
        ..Spec::default()
    };
    spec.security_options.security = top.read("security", |field| field.with(|_, text| text.parse()))?;
    spec.environment.declared = top.read("env", variables)?.unwrap_or_default();
    [spec.memory, spec.cpus, spec.size_mib] = top.read("resources", resources)?.unwrap_or_default();
    top.finish().map(|_| spec)
}

fn image(field: &Field<'_>) -> Result<String> {
    field.with(|_, text| {
        let text = match text.split_once(':') {
            Some((kind @ ("oci" | "oci-archive" | "docker-archive"), path)) => {
                format!("{kind}:{}", field.beside(path).display())
            }
            _ => text.into(),
        };
        Ok(text.parse::<rootfs::ImageRef>().map(|_| text)?)
    })
}

fn setup_step(field: Field<'_>) -> Result<OsString> {
    if !field.is_map() {
        return field.text().map(Into::into);
    }
    let quote = |error: Error| {
        Error::new(error.kind(), error, "Give run, command or file. Quote a line that holds `: `.")
    };
    match field.section()?.exactly(["run", "command", "file"]).map_err(quote)? {
        ([Some(line), None, None] | [None, Some(line), None], _) => line.text().map(Into::into),
        ([None, None, Some(file)], _) => script(&file),
        (_, step) => {
            Err(step.blame(Error::invalid("it should have one of run, command and file", "Correct it.")))
        }
    }
}

fn script(field: &Field<'_>) -> Result<OsString> {
    let path = field.path(Access::Read)?;
    field.with(|_, _| read_text("the script", &path, MAX_SCRIPT_KIB)).map(Into::into)
}

/// A map, or a list of `NAME=VALUE`. A name with no value takes the caller's.
fn variables(field: Field<'_>) -> Result<Vec<Variable>> {
    let checked = |variable: Variable, field: &Field<'_>| match variable.fault() {
        Some(fault) => Err(field.blame(Error::invalid(format!("the variable {fault}"), "Correct it."))),
        None => Ok(variable),
    };
    if field.is_list() {
        return field
            .list()
            .iter()
            .map(|item| checked(Variable::parse(item.text()?.as_ref()), item))
            .collect();
    }
    let entry = |(name, field): (&str, Field<'_>)| {
        let value = if field.is_null() { None } else { Some(field.text()?.into()) };
        checked(Variable::new(name.into(), value), &field)
    };
    field.entries()?.into_iter().map(entry).collect()
}

fn placed_file(field: Field<'_>) -> Result<PlacedFile> {
    let ([source, target, mode], entry) = field.section()?.exactly(["src", "dst", "mode"])?;
    let source = entry.needs("src", source)?;
    let path = source.path(Access::Read)?;
    let found = source.with(|_, typed| path.metadata().cannot(format_args!("open {typed}")))?;
    let octal = |_: &str, text: &str| {
        if found.is_dir() {
            return Err(Error::invalid("a folder's files keep their own modes", "Remove it."));
        }
        let mode = u32::from_str_radix(text.strip_prefix("0o").unwrap_or(text), 8)
            .ok()
            .filter(|mode| *mode <= 0o7777);
        mode.ok_or_else(|| Error::invalid(format!("{text:?} is not an octal mode"), "Give one such as 0644."))
    };
    Ok(PlacedFile {
        source: path,
        target: entry.needs("dst", target)?.with(guest_path)?,
        mode: mode.map(|mode| mode.with(octal)).transpose()?,
    })
}

fn resources(field: Field<'_>) -> Result<[Option<u32>; 3]> {
    let ([memory, cpus, disk], _) = field.section()?.exactly(["memoryMiB", "cpuCount", "sizeMiB"])?;
    let mib = |field: Option<Field<'_>>, range: RangeInclusive<u32>| {
        field
            .map(|field| {
                field.with(|name, text| within(name, crate::config::parse_mib(text)?, range, " MiB"))
            })
            .transpose()
    };
    let count = |field: Field<'_>| {
        field.number().and_then(|count| field.with(|name, _| within(name, count, CPUS, "")))
    };
    Ok([mib(memory, MEMORY_MIB)?, cpus.map(count).transpose()?, mib(disk, DISK_MIB)?])
}

fn health(field: Field<'_>) -> Result<Health> {
    let keys =
        ["exec", "httpGet", "port", "intervalSeconds", "timeoutSeconds", "retries", "startPeriodSeconds"];
    let ([exec, http_get, port, interval, timeout, retries, start_period], whole) =
        field.section()?.exactly(keys)?;
    let mut health = Health::new(match (exec, http_get) {
        (Some(words), None) if words.is_list() => {
            Probe::Words(words.list().iter().map(Field::text).collect::<Result<_>>()?)
        }
        (Some(line), None) => Probe::Line(line.text()?),
        (None, Some(path)) => {
            Probe::HttpGet { port: whole.needs("port", port)?.number()?, path: path.text()? }
        }
        _ => return Err(whole.blame(Error::invalid("it should have one of exec and httpGet", "Correct it."))),
    });
    for (field, time) in [
        (interval, &mut health.interval),
        (timeout, &mut health.timeout),
        (start_period, &mut health.start_period),
    ] {
        *time = field.map_or(Ok(*time), |field| field.with(|_, text| crate::config::parse_duration(text)))?;
    }
    health.retries = retries.map_or(Ok(health.retries), |field| field.number())?;
    health.check().map(|()| health).map_err(|error| whole.blame(error))
}

fn volume(field: Field<'_>, kind: VolumeKind) -> Result<Volume> {
    let ([name, path, mountpoint, mode], entry) =
        field.section()?.exactly(["name", "path", "mountpoint", "mode"])?;
    let (path, mountpoint) = (
        entry.needs("path", path)?.path(Access::Read)?,
        entry.needs("mountpoint", mountpoint)?.with(guest_path)?,
    );
    let mut volume = Volume::new(kind, path, mountpoint);
    volume.name = name.map(|name| name.with(checked_name)).transpose()?;
    with_mode(volume, mode, &entry)
}

/// What `-v` takes, as its parts or as one text.
fn any_volume(field: Field<'_>) -> Result<Volume> {
    if !field.is_map() {
        let mut volume = field.with(|_, text| Volume::parse(text))?;
        volume.source = field.with(|_, _| field.locate(&volume.source.to_string_lossy(), Access::Copy))?;
        return with_mode(volume, None, &field);
    }
    let ([source, target, mode, exclude, include], entry) =
        field.section()?.exactly(["src", "dst", "mode", "exclude", "include"])?;
    let source = entry.needs("src", source)?.path(Access::Copy)?;
    let mut volume = Volume::disk(source, entry.needs("dst", target)?.with(guest_path)?).vague();
    let patterns = |list: Option<Field<'_>>| -> Result<Vec<String>> {
        list.map_or(Vec::new(), Field::list).iter().map(Field::text).collect()
    };
    (volume.exclude, volume.include) = (patterns(exclude)?, patterns(include)?);
    with_mode(volume, mode, &entry)
}

fn with_mode(mut volume: Volume, mode: Option<Field<'_>>, entry: &Field<'_>) -> Result<Volume> {
    if let Some(mode) = mode {
        volume = mode.with(|_, text| volume.mode(text))?;
    }
    let checked = volume.infer().and_then(|()| volume.checked(0));
    checked.and_then(|checked| Patterns::of(&checked)).map(|_| volume).map_err(|error| entry.blame(error))
}

fn output(field: Field<'_>) -> Result<(String, String)> {
    let ([name, path], entry) = field.section()?.exactly(["name", "path"])?;
    Ok((entry.needs("name", name)?.with(checked_name)?, entry.needs("path", path)?.with(guest_path)?))
}
