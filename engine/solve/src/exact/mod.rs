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
mod linear;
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
use std::time::Instant;

use collsynth_compile::compile;
use collsynth_model::{Plan, Request};
use collsynth_synthesize::{Offer, SynthesisError, plan_program, plan_schedule};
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

/// Offers the points of the frontier as they are found, each with the name of its method.
pub(crate) fn improve(request: &Request, deadline: Instant, offer: &mut Offer) {
    let (solver, passes) = match request.method.as_deref().map(Solver::named) {
        None if request.topology.gpus() <= GPUS_UNASKED => (Solver::Portfolio, 2),
        Some(Some(solver)) => (solver, 5),
        _ => return,
    };
    let Ok(task) = Task::new(request, None) else { return };
    let scope = Scope { max_chunks: MAX_CHUNKS, pipeline: None, scratch: None, passes };
    let mut on_point = |algorithm: &Algorithm| {
        // Separate sums are no schedule of the collective that was asked for.
        if algorithm.schedule.collective != request.collective {
            return ControlFlow::Continue(());
        }
        offer(algorithm.schedule.clone(), solver.name())
    };
    task.frontier(scope, &Search { solver, seed: 0, deadline }, &mut on_point)
        .expect("only a pipeline can be out of range");
}

impl Algorithm {
    /// Compiles, verifies and prices it, for an out-of-place request of its task.
    pub fn plan(&self, request: &Request) -> Result<Verified<Plan>, SynthesisError> {
        if self.schedule.collective == request.collective {
            return plan_schedule(request, self.schedule.clone(), self.method);
        }
        let program = compile(&self.schedule, &request.topology, &Default::default())?;
        plan_program(request, separate::rejoin(program, &request.collective), self.method)
    }
}
