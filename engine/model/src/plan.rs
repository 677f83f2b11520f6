//! The answer to a request.

use crate::{Program, Request, Schedule, Score, Standing};

/// A program, what it was made for, and how good it is. All times are for `request.size`.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub request: Request,
    pub program: Program,
    /// What the program was compiled from. An imported program has none.
    pub schedule: Option<Schedule>,
    /// How the schedule was compiled, so that it can be compiled alike for other rank numbers.
    pub layout: Layout,
    /// The method that found it.
    pub method: String,
    pub predicted_us: f64,
    pub score: Score,
    /// No plan is predicted to be faster than this. It rests on the rates that links usually deliver,
    /// and on sums made by GPUs.
    pub bound_us: f64,
    /// What sets the bound, as a phrase: "the links into rank 3".
    pub limited_by: String,
    /// NCCL's predicted time, where NCCL has this collective and can run on this topology.
    pub nccl_us: Option<f64>,
}

/// The compiler's options that a program does not show. Its `Options` explain them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub phases: u32,
    pub paired: bool,
    pub lanes: u32,
    pub copy_blocks: u32,
    pub max_count: u32,
    pub bursts: bool,
    pub one_shot: bool,
}

impl Default for Layout {
    fn default() -> Self {
        let (paired, bursts, one_shot) = (false, false, false);
        Self { phases: 1, paired, lanes: 1, copy_blocks: 1, max_count: 64, bursts, one_shot }
    }
}

impl Plan {
    /// Whether it only stands in until the method that its request names has a plan, or until there
    /// is one that its runtime runs.
    pub fn is_stand_in(&self) -> bool {
        self.request.takes_as_stand_in(&self.method, &self.program)
            || self.score.standing() == Standing::StandIn
    }
}

impl AsRef<Program> for Plan {
    fn as_ref(&self) -> &Program {
        &self.program
    }
}
