//! Finds plans. The quick stage always has an answer, and the deep stage improves on it until its
//! budget ends. `docs/synthesis.md` explains the methods. Those that need a solver are in
//! `collsynth-solve`, so that a job can link this crate.
//!
//! Internal to collsynth: this interface may change in any release.

mod allowance;
mod candidate;
mod divide;
mod effort;
mod error;
mod given;
mod job;
mod judge;
mod method;
mod quick;
mod refine;
mod scale;
pub mod sketch;
mod stages;
mod tune;
mod waves;

pub use allowance::{JOB_BLOCKS, JOB_FIFO_BYTES, JOB_LL_FIFO_BYTES, JOB_SCRATCH_BYTES};
pub use error::SynthesisError;
pub use given::{plan_program, plan_schedule, price_program};
pub use job::{JobError, Misfit, quick_for_job, refit_for_job};
pub use method::{EXACT_METHODS, MOST_EXACT_GPUS, check_method, methods};
pub use stages::{Offer, Solvers, deep_with, is_finished, quick, runners_up};

/// Rises whenever the methods or the simulator change, so that cached plans get another search.
pub const ENGINE_VERSION: u32 = 4;
