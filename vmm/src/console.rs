//! The end of a guest's console, and what it says about how the guest stopped.
//!
//! Without ACPI, a panic, a reboot and a power-off look alike to the hypervisor, and a halt looks
//! like idling. The kernel prints a message for each on its console. A guest can forge that message, but
//! only to stop itself.

use std::collections::VecDeque;

const KEPT_BYTES: usize = 16 << 10;

/// The kind of panic or halt message that a kernel printed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum KernelExit {
    /// It panicked, and will reset once it has printed the details.
    Panic,
    /// It halted or powered off, and its vCPUs will now idle for ever.
    Halt,
}

const STOP_MESSAGES: [(&[u8], KernelExit); 4] = [
    (b"Kernel panic - not syncing", KernelExit::Panic),
    (b"reboot: System halted", KernelExit::Halt),
    (b"reboot: Power down", KernelExit::Halt),
    (b"reboot: Power off not available", KernelExit::Halt),
];

/// The last 16 KiB of a console.
#[derive(Debug, Default)]
pub struct Tail {
    bytes: VecDeque<u8>,
    kernel_exit: Option<KernelExit>,
}

impl Tail {
    /// Takes more of the console's output.
    pub fn push(&mut self, output: &[u8]) {
        for &byte in output {
            if self.bytes.len() == KEPT_BYTES {
                self.bytes.pop_front();
            }
            self.bytes.push_back(byte);
            let ends_with =
                |message: &[u8]| self.bytes.iter().rev().take(message.len()).eq(message.iter().rev());
            if let Some((_, meaning)) = STOP_MESSAGES.iter().find(|(message, _)| ends_with(message)) {
                self.kernel_exit = Some(*meaning);
            }
        }
    }

    /// The kernel's panic or halt message, if it has printed one.
    pub fn kernel_exit(&self) -> Option<KernelExit> {
        self.kernel_exit
    }

    /// The last `count` lines that are not blank. They are the guest's text: escape them for display.
    pub fn lines(&self, count: usize) -> Vec<String> {
        let text = String::from_utf8_lossy(&Vec::from(self.bytes.clone())).into_owned();
        let lines: Vec<_> = text.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
        lines[lines.len().saturating_sub(count)..].iter().map(|line| line.to_string()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_message_is_found_across_writes_and_outlives_a_flood() {
        let mut tail = Tail::default();
        tail.push(b"[    1.0] Kernel panic - no");
        assert_eq!(tail.kernel_exit(), None);
        tail.push(b"t syncing: test\r\n");
        tail.push(&b"noise\r\n".repeat(100_000));
        tail.push(b"\r\nlast\r\n");
        assert_eq!(tail.kernel_exit(), Some(KernelExit::Panic));
        assert_eq!(tail.lines(2), ["noise", "last"]);
        assert_eq!(tail.bytes.len(), KEPT_BYTES);
    }
}
