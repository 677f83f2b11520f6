//! Compiles a [`Trace`]: the copies and reductions of a program in the Python language.
//!
//! Unlike a schedule, a trace names its slots, and may name its blocks and channels. The passes:
//!
//! 1. `automatic` or `manual` gives every operation its channel and its blocks.
//! 2. `coalesce` joins operations on neighbouring chunks.
//! 3. `replicate` makes the instances.
//! 4. `priority` puts the operations in one order, and picks the receives and sends to fuse.
//! 5. `rehearse` runs the blocks with connections of the real depth, and mends what would deadlock.
//! 6. `waits`, `fuse` and `implied` finish each rank, as they do for a schedule.
//! 7. `scratch` lets values share scratch where that needs no new wait.
//! 8. `gather` moves waits out of runs of reductions, if asked to.

mod automatic;
mod coalesce;
mod flows;
mod gather;
mod graph;
mod manual;
mod priority;
mod rehearse;
mod replicate;
mod scratch;

use collsynth_model::{Arrival, Buffer, Collective, Program, Protocol, Rank, RankProgram, Slot};
use collsynth_verify::{Fault, Verified, verify};

use crate::implied::remove_implied;
use crate::unfolded::{Clocks, Unfolded};
use crate::waits::Writer;
use crate::{MAX_BUFFER_CHUNKS, Options};
use collsynth_model::Memory;
pub use manual::Conflict;

/// The most chunks that the operations of a trace may move, over all its instances.
pub const MAX_MOVES: usize = 1 << 23;
/// The highest number that an operation may give a block or a channel.
pub const MAX_NUMBER: u32 = u16::MAX as u32;
const MAX_INSTANCES: u32 = 1024;

/// Every slot must lie in its buffer, and the two ranges of an operation must not overlap.
#[derive(Clone, Debug)]
pub struct Trace {
    pub collective: Collective,
    /// The chunks that each part is cut into.
    pub chunks: u32,
    pub in_place: bool,
    /// The length of each rank's scratch.
    pub scratch_chunks: Vec<u32>,
    /// The program means what these do when they run one after another.
    pub operations: Vec<Operation>,
}

