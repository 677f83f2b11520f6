//! How every search starts HiGHS.

use std::num::NonZeroU32;
use std::time::Duration;

use highs::{Model, RowProblem, Sense};

/// Quiet, on one thread, and within this time. `None` if there is no time.
pub fn minimiser(problem: RowProblem, time_limit: Duration) -> Option<Model> {
    if time_limit.is_zero() {
        return None;
    }
    let mut highs = problem.try_optimise(Sense::Minimise).ok()?;
    highs.make_quiet();
    highs.set_threads(NonZeroU32::MIN);
    highs.set_option("time_limit", time_limit.as_secs_f64());
    Some(highs)
}
