//! The words that every other part of collsynth speaks: topology, collective, request, schedule,
//! program and plan. Plain data, with no I/O.
//!
//! Internal to collsynth: this interface may change in any release.

mod burst;
mod collective;
mod custom;
mod fabric;
pub mod graph;
mod kernel;
mod key;
mod kind;
mod legs;
mod mark;
mod memory;
mod plan;
mod program;
mod rates;
mod request;
mod route;
mod schedule;
mod score;
mod size;
mod sketch;
mod text;
mod topology;
mod verdict;
mod wiring;

pub use burst::{Burst, Peers};
pub use collective::{Collective, CollectiveError, Contributors};
pub use custom::{Custom, CustomOutput};
pub use fabric::{Fabric, UnknownFabric};
pub use kernel::{JOB_BLOCKS, LINE_BYTES, MOST_BLOCKS, PACK_BYTES};
pub use key::*;
pub use kind::Kind;
pub use legs::{Leg, Legs, Move, Rail, Team};
pub use mark::mix;
pub use memory::Memory;
pub use plan::{Layout, Plan};
pub use program::{
    Block, Buffer, MAX_TILE_BYTES, Op, Program, Protocol, RankProgram, Slot, Step, StepRef,
};
pub use rates::Hardware;
pub use request::{Request, RequestError, Runtime};
pub use route::{Resource, Route};
pub use schedule::{Arrival, Schedule, Transfer};
pub use score::{Score, Standing};
pub use size::{SizeError, format_size, parse_size};
pub use sketch::{Crossings, Policy, Sketch};
pub use text::printable;
pub use topology::Topology;
pub use verdict::{MachineKind, NO_PEER_ACCESS, Verdict};
pub use wiring::{
    Calibration, Generation, KernelCosts, Link, LinkKind, MAX_BANDWIDTH, SharedCap, SwitchKind,
    TopologyError, Vertex, Wiring,
};

/// A GPU's number within a topology, from 0.
pub type Rank = usize;

/// The most GPUs in one topology. Plans grow with the square of this number.
pub const MAX_RANKS: usize = 2048;
