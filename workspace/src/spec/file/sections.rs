//! The keys that only a spec file has, or that take more forms there. Each gives what some flags give.

use super::yaml::Node;
use crate::config::{
    CPUS, Cpus, DISK_MIB, MEMORY_MIB, Mib, Text, Variable, Volume, VolumeKind, checked_name, guest_path,
    parse_cpus, parse_mib, within,
};
use crate::policy::Access;
use crate::spec::Spec;
use crate::spec::plan::read_script;
use crate::{Error, Result};

pub fn setup_step(field: Node<'_>) -> Result<Text> {
    if !field.is_map() {
        return field.text().map(Into::into);
    }
    let quote = |error: Error| {
        Error::new(error.kind(), error, "Give run, command or file. Quote a line that holds `: `.")
    };
    match field.section()?.exactly(["run", "command", "file"]).map_err(quote)? {
        ([Some(line), None, None] | [None, Some(line), None], _) => line.text().map(Into::into),
        ([None, None, Some(file)], _) => script(&file),
        (_, step) => Err(step.blame(Error::invalid(
            "it needs one of `run`, `command` and `file`",
            "Give one such as {run: make}.",
        ))),
    }
}

fn script(field: &Node<'_>) -> Result<Text> {
    let path = field.path(Access::Read)?;
    field.with(|_, _| read_script(&path))
}

/// A map, or a list of `NAME=VALUE`. A name with no value takes the caller's.
pub fn variables(field: Node<'_>) -> Result<Vec<Variable>> {
    let checked = |variable: Variable, field: &Node<'_>| match variable.fault() {
        Some(fault) => {
            Err(field.blame(Error::invalid(format!("the variable {fault}"), "Write each as NAME: VALUE.")))
        }
        None => Ok(variable),
    };
    if field.is_list() {
        return field
            .list()
            .iter()
            .map(|item| checked(Variable::parse(item.text()?.as_ref()), item))
            .collect();
    }
    let entry = |(name, field): (&str, Node<'_>)| {
        let value = if field.is_null() { None } else { Some(field.text()?.into()) };
        checked(Variable::new(name.into(), value), &field)
    };
    field.entries()?.into_iter().map(entry).collect()
}

pub fn resources(field: Node<'_>) -> Result<Spec> {
    let ([memory, cpus, disk], _) = field.section()?.exactly(["memoryMiB", "cpuCount", "sizeMiB"])?;
    let mib = |field: Node<'_>, range| {
        field.with(|name, text| within(name, parse_mib(text)?, range, " MiB")).map(Mib)
    };
    let count =
        |field: Node<'_>| field.with(|name, text| within(name, parse_cpus(text)?, CPUS, "")).map(Cpus);
    Ok(Spec {
        memory: memory.map(|field| mib(field, MEMORY_MIB)).transpose()?,
        cpus: cpus.map(count).transpose()?,
        size_mib: disk.map(|field| mib(field, DISK_MIB)).transpose()?,
        ..Spec::default()
    })
}

pub fn named_volume(field: Node<'_>, kind: VolumeKind) -> Result<Volume> {
    let ([name, path, mountpoint, mode], entry) =
        field.section()?.exactly(["name", "path", "mountpoint", "mode"])?;
    let path = entry.needs("path", path)?.path(Access::Read)?;
    let mut volume = Volume::new(kind, path, entry.needs("mountpoint", mountpoint)?.with(guest_path)?);
    volume.name = name.map(|name| name.with(checked_name)).transpose()?;
    if let Some(mode) = mode {
        volume = mode.with(|_, text| volume.mode(text))?;
    }
    volume.checked(0).map(|_| volume).map_err(|error| entry.blame(error))
}

pub fn output(field: Node<'_>) -> Result<(String, String)> {
    let ([name, path], entry) = field.section()?.exactly(["name", "path"])?;
    Ok((entry.needs("name", name)?.with(checked_name)?, entry.needs("path", path)?.with(guest_path)?))
}
