//! Says why a guest ended when nobody asked it to.

use std::time::Duration;

use vmm::confinement::forbidden_call;
use vmm::console::{KernelExit, Tail};

use super::children::ExitReport;
use crate::error::RUN_DOCTOR;
use crate::{Error, ErrorKind};

/// Enough for a panic's message and its call trace.
const CONSOLE_LINES: usize = 40;

/// In an error, the console's lines follow this.
pub const CONSOLE_HEADING: &str = "; its console ended with:";

/// The first sign of failure.
#[derive(Debug)]
pub enum Symptom {
    /// The guest halted or reset.
    Stopped,
    /// The guest halted or reset, and had no command of its own to cut short.
    PoweredOff,
    /// The machine's process went away.
    MachineLost,
    /// A connection to init broke, for this reason, and the guest ran on.
    LostInit(String),
    NeverReady(Duration),
    NeverStopped(Duration),
    /// QEMU did no work for this long, while the guest was booting.
    EmulatorStalled(Duration),
}

/// Returns the error to report, or `None` if the guest only powered itself off.
pub fn explain(symptom: Symptom, report: ExitReport) -> Option<Error> {
    use ErrorKind::{Permanent, PolicyDenied, Transient};
    let forbidden = report.statuses.first().and_then(|status| forbidden_call(*status, &report.console));
    let emulator_failed =
        report.statuses.get(1).and_then(|status| status.code()).is_some_and(|code| code != 0);

    let (kind, cause, remedy) = match symptom {
        _ if forbidden.is_some() => (
            PolicyDenied,
            format!(
                "the machine was stopped for a forbidden system call, {:.40}",
                forbidden.unwrap_or_default()
            ),
            "If a device of yours needs it, allow it in vmm/src/confinement/linux/machine.rs. If not, the guest may \
             have tried to escape: see SECURITY.md.",
        ),
        _ if report.console.kernel_exit() == Some(KernelExit::Panic) => (
            Permanent,
            format!("the guest's kernel panicked{}", first_fault(&report.console)),
            "If it ran out of memory, raise --memory. If you gave --kernel, try without it.",
        ),
        _ if emulator_failed => (Permanent, "QEMU failed".into(), "Check that it is QEMU 7.2 or later."),
        Symptom::PoweredOff => return None,
        Symptom::Stopped => (
            Permanent,
            "the guest stopped before the command ended".into(),
            "A command that powers off or reboots has no exit status, so let it exit instead.",
        ),
        Symptom::MachineLost => {
            let status = report.statuses.first().map_or("unknown".into(), ToString::to_string);
            (
                Transient,
                format!("the machine's process died ({status})"),
                "Check the host's free memory, then try again.",
            )
        }
        Symptom::LostInit(reason) => {
            (Permanent, format!("the connection to the guest broke: {reason}"), RUN_DOCTOR)
        }
        Symptom::NeverReady(wait) => {
            (Transient, format!("the guest was not ready after {} s", wait.as_secs()), RUN_DOCTOR)
        }
        Symptom::EmulatorStalled(wait) => (
            Permanent,
            format!(
                "QEMU stopped answering: it did nothing for {} s while the guest was booting",
                wait.as_secs()
            ),
            "Check that the QEMU on PATH is version 7.2 or later, or use a host with KVM.",
        ),
        Symptom::NeverStopped(wait) => (
            Permanent,
            format!("the guest had not shut down after {} s, so its power was cut", wait.as_secs()),
            "Start it again. Writes that it had not synced are lost.",
        ),
    };

    let console: String =
        report.console.lines(CONSOLE_LINES).iter().map(|line| format!("\n  {line}")).collect();
    let heading = if console.is_empty() { "" } else { CONSOLE_HEADING };
    Some(Error::new(kind, format!("{cause}{heading}{console}"), remedy))
}

/// Quotes the first line of an oops, which is long enough to push that line out of the tail that is shown.
fn first_fault(console: &Tail) -> String {
    let first = console
        .lines(usize::MAX)
        .into_iter()
        .find(|line| line.contains("] Oops: ") || line.contains("] BUG: "));
    first.map_or(String::new(), |line| format!(" after {line:?}"))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_violation_is_named_only_if_the_machine_died_of_one() {
        let explained = |code: i32| {
            let mut report =
                ExitReport { statuses: vec![ExitStatusExt::from_raw(code << 8)], ..ExitReport::default() };
            report.console.push(b"forbidden system call: forged\nforbidden system call: openat\n");
            explain(Symptom::MachineLost, report).unwrap()
        };
        assert!(
            explained(159)
                .to_string()
                .starts_with("the machine was stopped for a forbidden system call, openat;")
        );
        assert_eq!(
            [explained(159).kind(), explained(1).kind()],
            [ErrorKind::PolicyDenied, ErrorKind::Transient]
        );
    }
}
