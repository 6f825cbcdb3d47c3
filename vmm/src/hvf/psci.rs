//! How a guest starts and stops its processors: PSCI 1.0 (Arm's DEN 0022).

use serde::{Deserialize, Serialize};

const VERSION: u32 = 0x8400_0000;
const CPU_SUSPEND: u32 = 0x8400_0001;
const CPU_OFF: u32 = 0x8400_0002;
const CPU_ON: u32 = 0x8400_0003;
const AFFINITY_INFO: u32 = 0x8400_0004;
const MIGRATE_INFO_TYPE: u32 = 0x8400_0006;
const SYSTEM_OFF: u32 = 0x8400_0008;
const SYSTEM_RESET: u32 = 0x8400_0009;
const FEATURES: u32 = 0x8400_000a;

/// In a function's number, this says that its arguments have 64 bits.
const WIDE: u32 = 1 << 30;

pub const NOT_SUPPORTED: i64 = -1;
const INVALID_PARAMETERS: i64 = -2;
const ALREADY_ON: i64 = -4;
const ON_PENDING: i64 = -5;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Power {
    On,
    Off,
    /// Another CPU has asked it to start, with these register values.
    Starting {
        pc: u64,
        x0: u64,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The caller gets this in `x0`.
    Answer(i64),
    /// The machine powers off or resets.
    Stop,
}

/// Carries out the call that processor `caller` made with `x0` to `x3`. `cpus` has each one's affinity.
pub fn call(cpus: &mut [(u64, Power)], caller: usize, [function, arguments @ ..]: [u64; 4]) -> Outcome {
    let function = function as u32;
    let [first, second, third] =
        arguments.map(|word| if function & WIDE == 0 { word & 0xffff_ffff } else { word });
    let target = cpus.iter_mut().find(|(affinity, _)| *affinity == first).map(|(_, power)| power);
    Outcome::Answer(match (function & !WIDE, target) {
        (VERSION, _) => 0x1_0000,
        // A processor may wake from standby for no reason.
        (CPU_SUSPEND, _) => 0,
        (CPU_OFF, _) => {
            cpus[caller].1 = Power::Off;
            0
        }
        (CPU_ON, Some(Power::On)) => ALREADY_ON,
        (CPU_ON, Some(Power::Starting { .. })) => ON_PENDING,
        (CPU_ON, Some(power)) => {
            *power = Power::Starting { pc: second, x0: third };
            0
        }
        (AFFINITY_INFO, Some(power)) if second == 0 => match power {
            Power::On => 0,
            Power::Off => 1,
            Power::Starting { .. } => 2,
        },
        (CPU_ON | AFFINITY_INFO, _) => INVALID_PARAMETERS,
        // There is no Trusted OS to migrate.
        (MIGRATE_INFO_TYPE, _) => 2,
        (SYSTEM_OFF | SYSTEM_RESET, _) => return Outcome::Stop,
        (FEATURES, _) => match first as u32 & !WIDE {
            VERSION..=AFFINITY_INFO | MIGRATE_INFO_TYPE | SYSTEM_OFF..=FEATURES => 0,
            _ => NOT_SUPPORTED,
        },
        _ => NOT_SUPPORTED,
    })
}

#[cfg(test)]
mod tests {
    use super::Outcome::{Answer, Stop};
    use super::*;

    #[test]
    fn a_processor_is_started_once_and_can_stop_itself() {
        let mut cpus = [(0, Power::On), (0x100, Power::Off)];
        let (on, info) = ([0xc400_0003, 0x100, 1 << 32, 7], [0xc400_0004, 0x100, 0, 0]);
        let outcomes = [info, on, on, info].map(|registers| call(&mut cpus, 0, registers));
        assert_eq!(outcomes, [Answer(1), Answer(0), Answer(-5), Answer(2)]);
        assert_eq!(cpus[1].1, Power::Starting { pc: 1 << 32, x0: 7 });

        cpus[1].1 = Power::On;
        assert_eq!([on, info].map(|registers| call(&mut cpus, 0, registers)), [Answer(-4), Answer(0)]);
        call(&mut cpus, 1, [0x8400_0002, 0, 0, 0]);
        assert_eq!(cpus.map(|(_, power)| power), [Power::On, Power::Off]);

        call(&mut cpus, 0, [0x8400_0003, 0xff_0000_0100, 0xff_0000_1000, u64::MAX]);
        assert_eq!(cpus[1].1, Power::Starting { pc: 0x1000, x0: 0xffff_ffff });
    }

    #[test]
    fn other_calls_change_no_processor() {
        for (registers, outcome) in [
            ([0x8400_0000, 0, 0, 0], Answer(0x1_0000)),
            ([0x8400_0006, 0, 0, 0], Answer(2)),
            ([0x8400_0008, 0, 0, 0], Stop),
            ([0x8400_0009, 0, 0, 0], Stop),
            ([0x8400_000a, 0xc400_0003, 0, 0], Answer(0)),
            ([0x8400_000a, 0x8000_0000, 0, 0], Answer(-1)),
            ([0xc400_0003, u64::MAX, 0, 0], Answer(-2)),
            ([0xc400_0004, 0, 1, 0], Answer(-2)),
            ([0x8600_ff01, 0, 0, 0], Answer(NOT_SUPPORTED)),
        ] {
            let mut cpus = [(0, Power::On)];
            assert_eq!((call(&mut cpus, 0, registers), cpus[0].1), (outcome, Power::On), "{registers:x?}");
        }
    }
}
