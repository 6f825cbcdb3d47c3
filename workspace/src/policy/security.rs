//! The operator's floor on security.

use super::denied;
use crate::Result;
use crate::config::{Safeguards, Security, SecurityOptions};

impl Safeguards {
    /// Fails if these safeguards allow a command anything that the operator's profile `floor` would not.
    pub(crate) fn check_at_least(&self, floor: Option<Security>) -> Result<()> {
        let required = SecurityOptions { security: floor, ..SecurityOptions::default() }.checked()?.limits();
        let ours = self.limits();
        let kept_capabilities = ours.capabilities.unwrap_or(u64::MAX);
        let allowed_capabilities = required.capabilities.unwrap_or(u64::MAX);

        // Two profiles mean more than their limits say: permissive takes from the host, and restrictive has no network.
        let adds_permissive =
            self.profile == Some(Security::Permissive) && floor != Some(Security::Permissive);
        let drops_restrictive =
            floor == Some(Security::Restrictive) && self.profile != Some(Security::Restrictive);
        let is_looser = kept_capabilities & !allowed_capabilities != 0
            || required.no_new_privileges && !ours.no_new_privileges
            || adds_permissive
            || drops_restrictive;

        let what =
            floor.map_or("--security permissive".into(), |floor| format!("less security than {floor}"));
        if is_looser { Err(denied(what, "another --security")) } else { Ok(()) }
    }
}
