//! Finds plans. The quick stage always has an answer, and the deep stage improves on it until its
//! budget ends. `docs/synthesis.md` explains the methods.
//!
//! Internal to collsynth: this interface may change in any release.

mod candidate;
mod effort;
mod error;
pub mod exact;
mod given;
mod highs;
mod judge;
mod method;
mod quick;
mod refine;
mod sketch;
mod stages;
mod torch;
mod tune;
mod waves;

pub use error::SynthesisError;
pub use given::{plan_program, plan_schedule, price_program};
pub use method::{check_method, methods};
pub use stages::{deep, each_quick_method, is_finished, quick};

/// Rises whenever the methods or the simulator change, so that cached plans get another search.
pub const ENGINE_VERSION: u32 = 3;
