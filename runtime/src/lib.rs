//! Runs verified programs with one interpreter kernel, on GPUs or on CPU threads. The kernel's
//! source is in `kernel/`. The agent and the library in `nccl/` both stand on this.
//!
//! Internal to collsynth: this interface may change in any release.

mod area;
mod bursts;
mod cache;
mod communicator;
pub mod cuda;
mod element;
mod error;
mod exact;
mod host;
mod legs;
mod loader;
mod lower;
mod pages;
mod settings;
mod stall;
pub mod tables;

pub use crate::area::Area;
pub use crate::cache::{Cached, build_digest, cache_folder, digest};
pub use crate::communicator::{Call, Communicator, Loaded, Work};
pub use crate::element::{DataType, Operator};
pub use crate::error::Error;
pub use crate::exact::ExactData;
pub use crate::host::HostKernel;
pub use crate::legs::{OwnLeg, OwnLegs, RailCall, Tile, legs_can_average, legs_in_one_launch};
pub use crate::loader::{library_of, loaded_libraries};
pub use crate::lower::{Lowered, averages_in_place, protocol_used};
pub use crate::settings::{NodeDescription, Settings};
pub use crate::stall::Stall;
