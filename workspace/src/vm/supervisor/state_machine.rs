//! Every decision about a VM's lifecycle, as inputs in and steps out. It does no I/O and reads no clock.

use std::time::{Duration, Instant};

use super::diagnosis::Symptom;
use crate::Error;
use crate::state::State;
use crate::vm::messages::{Launch, Lifetime, StopRequest};

/// Long enough for an emulated guest inside an emulated, overloaded host.
const BOOT_DEADLINE: Duration = Duration::from_secs(180);

/// A restored guest has only its disks to mount, and after this it is booted cold.
const WARM_DEADLINE: Duration = Duration::from_secs(45);

/// How long a guest gets to write out its disks, after its processes' grace period.
const SYNC_DEADLINE: Duration = Duration::from_secs(60);

/// How long to wait for a better reason, once a connection to init has broken.
const CRASH_REPORT_TIMEOUT: Duration = Duration::from_secs(20);

/// Something that has happened.
#[derive(Debug)]
pub enum Input {
    /// Init has mounted the root.
    GuestReady,
    /// The caller that launched the VM is done with it.
    CallerFinished(StopRequest),
    /// Anyone else wants the VM to end.
    Stop(StopRequest),
    /// Init has ended its processes and written out the disks.
    GuestShutDown,
    /// The guest's kernel has halted or reset.
    GuestStopped,
    /// A connection to init has broken, for this reason.
    ConnectionBroke(String),
    InitFailed(Error),
    Crashed(Symptom),
    /// The time that [`StateMachine::next_timer`] gave has come.
    Timer,
}

/// Something to do.
#[derive(Debug)]
pub enum Step {
    /// Take commands, record `Running`, start the workspace's own command and tell the caller.
    BecomeReady,
    RefuseConnections,
    RecordStopping(StopRequest),
    /// Wake the guest if it is paused, and tell init to shut down.
    ShutDownGuest {
        grace: Duration,
    },
    /// Do not try again, at the next boot, to grow the filesystem.
    GiveUpGrowingDisk,
    /// Cut the power. This is always the last step.
    Exit(Outcome),
}

/// Why a VM ends.
#[derive(Debug)]
pub enum Outcome {
    /// Its own caller asked.
    AsAsked(Box<StopRequest>),
    /// Someone else asked, or its own command ended.
    Interrupted(Box<StopRequest>),
    Failed(Error),
    /// The guest is in trouble, and its console may say more.
    Died(Symptom),
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

enum Phase {
    Booting,
    Running,
    /// Init has been told to shut down.
    ShuttingDown {
        request: Box<StopRequest>,
        caller_asked: bool,
    },
}

pub struct StateMachine {
    phase: Phase,
    /// Whether any disk outlasts the VM.
    has_durable_disk: bool,
    /// Whether the VM was started with no command of its own, so that powering off cuts nothing short.
    is_idle: bool,
    /// When to give up on the guest, and why.
    deadline: Option<(Instant, Symptom)>,
    /// When its time to live runs out.
    expiry: Option<Instant>,
}

impl StateMachine {
    pub fn new(launch: &Launch, now: Instant) -> Self {
        let ttl = launch.boot_record.as_ref().and_then(|record| record.ttl).filter(|ttl| !ttl.is_zero());
        Self {
            phase: Phase::Booting,
            has_durable_disk: launch.disks.iter().any(|disk| disk.access == devices::block::Access::Durable),
            is_idle: launch.lifetime == Lifetime::Detached && !launch.configuration.runs_workload,
            deadline: None,
            expiry: ttl.and_then(|ttl| now.checked_add(ttl)),
        }
    }

    pub fn begin_boot(&mut self, now: Instant, is_warm: bool) {
        let wait = if is_warm { WARM_DEADLINE } else { BOOT_DEADLINE };
        self.deadline = Some((now + wait, Symptom::NeverReady(wait)));
    }

    /// When [`Input::Timer`] is next due. The time to live does not end a boot, so `start` has something to report.
    pub fn next_timer(&self) -> Option<Instant> {
        let expiry = self.expiry.filter(|_| !matches!(self.phase, Phase::Booting));
        self.deadline.iter().map(|(at, _)| *at).chain(expiry).min()
    }

    /// When its time to live runs out.
    pub fn expiry(&self) -> Option<Instant> {
        self.expiry
    }

    /// The request that the guest is shutting down for, if it is.
    pub fn stop_request(&self) -> Option<&StopRequest> {
        match &self.phase {
            Phase::ShuttingDown { request, .. } => Some(request),
            _ => None,
        }
    }

