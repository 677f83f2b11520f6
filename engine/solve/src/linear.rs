//! Linear constraints over bounded variables. Every encoding is written once, in this form, and
//! given to Z3 or to HiGHS.

use std::num::NonZeroU32;
use std::time::Duration;

use highs::{HighsSolutionStatus, RowProblem, Sense};

pub type Variable = usize;

#[derive(Clone, Copy, Debug)]
pub struct Column {
    /// Every variable is at least 0.
    pub most: f64,
    pub whole: bool,
    pub cost: f64,
}

#[derive(Clone, Debug)]
pub struct Row {
    /// No variable appears twice. Z3 takes only whole factors and bounds.
    pub terms: Vec<(Variable, f64)>,
    pub least: f64,
    pub most: f64,
}

/// A model grew past the size at which its solver keeps to time and memory.
#[derive(Clone, Copy, Debug)]
pub struct TooLarge;

#[derive(Debug)]
pub struct Model {
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
    /// A first solution, if the variables were made with one.
    start: Vec<f64>,
    terms_left: usize,
}

impl Model {
    pub fn with_room_for(terms: usize) -> Self {
        Self { columns: Vec::new(), rows: Vec::new(), start: Vec::new(), terms_left: terms }
    }

    pub fn variable(&mut self, column: Column) -> Variable {
        self.columns.push(column);
        self.columns.len() - 1
    }

    pub fn whole(&mut self, most: u32) -> Variable {
        self.variable(Column { most: most.into(), whole: true, cost: 0.0 })
    }

    pub fn flag(&mut self) -> Variable {
        self.whole(1)
    }

    pub fn real(&mut self, cost: f64) -> Variable {
        self.variable(Column { most: f64::INFINITY, whole: false, cost })
    }

    pub fn real_from(&mut self, cost: f64, most: f64, start: f64) -> Variable {
        self.start.push(start);
        self.variable(Column { most, whole: false, cost })
    }

    pub fn flag_from(&mut self, cost: f64, start: bool) -> Variable {
        self.start.push(start.into());
        self.variable(Column { most: 1.0, whole: true, cost })
    }

    pub fn between(
        &mut self,
        least: f64,
        terms: impl IntoIterator<Item = (Variable, f64)>,
        most: f64,
    ) {
        self.rows.push(Row { terms: terms.into_iter().collect(), least, most });
    }

    pub fn at_least(&mut self, terms: impl IntoIterator<Item = (Variable, f64)>, least: f64) {
        self.between(least, terms, f64::INFINITY);
    }

    pub fn at_most(
        &mut self,
        terms: impl IntoIterator<Item = (Variable, i32)>,
        bound: i32,
    ) -> Result<(), TooLarge> {
        self.add(f64::NEG_INFINITY, terms, bound)
    }

    pub fn exactly(
        &mut self,
        terms: impl IntoIterator<Item = (Variable, i32)>,
        bound: i32,
    ) -> Result<(), TooLarge> {
        self.add(bound.into(), terms, bound)
    }

    /// `smaller <= larger`. For flags, the first implies the second.
    pub fn ordered(&mut self, smaller: Variable, larger: Variable) -> Result<(), TooLarge> {
        self.at_most([(smaller, 1), (larger, -1)], 0)
    }

    fn add(
        &mut self,
        least: f64,
        terms: impl IntoIterator<Item = (Variable, i32)>,
        most: i32,
    ) -> Result<(), TooLarge> {
        let terms = Vec::from_iter(terms.into_iter().map(|(it, factor)| (it, factor.into())));
        self.terms_left = self.terms_left.checked_sub(terms.len()).ok_or(TooLarge)?;
        self.between(least, terms, most.into());
        Ok(())
    }

    /// HiGHS, quiet and on one thread, about to minimise the cost. `None` if there is no time.
    pub fn for_highs(&self, time_limit: Duration) -> Option<highs::Model> {
        let mut problem = RowProblem::new();
        let add =
            |it: &Column| problem.add_column_with_integrality(it.cost, 0.0..=it.most, it.whole);
        let columns = Vec::from_iter(self.columns.iter().map(add));
        for Row { terms, least, most } in &self.rows {
            problem
                .add_row(*least..=*most, terms.iter().map(|&(it, factor)| (columns[it], factor)));
        }
        let mut highs = problem.try_optimise(Sense::Minimise).ok()?;
        highs.make_quiet();
        highs.set_threads(NonZeroU32::MIN);
        highs.set_option("time_limit", time_limit.as_secs_f64());
        (!time_limit.is_zero()).then_some(highs)
    }

    /// Which flags are set in the cheapest solution that HiGHS finds in time, from the first one.
    pub fn improve(&self, gap: f64, time_limit: Duration) -> Option<Vec<bool>> {
        let mut highs = self.for_highs(time_limit)?;
        highs.set_option("mip_rel_gap", gap);
        highs.try_set_solution(Some(&self.start), None, None, None).ok()?;
        let solved = highs.try_solve().ok()?;
        (solved.primal_solution_status() == HighsSolutionStatus::Feasible)
            .then(|| solved.get_solution().columns().iter().map(|&value| value > 0.5).collect())
    }
}

/// Each of these variables, with one factor.
pub fn times(factor: i32, variables: &[Variable]) -> impl Iterator<Item = (Variable, i32)> {
    variables.iter().map(move |&variable| (variable, factor))
}
