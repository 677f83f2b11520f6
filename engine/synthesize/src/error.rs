//! Why a request gets no plan.

use collsynth_compile::CompileError;
use collsynth_formats::msccl_xml::{ExportError, MOST_ELEMENTS, MOST_RANKS};
use collsynth_model::{Kind, Runtime};
use collsynth_simulate::SimulateError;
use collsynth_verify::Fault;

use crate::allowance::Allowance;
use crate::{methods, sketch};

#[derive(Debug, thiserror::Error)]
pub enum SynthesisError {
    #[error("unknown method `{0}`: choose {methods}", methods = methods().collect::<Vec<_>>().join(", "))]
    UnknownMethod(String),
    #[error("only `solve` can synthesize {0}")]
    NeedsExactSearch(String),
    #[error("the method `{0}` has no plan for this collective on this topology")]
    MethodDoesNotFit(String),
    #[error("the method `{0}` cannot obey a sketch: leave out one of the two")]
    IgnoresSketch(String),
    #[error("the runtime `{0}` has no {1}")]
    NotInRuntime(Runtime, Kind),
    #[error("no plan was found within the limits of the runtime `{0}`: {limits}", limits = limits(*.0))]
    BeyondLimits(Runtime),
    #[error(
        "the topology has {gpus} GPUs, and the limit of the runtime `{runtime}` is {MOST_RANKS}"
    )]
    TooManyRanks { runtime: Runtime, gpus: usize },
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
    #[error("the sketch is impossible: {0}")]
    Sketch(sketch::Impossible),
    #[error("the program is for another collective, or another placement, than the request")]
    OtherRequest,
    #[error("the program cannot be a plan: {0}")]
    Lacks(&'static str),
    #[error("the program cannot be a plan: its ranks add in different orders")]
    SumOrder,
    #[error(transparent)]
    Unloadable(#[from] ExportError),
    #[error(transparent)]
    Compile(#[from] CompileError),
    #[error(transparent)]
    Simulate(#[from] SimulateError),
    #[error("the program is wrong: {0}")]
    Wrong(Fault),
}

fn limits(runtime: Runtime) -> String {
    let blocks = format!("{} blocks on a rank", Allowance::WHOLE_GPU.blocks);
    if !runtime.reads_xml() {
        return blocks;
    }
    let steps = runtime.limits().steps_per_block;
    format!("{blocks}, {steps} steps in a block, and {MOST_ELEMENTS} XML elements for a rank")
}

impl From<Fault> for SynthesisError {
    fn from(cause: Fault) -> Self {
        Self::Wrong(cause)
    }
}

impl From<sketch::Impossible> for SynthesisError {
    fn from(cause: sketch::Impossible) -> Self {
        Self::Sketch(cause)
    }
}

impl SynthesisError {
    /// Whether the request itself is at fault, so that asking again is no use.
    pub fn is_bad_request(&self) -> bool {
        use SynthesisError::*;
        matches!(
            self,
            UnknownMethod(_)
                | NeedsExactSearch(_)
                | MethodDoesNotFit(_)
                | IgnoresSketch(_)
                | NotInRuntime(..)
                | BeyondLimits(_)
                | TooManyRanks { .. }
                | TooLarge { .. }
                | Indivisible { .. }
                | Sketch(_)
                | OtherRequest
                | Unloadable(_)
        )
    }
}
