//! Gives a model of whole numbers to Z3, as clauses and pseudo-Boolean constraints.

use z3::ast::Bool;
use z3::{Config, Params, SatResult};

use super::instance::Verdict;
use super::search::Turn;
use crate::linear::Model;

/// The largest model, in terms, that Z3 holds in well under 200 MB.
pub const MAX_TERMS: usize = 300_000;
/// Z3's own count of work, at level 0.
const RESOURCES: u64 = 500_000;

pub fn solve(model: &Model, turn: Turn) -> Verdict<Vec<f64>> {
    if turn.search.is_over() {
        return Verdict::Unknown;
    }
    // A context of its own frees Z3's memory, and keeps earlier calls from steering this one.
    z3::with_z3_config(&Config::new(), || solve_in_context(model, turn))
}

fn solve_in_context(model: &Model, turn: Turn) -> Verdict<Vec<f64>> {
    let solver = z3::Solver::new_for_logic("QF_FD").expect("Z3 has a finite-domain solver");
    // A number is as many flags as its largest value, the true ones first.
    let mut names = 0u32..;
    let flags: Vec<Vec<Bool>> = (model.columns.iter())
        .map(|column| names.by_ref().take(column.most as usize).map(Bool::new_const).collect())
        .collect();
    for pair in flags.iter().flat_map(|flags| flags.windows(2)) {
        solver.assert(pair[1].implies(&pair[0]));
    }
    for row in &model.rows {
        for (sign, bound) in
            [(1, row.most), (-1, row.least)].into_iter().filter(|it| it.1.is_finite())
        {
            let terms = row.terms.iter().flat_map(|&(variable, factor)| {
                flags[variable].iter().map(move |flag| (flag, sign * factor as i32))
            });
            solver.assert(at_most(terms, sign * bound as i32));
        }
        if turn.search.is_over() {
            return Verdict::Unknown;
        }
    }
    let fit = |count: u128| u32::try_from(count).unwrap_or(u32::MAX).max(1);
    let mut params = Params::new();
    params.set_u32("timeout", fit(turn.time_limit().as_millis()));
    params.set_u32("rlimit", fit(turn.work(RESOURCES).into()));
    params.set_u32("random_seed", turn.seed() as u32);
    solver.set_params(&params);
    match solver.check() {
        SatResult::Unsat => {
            Verdict::Unsat("Z3 proved that the constraints have no solution".into())
        }
        SatResult::Unknown => Verdict::Unknown,
        SatResult::Sat => {
            let Some(solution) = solver.get_model() else { return Verdict::Unknown };
            let value = |flags: &Vec<Bool>| {
                let values = flags.iter().map(|flag| solution.eval(flag, true)?.as_bool());
                values.map(|value| value.map(f64::from)).sum::<Option<f64>>()
            };
            flags.iter().map(value).collect::<Option<_>>().map_or(Verdict::Unknown, Verdict::Sat)
        }
    }
}

/// `sum of factor * flag <= bound`, as a plain clause where it is one.
fn at_most<'a>(terms: impl Iterator<Item = (&'a Bool, i32)>, mut bound: i32) -> Bool {
    let mut literals = Vec::new();
    let mut opposites = Vec::new();
    for (flag, factor) in terms {
        let (literal, opposite) = (flag.clone(), flag.not());
        if factor < 0 {
            bound -= factor;
            literals.push((opposite, -factor));
            opposites.push(literal);
        } else {
            literals.push((literal, factor));
            opposites.push(opposite);
        }
    }
    let excess = literals.iter().map(|(_, factor)| factor).sum::<i32>() - bound;
    if bound < 0 || excess <= 0 {
        Bool::from_bool(bound >= 0)
    } else if literals.iter().all(|&(_, factor)| factor >= excess) {
        Bool::or(&opposites)
    } else {
        let terms: Vec<_> = literals.iter().map(|(literal, factor)| (literal, *factor)).collect();
        Bool::pb_le(&terms, bound)
    }
}

/// Z3 may be older than its crate asks for, so these go through every call that is made above.
#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::super::search::{Search, Solver};
    use super::*;
    use crate::linear::times;

    fn turn(level: u32, seconds: f64) -> Turn {
        let deadline = Instant::now() + Duration::from_secs_f64(seconds);
        Search { solver: Solver::Smt, seed: 1, deadline }.at_level(level)
    }

    /// Pairs of pigeons are kept apart one by one, which takes a SAT solver exponential time.
    fn pigeons(pigeons: usize, holes: usize) -> Model {
        let mut model = Model::with_room_for(usize::MAX);
        let mut earlier: Vec<Vec<usize>> = Vec::new();
        for _ in 0..pigeons {
            let places: Vec<usize> = (0..holes).map(|_| model.flag()).collect();
            model.at_most(times(-1, &places), -1).unwrap();
            for (&a, &b) in earlier.iter().flat_map(|other| places.iter().zip(other)) {
                model.at_most([(a, 1), (b, 1)], 1).unwrap();
            }
            earlier.push(places);
        }
        model
    }

    #[test]
    fn weighted_sums_of_whole_numbers_are_solved() {
        let mut model = Model::with_room_for(usize::MAX);
        let (x, y) = (model.whole(5), model.whole(5));
        model.exactly([(x, 3), (y, -2)], 5).unwrap();
        model.at_most([(x, -1), (y, -1)], -4).unwrap();
        model.at_most([(x, 1), (y, 1)], 9).unwrap();
        assert_eq!(solve(&model, turn(3, 600.0)), Verdict::Sat(vec![3.0, 2.0]));
        assert!(matches!(solve(&pigeons(4, 3), turn(3, 600.0)), Verdict::Unsat(_)));
    }

    #[test]
    fn the_count_of_work_and_the_clock_each_stop_it() {
        assert_eq!(solve(&pigeons(21, 20), turn(0, 1e6)), Verdict::Unknown);
        assert_eq!(solve(&pigeons(21, 20), turn(15, 0.5)), Verdict::Unknown);
    }
}
