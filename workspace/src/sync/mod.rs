//! Copying host folders into a workspace, and syncing its changes back.
//!
//! [`select_files`] chooses what to copy, and [`copy_in`] writes that to a disk. The disk is then frozen under a layer,
//! and so is also the [`baseline`] that changes are measured from. The [`guest_changes`] asks the guest what is there
//! now, and trusts nothing but the names and bytes. [`patch`] shows the result, and [`apply`] puts it on
//! the host, which it reaches only through [`host_tree`].

mod apply;
mod baseline;
mod changes;
mod copy_in;
mod git;
mod guest_changes;
mod host_tree;
mod item;
mod links;
mod options;
mod patch;
mod report;
mod rules;
mod select_files;
mod unsynced;

pub use self::baseline::Baseline;
pub use self::changes::choose_folders;
pub use self::copy_in::copy_to_disk;
pub use self::git::{GuestGit, is_reserved_for_git, write_bundle};
pub use self::host_tree::HostTree;
pub use self::options::SyncOptions;
pub use self::report::{Change, ChangeKind, Diff, FolderDiff, SkipReason, Skipped, summarize_paths};
pub use self::rules::Patterns;
pub use self::select_files::Mount;
pub use self::unsynced::{find_unsynced, has_writable_folder, refuse_if_unsynced};
