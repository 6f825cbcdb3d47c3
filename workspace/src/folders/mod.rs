//! Folders of the host that a workspace has a copy of, and the way back for what it changes.
//!
//! [`intake`] copies a folder to a disk, which is then frozen under a layer, and so is also the
//! [`baseline`] that changes are measured from. The [`survey`] asks the guest what is there now, and
//! believes none of it beyond the names and bytes. [`patch`] shows the result, and [`apply`] puts it on
//! the host, through the one door that is [`host_tree`].

mod apply;
mod baseline;
mod bundle;
mod host_tree;
mod intake;
mod item;
mod patch;
mod report;
mod repositories;
mod rules;
mod survey;

pub use self::apply::{apply, find_conflicts};
pub use self::baseline::{Baseline, share_baselines};
pub use self::bundle::write_bundle;
pub use self::intake::copy_to_disk;
pub use self::report::{Change, ChangeKind, Diff, FolderDiff, SkipReason, Skipped};
pub use self::rules::exclusions;
pub use self::survey::{Findings, Survey};