/// Copies consecutive chunks, or adds them to others, within a rank or to another.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub from: End,
    pub to: End,
    pub count: u32,
    pub arrival: Arrival,
    pub channel: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct End {
    pub rank: Rank,
    pub slot: Slot,
    /// A local operation runs in the block of its `from`.
    pub block: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct TraceOptions {
    pub protocol: Protocol,
    /// Copies of the program that run side by side, each on its share of every chunk.
    pub instances: u32,
    /// Whether the operations name their blocks.
    pub manual: bool,
    pub passes: Passes,
}

/// The passes that a right program can do without.
#[derive(Clone, Copy, Debug)]
pub struct Passes {
    pub fuse: bool,
    /// Fuse also where a chunk changes its slot or has other readers, if that takes no new channel.
    pub fuse_loosely: bool,
    pub coalesce: bool,
    pub remove_implied: bool,
    pub reuse_scratch: bool,
    pub gather_waits: bool,
}

impl Default for Passes {
    fn default() -> Self {
        Self {
            fuse: true,
            fuse_loosely: true,
            coalesce: true,
            remove_implied: true,
            reuse_scratch: true,
            gather_waits: false,
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TraceError {
    #[error(
        "a program takes 1 to {MAX_INSTANCES} instances, and fewer if it is very large: not {0}"
    )]
    Instances(u32),
    #[error(transparent)]
    Conflict(#[from] Conflict),
    #[error(transparent)]
    Wrong(#[from] Fault),
}

pub fn compile_trace(
    trace: &Trace,
    options: &TraceOptions,
) -> Result<Verified<Program>, TraceError> {
    let build = |passes| {
        let program = lower(trace, &TraceOptions { passes, ..*options })?;
        Ok::<_, TraceError>(verify(program)?)
    };
    let mut passes = options.passes;
    let program = match build(passes) {
        // Whether a wait can move up depends on other ranks, which `gather` does not see.
        Err(TraceError::Wrong(Fault::Deadlock { .. })) if passes.gather_waits => {
            passes.gather_waits = false;
            build(passes)?
        }
        program => program?,
    };
    if program.properties().survives_splitting {
        return Ok(program);
    }
    // A few steps more are better than a cap on the sizes at which MSCCL can run the program.
    match build(Passes { coalesce: false, fuse_loosely: false, ..passes }) {
        Ok(plainer) if plainer.properties().survives_splitting => Ok(plainer),
        // Its extra messages may overfill a connection, or pass a limit.
        Ok(_)
        | Err(
            TraceError::Instances(_)
            | TraceError::Wrong(Fault::Deadlock { .. } | Fault::TooLarge { .. }),
        ) => Ok(program),
        Err(error) => Err(error),
    }
}

/// Runs exactly the passes that `options` names. The result is not yet verified.
pub fn lower(trace: &Trace, options: &TraceOptions) -> Result<Program, TraceError> {
    let TraceOptions { protocol, instances, passes, .. } = *options;
    check_instances(trace, instances)?;
    let mut trace = trace.clone();
    if options.manual {
        manual::assign(&mut trace.operations)?;
    } else {
        automatic::assign(&mut trace, options);
    }
    if passes.coalesce {
        coalesce::coalesce(&mut trace, options);
    }
    replicate::replicate(&mut trace, instances);
    let graph = graph::Graph::of(&trace);
    let order = priority::order(&trace.operations, &graph, passes.fuse);
    let listings = rehearse::rehearse(&trace, &graph, order, protocol.fifo_depth());

    let output_chunks = trace.collective.output_parts() as u32 * trace.chunks;
    let ranks = listings.into_iter().enumerate().map(|(rank, listing)| {
        let mut scratch_chunks = trace.scratch_chunks[rank];
        let mut writer = Writer::new(listing.blocks, trace.memory(rank), scratch_chunks);
        listing.steps.into_iter().for_each(|(block, step)| writer.append(block, step));
        let mut unfolded = Unfolded::new(writer.finish(output_chunks));
        if let Some(clocks) = Clocks::of(&unfolded) {
            if passes.remove_implied {
                remove_implied(&mut unfolded, &clocks);
            }
            if passes.reuse_scratch {
                scratch_chunks = scratch::reuse(&mut unfolded.blocks, &clocks, scratch_chunks);
            }
        }
        if passes.gather_waits {
            gather::gather_waits(&mut unfolded);
        }
        RankProgram { scratch_chunks, blocks: unfolded.fold() }
    });
    let ranks = ranks.collect();
    let Trace { collective, chunks, in_place, .. } = trace;
    let tile_bytes = Options::default().tile_bytes;
    Ok(Program { collective, chunks, in_place, protocol, tile_bytes, ranks, legs: None })
}

fn check_instances(trace: &Trace, instances: u32) -> Result<(), TraceError> {
    let buffer_chunks = trace.collective.parts() as u64 * u64::from(trace.chunks);
    let longest =
        trace.scratch_chunks.iter().map(|&chunks| chunks.into()).fold(buffer_chunks, u64::max);
    let moved: u64 = trace.operations.iter().map(|operation| u64::from(operation.count)).sum();
    let fits = |amount: u64, limit: u64| amount.saturating_mul(instances.into()) <= limit;
    let fitting = fits(longest, MAX_BUFFER_CHUNKS) && fits(moved, MAX_MOVES as u64);
    if instances == 1 || ((2..=MAX_INSTANCES).contains(&instances) && fitting) {
        Ok(())
    } else {
        Err(TraceError::Instances(instances))
    }
}

impl Trace {
    fn memory(&self, rank: Rank) -> Memory {
        Memory::of(&self.collective, self.chunks, self.in_place, rank)
    }

    /// Whether these chunks lie in more than one part of the input or the output.
    fn spans_parts(&self, first: Slot, count: u32) -> bool {
        first.buffer != Buffer::Scratch && first.index % self.chunks + count > self.chunks
    }
}

impl Operation {
    fn is_local(&self) -> bool {
        self.from.rank == self.to.rank
    }
}