    pub fn handle(&mut self, input: Input, now: Instant, is_quarantined: bool) -> Vec<Step> {
        match (input, &self.phase) {
            (Input::GuestReady, Phase::Booting) => {
                self.phase = Phase::Running;
                self.deadline = None;
                vec![Step::BecomeReady]
            }
            (Input::CallerFinished(request), _) => self.stop(request, true, now, is_quarantined),
            (Input::Stop(request), _) => self.stop(request, false, now, is_quarantined),
            (Input::GuestShutDown, Phase::ShuttingDown { request, caller_asked }) => {
                vec![exit(StopRequest::clone(request), *caller_asked)]
            }
            // A connection that breaks during a shutdown is only a part of it.
            (Input::ConnectionBroke(_) | Input::GuestReady, Phase::ShuttingDown { .. }) => Vec::new(),
            (Input::ConnectionBroke(reason), _) => self.await_crash_report(reason, now),
            (Input::GuestShutDown | Input::GuestReady, _) => {
                self.await_crash_report("init sent an unexpected message".into(), now)
            }
            (Input::GuestStopped, Phase::Running | Phase::ShuttingDown { .. }) if self.is_idle => {
                died(Symptom::PoweredOff)
            }
            (Input::GuestStopped, _) => died(Symptom::Stopped),
            (Input::InitFailed(error), _) => vec![Step::GiveUpGrowingDisk, Step::Exit(error.into())],
            (Input::Crashed(symptom), _) => died(symptom),
            (Input::Timer, _) => match self.deadline.take_if(|(at, _)| *at <= now) {
                Some((_, symptom)) => died(symptom),
                None => {
                    self.expiry = None;
                    self.stop(StopRequest::halt("its time to live ran out"), false, now, is_quarantined)
                }
            },
        }
    }

    fn await_crash_report(&mut self, reason: String, now: Instant) -> Vec<Step> {
        self.deadline = Some((now + CRASH_REPORT_TIMEOUT, Symptom::LostInit(reason)));
        Vec::new()
    }

