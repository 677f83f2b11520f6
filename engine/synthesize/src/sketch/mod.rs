//! What a sketch allows, and greedy schedules that obey it. The MILP stages of `collsynth-solve`
//! start from these.
//!
//! All of it works on one chunk of each set that the sketch's symmetries turn into each other. A
//! reduce-scatter is an allgather against the direction of the links, played backwards.

mod derive;
mod greedy;
mod problem;
mod rules;

use collsynth_model::{Arrival, Kind, Request, Schedule, Sketch, Transfer};
pub use derive::derive;
pub use problem::{Chunk, Edge, Hop, Problem, Routes, tree_of};
pub use rules::Impossible;
use rules::Rules;

use crate::{Method, Search, waves};

/// How much dearer each level of a tree looks, from bandwidth alone to latency alone.
const LEVEL_PENALTIES: [f64; 3] = [0.02, 0.5, 1e6];

/// Routes that need no solver, from those best for bandwidth to those best for latency.
pub fn greedy_routes(problem: &Problem) -> [Routes; 3] {
    LEVEL_PENALTIES.map(|penalty| greedy::route(problem, penalty))
}

/// Obeys a sketch with no solver.
pub struct Greedy;

impl Method for Greedy {
    fn name(&self) -> &'static str {
        Sketch::GREEDY_METHOD
    }

    fn takes(&self, request: &Request) -> bool {
        request.sketch.is_some()
    }

    fn obeys_sketches(&self) -> bool {
        true
    }

    fn offer(&self, search: &mut Search) {
        let request = search.pricing.request;
        let Some(Ok(sketched)) = request.sketch.as_ref().map(|it| Sketched::new(request, it))
        else {
            return;
        };
        let routes = |penalty| sketched.problems.iter().map(move |it| greedy::route(it, penalty));
        let schedule = |penalty| sketched.levelled(&Vec::from_iter(routes(penalty)));
        search.add(self, LEVEL_PENALTIES.map(schedule));
    }
}

/// One problem, or two for an allreduce.
pub struct Sketched<'a> {
    request: &'a Request,
    pub problems: Vec<Problem<'a>>,
}

impl<'a> Sketched<'a> {
    pub fn new(request: &'a Request, sketch: &'a Sketch) -> Result<Self, Impossible> {
        let arrivals: &[_] = match request.collective.kind() {
            Kind::Allgather | Kind::Alltoall => &[Arrival::Copy],
            Kind::ReduceScatter => &[Arrival::Reduce],
            Kind::Allreduce => &[Arrival::Reduce, Arrival::Copy],
            other => return Err(Impossible::Collective(other)),
        };
        let rules = Rules::new(&request.topology, sketch)?;
        let problems =
            arrivals.iter().map(|&arrival| Problem::new(request, rules.clone(), arrival));
        Ok(Self { request, problems: problems.collect::<Result<_, _>>()? })
    }

    /// `routes` has those of each problem.
    pub fn levelled(&self, routes: &[Routes]) -> Schedule {
        let phases = |waves| {
            let routed = self.problems.iter().zip(routes);
            routed.map(move |(problem, routes)| problem.by_levels(routes, waves))
        };
        match self.request.collective.kind() {
            Kind::Alltoall => {
                waves::fewest_that_fit(self.request.in_place, |waves| self.joined(phases(waves)))
            }
            _ => self.joined(phases(1)),
        }
    }

    /// Each problem's transfers follow those of the one before.
    pub fn joined(&self, phases: impl IntoIterator<Item = Vec<Transfer>>) -> Schedule {
        let collective = self.request.collective.clone();
        let chunks = self.problems[0].rules.sketch.chunks;
        // An allreduce has one part, of which each rank sums its share.
        let owners = if collective.kind() == Kind::Allreduce { collective.ranks() } else { 1 };
        let mut schedule =
            Schedule { collective, chunks: chunks * owners as u32, transfers: Vec::new() };
        for mut phase in phases {
            let first_step = schedule.steps();
            phase.iter_mut().for_each(|transfer| transfer.step += first_step);
            schedule.transfers.extend(phase);
        }
        schedule
    }
}
