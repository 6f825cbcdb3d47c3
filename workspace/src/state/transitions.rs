//! The states of a workspace, and the one table of what may follow each.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::State::*;
use crate::{Error, ErrorKind};

/// A workspace's lifecycle state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// It has been created, and never started.
    Prepared,
    /// It is booting.
    Starting,
    /// It can run commands.
    Running,
    /// Its vCPUs and devices are stopped, and its memory is kept.
    Paused,
    /// It is ending its processes and writing out its disks.
    Stopping,
    /// It was halted, by a caller or its time to live.
    Halted,
    /// It was stopped or killed, or it exited successfully.
    Stopped,
    /// It failed. The event says why.
    Failed,
    /// It is frozen or ended, and nothing may run in it until it is released.
    Quarantined,
    /// Its memory is saved on the host's disk, and it has no VM. Using it wakes it.
    Suspended,
}

/// The states that may follow each state. `Quarantined` is absent: it is a marker on top of any of these.
const TRANSITIONS: [(State, &[State]); 9] = [
    (Prepared, &[Starting]),
    (Starting, &[Running, Stopping, Stopped, Failed]),
    (Running, &[Paused, Suspended, Stopping, Stopped, Failed]),
    (Paused, &[Running, Suspended, Stopping, Stopped, Failed]),
    (Stopping, &[Halted, Stopped, Failed]),
    (Halted, &[Starting]),
    (Stopped, &[Starting]),
    (Failed, &[Starting]),
    (Suspended, &[Starting, Stopped]),
];

impl State {
    /// Whether it has a supervisor and a VM. One that is quarantined may too, which its [`pid`](crate::Status::pid) shows.
    pub fn is_live(self) -> bool {
        matches!(self, Starting | Running | Paused | Stopping)
    }

    pub(crate) fn may_become(self, next: Self) -> bool {
        TRANSITIONS.iter().any(|(from, to)| *from == self && to.contains(&next))
    }

    /// The error for a `verb` that cannot be applied in this state.
    pub(crate) fn refuses(self, verb: &str, name: &str) -> Error {
        let remedy = match self {
            Starting => "Wait until it is running.".into(),
            Running if verb == "start" => format!("Use it with `microagent exec {name}`, or halt it first."),
            Running => format!("Halt it first with `microagent halt {name}`."),
            Paused => format!("Resume it with `microagent resume {name}`, or halt it."),
            Quarantined => format!("Release it with `microagent quarantine {name} --release`."),
            Suspended => format!("Wake it with `microagent start {name}`."),
            Stopping => format!("Wait for it with `microagent wait {name}`."),
            Prepared | Halted | Stopped | Failed => format!("Start it with `microagent start {name}`."),
        };
        Error::new(ErrorKind::Conflict, format!("cannot {verb} {name}, because it is {self}"), remedy)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_workspace_can_always_end_and_any_other_can_start() {
        for (state, _) in TRANSITIONS {
            assert_eq!(
                [state.may_become(Failed), state.may_become(Stopped)],
                [state.is_live(), state.is_live() || state == Suspended],
                "{state}"
            );
            assert_eq!(state.may_become(Starting), !state.is_live(), "{state}");
        }
    }
}
