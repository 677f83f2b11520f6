//! Exact synthesis, as in SCCL (arXiv 2008.08708): can a collective be done with C chunks in S
//! steps and R rounds, and which such algorithms are best?
//!
//! A [`Task`] turns a topology into per-round capacities, and a collective into copies of chunks
//! wherever it can. The portfolio then lets bounds refute an [`Instance`], a local search and a
//! MILP on the symmetry quotient find an [`Algorithm`], and Z3 and a MILP on the whole prove.

mod bounds;
mod compose;
mod copies;
mod encode;
mod flow;
mod frontier;
mod instance;
mod milp;
mod network;
mod portfolio;
mod ranks;
mod reroute;
mod search;
mod separate;
mod smt;
mod symmetry;
mod task;

use std::ops::ControlFlow;

use collsynth_compile::compile;
use collsynth_model::{Plan, Request};
use collsynth_synthesize::{Effort, Method, SynthesisError, plan_schedule};
use collsynth_target::{TargetError, adopt};
use collsynth_verify::Verified;
pub use frontier::{Frontier, Optimality, Point, Scope};
pub use instance::{Algorithm, Instance, Verdict};
pub use network::Unit;
pub use portfolio::Shortest;
pub use search::{Search, Solver};
pub use task::{ExactError, MAX_STEPS, Task};

/// Above this the search seldom finishes within a budget, so it runs only when it is named.
const GPUS_UNASKED: usize = 16;
/// More chunks gain little bandwidth, and cost more steps in the program.
const MAX_CHUNKS: u32 = 12;

impl Method for Solver {
    fn name(&self) -> &'static str {
        Solver::name(*self)
    }

    fn takes(&self, request: &Request) -> bool {
        request.topology.gpus() <= task::MOST_EXACT_GPUS
    }

    fn is_worthwhile(&self, request: &Request) -> bool {
        *self == Solver::Portfolio && request.topology.gpus() <= GPUS_UNASKED
    }

    fn leaves_sum_order_open(&self) -> bool {
        true
    }

    /// Offers the points of the frontier as they are found.
    fn offer(&self, search: &mut collsynth_synthesize::Search) {
        let request = search.pricing.request;
        let (Ok(task), Some(deadline)) = (Task::new(request, None), search.effort.deadline) else {
            return;
        };
        // There are many points, so each gets no more tuning than a first plan.
        search.effort = Effort { deadline: Some(deadline), ..Effort::QUICK };
        let passes = if request.method.is_some() { 5 } else { 2 };
        let scope = Scope { max_chunks: MAX_CHUNKS, pipeline: None, scratch: None, passes };
        let mut on_point = |algorithm: &Algorithm| {
            // Separate sums are no schedule of the collective that was asked for.
            if algorithm.schedule.collective != request.collective {
                return ControlFlow::Continue(());
            }
            search.add(self, [algorithm.schedule.clone()]);
            search.publish_best()
        };
        task.frontier(scope, &Search { solver: *self, seed: 0, deadline }, &mut on_point)
            .expect("only a pipeline can be out of range");
    }
}

impl Algorithm {
    /// Compiles, verifies and prices it, for an out-of-place request of its task.
    pub fn plan(&self, request: &Request) -> Result<Verified<Plan>, SynthesisError> {
        if self.schedule.collective == request.collective {
            return plan_schedule(request, self.schedule.clone(), self.method);
        }
        let program = compile(&self.schedule, &request.topology, &Default::default())
            .map_err(TargetError::from)?;
        Ok(adopt(request, separate::rejoin(program, &request.collective), self.method)?)
    }
}
