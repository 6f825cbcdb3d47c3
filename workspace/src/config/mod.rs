//! Validated values: names, sizes, network rules, security, commands and references to secrets.

mod attached_device;
mod backend;
mod build;
mod caller_identity;
mod egress;
mod environment;
mod exec;
mod hosts_and_tmpfs;
mod json_forms;
mod macros;
mod merge;
mod name;
mod network_options;
mod network_settings;
mod os_text;
mod placed_file;
mod pull_policy;
mod resources;
mod secret;
mod secret_value;
mod security;
mod signal_names;
mod supervision;
mod text_file;
mod units;
mod volume;
mod volume_options;

pub use self::attached_device::AttachedDevice;
pub use self::backend::{Backend, Isolation};
pub use self::build::{Build, BuildOption};
pub use self::caller_identity::{Caller, Identity};
pub use self::egress::{Egress, egress_rule};
pub use self::environment::{Environment, Variable, Variables};
pub use self::exec::{Exec, Signal, Stream, TerminalSize};
pub use self::hosts_and_tmpfs::Extras;
pub use self::json_forms::{Cpus, Mib, Pairs, Time, deserialize_pairs};
pub(crate) use self::macros::{from_string, setters};
pub(crate) use self::merge::{Overlay, overlay};
pub use self::name::{checked_name, guest_path, is_reserved};
pub use self::network_options::{
    NetworkMode, Networking, check_connectivity, check_forwards, forward, listener, name_server, parsed,
    repeated,
};
pub use self::network_settings::{Connectivity, Listener, SecretSource, StoredSecret};
pub use self::os_text::Text;
pub use self::placed_file::{PlacedFile, parse_mode};
pub use self::pull_policy::PullPolicy;
pub use self::resources::{
    CPUS, DISK_MIB, MAX_DISK_MIB, MEMORY_MIB, Profile, Resources, check_sizes, checked_disk_mib,
    host_memory_mib, resize, within,
};
pub use self::secret::{MAX_SECRETS, Secret, Secrets, parse_secret_source};
pub use self::security::{PROJECT, Safeguards, Security, SecurityOptions, current_folder, current_project};
pub use self::signal_names::signal_number;
pub use self::supervision::{Health, HealthOption, Probe, Restart};
pub use self::text_file::read_text;
pub use self::units::{check_count, parse_cpus, parse_mib, parse_pair};
pub use self::volume::{MAX_VOLUMES, StoredVolume, Volume, VolumeKind, check_ext4, regular_file};
pub use self::volume_options::NamedVolume;
