//! All the workspaces of a host.

use std::collections::BTreeMap;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::host::Host;
use crate::config::{Backend, NetworkMode, Profile, Restart, from_string};
use crate::error::Cannot;
use crate::state::{State, WorkspaceDir};
use crate::{Error, ErrorKind, Result};

/// One workspace in a list.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Listing {
    /// The workspace's name.
    pub name: String,
    /// The workspace's state.
    pub state: State,
    #[serde(skip)]
    is_live: bool,
    /// The back end that runs it, or last did.
    pub backend: Backend,
    /// The preset size that the workspace was created with.
    pub profile: Profile,
    /// When `supervise` restarts the workspace.
    pub restart: Restart,
    /// The network mode.
    pub network: NetworkMode,
    /// When the workspace entered its state, in RFC 3339 form.
    pub observed_at: String,
    /// The image, or the path of the root filesystem.
    pub image: String,
    /// The workspace's labels.
    pub labels: BTreeMap<String, String>,
}

/// A condition on workspaces. It parses from `label=KEY` and `label=KEY=VALUE`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum Filter {
    /// The workspace has this label, with this value if one is given.
    Label(String, Option<String>),
    /// The workspace has a VM.
    Live,
}

from_string!(Filter);

impl FromStr for Filter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.splitn(3, '=').collect::<Vec<_>>()[..] {
            [kind, key, ref value @ ..] if kind.eq_ignore_ascii_case("label") && !key.is_empty() => {
                Ok(Self::Label(key.into(), value.first().map(|value| value.to_string())))
            }
            _ => Err(Error::invalid(
                "a filter is label=KEY or label=KEY=VALUE",
                "For example, --filter label=team=ml.",
            )),
        }
    }
}

impl Filter {
    fn matches(&self, listing: &Listing) -> bool {
        match self {
            Self::Label(key, wanted) => listing
                .labels
                .get(key)
                .is_some_and(|value| wanted.as_ref().is_none_or(|wanted| wanted == value)),
            Self::Live => listing.is_live,
        }
    }
}

impl Host {
    /// The workspaces and runs that meet every filter, by name. One whose files cannot be read is
    /// left out, with a notice.
    pub fn workspaces(&self, filters: &[Filter]) -> Result<Vec<Listing>> {
        let mut listings = Vec::new();
        for folder in self.context.state.folders().cannot("list the workspaces")? {
            if !self.context.policy.sees(&folder) {
                continue;
            }
            match describe(&folder) {
                Ok(listing) if filters.iter().all(|filter| filter.matches(&listing)) => {
                    listings.push(listing)
                }
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) if error.is_retryable() => return Err(error),
                Err(error) => {
                    self.context.progress.notice(&format!("{} is not listed: {error}", folder.name()))
                }
            }
        }
        Ok(listings)
    }
}

fn describe(folder: &WorkspaceDir) -> Result<Listing> {
    let (record, _) = folder.observe()?;
    let definition = folder.definition()?;
    let event = folder.quarantine().visible_event(&record);
    Ok(Listing {
        is_live: record.state().is_live(),
        name: folder.name().into(),
        state: event.state,
        backend: record.event.identity.backend,
        profile: definition.profile,
        restart: definition.restart,
        network: definition.connectivity.mode,
        observed_at: event.observed_at,
        image: definition.base.describe(),
        labels: definition.labels,
    })
}
