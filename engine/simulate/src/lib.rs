//! How long a program takes on a topology, and how long NCCL would take. Every time that this
//! crate gives is a prediction; `docs/predictions.md` has the model and its errors.
//!
//! Internal to collsynth: this interface may change in any release.

mod calibrate;
mod costs;
mod hops;
mod legs;
mod nccl;
mod network;
mod placement;
mod prediction;
mod replay;

pub use calibrate::{Measured, calibrate};
pub use costs::{CostTable, Costs, GpuCosts, least_time_us};
pub use nccl::{
    Group, NCCL_COSTS, NcclModel, NcclPrediction, nccl_ring_hops, predict_nccl, sums_in_switches,
};
pub use network::FabricCosts;
pub use placement::SimulateError;
pub use prediction::{Prediction, Timeline, replayed_tiles, simulate, timeline};
pub use replay::Span;
