//! The `topology` command, and the flags with which every command takes a topology.

mod arguments;
mod describe;

pub use arguments::{OptionalTopology, TopologyArguments};
pub use describe::{Arguments, run};
