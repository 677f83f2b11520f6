//! Why a request gets no plan.

use collsynth_model::Runtime;
use collsynth_target::{Limits, TargetError};

use crate::sketch;

#[derive(Debug, thiserror::Error)]
pub enum SynthesisError {
    #[error("unknown method `{name}`: choose {}", .known.join(", "))]
    UnknownMethod { name: String, known: Vec<&'static str> },
    #[error("only `solve` can synthesize {0}")]
    NeedsExactSearch(String),
    #[error("the method `{0}` has no plan for this collective on this topology")]
    MethodDoesNotFit(String),
    #[error(
        "groups in lockstep need the runtime `agent`, no sketch, and several nodes on which each \
         group has equally many GPUs that all reach each other"
    )]
    NotInLockstep,
    #[error("the method `{0}` cannot obey a sketch: leave out one of the two")]
    IgnoresSketch(String),
    #[error("no plan was found within the limits of the runtime `{0}`: {1}")]
    BeyondLimits(Runtime, Limits),
    #[error("the plan has no schedule to compile again, and {0}")]
    NoSchedule(TargetError),
    #[error("the sketch is impossible: {0}")]
    Sketch(sketch::Impossible),
    #[error(transparent)]
    Target(#[from] TargetError),
}

impl From<sketch::Impossible> for SynthesisError {
    fn from(cause: sketch::Impossible) -> Self {
        Self::Sketch(cause)
    }
}

impl SynthesisError {
    /// Whether the request itself is at fault, so that asking again is no use.
    pub fn is_bad_request(&self) -> bool {
        match self {
            Self::Target(error) => error.is_refusal(),
            _ => true,
        }
    }
}
