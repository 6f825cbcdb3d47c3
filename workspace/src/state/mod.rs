//! What is stored for each workspace.
//!
//! ```text
//! workspace.json   its definition, which never changes
//! state.json       its state, and what it last booted
//! result.json      how its command ended
//! events.jsonl     every event
//! egress.json      its egress rules and added authorities, once they have been changed
//! egress.trusted   exists once a start has given the guest those authorities
//! egress.lock      locked by whoever is changing those
//! egress.jsonl     every decision by those rules
//! authority.json   the certificate authority for its secrets' hosts
//! output.log       its console and its command's output
//! disk.ext4        its writable disk
//! volumeN.ext4     the disk made from each bundle or folder
//! volumeN.json     with volumeN.synced and .bundled, what a folder's changes are measured from
//! layers.json      the layers over those disks, once a snapshot has frozen them
//! *.qcow2          those layers
//! snapshots/TAG/   each snapshot
//! undo/            its disks as they were, until a start that goes back to a snapshot has succeeded
//! origin/          the saved memory that it runs from
//! quarantine.json  the event that quarantined it, until it is released
//! served           present if a server's caller made it
//! warrant.json     why a supervisor that did not answer was killed
//! reserve          space to give up, so that an end can be recorded on a full disk
//! *.stamp          what its kernel and root filesystem looked like when they were last hashed
//! supervisor.lock  locked by its supervisor while that lives
//! control.sock     where that supervisor listens
//! ```
//!
//! A folder is built under `runs/`, and renamed into `workspaces/` once it is whole. To be deleted
//! it is renamed back. Whatever is under `runs/` with no owner is collected, so a kill at any point
//! leaves either a whole workspace or none.

mod blanks;
mod connectivity;
mod definition;
mod disks;
mod event;
mod folder;
mod journal;
mod layout;
mod locks;
mod log;
mod memory;
mod quarantine;
mod reclaim;
mod result;
mod snapshot;
mod transitions;
mod undo;

pub use self::blanks::copy_sparse;
pub use self::connectivity::{Connectivity, Listener, Secret, Source};
pub use self::definition::{Base, Definition, Text, Volume};
pub use self::disks::{Freeze, ROOT_DISK, Stack, bundle_name, link, volume_serial};
pub use self::event::{Event, Identity};
pub use self::folder::Folder;
pub use self::journal::{Journal, Record, Warrant};
pub use self::locks::lock_within;
pub use self::log::{Bookmark, Log, LogReader};
pub use self::memory::{DISKS_STILL_OPEN, SavedMachine, Stamped};
pub use self::result::{Transcript, WorkloadResult};
pub use self::snapshot::Manifest;
pub use self::transitions::State;
