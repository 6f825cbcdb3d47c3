//! New workspaces that go on from a snapshot, or from another workspace as it is now.

use std::num::NonZero;

use schemars::JsonSchema;
use serde::Serialize;

use super::status::Status;
use super::workspace::Workspace;
use crate::config::checked_name;
use crate::launch::Purpose;
use crate::spec::{Fork, Plan};
use crate::state::Manifest;
use crate::vm::Lifetime;
use crate::{Error, Result};

const MAX_CHILDREN: usize = 256;

/// What [`Workspace::fork`] made.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Forked {
    /// Whether they go on with their parent's memory. If not, they have booted afresh on its disks.
    pub memory: bool,
    /// Each of them, in the order that they were named.
    pub workspaces: Vec<Status>,
}

impl Workspace {
    /// Makes and starts workspaces with these names, each of which goes on from where this one is now. They
    /// owe nothing to it afterwards. If one cannot start, none is left.
    pub fn fork(&self, names: impl IntoIterator<Item = impl Into<String>>, fork: &Fork) -> Result<Forked> {
        let (remote, context) = (self.remote("fork")?, &self.context);
        // A plan can be large, so each is made only as it is needed.
        let plan = |name: &String| {
            Plan::new(context.for_plans(), &fork.spec(&self.name, name.clone(), &self.caller), &[], "fork")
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
                "Give that many names.",
            ));
        }
        let parent = remote.folder.definition()?;
        plan(&names[0])?.inherit(parent, Default::default(), false)?;
        let claims = names.iter().map(|name| context.claim(name)).collect::<Result<Vec<_>>>()?;
        let (snapshot, secrets) = self.capture(&remote, false, fork.includes_secrets())?;
        let memory = Manifest::read(snapshot.path(), &remote.folder)?.has_memory;

        let work = parking_lot::Mutex::new(names.iter().zip(claims));
        let (made, next) = (parking_lot::Mutex::new(Vec::new()), || work.lock().next());
        let worker = || {
            while let Some((name, scratch)) = next() {
                let plan = &plan(name)?;
                let mut draft = context.draft_child(plan, scratch, &remote.folder, snapshot.path(), false)?;
                if plan.connectivity.secrets.is_empty() {
                    draft.boot.secrets = secrets.clone();
                }
                let purpose =
                    Purpose::work(Lifetime::Detached, draft.boot.record.event.identity.clone(), &self.caller);
                let (boot, owner) = draft.keep(context)?;
                made.lock().push(self.sibling(name)?);
                boot.launch(context, || Ok(owner), purpose)?;
            }
            Ok(())
        };
        let worker = || worker().inspect_err(|_: &Error| work.lock().by_ref().for_each(drop));
        let helpers = if names.len() == 1 {
            0
        } else {
            std::thread::available_parallelism().map_or(1, NonZero::get) - 1
        };
        let started = std::thread::scope(|scope| {
            let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, worker).ok();
            let helpers: Vec<_> = (0..helpers.min(names.len() - 1)).filter_map(spawn).collect();
            let own = worker();
            helpers
                .into_iter()
                .map(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .fold(own, Result::and)
        });
        started.inspect_err(|_| made.lock().iter().for_each(|child| _ = child.delete(true)))?;

        // The children exist, whether or not their parent still does.
        let _ = self.note_event(&remote, &format!("it was forked into {:.500}", names.join(", ")));
        let workspaces = names.iter().map(|name| self.sibling(name)?.status()).collect::<Result<_>>()?;
        Ok(Forked { memory, workspaces })
    }
}