    /// The first request decides how the VM ends, unless a later one cuts the power.
    fn stop(
        &mut self,
        request: StopRequest,
        caller_asked: bool,
        now: Instant,
        is_quarantined: bool,
    ) -> Vec<Step> {
        // A quarantined guest must not run again, even to shut down.
        if is_quarantined {
            return vec![exit(StopRequest { state: State::Stopped, grace: None, ..request }, false)];
        }
        let Some(grace) = request.grace else { return vec![exit(request, caller_asked)] };
        if let Phase::ShuttingDown { request: first, .. } = &mut self.phase {
            first.is_final |= request.is_final;
            return Vec::new();
        }

        if !self.has_durable_disk && grace.is_zero() {
            return vec![Step::RefuseConnections, exit(request, caller_asked)];
        }

        let mut steps = vec![Step::RefuseConnections, Step::RecordStopping(request.clone())];
        if matches!(self.phase, Phase::Booting) {
            steps.push(exit(request, caller_asked));
        } else {
            let wait = grace + SYNC_DEADLINE;
            self.deadline = Some((now + wait, Symptom::NeverStopped(wait)));
            self.phase = Phase::ShuttingDown { request: request.into(), caller_asked };
            steps.push(Step::ShutDownGuest { grace });
        }
        steps
    }
}

fn exit(request: StopRequest, caller_asked: bool) -> Step {
    Step::Exit(if caller_asked {
        Outcome::AsAsked(request.into())
    } else {
        Outcome::Interrupted(request.into())
    })
}

fn died(symptom: Symptom) -> Vec<Step> {
    vec![Step::Exit(Outcome::Died(symptom))]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A state machine, and a clock that moves only when it is told to.
    struct Vm {
        machine: StateMachine,
        now: Instant,
        is_quarantined: bool,
    }

    impl Vm {
        fn booting() -> Self {
            let machine = StateMachine {
                phase: Phase::Booting,
                has_durable_disk: true,
                is_idle: false,
                deadline: None,
                expiry: None,
            };
            let mut vm = Self { machine, now: Instant::now(), is_quarantined: false };
            vm.machine.begin_boot(vm.now, false);
            vm
        }

        fn running() -> Self {
            let mut vm = Self::booting();
            assert_eq!(vm.give(Input::GuestReady), ["BecomeReady"]);
            vm
        }

        fn give(&mut self, input: Input) -> Vec<String> {
            let describe = |step| match step {
                Step::RecordStopping(_) => "RecordStopping".into(),
                Step::Exit(Outcome::AsAsked(request)) => format!("{} as asked", request.state),
                Step::Exit(Outcome::Interrupted(request)) => format!("{}: {}", request.state, request.detail),
                Step::Exit(Outcome::Died(symptom)) => format!("{symptom:?}"),
                Step::Exit(Outcome::Failed(error)) => error.to_string(),
                step => format!("{step:?}"),
            };
            self.machine.handle(input, self.now, self.is_quarantined).into_iter().map(describe).collect()
        }

        fn wait_for_timer(&mut self) -> Vec<String> {
            self.now = self.now.max(self.machine.next_timer().unwrap());
            self.give(Input::Timer)
        }
    }

    const SHUTDOWN: [&str; 3] = ["RefuseConnections", "RecordStopping", "ShutDownGuest { grace: 10s }"];

    fn halt() -> Input {
        Input::Stop(StopRequest::halt("halt"))
    }

    fn finish() -> Input {
        Input::CallerFinished(StopRequest::at_once(State::Stopped, "done"))
    }

    #[test]
    fn a_halt_waits_for_the_guest_to_shut_down() {
        let mut vm = Vm::running();
        assert_eq!(vm.machine.next_timer(), None);
        assert_eq!(vm.give(halt()), SHUTDOWN);
        assert!(vm.give(Input::ConnectionBroke("reset".into())).is_empty());
        assert_eq!(vm.give(Input::GuestShutDown), ["halted: halt"]);
    }

    #[test]
    fn a_guest_that_does_not_boot_or_shut_down_is_given_up_on() {
        assert_eq!(Vm::booting().wait_for_timer(), ["NeverReady(180s)"]);

        let mut warm = Vm::booting();
        warm.machine.begin_boot(warm.now, true);
        assert_eq!(warm.wait_for_timer(), ["NeverReady(45s)"]);

        let mut vm = Vm::running();
        vm.give(halt());
        assert_eq!(vm.wait_for_timer(), ["NeverStopped(70s)"]);
    }

    #[test]
    fn only_disks_that_outlast_the_vm_are_written_out() {
        let mut throwaway = Vm::running();
        throwaway.machine.has_durable_disk = false;
        assert_eq!(throwaway.give(finish()), ["RefuseConnections", "stopped as asked"]);

        let power_cut = StopRequest { grace: None, ..StopRequest::at_once(State::Stopped, "done") };
        assert_eq!(Vm::running().give(Input::CallerFinished(power_cut)), ["stopped as asked"]);

        let mut kept = Vm::running();
        assert_eq!(kept.give(finish())[2], "ShutDownGuest { grace: 0ns }");
        assert_eq!(kept.give(Input::GuestShutDown), ["stopped as asked"]);
    }

    #[test]
    fn the_first_request_wins_unless_a_later_one_cuts_the_power() {
        let mut vm = Vm::running();
        vm.give(Input::Stop(StopRequest::after_command(Ok(1))));
        assert!(!vm.machine.stop_request().unwrap().is_final);
        assert!(vm.give(halt()).is_empty() && vm.give(finish()).is_empty());
        assert!(vm.machine.stop_request().unwrap().is_final);
        assert_eq!(vm.give(Input::GuestShutDown), ["failed: its command ended with status 1"]);

        let mut vm = Vm::running();
        vm.give(finish());
        let kill = StopRequest { grace: None, ..StopRequest::at_once(State::Stopped, "kill") };
        assert_eq!(vm.give(Input::Stop(kill)), ["stopped: kill"]);
    }

    #[test]
    fn a_guest_that_is_booting_or_quarantined_is_not_asked_to_shut_down() {
        assert_eq!(Vm::booting().give(halt()), ["RefuseConnections", "RecordStopping", "halted: halt"]);

        let mut vm = Vm { is_quarantined: true, ..Vm::running() };
        assert_eq!(vm.give(halt()), ["stopped: halt"]);
    }

    #[test]
    fn the_time_to_live_halts_a_guest_only_once_it_has_booted() {
        let mut vm = Vm::booting();
        vm.machine.expiry = Some(vm.now + Duration::from_secs(1));
        assert_eq!(vm.machine.next_timer(), Some(vm.now + BOOT_DEADLINE));
        vm.give(Input::GuestReady);
        assert_eq!(vm.wait_for_timer(), SHUTDOWN);
        assert_eq!(vm.give(Input::GuestShutDown), ["halted: its time to live ran out"]);
    }

    #[test]
    fn a_broken_connection_waits_for_a_better_reason() {
        let mut vm = Vm::running();
        assert!(vm.give(Input::ConnectionBroke("reset".into())).is_empty());
        assert_eq!(vm.machine.next_timer(), Some(vm.now + CRASH_REPORT_TIMEOUT));
        assert_eq!(vm.wait_for_timer(), [r#"LostInit("reset")"#]);

        let mut vm = Vm::running();
        assert!(vm.give(Input::GuestShutDown).is_empty());
        assert_eq!(vm.wait_for_timer(), [r#"LostInit("init sent an unexpected message")"#]);
    }

    #[test]
    fn only_an_idle_guest_that_has_booted_may_power_off() {
        for (mut vm, is_idle, symptom) in [
            (Vm::running(), true, "PoweredOff"),
            (Vm::running(), false, "Stopped"),
            (Vm::booting(), true, "Stopped"),
        ] {
            vm.machine.is_idle = is_idle;
            assert_eq!(vm.give(Input::GuestStopped), [symptom]);
        }
    }

    #[test]
    fn a_failure_of_init_ends_the_vm_and_is_not_repeated() {
        let failure = Input::InitFailed(Error::invalid("cannot grow", ""));
        assert_eq!(Vm::booting().give(failure), ["GiveUpGrowingDisk", "cannot grow"]);
    }
}
