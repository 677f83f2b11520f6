//! How hard to search. Work is counted and not timed, so that the quick stage is repeatable.

use std::time::Instant;

#[derive(Clone, Copy)]
pub struct Effort {
    /// The edges that one packing may look at.
    pub work: usize,
    /// The most passes in a row of a packing that may gain nothing.
    pub patience: usize,
    /// How often a small packing is made again, with other chances.
    pub restarts: u64,
    /// Chunks are not made finer once a schedule has this many transfers.
    pub transfers: usize,
    /// What the search may spend on programs, in simulated steps, of which a core does about three
    /// million a second: this much, and for a large request the work of this many of its largest
    /// leading program.
    pub steps: usize,
    pub programs: usize,
    /// A search goes on while it could still save this share of the time.
    pub gap: f64,
    /// A trial that promises this many times the leader's cost is not made.
    pub hopeless: f64,
    pub seed: u64,
    pub deadline: Option<Instant>,
}

impl Effort {
    /// A first answer, in a few seconds at a thousand GPUs.
    pub const QUICK: Effort = Effort {
        work: 60_000_000,
        patience: 24,
        restarts: 2,
        transfers: 150_000,
        steps: 100_000,
        programs: 4,
        gap: 0.018,
        hopeless: 1.4,
        seed: 0,
        deadline: None,
    };

    /// A job waits for this search, and makes many. So its packings end sooner and stay small.
    pub const IN_JOB: Effort =
        Effort { work: 2_000_000, transfers: 4_000, restarts: 0, steps: 20_000, ..Effort::QUICK };

    /// One chunk per part on the shortest routes, compiled once.
    pub const LEAST: Effort =
        Effort { work: 0, restarts: 0, transfers: 0, steps: 0, programs: 0, ..Effort::QUICK };

    /// About ten times the quick stage, so that it is mostly the deadline that ends it.
    pub fn deep(deadline: Instant) -> Self {
        Effort {
            work: 600_000_000,
            patience: 60,
            restarts: 2,
            transfers: 600_000,
            steps: 8_000_000,
            programs: 40,
            gap: 0.008,
            hopeless: 2.5,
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

    /// Ends when this share of the time that is left has passed.
    pub fn with_share_of_time(self, share: f64) -> Self {
        let now = Instant::now();
        let deadline =
            self.deadline.map(|end| now + end.saturating_duration_since(now).mul_f64(share));
        Self { deadline, ..self }
    }
}
