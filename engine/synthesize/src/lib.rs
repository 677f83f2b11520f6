//! Finds plans: the methods that need no solver, and the one search that tries their schedules.
//! `docs/synthesis.md` explains both. The other methods are in `collsynth-solve`, so that a job can
//! link this crate.
//!
//! Internal to collsynth: this interface may change in any release.

mod divide;
mod error;
mod job;
mod methods;
mod plain;
mod range;
mod search;
pub mod sketch;
mod stages;
mod waves;

pub use error::SynthesisError;
pub use job::{quick_for_job, refit_for_job};
pub use methods::{METHODS, Method};
pub use plain::as_plain;
pub use range::{Stretch, cover, sizes_to_cover};
pub use search::{Effort, Ending, Search, Trace};
pub use stages::{
    check, deep_with, is_finished, plan_schedule, quick, quick_with_trace, runners_up,
};

/// Rises whenever the methods or the simulator change, so that cached plans get another search.
pub const ENGINE_VERSION: u32 = 7;
