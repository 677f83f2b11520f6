//! The race: a plan must give NCCL's result, and then be faster, on buffers of our own.
//!
//! Every batch of calls follows a round, so all ranks queue it or none does.

use std::error::Error;

use collsynth_model::{Collective, LINE_BYTES, PACK_BYTES};
use collsynth_proto::{news, v1};
use collsynth_runtime::cuda::{Borrowed, Stream, is_done, made};
use collsynth_runtime::{Cached, ExactData};
use serde::{Deserialize, Serialize};

use super::machine::Machine;
use super::memory::Memory;
use super::node::visible;
use super::ready::{Launch, Ready, launch};
use super::session::{Session, Stop};
use crate::call::{Call, Class};
use crate::chain::Event;
use crate::real::SUCCESS;
use crate::{agent, process};

/// Larger calls are checked and timed at these sizes, at which only bandwidth matters.
const MOST_CHECKED_BYTES: u64 = 8 << 20;
const MOST_TIMED_BYTES: u64 = 256 << 20;
const MOST_TIMED_BYTES_ACROSS_NODES: u64 = 1 << 30;
/// The two take turns this often, each time with about this much work.
const HEATS: usize = 3;
const HEAT_US: f64 = 2_000.0;
const MOST_CALLS_IN_A_HEAT: f64 = 20.0;
const POISON: u8 = 0xff;

/// Each is the slowest rank's best time for one call.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Times {
    pub size: u64,
    pub plan_us: f64,
    pub nccl_us: f64,
    /// Whether an earlier race measured them.
    pub cached: bool,
}

impl Times {
    pub fn plan_wins(&self) -> bool {
        news::plan_wins(self.plan_us, self.nccl_us)
    }
}

pub fn verdicts(machine: &Machine, plan: &str, class: &Class) -> Cached {
    let key = format!("{} {plan} {class:?}", machine.conditions());
    Cached::new("verdicts", &[machine.hardware.as_bytes(), key.as_bytes()])
}

pub fn recall(session: &mut Session, verdicts: &Cached) -> Result<Option<Times>, Stop> {
    let read = || {
        serde_json::from_slice(&verdicts.read()?).ok().map(|times| Times { cached: true, ..times })
    };
    session.hear(0, || Ok(read()))
}

/// Of two races for the same verdict, the first counts for both, as it will for every rerun.
pub fn remember(session: &mut Session, verdicts: &Cached, measured: Times) -> Result<Times, Stop> {
    let first = || {
        serde_json::from_slice(&verdicts.get_or_make(|| serde_json::to_vec(&measured)).ok()?).ok()
    };
    session.hear(0, || Ok(first().unwrap_or(measured)))
}

/// The job's call at the sizes of the race. Its buffers and its stream are never used.
pub struct Trial {
    pub checked: Call,
    timed: Call,
}

impl Trial {
    pub fn new(call: &Call, machine: &Machine) -> Self {
        let ranks = machine.members.len() / machine.groups;
        let most_timed =
            if machine.nodes == 1 { MOST_TIMED_BYTES } else { MOST_TIMED_BYTES_ACROSS_NODES };
        let at_most = |bytes: u64| {
            let most = (bytes / call.parts(ranks)).next_multiple_of(PACK_BYTES)
                + call.part_bytes() % PACK_BYTES;
            Call { count: (call.part_bytes().min(most) / call.element_bytes()) as usize, ..*call }
        };
        Self { checked: at_most(MOST_CHECKED_BYTES), timed: at_most(most_timed) }
    }
}

