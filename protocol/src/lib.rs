//! Messages between the host and the guest's init, carried over vsock.
//!
//! Init opens one [`control`] connection as soon as it runs. The host opens one [`exec`]
//! connection for each command and one [`agent`] connection for each other job, such as copying a
//! [`tree`] of files, so bulk data never delays control. All carry [`frame`]s.
//!
//! Saved memory holds the init that it was saved with, so a host must work with the init of every release.
//! The protocol grows in two ways, and no encoding is ever changed:
//!
//! - A message gains a field at its very end, if the other side can do without it. An older reader ignores what
//!   follows the fields that it knows, and a newer one reads the field with `appended`.
//! - A request is added at the end of its enum, with a [`Feature`] that the host checks before it sends it.
//!
//! This crate is not a stable interface for other programs.

pub mod agent;
pub mod control;
pub mod exec;
mod features;
pub mod folder;
pub mod frame;
pub mod job;
pub mod tree;
pub mod tunnel;
pub mod user_files;

use serde::{Deserialize, Deserializer};

pub use features::{Feature, Features};

/// Identifies this protocol in init's greeting and in stored records. Additions do not change it.
pub const VERSION: u32 = 6;

/// The host port that init connects to. It accepts one connection, which init makes before any
/// other process exists, so no workload can pose as init.
pub const CONTROL_PORT: u32 = 1;

/// The guest port on which init accepts commands.
pub const EXEC_PORT: u32 = 2;

/// The guest port on which init accepts agent requests.
pub const AGENT_PORT: u32 = 3;

/// The command line with which init's own program serves SFTP on its stdin and stdout.
pub const SFTP_SERVER: [&str; 2] = ["/proc/self/exe", "sftp-server"];

/// Reads a field that was added to the end of a message. From an older sender it takes its default.
fn appended<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(source: D) -> Result<T, D::Error> {
    Ok(T::deserialize(source).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use crate::control::{Reply, Request};
    use crate::exec::{Event, Outcome};

    /// Decodes a message of the first release, and checks that today's encoding starts with the same bytes.
    fn decode<M: serde::Serialize + serde::de::DeserializeOwned>(first_release: &[u8]) -> M {
        let message = postcard::from_bytes(first_release).unwrap();
        assert!(postcard::to_stdvec(&message).unwrap().starts_with(first_release));
        message
    }

    #[test]
    fn messages_of_the_first_release_keep_their_encoding() {
        let ended = decode(&[1, 1, 9, 1]);
        assert!(matches!(
            ended,
            Event::Ended { outcome: Outcome::Signaled(9), oom_killed: true, full_disk: None, job: None }
        ));

        let volumes = b"\x01\x01v\x01f\x02/m\x00\x01";
        let secrets = b"\x01\x01K\x01x";
        let parts: [&[u8]; 6] =
            [b"\x01\x01h\x05\x00", &[7; 32], b"\x01\x01i\x01w\x00", volumes, b"\x01/\x01u\x00\x00", secrets];
        let Request::Configure(configuration) = decode(&parts.concat()) else { panic!() };
        assert_eq!(configuration.secrets, [("K".into(), b"x".into())]);
        assert!(configuration.extras.tmpfs.is_empty() && !configuration.sends_log);

        let Reply { outcome, features, .. } = decode(b"\x01\x02no");
        assert_eq!((outcome, features), (Err("no".into()), crate::Features::default()));
    }
}
