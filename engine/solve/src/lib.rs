//! The methods that need a solver: the exact search, and the MILP stages of a sketch. No other
//! crate links Z3 or HiGHS.
//!
//! Internal to collsynth: this interface may change in any release.

pub mod exact;
mod highs;
mod sketch;

use std::time::Duration;

use collsynth_model::Plan;
use collsynth_synthesize::{Solvers, deep_with};
use collsynth_verify::Verified;

/// The deep stage. It searches until the budget ends or nothing is left to try, and reports each
/// better plan. Returns a line for each fault of collsynth's own that the search went on past.
pub fn deep(
    incumbent: &Verified<Plan>,
    budget: Duration,
    on_better: &mut dyn FnMut(Verified<Plan>),
) -> Vec<String> {
    let solvers = Solvers { sketch: sketch::solve, exact: exact::improve };
    deep_with(&solvers, incumbent, budget, on_better)
}