/// Checks the plan, and returns its times if it `is_timed`.
pub fn run(
    session: &mut Session,
    memory: &Memory,
    machine: &Machine,
    plan: &Ready,
    trial: &Trial,
    is_timed: bool,
) -> Result<Option<Times>, Stop> {
    let collective = machine.collective(&plan.class).or(Err(Stop::Missed))?;
    let ranks = collective.group_size();
    let longest = if is_timed { trial.timed } else { trial.checked };
    let each = longest.size(ranks).next_multiple_of(LINE_BYTES);
    let buffers = borrow(&memory.stream, 2 * each, machine);
    let buffers = buffers.map_err(|cause| format!("there is no memory for a race: {cause}"));
    let buffers = session.confirm(buffers).map_err(Stop::of_class_only)?;
    let placed = |call: Call| Call {
        input: buffers.address,
        output: buffers.address + each,
        stream: memory.stream.handle,
        ..call
    };
    let mut race = Race { session, memory, plan, ranks };
    race.check(&collective, placed(trial.checked))?;
    is_timed.then(|| race.time(placed(trial.timed))).transpose()
}

fn borrow<'a>(
    stream: &'a Stream,
    bytes: u64,
    machine: &Machine,
) -> Result<Borrowed<'a>, collsynth_runtime::Error> {
    let gpu = stream.gpu;
    if bytes > gpu.free_bytes()? / 2 {
        return Err(collsynth_runtime::Error::DoesNotFit("memory"));
    }
    // NCCL may write to the buffers directly from another GPU of this process.
    let near = machine.members.iter().filter(|member| member.process == process::identity());
    let peers = near.filter_map(visible).filter(|peer| peer.bus_id != gpu.bus_id);
    let peers: Vec<_> = peers.filter(|peer| peer.can_reach(gpu).unwrap_or(false)).collect();
    Borrowed::new(stream, bytes, &peers)
}

#[derive(Clone, Copy)]
enum Runner {
    Nccl,
    Plan,
}

struct Race<'a, 'b> {
    session: &'a mut Session<'b>,
    memory: &'a Memory,
    plan: &'a Ready,
    /// Of one group.
    ranks: usize,
}

impl Race<'_, '_> {
    /// Runs NCCL, and then the plan both out of place and in place.
    fn check(&mut self, collective: &Collective, call: Call) -> Result<(), Stop> {
        let (class, rank, part_bytes) = (self.plan.class, self.session.rank, call.part_bytes());
        let elements = part_bytes / class.data_type.bytes();
        let data = ExactData::new(class.data_type, class.operator, elements, collective, 0);
        let input: Vec<_> =
            (0..collective.input_parts()).flat_map(|part| data.part(part, &[rank])).collect();
        let output_parts =
            collective.output_address(rank, 0).map_or(0, |_| collective.output_parts());

        let (input_start, output_start) = collective.in_place_starts(rank);
        let in_place = Call {
            input: call.output + input_start as u64 * part_bytes,
            output: call.output + output_start as u64 * part_bytes,
            ..call
        };
        let runs_in_place = self.plan.runs_in_place;
        let (stream, whole) = (&self.memory.stream, call.size(self.ranks) as usize);
        let mut result = |runner, placed: Call| {
            // SAFETY: each of the two buffers holds `whole` bytes, in which every placement fits.
            let filled = stream.complete(|driver, stream| unsafe {
                driver.fill(call.output, POISON, whole, stream)?;
                driver.write(placed.input, input.as_ptr(), input.len(), stream)
            });
            self.session.confirm(filled)?;
            self.batch(|race| race.queue(runner, &placed))?;
            let mut output = vec![0; output_parts * part_bytes as usize];
            // SAFETY: as above.
            let read = stream.complete(|driver, stream| unsafe {
                driver.read(output.as_mut_ptr(), placed.output, output.len(), stream)
            });
            self.session.confirm(read).map(|()| output)
        };
        let expected = result(Runner::Nccl, call)?;
        let mut is_right = result(Runner::Plan, call)? == expected;
        if runs_in_place {
            is_right &= result(Runner::Plan, in_place)? == expected;
        }
        if !is_right {
            let wrong_plans = vec![self.plan.permit.plan.clone()];
            agent::note(v1::JobNews { wrong_plans, ..Default::default() });
        }
        self.session.confirm(if is_right {
            Ok(())
        } else {
            Err("a plan's result differs from NCCL's")
        })
    }

