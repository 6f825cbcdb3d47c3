//! Forking a workspace into running copies.

use std::num::NonZero;

use schemars::JsonSchema;
use serde::Serialize;

use super::snapshots::Memory;
use super::status::Status;
use super::workspace::Workspace;
use crate::config::checked_name;
use crate::launch::Purpose;
use crate::spec::{Fork, Plan, PlanKind};
use crate::state::Manifest;
use crate::vm::Lifetime;
use crate::{Error, Result};

const MAX_CHILDREN: usize = 256;

/// What [`Workspace::fork`] made.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Forked {
    /// Whether the children have their parent's memory. If not, they booted afresh on copies of its disks.
    pub memory: bool,
    /// The status of each child, in the order that they were named.
    pub workspaces: Vec<Status>,
}

impl Workspace {
    /// Creates and starts workspaces with these names, each a copy of this one as it is now. They do not depend
    /// on it afterwards. If one cannot start, all are deleted.
    pub fn fork(&self, names: impl IntoIterator<Item = impl Into<String>>, fork: &Fork) -> Result<Forked> {
        let control = self.running_guest("fork")?;
        let context = &self.context;
        // A plan can be large, so each is made only as it is needed.
        let plan = |name: &String| {
            Plan::new(
                context.plan_context(),
                &fork.spec(&self.name, name.clone(), &self.caller),
                &[],
                PlanKind::Fork,
            )
        };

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
                "Give a number of names in that range.",
            ));
        }

        let parent = control.folder.definition()?;
        // Check that the children's settings are valid before taking the snapshot.
        plan(&names[0])?.inherit(parent, Default::default(), false)?;
        let claims = names.iter().map(|name| context.claim(name)).collect::<Result<Vec<_>>>()?;
        let (snapshot, secrets) =
            self.capture(&control, false, Memory::unless_secret(fork.includes_secrets()))?;
        let memory = Manifest::read(snapshot.path(), &control.folder)?.has_memory;

        let queue = parking_lot::Mutex::new(names.iter().zip(claims));
        let created = parking_lot::Mutex::new(Vec::new());
        // A closure, so that the queue is not locked for the body of the loop.
        let next = || queue.lock().next();
        let start_children = || {
            while let Some((name, scratch)) = next() {
                let plan = &plan(name)?;
                let mut draft =
                    context.draft_child(plan, scratch, &control.folder, snapshot.path(), false)?;
                if plan.connectivity.secrets.is_empty() {
                    draft.boot.inherited.secrets = secrets.clone();
                }
                let purpose =
                    Purpose::work(Lifetime::Detached, draft.boot.record.event.identity.clone(), &self.caller);
                let (boot, owner) = draft.keep(context)?;
                created.lock().push(self.sibling(name)?);
                boot.launch(context, || Ok(owner), purpose)?;
            }
            Ok(())
        };
        // After a failure, emptying the queue stops the other workers.
        let worker = || start_children().inspect_err(|_: &Error| queue.lock().by_ref().for_each(drop));

        let extra_threads = if names.len() == 1 {
            0
        } else {
            std::thread::available_parallelism().map_or(1, NonZero::get) - 1
        };
        let started = std::thread::scope(|scope| {
            let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, worker).ok();
            let threads: Vec<_> = (0..extra_threads.min(names.len() - 1)).filter_map(spawn).collect();
            let mut result = worker();
            for thread in threads {
                let joined = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                result = result.and(joined);
            }
            result
        });
        if let Err(error) = started {
            for child in created.lock().iter() {
                let _ = child.delete(true);
            }
            return Err(error);
        }

        // The children exist, whether or not their parent still does.
        let _ = self.record_event(&control, &format!("it was forked into {:.500}", names.join(", ")));
        let workspaces = names.iter().map(|name| self.sibling(name)?.status()).collect::<Result<_>>()?;
        Ok(Forked { memory, workspaces })
    }
}
