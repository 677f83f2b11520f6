//! How hard to search. Work is counted and not timed, so that the quick stage is repeatable.

use std::time::Instant;

pub struct Effort {
    /// The edges that one packing search may look at.
    pub work: usize,
    /// The most passes in a row that may gain nothing.
    pub patience: usize,
    /// Chunks are not made finer once a schedule has this many transfers.
    pub transfers: usize,
    /// The most programs to compile, from all candidates together.
    pub programs: usize,
    /// The work of trying other options for the winner, in simulated steps.
    pub refining: usize,
    /// A search goes on while it could still save this share of the time.
    pub gap: f64,
    pub seed: u64,
    pub deadline: Option<Instant>,
}

impl Effort {
    pub const QUICK: Effort = Effort {
        work: 60_000_000,
        patience: 24,
        transfers: 150_000,
        programs: 8,
        refining: 50_000,
        gap: 0.018,
        seed: 0,
        deadline: None,
    };

    /// A job waits for this search, and makes many. So its packings end sooner and stay small.
    pub const IN_JOB: Effort = Effort { work: 2_000_000, transfers: 4_000, ..Effort::QUICK };

    /// One chunk per part on the shortest routes, compiled once.
    pub const LEAST: Effort =
        Effort { work: 0, transfers: 0, programs: 1, refining: 0, ..Effort::QUICK };

    pub fn deep(deadline: Instant) -> Self {
        Effort {
            work: 600_000_000,
            patience: 60,
            transfers: 600_000,
            programs: 40,
            refining: 8_000_000,
            gap: 0.008,
            seed: 1,
            deadline: Some(deadline),
        }
    }

    /// Whether enough lies between a time and the least that it could become.
    pub fn could_save(&self, least_us: f64, time_us: f64) -> bool {
        time_us - least_us > self.gap * time_us
    }

    pub fn is_over(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }
}
