//! The table of sandboxes: making and removing them, and enforcing their timeouts.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use microagent::{Cancel, Filter, Fork, Host, Progress, Spec, Start, State, Workspace};
use parking_lot::Mutex;

use super::error::{ApiError, Result};
use super::record::{NOTE, Record, Settings};
use super::sandbox::Sandbox;
use super::templates::Source;
use super::{account, new_id};

/// Marks the workspaces that this server makes: `sandbox`, or `template` for one that holds a snapshot.
pub const LABEL: &str = "microagent.e2b";

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

pub struct Sandboxes {
    host: Host,
    log: Arc<dyn Progress>,
    table: Mutex<HashMap<String, Arc<Sandbox>>>,
    is_closed: AtomicBool,
}

/// Starts a new workspace, and gets it ready as `source` asks.
pub fn boot(workspace: &Workspace, source: &Source) -> Result<()> {
    workspace.start(&Start::default())?;
    if source.snapshot.is_none() {
        account::provide(workspace.user_files()?)?;
    }
    if source.has_memory { Ok(()) } else { source.startup.run(workspace) }
}

impl Sandboxes {
    /// Takes over those that an earlier server left.
    pub fn load(host: &Host, log: Arc<dyn Progress>) -> microagent::Result<Self> {
        let mut table = HashMap::new();
        for listing in host.workspaces(&[Filter::Label(LABEL.into(), None)])? {
            match host.workspace(&listing.name)?.note(NOTE) {
                Ok(Some(record)) if listing.state != State::Quarantined => {
                    table.insert(
                        listing.name.clone(),
                        Arc::new(Sandbox::new(host, listing.name, record, true)),
                    );
                }
                Ok(_) => {}
                Err(error) => log.notice(&format!("the sandbox {} is left out: {error}", listing.name)),
            }
        }
        Ok(Self { host: host.clone(), log, table: Mutex::new(table), is_closed: AtomicBool::new(false) })
    }

    pub fn get(&self, id: &str) -> Result<Arc<Sandbox>> {
        self.table
            .lock()
            .get(id)
            .cloned()
            .ok_or_else(|| ApiError::not_found(format_args!("the sandbox {id}")))
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.table.lock().values().cloned().collect()
    }

    /// `spec` is that of `source`, with what the caller chose.
    pub fn create(
        &self,
        spec: Spec,
        source: &Source,
        settings: Settings,
        cancel: &Cancel,
    ) -> Result<Arc<Sandbox>> {
        let id = new_id();
        let spec = spec.name(&id).label(LABEL, "sandbox");
        let spec = spec
            .env("E2B_SANDBOX", "true")
            .env("E2B_SANDBOX_ID", &id)
            .env("E2B_TEMPLATE_ID", &settings.template_id);
        let workspace = self.host.clone().with_cancel(cancel.clone()).create(&spec)?;
        let ready = || {
            // Should this server die, the record lets the next one enforce the timeout.
            let mut record = Record::new(workspace.status()?.resources, settings);
            workspace.write_note(NOTE, &record)?;
            boot(&workspace, source)?;
            record.ends_at = SystemTime::now() + record.settings.timeout;
            if source.snapshot.is_some() {
                // An empty set of rules would otherwise leave the snapshot's in force.
                workspace.set_egress_within_limits(&record.settings.network.egress()?)?;
            }
            Ok(record)
        };
        let record = ready().inspect_err(|_: &ApiError| _ = workspace.delete(true))?;
        Ok(self.add(id, record))
    }

    /// Makes running copies of `parent`, all of one moment.
    pub fn fork(
        &self,
        parent: &Sandbox,
        count: usize,
        timeout: Duration,
        cancel: &Cancel,
    ) -> Result<Vec<Arc<Sandbox>>> {
        let entered = parent.enter(&Default::default()).map_err(not_running_is_conflict)?;
        let forked = entered.workspace.fork((0..count).map(|_| new_id()), &Fork::default())?;
        let adopt = |child: &microagent::Status| {
            let workspace = self.host.clone().with_cancel(cancel.clone()).workspace(&child.name)?;
            let record = Record::new(child.resources, Settings { timeout, ..parent.record().settings });
            workspace.write_note(NOTE, &record)?;
            Ok((workspace, record))
        };
        // Every child has its record before any is waited for.
        let start = |(workspace, record): (Workspace, Record)| {
            if !forked.memory {
                record.settings.startup.run(&workspace)?;
            }
            Ok((workspace.name().to_owned(), record))
        };
        let records = forked
            .workspaces
            .iter()
            .map(adopt)
            .collect::<Result<Vec<_>>>()
            .and_then(|children| children.into_iter().map(start).collect::<Result<Vec<_>>>())
            .inspect_err(|_| {
                for child in &forked.workspaces {
                    let _ = self.host.workspace(&child.name).and_then(|workspace| workspace.delete(true));
                }
            })?;
        Ok(records.into_iter().map(|(id, record)| self.add(id, record)).collect())
    }

    pub fn kill(&self, id: &str) -> Result<()> {
        self.get(id)?.kill()?;
        self.table.lock().remove(id);
        Ok(())
    }

    /// Returns once the table has been closed.
    pub fn enforce_timeouts(&self) {
        while !self.is_closed.load(Ordering::SeqCst) {
            for sandbox in self.all().into_iter().filter(|sandbox| sandbox.is_due()) {
                let mut next_try = sandbox.next_try.lock();
                if next_try.is_some_and(|time| time > Instant::now()) {
                    continue;
                }
                match sandbox.enforce_deadline() {
                    Ok(true) => _ = self.table.lock().remove(&sandbox.id),
                    Ok(false) => {}
                    Err(error) => {
                        *next_try = Some(Instant::now() + RETRY_INTERVAL);
                        self.log.notice(&format!(
                            "the sandbox {} has outlived its timeout: {}",
                            sandbox.id, error.message
                        ));
                    }
                }
            }
            std::thread::sleep(CHECK_INTERVAL);
        }
    }

    pub fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        for sandbox in self.all() {
            if let Err(error) = sandbox.put_away() {
                self.log.notice(&format!("the sandbox {} is left running: {}", sandbox.id, error.message));
            }
        }
    }

    fn add(&self, id: String, record: Record) -> Arc<Sandbox> {
        let sandbox = Arc::new(Sandbox::new(&self.host, id.clone(), record, false));
        self.table.lock().insert(id, sandbox.clone());
        sandbox
    }
}

/// The control API must not answer with a 502, after which the SDKs would repeat the request.
pub fn not_running_is_conflict(error: ApiError) -> ApiError {
    if error.status == ApiError::not_running().status {
        return ApiError::new(
            axum::http::StatusCode::CONFLICT,
            "the sandbox is paused. Connect to it first.",
        );
    }
    error
}
