//! The `topology` command, and the flags with which every command takes a topology.

mod arguments;
mod describe;
mod write;

pub use arguments::{OptionalTopology, TopologyArguments};
pub use describe::{Arguments, run};
pub use write::write_topology;
