//! Synthesis under a sketch, in the three stages of TACCL (arXiv 2111.04867): a MILP routes the
//! chunks, a greedy pass orders them on each link, and a MILP joins them into messages.

mod contiguity;
mod linear;
mod ordering;
mod routing;

use std::time::Instant;

use collsynth_model::Schedule;
use collsynth_synthesize::sketch::{Sketched, greedy_routes};

/// The schedule of the three stages, and its routes with all of a level in one step. Empty if the
/// routing model is too large, or no time is left.
pub fn solve(sketched: &Sketched, deadline: Instant) -> Vec<Schedule> {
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
