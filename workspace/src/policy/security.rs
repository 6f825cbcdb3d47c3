//! The operator's floor on security.

use super::denied;
use crate::Result;
use crate::config::{Safeguards, Security, SecurityOptions};

impl Safeguards {
    /// It is an error if these leave a command anything that the operator's profile would not.
    pub(crate) fn check_no_looser(&self, floor: Option<Security>) -> Result<()> {
        let least = SecurityOptions { security: floor, ..SecurityOptions::default() }.checked()?.limits();
        let ours = self.limits();
        let [kept, most] = [ours.capabilities, least.capabilities].map(|bits| bits.unwrap_or(u64::MAX));
        // These two mean more than their limits say: one takes from the host, and one has no network.
        let is = |profile| (self.profile == Some(profile), floor == Some(profile));
        let is_looser = kept & !most != 0
            || least.no_new_privileges && !ours.no_new_privileges
            || is(Security::Permissive) == (true, false)
            || is(Security::Restrictive) == (false, true);
        let what =
            floor.map_or("--security permissive".into(), |floor| format!("less security than {floor}"));
        if is_looser { Err(denied(what, "another --security")) } else { Ok(()) }
    }
}
