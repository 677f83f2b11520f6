//! Synthesis under a sketch, in the three stages of TACCL (arXiv 2111.04867): a MILP routes the
//! chunks, a greedy pass orders them on each link, and a MILP joins them into messages.

mod contiguity;
mod ordering;
mod routing;

use std::time::Instant;

use collsynth_model::{Request, Schedule, Sketch};
use collsynth_synthesize::sketch::{Sketched, derive, greedy_routes};
use collsynth_synthesize::{Method, Search};

/// A MILP ends this near to the best possible.
const GAP: f64 = 0.002;

pub struct Staged;

impl Method for Staged {
    fn name(&self) -> &'static str {
        "sketch"
    }

    fn takes(&self, request: &Request) -> bool {
        sketch_of(request).is_some()
    }

    fn is_worthwhile(&self, request: &Request) -> bool {
        request.topology.nodes() > 1
    }

    fn obeys_sketches(&self) -> bool {
        true
    }

    fn offer(&self, search: &mut Search) {
        let request = search.pricing.request;
        // The rest is for compiling, and for the exact search if that gets a turn.
        let is_last = request.sketch.is_some() || request.method.is_some();
        let effort = search.effort.with_share_of_time(if is_last { 0.5 } else { 0.33 });
        if let Some((sketch, deadline)) = sketch_of(request).zip(effort.deadline)
            && let Ok(sketched) = Sketched::new(request, &sketch)
        {
            search.add(self, solve(&sketched, deadline));
        }
    }
}

fn sketch_of(request: &Request) -> Option<Sketch> {
    request.sketch.clone().or_else(|| derive(request))
}

/// The schedule of the three stages, and its routes with all of a level in one step. Empty if the
/// routing model is too large, or no time is left.
fn solve(sketched: &Sketched, deadline: Instant) -> Vec<Schedule> {
    let (mut staged, mut all_routes) = (Vec::new(), Vec::new());
    for (done, problem) in sketched.problems.iter().enumerate() {
        let starts = greedy_routes(problem);
        let share = deadline.saturating_duration_since(Instant::now())
            / (sketched.problems.len() - done) as u32;
        let began = Instant::now();
        let Some(routes) = routing::solve(problem, &starts, share * 2 / 3) else {
            return Vec::new();
        };
        let order = ordering::order(problem, &routes);
        let steps = contiguity::steps(problem, &order, share.saturating_sub(began.elapsed()));
        staged.push(problem.transfers(order.iter().map(|send| send.hop).zip(steps)));
        all_routes.push(routes);
    }
    vec![sketched.joined(staged), sketched.levelled(&all_routes)]
}
