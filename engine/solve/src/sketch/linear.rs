//! A mixed-integer program for HiGHS that carries a first solution.

use std::time::Duration;

use highs::{Col, HighsSolutionStatus, RowProblem};

use crate::highs::minimiser;

/// The search ends this near to the best possible.
const GAP: f64 = 0.002;

#[derive(Clone, Copy)]
pub struct Variable(Col, usize);

#[derive(Default)]
pub struct Model {
    problem: RowProblem,
    start: Vec<f64>,
}

pub struct Solution(Vec<f64>);

impl Model {
    /// From 0 to `most`.
    pub fn real(&mut self, cost: f64, most: f64, start: f64) -> Variable {
        self.start.push(start);
        Variable(self.problem.add_column(cost, 0.0..=most), self.start.len() - 1)
    }

    pub fn flag(&mut self, cost: f64, start: bool) -> Variable {
        self.start.push(start.into());
        Variable(self.problem.add_integer_column(cost, 0.0..=1.0), self.start.len() - 1)
    }

    /// No variable may appear twice.
    pub fn between(
        &mut self,
        least: f64,
        terms: impl IntoIterator<Item = (Variable, f64)>,
        most: f64,
    ) {
        let terms = terms.into_iter().map(|(Variable(column, _), factor)| (column, factor));
        self.problem.add_row(least..=most, terms);
    }

    pub fn at_least(&mut self, terms: impl IntoIterator<Item = (Variable, f64)>, least: f64) {
        self.between(least, terms, f64::INFINITY);
    }

    /// The cheapest solution found in time.
    pub fn solve(self, time_limit: Duration) -> Option<Solution> {
        let mut highs = minimiser(self.problem, time_limit)?;
        highs.set_option("mip_rel_gap", GAP);
        highs.try_set_solution(Some(&self.start), None, None, None).ok()?;
        let solved = highs.try_solve().ok()?;
        (solved.primal_solution_status() == HighsSolutionStatus::Feasible)
            .then(|| Solution(solved.get_solution().columns().to_vec()))
    }
}

impl Solution {
    pub fn value(&self, Variable(_, index): Variable) -> f64 {
        self.0[index]
    }

    pub fn is_set(&self, flag: Variable) -> bool {
        self.value(flag) > 0.5
    }
}
