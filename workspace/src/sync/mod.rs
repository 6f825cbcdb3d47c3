//! Copying host folders into a workspace, and carrying changes both ways.
//!
//! [`select_files`] chooses what to copy, and [`copy_in`] writes that to a disk. The disk is then frozen under a layer,
//! and so is also the [`baseline`] that changes are measured from. [`guest_changes`] asks the guest what is there
//! now, and trusts nothing but the names and bytes. [`host_changes`] does the same for the host, and [`patch`] shows
//! the result. A [`transfer`] then makes one side's edits in the other's [`tree`], and [`merge`]s where both have changed.

mod apply;
mod baseline;
mod baseline_log;
mod changes;
mod conflicts;
mod copy_in;
mod git;
mod guest_changes;
mod guest_tree;
mod host_changes;
mod host_tree;
mod item;
mod ledger;
mod links;
mod merge;
mod options;
mod patch;
mod push;
mod report;
mod rules;
mod select_files;
mod spool;
mod transfer;
mod tree;
mod unsynced;
mod watch;

pub use self::baseline::Baseline;
pub use self::changes::{choose_folders, sync};
pub use self::copy_in::copy_to_disk;
pub use self::git::{GuestGit, is_reserved_for_git, write_bundle};
pub use self::host_tree::HostTree;
pub use self::merge::Side;
pub use self::options::{PushOptions, SyncOptions};
pub use self::push::Pusher;
pub use self::report::{
    Branch, Change, ChangeKind, Diff, FolderDiff, Pushed, SkipReason, Skipped, summarize_paths,
};
pub use self::rules::Patterns;
pub use self::select_files::CopyRules;
pub use self::spool::Spool;
pub use self::unsynced::{find_unsynced, has_writable_folder, refuse_if_unsynced};
pub use self::watch::Watch;