    fn time(&mut self, call: Call) -> Result<Times, Stop> {
        let event = || Event::new(self.memory.gpu, true);
        let events = self.session.confirm(event().and_then(|start| Ok([start, event()?])))?;
        let (mut best, mut slowest, mut calls) = ([f64::INFINITY; 2], [0.0; 2], 1);
        // The first heat tells how many calls the others need.
        for _ in 0..=HEATS {
            for (runner, best) in [Runner::Plan, Runner::Nccl].into_iter().zip(&mut best) {
                *best = best.min(self.heat(runner, &call, calls, &events)?);
            }
            let all = self.session.share(Ok::<_, String>(best))?;
            slowest = [0, 1].map(|runner| all.iter().map(|best| best[runner]).fold(0.0, f64::max));
            calls = (HEAT_US / slowest[0].max(slowest[1])).clamp(1.0, MOST_CALLS_IN_A_HEAT) as u32;
        }
        Ok(Times {
            size: call.size(self.ranks),
            plan_us: slowest[0],
            nccl_us: slowest[1],
            cached: false,
        })
    }

    /// The microseconds of one call. One more goes before, to bring the ranks into step.
    fn heat(
        &mut self,
        runner: Runner,
        call: &Call,
        calls: u32,
        [start, end]: &[Event; 2],
    ) -> Result<f64, Stop> {
        let driver = self.memory.gpu.driver;
        // SAFETY: the events and the stream are ours.
        self.batch(|race| unsafe {
            race.queue(runner, call)?;
            let started = driver.record_event(start.handle, call.stream, 0);
            (0..calls).try_for_each(|_| race.queue(runner, call))?;
            Ok(started.and(driver.record_event(end.handle, call.stream, 0))?)
        })?;
        // SAFETY: both events have happened.
        let milliseconds = made(|time| unsafe { driver.elapsed(time, start.handle, end.handle) });
        Ok(1e3 * f64::from(self.session.confirm(milliseconds)?) / f64::from(calls))
    }

    fn queue(&self, runner: Runner, call: &Call) -> Result<(), Box<dyn Error>> {
        let (comm, Self { memory, plan, .. }) = (self.session.comm, self);
        if comm.is_stopped() {
            return Err("the communicator was ended".into());
        }
        // SAFETY: the call is on our own buffers and stream.
        match runner {
            Runner::Nccl => match unsafe { call.on_nccl() } {
                SUCCESS => Ok(()),
                status => {
                    Err(format!("NCCL answered a call of the race with error {status}").into())
                }
            },
            Runner::Plan => unsafe {
                launch(&[Launch { comm, memory, plan, call, is_racing: true }])
            },
        }
    }

    /// Queues calls, and waits until they have ended on all ranks.
    fn batch(
        &mut self,
        queue: impl FnOnce(&Self) -> Result<(), Box<dyn Error>>,
    ) -> Result<(), Stop> {
        let (queued, mut ended) = (queue(self), Ok(false));
        let Stream { gpu, handle } = self.memory.stream;
        self.session.wait(|| {
            // SAFETY: the stream is ours.
            ended = is_done(unsafe { gpu.driver.query_stream(handle) });
            !matches!(ended, Ok(false))
        })?;
        let is_stuck =
            self.session.comm.abort_words.get().is_some_and(|words| words.race_was_ended());
        let outcome = queued.and_then(|()| Ok(ended.map(drop)?));
        let outcome = outcome.and_then(|()| {
            if is_stuck { Err("a plan got stuck in its race".into()) } else { Ok(()) }
        });
        let outcome = self.session.confirm(outcome);
        if let Err(Stop::Communicator(_)) = outcome {
            // The ranks' counters may be out of step, and the job's graphs may still launch plans.
            let _ = self.session.confirm(self.memory.reset_counters());
        }
        outcome
    }
}
