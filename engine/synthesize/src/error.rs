//! Why a request gets no plan.

use collsynth_compile::CompileError;
use collsynth_formats::msccl_xml::ExportError;
use collsynth_model::{Kind, Runtime};
use collsynth_simulate::SimulateError;
use collsynth_verify::Fault;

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
    #[error("no plan was found within the limits of the runtime `{0}` on blocks, steps and peers")]
    BeyondLimits(Runtime),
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
                | Sketch(_)
                | OtherRequest
                | Unloadable(_)
        )
    }
}
