//! All that the engine knows of each runtime, and how a plan for one is priced and put together.
//! A new runtime is a module here, and a line in [`target_of`].
//!
//! Internal to collsynth: this interface may change in any release.

pub mod bound;
mod kernel;
mod kernel_costs;
mod msccl;
mod price;

use std::fmt;

use collsynth_compile::{CompileError, Options};
use collsynth_formats::msccl_xml::ExportError;
use collsynth_model::{Kind, Program, RankProgram, Request, Runtime};
use collsynth_simulate::{CostTable, SimulateError};
use collsynth_verify::Fault;
pub use kernel::in_job;
pub use price::{MOST_SCRATCH, Pricing, adopt, prove, reprice};

/// The most transfers that can be compiled.
pub const MOST_TRANSFERS: usize = 1 << 23;
/// Below the limit of every runtime, so that any plan can be exported.
pub const MOST_CHUNKS_PER_STEP: u32 = 64;
/// Bounds the memory of a connection's queue.
const LARGEST_MESSAGE: u64 = 4 << 20;

pub trait Target: Sync {
    fn costs(&self) -> &'static CostTable;
    fn limits(&self) -> Limits;
    /// Refuses at once what no program can do.
    fn admit(&self, _: &Request) -> Result<(), TargetError> {
        Ok(())
    }
    /// The options that are not for the search to choose.
    fn options(&self, request: &Request) -> Options {
        Options { in_place: request.in_place, ..Options::default() }
    }
    /// The tile sizes worth trying, largest first.
    fn tiles(&self) -> &'static [u32];
    /// The most bytes in a message to a rank that has this many incoming connections. 0 allows only
    /// single chunks.
    fn largest_message(&self, options: &Options, connections: usize) -> u64;
    /// The largest tile with which it can run the program.
    fn largest_tile(&self, _: &Program) -> u64 {
        u64::MAX
    }
    /// Cuts the passes of a program's legs down to what its lanes have room for.
    fn shorten_passes(&self, _: &mut Program) {}
    /// The last word on a program that fits. It may be slow, so only a search's leaders get it.
    fn accept(&self, _: &Program, _: &Request) -> Result<(), TargetError> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// On a rank.
    pub blocks: usize,
    /// Those of them that may send or receive.
    pub talking_blocks: usize,
    pub channels: u32,
    pub steps_per_block: usize,
    pub steps_per_rank: usize,
    /// Whether it runs programs that are not plain: bursts in a domain, and legs across several.
    pub bursts: bool,
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { blocks, steps_per_block, steps_per_rank, .. } = self;
        write!(f, "{blocks} blocks on a rank")?;
        match *steps_per_rank {
            usize::MAX => Ok(()),
            _ => write!(
                f,
                ", {steps_per_block} steps in a block, and {steps_per_rank} XML elements for a rank"
            ),
        }
    }
}

/// Whether the target runs this request as legs. It then runs nothing else.
pub fn has_legs(request: &Request, target: &dyn Target) -> bool {
    target.limits().bursts && request.topology.domains() > 1
}

/// Cuts the program's tile down if need be, and fails if the program is beyond the target's limits.
pub fn fit(target: &dyn Target, program: &mut Program) -> Result<(), TargetError> {
    target.shorten_passes(program);
    let (limits, tile_bytes) = (target.limits(), target.largest_tile(program));
    program.tile_bytes = tile_bytes.min(program.tile_bytes.into()) as u32;
    let steps = |rank: &RankProgram| rank.blocks.iter().map(|it| it.steps.len()).sum::<usize>();
    let fits = program.most_blocks_on_a_rank() <= limits.blocks
        && program.most_steps_in_a_block() <= limits.steps_per_block
        && program.ranks.iter().all(|rank| steps(rank) <= limits.steps_per_rank);
    match (fits, tile_bytes) {
        (false, _) => Err(TargetError::BeyondLimits(limits)),
        (_, 0) => Err(TargetError::NoRoom),
        _ => Ok(()),
    }
}

pub fn target_of(runtime: Runtime) -> &'static dyn Target {
    match runtime {
        Runtime::Agent => &kernel::Kernel::IN_JOB,
        Runtime::Msccl => &msccl::Msccl(Runtime::Msccl),
        Runtime::Azure => &msccl::Msccl(Runtime::Azure),
        Runtime::Rccl => &msccl::Msccl(Runtime::Rccl),
    }
}

/// The targets for a program that is to be exported as XML, the best first.
pub fn plain_targets(
    runtime: Option<Runtime>,
) -> impl Iterator<Item = (Runtime, &'static dyn Target)> {
    let named = runtime.filter(|runtime| runtime.reads_xml()).map(|it| (it, target_of(it)));
    named.into_iter().chain([(Runtime::Agent, &kernel::Kernel::PLAIN as &dyn Target)])
}

#[derive(Debug, thiserror::Error)]
pub enum TargetError {
    #[error("the runtime `{0}` has no {1}")]
    NotInRuntime(Runtime, Kind),
    #[error("the topology has {gpus} GPUs, and the limit of the runtime `{runtime}` is {limit}")]
    TooManyRanks { runtime: Runtime, gpus: usize, limit: usize },
    #[error(
        "a plan would need {transfers} transfers from GPU to GPU, and for the runtime \
         `{runtime}` the limit here is {limit}"
    )]
    TooLarge { transfers: usize, limit: usize, runtime: Runtime },
    #[error(
        "the runtime `{runtime}` would not run the program at this size: its {chunks} chunks do \
         not divide a count of {count} floats"
    )]
    Indivisible { runtime: Runtime, chunks: u32, count: u64 },
    #[error("the program is beyond the runtime's limits: {0}")]
    BeyondLimits(Limits),
    #[error("the program has more scratch or longer messages than there is room for")]
    NoRoom,
    #[error(transparent)]
    Unloadable(#[from] ExportError),
    #[error("the program is for another collective, or another placement, than the request")]
    OtherRequest,
    #[error("the program cannot be a plan: {0}")]
    Lacks(&'static str),
    #[error("the program cannot be a plan: its ranks add in different orders")]
    SumOrder,
    #[error(transparent)]
    Simulate(#[from] SimulateError),
    #[error(transparent)]
    Compile(#[from] CompileError),
    #[error("the program is wrong: {0}")]
    Wrong(Fault),
}

impl From<Fault> for TargetError {
    fn from(cause: Fault) -> Self {
        Self::Wrong(cause)
    }
}

impl TargetError {
    /// Whether the runtime cannot do what was asked, where otherwise the program is at fault.
    pub fn is_refusal(&self) -> bool {
        use TargetError::{Compile, Lacks, Simulate, SumOrder, Wrong};
        matches!(self, Compile(CompileError::Peers { .. }))
            || !matches!(self, Compile(_) | Lacks(_) | Simulate(_) | SumOrder | Wrong(_))
    }
}

/// Refuses an alltoall whose chunks make more than `limit` hops in all. No other collective grows
/// faster than the square of the GPUs.
pub fn check_transfers(
    request: &Request,
    limit: usize,
    hops: impl FnOnce() -> Vec<Vec<u16>>,
) -> Result<(), TargetError> {
    if request.collective.kind() == Kind::Alltoall {
        let transfers = hops().iter().flatten().map(|&hops| usize::from(hops)).sum();
        if transfers > limit {
            return Err(TargetError::TooLarge { transfers, limit, runtime: request.runtime });
        }
    }
    Ok(())
}
