//! Lets machines that differ only in how their GPUs are numbered share one plan.
//!
//! Internal to collsynth: this interface may change in any release.

mod canonical;
mod plan;

pub use canonical::{Canonical, canonical, canonical_request};
pub use plan::{permuted_program, permuted_schedule, renumbered, renumbered_for};
