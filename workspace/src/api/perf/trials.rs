//! How each sample is taken.

use std::time::{Duration, Instant};

use protocol::agent::{AgentRequest, Answer, DiskBench};
use protocol::frame::{self, CHUNK, Frame, Stream};

use super::ready::ReadySampler;
use super::report::Sample;
use super::{StartKind, Subject, counts};
use crate::api::host::Host;
use crate::api::status::Status;
use crate::api::workspace::Workspace;
use crate::config::{Backend, Exec};
use crate::guest::{Agent, Exit};
use crate::spec::Spec;
use crate::state::State;
use crate::vm::{StopRequest, SupervisorHandle};
use crate::{Error, Result};

const MIB: u32 = 1 << 20;
const PAGE: u32 = 4096;
const DISK_SPAN: u32 = 32 * MIB;
const STREAM_LEN: u32 = 8 * MIB;
const ROUND_TRIPS: u32 = 50;
const AGENT_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Trial<'a> {
    host: &'a Host,
    subject: Subject,
    spec: Spec,
    ready_sampler: ReadySampler,
    /// The guest that all samples share. It ends with this process, however that ends.
    guest: Option<(std::sync::Arc<SupervisorHandle>, Workspace)>,
    /// The back end and the image, once a guest has booted.
    pub booted: Option<(Backend, String)>,
    /// Whether any guest booted its kernel instead of being restored.
    pub any_booted_cold: bool,
}

pub fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(MIB)
}

pub fn check_success(exit: &Exit) -> Result<()> {
    match exit.status.code() {
        0 => Ok(()),
        _ => {
            Err(Error::invalid(format!("`true` ended as {:?}", exit.status), "Use an image that has `true`."))
        }
    }
}

impl<'a> Trial<'a> {
    pub fn new(host: &'a Host, subject: Subject, spec: Spec, start: StartKind) -> Self {
        Self {
            host,
            subject,
            spec,
            ready_sampler: ReadySampler::new(start),
            guest: None,
            booted: None,
            any_booted_cold: false,
        }
    }

    pub fn sample(&mut self) -> Result<Sample> {
        let sample = match self.subject {
            Subject::Boot => self.boot(),
            Subject::Ready => {
                let (sample, status) = self.ready_sampler.sample(self.host, &self.spec)?;
                self.note_booted(status);
                Ok(sample)
            }
            Subject::Counts => {
                let (sample, status) = counts::sample(self.host, &self.spec)?;
                self.note_booted(status);
                Ok(sample)
            }
            Subject::Exec => exec(&self.workspace()?),
            Subject::Footprint => self.footprint(),
            Subject::Steady => steady(&self.workspace()?),
            Subject::Disk => disk(&Agent(&*self.workspace()?.control_client("measure")?)),
            Subject::Vsock => vsock(&Agent(&*self.workspace()?.control_client("measure")?)),
        }?;
        self.any_booted_cold |= sample.iter().any(|(phase, _, time)| *phase == "kernel" && *time > 0.0);
        Ok(sample)
    }

    fn note_booted(&mut self, status: Status) {
        self.booted = Some((status.backend, status.verification.resolved_ref.unwrap_or_default()));
    }

    fn workspace(&mut self) -> Result<Workspace> {
        if let Some((_, workspace)) = &self.guest {
            return Ok(workspace.clone());
        }
        let (vm, workspace) = self.host.idle_guest(&self.spec, self.subject == Subject::Disk)?;
        self.any_booted_cold |= !vm.was_restored();
        self.note_booted(workspace.status()?);
        self.guest = Some((vm, workspace.clone()));
        Ok(workspace)
    }

    fn boot(&mut self) -> Result<Sample> {
        let run = self.host.spawn(&self.spec.clone().entrypoint("true"), &Exec::default())?.wait()?;
        check_success(&run.exit)?;
        self.booted = Some((run.backend, run.image.resolved_ref));
        let total = ("total", run.phases.iter().map(|(_, time)| *time).sum());
        Ok(run.phases.into_iter().chain([total]).map(|(name, time)| (name, "ms", ms(time))).collect())
    }

