//! A plan with all that its launches need, so that a launch never waits.

use std::sync::Arc;

use collsynth_runtime::cuda::{Grid, KernelKind, Kernels, MOST_THREADS};
use collsynth_runtime::tables::{self, Sweep};
use collsynth_runtime::{Error, Loaded, OwnLegs, Work};

use super::machine::Machine;
use super::memory::Memory;
use super::plans::{Candidate, Form};
use super::race::Trial;
use super::session::{Session, Stop};
use crate::ban::Permit;
use crate::call::{Call, Class};
use crate::comm::Comm;

/// Not cooperative, just as NCCL's: blocks start as the job's own kernels make room.
const GRID: Grid = Grid { threads: MOST_THREADS, cooperative: false };
/// A wait in a racing kernel that takes this long will never end.
const RACE_TIMEOUT_NS: u64 = 30_000_000_000;

pub struct Ready {
    pub class: Class,
    /// Whether it is for groups in lockstep.
    pub is_tied: bool,
    pub permit: Arc<Permit>,
    pub runs_in_place: bool,
    loaded: Arc<Form<Loaded>>,
    /// For Simple and for LL. A size at which LL would need too many messages runs as Simple.
    kernels: [Option<Kernels>; 2],
}

pub fn prepare(
    session: &mut Session,
    memory: &mut Memory,
    machine: &Machine,
    candidate: &mut Candidate,
    class: &Class,
    trial: &Trial,
) -> Result<Ready, Stop> {
    let loaded = session.confirm(candidate.load(memory)).map_err(Stop::of_class_only)?;
    let permit = Permit::new(candidate.held(), machine.venue(session, class));
    let mut ready = Ready {
        class: *class,
        is_tied: session.groups > 1,
        permit,
        runs_in_place: candidate.runs_in_place,
        loaded,
        kernels: [None; 2],
    };
    let (gpu, launches) = (memory.gpu, ready.extremes(memory, trial, session.comm.identity.ranks));
    let load = move || {
        let (mut kernels, _relaxed) = ([None; 2], crate::chain::Relaxed::new(gpu));
        for launch in launches {
            let loaded = gpu.kernels(KernelKind::of(&launch))?;
            let (blocks, most) =
                (launch.block_count as usize, gpu.resident_blocks(loaded, GRID.threads)?);
            if blocks > most {
                return Err(Error::NotResident { place: "a GPU".into(), blocks, most });
            }
            kernels[launch.low_latency as usize] = Some(loaded);
        }
        Ok(kernels)
    };
    let loaded = session.aside(load)?;
    ready.kernels = session.confirm(loaded)?;
    if let Some(legs) = ready.legs() {
        memory.prepare_legs(session, legs)?;
    }
    Ok(ready)
}

impl Ready {
    #[inline]
    pub fn legs(&self) -> Option<&OwnLegs<Loaded>> {
        match &*self.loaded {
            Form::Whole(_) => None,
            Form::Legs(legs) => Some(legs),
        }
    }

    /// The protocol changes at most once as the size grows, so these show all kernels that are needed.
    fn extremes(&self, memory: &Memory, trial: &Trial, ranks: usize) -> Vec<tables::Launch> {
        let (communicator, longest) =
            (&memory.communicator, self.class.size / trial.checked.parts(ranks));
        let call = |part_bytes| collsynth_runtime::Call {
            part_bytes,
            ..trial.checked.for_runtime(&self.class, 0)
        };
        let sizes = match &*self.loaded {
            Form::Whole(_) => [(longest / 2).min(trial.checked.part_bytes()), longest],
            // The last tile of a call may be of any length.
            Form::Legs(legs) => [1, longest.min(legs.most_tile_bytes())],
        };
        let of_launch = |loaded| sizes.map(|size| communicator.work(loaded, &call(size)).launch);
        self.loaded.launches().into_iter().flat_map(of_launch).collect()
    }
}

/// One rank's call on a plan. For its unsafe functions the GPU must be selected.
pub struct Launch<'a> {
    pub comm: &'a Comm,
    pub memory: &'a Memory,
    pub plan: &'a Ready,
    pub call: &'a Call,
    /// Its kernels then give up in time, and that ends no call of the job's.
    pub is_racing: bool,
}

impl Launch<'_> {
    #[inline]
    pub(super) fn for_runtime(&self) -> collsynth_runtime::Call {
        self.call.for_runtime(&self.plan.class, self.comm.identity.rank)
    }

    #[inline]
    pub(super) unsafe fn queue_work(&self, mut work: Work) -> Result<(), Error> {
        if let Some(words) = self.comm.abort_words.get().filter(|_| self.is_racing) {
            (work.launch.abort, work.launch.timeout_ns) = (words.of_race(), RACE_TIMEOUT_NS);
        }
        let kernels = self.plan.kernels[work.launch.low_latency as usize];
        let kernels = kernels.ok_or(Error::DoesNotFit("kernels"))?;
        unsafe { self.memory.gpu.launch(kernels, &work, GRID, self.call.stream) }
    }

    pub(super) unsafe fn queue_sweep(&self, sweep: &Sweep, blocks: usize) -> Result<(), Error> {
        let kernels = self.plan.kernels.into_iter().flatten().next();
        let kernels = kernels.ok_or(Error::DoesNotFit("kernels"))?;
        unsafe { self.memory.gpu.sweep(kernels, sweep, blocks as u32, self.call.stream) }
    }
}

/// # Safety
/// These are ranks of one communicator. Each call keeps NCCL's rules, and is of its plan's class.
#[inline]
pub unsafe fn launch(launches: &[Launch]) -> Result<(), Box<dyn std::error::Error>> {
    for launch in launches {
        let Form::Whole(loaded) = &*launch.plan.loaded else {
            return unsafe { super::legs::queue(launches) };
        };
        let (memory, stream) = (launch.memory, launch.call.stream);
        let _current = memory.gpu.select()?;
        unsafe {
            let capture = memory.chain.wait(stream)?;
            launch.queue_work(memory.communicator.work(loaded, &launch.for_runtime()))?;
            memory.chain.record(stream, capture)?;
        }
    }
    Ok(())
}
