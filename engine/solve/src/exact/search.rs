//! Which solvers search, and the work that each turn allows them.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Solver {
    #[default]
    Portfolio,
    /// Z3 alone.
    Smt,
    /// HiGHS alone.
    Milp,
}

impl Solver {
    pub const ALL: [Solver; 3] = [Solver::Portfolio, Solver::Smt, Solver::Milp];

    pub const fn name(self) -> &'static str {
        ["exact", "smt", "milp"][self as usize]
    }

    pub fn named(name: &str) -> Option<Solver> {
        Solver::ALL.into_iter().find(|solver| solver.name().eq_ignore_ascii_case(name))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Search {
    pub solver: Solver,
    pub seed: u64,
    pub deadline: Instant,
}

impl Search {
    pub(super) fn is_over(&self) -> bool {
        Instant::now() >= self.deadline
    }

    pub(super) fn at_level(&self, level: u32) -> Turn {
        Turn { search: *self, level }
    }
}

/// One turn of each solver. Work is counted, not timed, so that a search can be repeated.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub search: Search,
    pub level: u32,
}

impl Turn {
    /// Each level allows four times the work of the one before.
    pub fn work(&self, at_level_0: u64) -> u64 {
        at_level_0 << (2 * self.level.min(15))
    }

    /// For a solver that joins in only at that level.
    pub fn lowered_by(self, levels: u32) -> Option<Turn> {
        Some(Turn { level: self.level.checked_sub(levels)?, ..self })
    }

    pub fn seed(&self) -> u64 {
        self.search.seed.wrapping_add(u64::from(self.level).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    /// The counts of Z3 and HiGHS leave out part of their work, so one turn could use up the
    /// budget. Only a solver that works alone may do that.
    pub fn time_limit(&self) -> Duration {
        let left = self.search.deadline.saturating_duration_since(Instant::now());
        if self.search.solver == Solver::Portfolio { left / 3 } else { left }
    }
}
