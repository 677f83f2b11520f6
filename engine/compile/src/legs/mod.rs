//! Compiles a schedule into legs. The passes, in order:
//!
//! 1. `values` follows each chunk from rank to rank. The network cannot add, so a term that it
//!    brings is added by the kernel a step or two later.
//! 2. `messages` joins what crosses the network into messages, and lays their chunks side by side.
//! 3. `scratch` gives a slot to each value that has none yet.
//! 4. `assemble` joins the ranks that do alike into teams, and the moves into legs.
//! 5. `waits` orders the legs of different streams.

mod assemble;
mod messages;
mod scratch;
mod values;
mod waits;

use std::borrow::Cow;

use collsynth_model::{Kind, Legs, RankProgram, Schedule, Topology, Transfer};

use self::values::Flow;
use crate::{CompileError, Options};

/// Where a schedule lets this many steps pass between our kernel's work on a chunk and the
/// network's, neither has to wait for the other.
pub const LEG_SLACK: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LegOptions {
    /// The streams that NCCL gets beside the caller's. With none, all legs run one after another.
    pub side_streams: u8,
    /// Whether all that a step has for a peer is copied together, and sent as one message.
    pub packs: bool,
}

/// Cuts each chunk into `pieces` that set out one step after another.
pub fn staggered(schedule: &Schedule, pieces: u32) -> Cow<'_, Schedule> {
    let mut split = crate::split(schedule, pieces);
    if let Cow::Owned(split) = &mut split {
        for Transfer { step, chunk, .. } in &mut split.transfers {
            *step = step.saturating_mul(LEG_SLACK).saturating_add(*chunk % pieces);
        }
    }
    split
}

pub fn emit(
    schedule: &Schedule,
    topology: &Topology,
    options: &Options,
    LegOptions { side_streams, packs }: LegOptions,
) -> Result<(Vec<RankProgram>, Legs), CompileError> {
    // NCCL has no alltoall in place, so no job calls one.
    let is_alltoall = schedule.collective.kind() == Kind::Alltoall;
    let may_alias = options.in_place || options.either_placement && !is_alltoall;
    let mut flow =
        Flow::of(schedule, topology, may_alias, if side_streams > 0 { LEG_SLACK } else { 1 })?;
    messages::join(&mut flow, packs);
    // Where nothing overlaps, late copies need no launch of their own.
    flow.copy_outputs(options.in_place, side_streams == 0 || may_alias && is_alltoall);
    let scratch = scratch::assign(&mut flow);
    let mut legs = assemble::legs(&flow, topology, side_streams)?;
    if side_streams > 0 {
        waits::add(&mut legs, schedule, may_alias, &scratch);
    }
    let rank = |scratch_chunks| RankProgram { scratch_chunks, blocks: Vec::new() };
    Ok((scratch.into_iter().map(rank).collect(), legs))
}
