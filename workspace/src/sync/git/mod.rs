//! What copying a folder and syncing it need to know about git.
//!
//! The host's git is never run. A folder may come from a stranger, and git runs what a repository's settings say.

mod bundle;
mod commits;
mod config;
mod contents;
mod fast_forward;
mod objects;
mod receive_commits;
mod references;
mod reftable;
mod repository;
mod reserved;
mod send_commits;

pub use self::bundle::write_bundle;
pub use self::commits::{GuestGit, object_ids_in, saved_tips, unsaved_commits};
pub use self::contents::{Contents, contents};
pub use self::receive_commits::receive_commits;
pub use self::repository::{Index, Repository, working_tree};
pub use self::reserved::{
    is_git_dir_at, is_in_git, is_named_git, is_reserved_for_git, remove_git_edits, repository_of_reference,
};
pub use self::send_commits::send_commits;
