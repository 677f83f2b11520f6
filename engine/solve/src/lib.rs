//! The methods that need a solver: the exact search, and the MILP stages of a sketch. No other
//! crate links Z3 or HiGHS.
//!
//! Internal to collsynth: this interface may change in any release.

pub mod exact;
mod linear;
mod sketch;

use std::time::Duration;

use collsynth_model::{Plan, Request};
use collsynth_synthesize::{METHODS, Method, SynthesisError, Trace, deep_with};
use collsynth_verify::Verified;
use exact::Solver;

/// All methods, in the order of their turns.
pub fn methods() -> Vec<&'static dyn Method> {
    let solvers: [&dyn Method; _] =
        [&sketch::Staged, &Solver::Portfolio, &Solver::Smt, &Solver::Milp];
    [METHODS, &solvers].concat()
}

/// Refuses what no method will take, without searching.
pub fn check(request: &Request) -> Result<(), SynthesisError> {
    collsynth_synthesize::check(&methods(), request)
}

/// The quick stage, for a request that may name any method.
pub fn quick(request: &Request) -> Result<(Verified<Plan>, Trace), SynthesisError> {
    check(request)?;
    collsynth_synthesize::quick_with_trace(request)
}

/// The deep stage. It searches until the budget ends or nothing is left to try, and reports each
/// better plan.
pub fn deep(
    incumbent: &Verified<Plan>,
    budget: Duration,
    on_better: &mut dyn FnMut(Verified<Plan>),
) -> Trace {
    deep_with(&methods(), incumbent, budget, on_better)
}
