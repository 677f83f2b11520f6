//! All that the engine knows of each runtime, and how a plan for one is priced and put together.
//! A new runtime is a module here, and a line in [`target_of`].
//!
//! Internal to collsynth: this interface may change in any release.

pub mod bound;
mod kernel;
mod msccl;
mod price;

use collsynth_compile::Options;
use collsynth_formats::msccl_xml::ExportError;
use collsynth_model::{Kind, Program, Request, Runtime};
use collsynth_simulate::{CostTable, SimulateError};
use collsynth_verify::Fault;
pub use kernel::in_job;
pub use price::{MOST_SCRATCH, Pricing, adopt, prove, reprice, simulate};

/// Blocks spin on each other, so all must be resident at once. Every GPU has room for this many.
pub const MOST_BLOCKS: usize = 64;
/// The most transfers that can be compiled.
pub const MOST_TRANSFERS: usize = 1 << 23;
/// Below the limit of every runtime, so that any plan can be exported.
pub const MOST_CHUNKS_PER_STEP: u32 = 64;
/// Bounds the memory of a connection's queue.
const LARGEST_MESSAGE: u64 = 4 << 20;

pub trait Target: Sync {
    fn costs(&self) -> &'static CostTable;
    fn limits(&self) -> Limits;
    /// The limits that a user can run into, as a phrase.
    fn limits_in_words(&self) -> String;
    /// Refuses at once what no program can do.
    fn admit(&self, request: &Request) -> Result<(), TargetError>;
    /// The options that are not for the search to choose.
    fn options(&self, request: &Request) -> Options;
    /// The tile sizes worth trying, largest first.
    fn tiles(&self) -> &'static [u32];
    /// The most bytes in a message to a rank that has this many incoming connections. 0 allows only
    /// single chunks.
    fn largest_message(&self, options: &Options, connections: usize) -> u64;
    /// Makes a compiled program fit, if it can, and otherwise says why it does not.
    fn fit(&self, program: &mut Program, request: &Request) -> Result<(), TargetError>;
    /// The last word on a program that fits. It may be slow, so only a search's leaders get it.
    fn accept(&self, _: &Program, _: &Request) -> Result<(), TargetError> {
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// On a rank.
    pub blocks: usize,
    /// Those of them that may send or receive.
    pub talking_blocks: usize,
    pub channels: u32,
    pub steps_per_block: usize,
    pub steps_per_rank: usize,
}

pub fn target_of(runtime: Runtime) -> &'static dyn Target {
    match runtime {
        Runtime::Agent => &kernel::Kernel::ALONE,
        Runtime::Msccl => &msccl::Msccl(Runtime::Msccl),
        Runtime::Azure => &msccl::Msccl(Runtime::Azure),
        Runtime::Rccl => &msccl::Msccl(Runtime::Rccl),
    }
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
    BeyondLimits(String),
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
        !matches!(self, Self::Lacks(_) | Self::SumOrder | Self::Simulate(_) | Self::Wrong(_))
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
