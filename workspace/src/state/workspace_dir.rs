//! Where a workspace's files are.

use std::fs;
use std::path::{Path, PathBuf};

use base::versioned;
use net::rules::{Name, Rules};
use net::secrets::Authority;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::state_dir::TEMPORARY;
use super::{Definition, KillNote, Log, Record, State, WorkloadResult};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

const DEFINITION: &str = "workspace.json";
const RECORD: &str = "state.json";
const RESULT: &str = "result.json";
const KILL_NOTE: &str = "warrant.json";
const RULES: &str = "egress.json";
const AUTHORITY: &str = "authority.json";
const SERVED_MARK: &str = "served";

/// One workspace's folder. The last part of its path is the workspace's name.
#[derive(Debug, Clone)]
pub struct WorkspaceDir(PathBuf);

impl WorkspaceDir {
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn name(&self) -> &str {
        self.0.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// Whether it is under `runs/`, and so ends with its owner.
    pub fn is_temporary(&self) -> bool {
        self.0.parent().is_some_and(|parent| parent.ends_with(TEMPORARY))
    }

    /// Whether nothing is left of it once its VM has ended.
    pub fn ends_with_its_vm(&self) -> bool {
        self.is_temporary() || self.definition().is_ok_and(|definition| definition.removes_itself)
    }

    /// Whether it was created by an untrusted client of a server.
    pub fn is_caller_owned(&self) -> bool {
        self.path().join(SERVED_MARK).exists()
    }

    pub fn mark_served(&self) -> Result<()> {
        fs::File::create(self.0.join(SERVED_MARK)).map(drop).cannot("mark the workspace")
    }

    pub fn absent(&self) -> Error {
        let message = format!("there is no workspace named {}", self.name());
        Error::new(
            ErrorKind::NotFound,
            message,
            "`microagent list` shows the names, and `microagent create` makes one.",
        )
    }

    pub fn disk(&self) -> PathBuf {
        self.0.join(super::ROOT_DISK)
    }

    pub fn bundle(&self, index: usize) -> PathBuf {
        self.0.join(super::bundle_name(index))
    }

    /// The file that caches the hash of `part`, which is `kernel` or `rootfs`.
    pub fn stamp(&self, part: &str) -> PathBuf {
        self.0.join(format!("{part}.stamp"))
    }

    pub fn output(&self) -> Log {
        Log::new(self.0.join("output.log"), 8 << 20)
    }

    pub fn events(&self) -> Log {
        Log::new(self.0.join("events.jsonl"), 64 << 20)
    }

    pub fn decisions(&self) -> Log {
        Log::new(self.0.join("egress.jsonl"), 8 << 20)
    }

    /// The rules in force, given those that it was created with.
    pub fn rules(&self, created_with: &Rules) -> Result<Rules> {
        Ok(self.read(RULES)?.unwrap_or_else(|| created_with.clone()))
    }

    /// Replaces the egress rules atomically. Several callers may do this at once.
    pub fn write_rules(&self, rules: &Rules) -> Result<()> {
        Ok(versioned::replace(&self.0.join(RULES), rules)?)
    }

    /// Its own certificate authority, which is made when it is first needed for these hosts.
    pub fn authority(&self, hosts: &[Name]) -> Result<Authority> {
        if let Some(kept) = self.read::<Authority>(AUTHORITY)?.filter(|kept| kept.hosts == hosts) {
            return Ok(kept);
        }
        let authority = Authority::new(hosts).cannot("make a certificate authority")?;
        self.write(AUTHORITY, &authority)?;
        Ok(authority)
    }

    /// Links in the cached hashes of `parent`, and its certificate authority if `with_authority`.
    pub fn inherit_from(&self, parent: &Self, with_authority: bool) -> Result<()> {
        let names = ["rootfs.stamp", "kernel.stamp"].into_iter().chain(with_authority.then_some(AUTHORITY));
        // Hard links are safe, because these files are replaced and never modified in place.
        super::link(names.filter(|name| parent.0.join(name).exists()), &parent.0, &self.0)
    }

    pub fn definition_sha256(&self) -> Result<base::Digest> {
        fs::read(self.0.join(DEFINITION)).map(base::Digest::of).map_err(|_| self.absent())
    }

    /// Opens `workspace.json`. The file never changes, so it can serve as a lock.
    pub(crate) fn open_definition(&self) -> Result<fs::File> {
        fs::File::open(self.0.join(DEFINITION)).map_err(|_| self.absent())
    }

    pub fn definition(&self) -> Result<Definition> {
        let mut definition: Definition = self.require(DEFINITION)?;
        definition.connectivity.guest_has_added_authorities = self.added_authorities_mark().exists();
        Ok(definition)
    }

    /// An empty file, which exists once a start has given the guest authorities from `egress add`.
    pub fn added_authorities_mark(&self) -> PathBuf {
        self.0.join("egress.trusted")
    }

    /// The definition, or `None` if the workspace has just been deleted.
    pub fn definition_if_any(&self) -> Result<Option<Definition>, versioned::Error> {
        versioned::read(&self.0.join(DEFINITION))
    }

    /// The record as it was written. [`observe`](Self::observe) says whether it is still true.
    pub fn record(&self) -> Result<Record> {
        // A workspace that is being made does not exist until it has been moved into place.
        let record: Record = self.require(RECORD)?;
        if self.is_temporary() && record.state() == State::Prepared { Err(self.absent()) } else { Ok(record) }
    }

    pub fn result(&self) -> Result<Option<WorkloadResult>> {
        self.read(RESULT)
    }

    pub fn kill_note(&self) -> Option<KillNote> {
        self.read(KILL_NOTE).ok()?
    }

    pub fn write_kill_note(&self, kill_note: &KillNote) -> Result<()> {
        self.write(KILL_NOTE, kill_note)
    }

    pub fn write_definition(&self, definition: &Definition) -> Result<()> {
        self.write(DEFINITION, definition)
    }

    pub fn write_record(&self, record: &Record) -> Result<()> {
        self.write(RECORD, record)
    }

    /// See [`versioned::replace_beside`].
    pub(super) fn write_record_beside(&self, record: &Record, others: &[&fs::File]) -> Result<()> {
        Ok(versioned::replace_beside(&self.0.join(RECORD), record, others)?)
    }

    pub fn write_result(&self, result: &WorkloadResult) -> Result<()> {
        self.write(RESULT, result)
    }

    pub fn remove_result(&self) {
        let _ = fs::remove_file(self.0.join(RESULT));
    }

    /// Removes the last boot's result and kill note, and any file that a killed process left half written.
    pub fn clear_for_boot(&self) {
        let last_boot = [RESULT, KILL_NOTE].map(|file| self.0.join(file));
        for path in versioned::half_written(&self.0).chain(last_boot) {
            let _ = fs::remove_file(path);
        }
    }

    pub(crate) fn read<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        versioned::read(&self.0.join(file)).map_err(|error| match error {
            versioned::Error::Damaged(..) => self.damaged(error),
            error => error.into(),
        })
    }

    fn require<T: DeserializeOwned>(&self, file: &str) -> Result<T> {
        if let Some(content) = self.read(file)? {
            return Ok(content);
        }

        let path = self.0.join(file);
        if !self.is_temporary() && self.0.exists() && !path.exists() {
            return Err(self.damaged(format_args!("{} is missing", path.display())));
        }
        Err(self.absent())
    }

    fn damaged(&self, what: impl std::fmt::Display) -> Error {
        let remedy = format!(
            "Restore that file, or copy its disks somewhere safe and then run `microagent delete {}`.",
            self.name()
        );
        Error::invalid(what, remedy)
    }

    pub(crate) fn write(&self, file: &str, content: &impl Serialize) -> Result<()> {
        let path = self.0.join(file);
        if self.is_temporary() {
            versioned::write_lightly(&path, content)?;
        } else {
            versioned::replace(&path, content)?;
        }
        Ok(())
    }
}