    fn footprint(&mut self) -> Result<Sample> {
        let stats = self.workspace()?.host_stats()?;
        if let Some((vm, _)) = self.guest.take() {
            vm.finish(StopRequest::at_once(State::Stopped, "it was measured"))?;
        }
        Ok(vec![
            ("resident", "MiB", mib(stats.memory_bytes)),
            ("proportional", "MiB", mib(stats.proportional_memory_bytes)),
            ("disk", "MiB", mib(stats.disk_bytes)),
        ])
    }
}

fn exec(workspace: &Workspace) -> Result<Sample> {
    let started = Instant::now();
    let process = workspace.spawn(&Exec::new(["true"]))?;
    let sent = started.elapsed();
    check_success(&process.wait()?)?;
    let total = started.elapsed();
    Ok(vec![("request", "ms", ms(sent)), ("command", "ms", ms(total - sent)), ("total", "ms", ms(total))])
}

fn steady(workspace: &Workspace) -> Result<Sample> {
    let before = workspace.host_stats()?;
    let started = Instant::now();
    std::thread::sleep(Duration::from_secs(1));
    let after = workspace.host_stats()?;
    if after.state != State::Running {
        return Err(after.state.refuses("measure", &after.name));
    }
    let busy = (after.cpu_seconds - before.cpu_seconds) / started.elapsed().as_secs_f64();
    Ok(vec![("cpu", "%", busy * 100.0), ("resident", "MiB", mib(after.memory_bytes))])
}

fn disk(agent: &Agent<'_>) -> Result<Sample> {
    let per_second = |block, count, write, flush_every| {
        let bench = DiskBench { span: DISK_SPAN, block, count, write, flush_every };
        let time: Duration = agent.ask(&AgentRequest::DiskBench(bench), AGENT_TIMEOUT)?;
        Ok::<_, Error>(f64::from(count) / time.as_secs_f64())
    };
    let span_mib = DISK_SPAN / MIB;
    Ok(vec![
        ("sequential write", "MiB/s", per_second(MIB, span_mib, true, span_mib)?),
        ("sequential read", "MiB/s", per_second(MIB, span_mib, false, 0)?),
        ("random write", "ops/s", per_second(PAGE, 256, true, 256)?),
        ("random read", "ops/s", per_second(PAGE, 256, false, 0)?),
        ("write and flush", "ms", 1e3 / per_second(PAGE, 16, true, 1)?),
    ])
}

fn vsock(agent: &Agent<'_>) -> Result<Sample> {
    let data = vec![0x5a; CHUNK];
    // The mean time of a round in which the guest reads `take` bytes and then writes `give` bytes.
    let time = |take: u32, give: u32, rounds: u32| {
        let started = Instant::now();
        let mut frames = agent.begin(&AgentRequest::StreamBench { take, give }, AGENT_TIMEOUT)?;
        let mut round = || {
            for start in (0..take as usize).step_by(CHUNK) {
                frame::send_data(
                    &*frames.source().stream,
                    Stream::Stdin,
                    &data[..CHUNK.min(take as usize - start)],
                )?;
            }
            while let Frame::Data(_) =
                frames.receive::<Answer<()>>()?.ok_or(std::io::ErrorKind::UnexpectedEof)?
            {}
            Ok(())
        };
        for _ in 0..rounds {
            round().map_err(|error| agent.connection_error(&error))?;
        }
        Ok::<_, Error>(started.elapsed() / rounds)
    };

    let rate = |time: Duration| mib(STREAM_LEN.into()) / time.as_secs_f64();
    Ok(vec![
        ("host to guest", "MiB/s", rate(time(STREAM_LEN, 1, 1)?)),
        ("guest to host", "MiB/s", rate(time(1, STREAM_LEN, 1)?)),
        ("round trip", "ms", ms(time(1, 0, ROUND_TRIPS)?)),
    ])
}
