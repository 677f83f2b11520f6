//! Gives a model to HiGHS.

use highs::{HighsModelStatus, HighsSolutionStatus};

use super::instance::Verdict;
use super::search::Turn;
use crate::linear::Model;

/// The largest model, in terms. HiGHS reads its clock seldom, so a larger one overruns a budget.
pub const MAX_TERMS: usize = 100_000;
/// Branch-and-bound nodes at level 0.
const NODES: u64 = 25;

/// The values of a solution of least cost. With no costs, that is any solution.
pub fn solve(model: &Model, turn: Turn) -> Verdict<Vec<f64>> {
    let Some(mut highs) = model.for_highs(turn.time_limit()) else { return Verdict::Unknown };
    highs.set_option("random_seed", (turn.seed() % (1 << 30)) as i32);
    highs.set_option("mip_max_nodes", turn.work(NODES).min(1 << 30) as i32);
    let Ok(solved) = highs.try_solve() else { return Verdict::Unknown };
    let any_will_do = model.columns.iter().all(|column| column.cost == 0.0);
    let has_one = solved.primal_solution_status() == HighsSolutionStatus::Feasible;
    match solved.status() {
        HighsModelStatus::Infeasible => {
            Verdict::Unsat("HiGHS proved that the integer program has no solution".into())
        }
        status if status == HighsModelStatus::Optimal || (any_will_do && has_one) => {
            Verdict::Sat(solved.get_solution().columns().to_vec())
        }
        _ => Verdict::Unknown,
    }
}
