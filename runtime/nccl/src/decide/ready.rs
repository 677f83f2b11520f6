//! A plan with all that its launches need, so that a launch neither allocates nor waits.

use std::sync::Arc;

use collsynth_model::Rank;
use collsynth_runtime::cuda::{Grid, KernelKind, Kernels, MOST_THREADS};
use collsynth_runtime::{Error, Loaded, Work};

use super::memory::Memory;
use super::plans::Candidate;
use super::race::Trial;
use super::session::{Session, Stop};
use crate::call::{Call, Class};

/// Not cooperative, just as NCCL's: blocks start as the job's own kernels make room.
const GRID: Grid = Grid { threads: MOST_THREADS, cooperative: false };

pub struct Ready {
    pub class: Class,
    loaded: Arc<Loaded>,
    /// For Simple and for LL. A size at which LL would need too many messages runs as Simple.
    kernels: [Option<Kernels>; 2],
}

pub fn prepare(
    session: &mut Session,
    memory: &mut Memory,
    candidate: &mut Candidate,
    class: &Class,
    trial: &Trial,
) -> Result<Ready, Stop> {
    let loaded = match &candidate.loaded {
        Some(loaded) => Ok(loaded.clone()),
        None => {
            memory.load(&candidate.lowered).map(|new| candidate.loaded.insert(new.into()).clone())
        }
    };
    let loaded = session.confirm(loaded).map_err(Stop::of_class_only)?;
    let mut ready = Ready { class: *class, loaded, kernels: [None; 2] };

    // The protocol changes at most once as the size grows, so the extremes show all that are needed.
    let parts = trial.checked.parts(session.comm.identity.ranks);
    let shortest = (class.size / 2 / parts).min(trial.checked.part_bytes());
    let launches = [shortest, class.size / parts].map(|part_bytes| {
        let call = collsynth_runtime::Call { part_bytes, ..trial.checked.for_runtime(class, 0) };
        memory.communicator.work(&ready.loaded, &call).launch
    });
    let gpu = memory.gpu;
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
    Ok(ready)
}

impl Ready {
    #[inline]
    pub fn work(&self, memory: &Memory, call: &Call, rank: Rank) -> Work {
        memory.communicator.work(&self.loaded, &call.for_runtime(&self.class, rank))
    }

    /// # Safety
    /// The GPU is selected, and the work is this plan's, on buffers that outlive it.
    #[inline]
    pub unsafe fn queue(&self, memory: &Memory, work: &Work, stream: usize) -> Result<(), Error> {
        let kernels =
            self.kernels[work.launch.low_latency as usize].ok_or(Error::DoesNotFit("kernels"))?;
        unsafe { memory.gpu.launch(kernels, work, GRID, stream) }
    }
}

/// # Safety
/// The call keeps NCCL's rules, and is of the plan's class.
#[inline]
pub unsafe fn launch(
    memory: &mut Memory,
    plan: &Ready,
    call: &Call,
    rank: Rank,
) -> Result<(), Error> {
    let _current = memory.gpu.select()?;
    unsafe {
        let capture = memory.chain.wait(call.stream)?;
        plan.queue(memory, &plan.work(memory, call, rank), call.stream)?;
        memory.chain.record(call.stream, capture)
    }
}
