//! What is stored for each workspace.
//!
//! ```text
//! workspace.json   its definition, which never changes
//! state.json       its state, and what it last booted
//! result.json      how its command ended
//! events.jsonl     every event
//! egress.json      its egress rules and added CA certificates, once they have been changed
//! egress.trusted   exists once a start has given the guest those certificates
//! egress.lock      locked while egress.json is being changed
//! egress.jsonl     every decision by the egress rules
//! ports.json       its published ports, once they have changed
//! authority.json   the certificate authority for its secrets' hosts
//! output.log       its console and its command's output
//! disk.ext4        its writable disk
//! volumeN.ext4     the disk made from each bundle or folder
//! volumeN.json     with volumeN.log and others, what a folder's changes are measured from
//! layers.json      the layers over those disks, once a snapshot has frozen them
//! *.qcow2          those layers
//! snapshots/TAG/   each snapshot
//! undo/            its earlier disks, kept until a rollback to a snapshot has succeeded
//! origin/          the saved memory that it runs from, or is suspended in
//! quarantine.json  the event that quarantined it, until it is released
//! served           present if a server's caller made it
//! warrant.json     why a supervisor that did not answer was killed
//! reserve          space to release, so that the final state can be recorded on a full disk
//! *.stamp          the cached hashes of its kernel and root filesystem
//! supervisor.lock  locked by its supervisor while that lives
//! control.sock     where that supervisor listens
//! waker.sock       where the process that holds its ports listens, while it is suspended
//! in-use.lock      locked by each caller that is using its guest
//! ```
//!
//! A folder is built under `runs/`, and renamed into `workspaces/` once it is whole. To be deleted
//! it is renamed back. Whatever is under `runs/` with no owner is collected, so a kill at any point
//! leaves either a whole workspace or none.

mod baselines;
mod blanks;
mod capacity;
mod definition;
mod disks;
mod egress_log;
mod event;
mod hash_cache;
mod journal;
mod locks;
mod log;
mod ports;
mod quarantine;
mod reclaim;
mod result;
mod rollback_backup;
mod saved_machine;
mod snapshot;
mod socket;
mod sparse;
mod state_dir;
mod transitions;
mod workspace_dir;

pub use self::baselines::{baseline_names, share_baselines};
pub use self::capacity::Capacity;
pub use self::definition::{Base, Definition, WorkloadStreams};
pub use self::disks::{DiskStack, Freeze, ROOT_DISK, bundle_name, link, volume_serial};
pub use self::egress_log::{Action, Decision, DenialWatch};
pub use self::event::Event;
pub use self::hash_cache::{Stamp, hash_file, hash_if_changed};
pub use self::journal::{Durability, Journal, KillNote, Record, Suspension};
pub use self::locks::lock_within;
pub use self::log::{Log, LogReader, json_lines};
pub use self::ports::Port;
pub use self::result::{FullDisk, WorkloadResult};
pub use self::saved_machine::{FileIdentity, NewMemory, SavedMachine, seal};
pub use self::snapshot::Manifest;
pub use self::socket::DISMISS;
pub use self::sparse::{copy_sparse, data_extents};
pub use self::state_dir::StateDir;
pub use self::transitions::State;
pub use self::workspace_dir::WorkspaceDir;
