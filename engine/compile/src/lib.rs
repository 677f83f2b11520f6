//! Turns a [`Schedule`] into a [`Program`]. The passes, in order:
//!
//! 1. `pipeline` cuts the steps into phases, and gives each pair of ranks its lanes.
//! 2. `place` gives every value a slot in the input, the output or scratch.
//! 3. `merge` puts all transfers in one order, and joins neighbouring chunks into messages.
//! 4. `emit` chooses the blocks, and each rank's order of sending and receiving.
//! 5. `waits` adds the waits between blocks, `fuse` joins steps, and `implied` removes waits.
//!
//! Every block follows the one order of pass 3, which is why the program cannot deadlock.
//!
//! A program of bursts takes another way: `one_shot` if it is asked for, `place`, and `bursts`. So does
//! one of `legs`.
//!
//! Programs in the Python language come in through [`trace`], and share pass 5.
//!
//! Internal to collsynth: this interface may change in any release.

mod bursts;
mod emit;
mod fuse;
mod implied;
mod legs;
mod merge;
mod one_shot;
mod pipeline;
mod place;
pub mod trace;
mod unfolded;
mod waits;

use std::borrow::Cow;
use std::fmt;

use collsynth_model::{
    Buffer, Layout, MAX_TILE_BYTES, Peers, Program, Protocol, Rank, Schedule, Slot, Topology,
    Transfer, format_size,
};

pub use legs::{LEG_SLACK, LegOptions};
pub use one_shot::one_shot;
pub use pipeline::{Blocks, Phase, Pipeline, Round, Side, Traffic};

pub const MAX_BUFFER_CHUNKS: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    pub in_place: bool,
    /// Makes an out-of-place program that any of its ranks may also run in place.
    pub either_placement: bool,
    pub protocol: Protocol,
    pub tile_bytes: u32,
    /// Runs of steps that get blocks of their own, so that one run can start on the next tile
    /// while a later one still works on this tile.
    pub phases: u32,
    /// Whether a block both sends and receives. That halves the blocks and lets steps fuse.
    pub paired: bool,
    /// The blocks that carry the traffic of the busiest pair of ranks. Others get their share.
    pub lanes: u32,
    /// The pieces that each of the schedule's chunks is cut into, so that it can use more lanes.
    pub split: u32,
    /// The most blocks that only copy within a rank. With none, the other blocks copy last.
    pub copy_blocks: u32,
    /// The most chunks in one message.
    pub max_count: u32,
    /// Whether a step may span parts of the input or output. Such a program fits one numbering of
    /// the ranks only.
    pub joins_parts: bool,
    /// Makes each lane one block on each rank, which talks to all peers and runs each of the
    /// schedule's steps as one burst. Phases, pairing, splitting, copy blocks and the limits on
    /// messages do not apply then.
    pub bursts: bool,
    /// With bursts: ranks make a sum for themselves where another would make it and pass it to them.
    /// That saves a hop, and costs traffic.
    pub one_shot: bool,
    /// Makes legs in the place of blocks. Of the choices above, the lanes and the split then apply,
    /// and the pieces of a chunk set out one after another. The tile is that of a lane's pass, and
    /// the program's own is as long as any can be.
    pub legs: Option<LegOptions>,
}

impl Default for Options {
    fn default() -> Self {
        Self::of_layout(Layout::default())
    }
}

impl Options {
    pub fn of_layout(layout: Layout) -> Self {
        let Layout { phases, paired, lanes, copy_blocks, max_count, bursts, one_shot } = layout;
        let (in_place, protocol, tile_bytes, split) = (false, Protocol::Simple, 128 << 10, 1);
        Self {
            in_place,
            either_placement: false,
            protocol,
            tile_bytes,
            phases,
            paired,
            lanes,
            split,
            copy_blocks,
            max_count,
            joins_parts: true,
            bursts,
            one_shot,
            legs: None,
        }
    }

    /// Whether an output may be the same memory as an input.
    pub fn may_alias(&self) -> bool {
        self.in_place || self.either_placement
    }

    /// Whether a step of `count` chunks may grow to take in this slot, the one after its last.
    fn may_extend(&self, count: u32, slots: [Slot; 2], chunks: u32) -> bool {
        let starts_part =
            |slot: Slot| slot.buffer != Buffer::Scratch && slot.index.is_multiple_of(chunks);
        count < self.max_count && (self.joins_parts || !slots.into_iter().any(starts_part))
    }

    pub fn layout(&self) -> Layout {
        let Self { phases, paired, lanes, copy_blocks, max_count, bursts, one_shot, .. } = *self;
        Layout { phases, paired, lanes, copy_blocks, max_count, bursts, one_shot }
    }
}

impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { phases, lanes, split, max_count, .. } = self;
        let (protocol, tile) = (self.protocol.name(), format_size(self.tile_bytes.into()));
        if let Some(LegOptions { side_streams, packs }) = self.legs {
            let packs = if packs { ", packed" } else { "" };
            write!(f, "{protocol}, pass {tile}, lanes {lanes}, split {split}, ")?;
            return write!(f, "legs on {} streams{packs}", side_streams + 1);
        }
        if self.bursts {
            let one_shot = if self.one_shot { ", one shot" } else { "" };
            return write!(f, "{protocol}, tile {tile}, lanes {lanes}, bursts{one_shot}");
        }
        let paired = if self.paired { ", paired" } else { "" };
        write!(f, "{protocol}, tile {tile}, phases {phases}, lanes {lanes}, ")?;
        write!(f, "split {split}, message {max_count}{paired}")
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CompileError {
    #[error("the schedule has {ranks} ranks but the topology has {gpus} GPUs")]
    Ranks { ranks: usize, gpus: usize },
    #[error("a buffer must have 1 to {MAX_BUFFER_CHUNKS} chunks, not {0}")]
    Chunks(u64),
    #[error("step {step} names a rank or chunk that the collective does not have")]
    OutOfRange { step: u32 },
    #[error("step {step} sends from rank {from} to rank {to}, and no route joins them")]
    NoRoute { step: u32, from: Rank, to: Rank },
    #[error("in step {step} rank {rank} sends chunk {chunk}, which it does not hold yet")]
    NotHeld { step: u32, rank: Rank, chunk: u32 },
    #[error("chunk {chunk} never reaches rank {rank}")]
    NeverArrives { rank: Rank, chunk: u32 },
    #[error("in step {step} a copy of chunk {chunk} replaces another that reaches rank {rank}")]
    ArrivesTwice { step: u32, rank: Rank, chunk: u32 },
    #[error("rank {rank} has more than {} peers one way, which no block can serve", Peers::MOST)]
    Peers { rank: Rank },
}

/// The result is not yet verified: a schedule that sums the wrong inputs compiles.
pub fn compile(
    schedule: &Schedule,
    topology: &Topology,
    options: &Options,
) -> Result<Program, CompileError> {
    let outline = |schedule: &Schedule, lanes: u32| Program {
        collective: schedule.collective.clone(),
        chunks: schedule.chunks * lanes,
        in_place: options.in_place,
        protocol: options.protocol,
        tile_bytes: options.tile_bytes,
        ranks: Vec::new(),
        legs: None,
    };
    if let Some(of_legs) = options.legs {
        let schedule = &*legs::staggered(schedule, options.split);
        check(schedule, topology)?;
        let (ranks, legs) = legs::emit(schedule, topology, options, of_legs)?;
        return Ok(retuned(Program { ranks, legs: Some(legs), ..outline(schedule, 1) }, options));
    }
    if options.bursts {
        check(schedule, topology)?;
        let shorter = options.one_shot.then(|| one_shot(schedule, topology)).flatten();
        let schedule = shorter.as_ref().unwrap_or(schedule);
        check_chunks(schedule.buffer_chunks() * u64::from(options.lanes))?;
        let (moves, placed) = place::place(schedule, topology, options)?;
        let ranks = bursts::emit(schedule, &moves, &placed, options)?;
        return Ok(Program { ranks, ..outline(schedule, options.lanes) });
    }
    let schedule = &*split(schedule, options.split);
    check(schedule, topology)?;
    let pipeline = Traffic::of(schedule, topology).pipeline(options.phases);
    let (moves, placed) = place::place(schedule, topology, options)?;
    let messages = merge::merge(moves, &pipeline, options, schedule.chunks);
    let outline = outline(schedule, 1);
    Ok(Program { ranks: emit::emit(&outline, &messages, &placed, options), ..outline })
}

/// The program as it would be compiled with the tile of these options and, if it has legs, with their
/// lanes and protocol.
pub fn retuned(mut program: Program, options: &Options) -> Program {
    program.tile_bytes = options.tile_bytes;
    if let Some(legs) = &mut program.legs {
        (legs.lanes, legs.pass_bytes) = (options.lanes, options.tile_bytes);
        (program.protocol, program.tile_bytes) = (options.protocol, MAX_TILE_BYTES);
    }
    program
}

fn check_chunks(buffer_chunks: u64) -> Result<(), CompileError> {
    let fits = (1..=MAX_BUFFER_CHUNKS).contains(&buffer_chunks);
    fits.then_some(()).ok_or(CompileError::Chunks(buffer_chunks))
}

fn split(schedule: &Schedule, pieces: u32) -> Cow<'_, Schedule> {
    if pieces == 1 {
        return Cow::Borrowed(schedule);
    }
    let split = |&whole: &Transfer| {
        (0..pieces).map(move |piece| Transfer {
            chunk: whole.chunk.saturating_mul(pieces).saturating_add(piece),
            ..whole
        })
    };
    Cow::Owned(Schedule {
        collective: schedule.collective.clone(),
        chunks: schedule.chunks.saturating_mul(pieces),
        transfers: schedule.transfers.iter().flat_map(split).collect(),
    })
}

/// Fails unless every transfer is in range and has a route.
pub fn check(schedule: &Schedule, topology: &Topology) -> Result<(), CompileError> {
    let collective = &schedule.collective;
    let (ranks, gpus) = (collective.ranks(), topology.gpus());
    if ranks != gpus {
        return Err(CompileError::Ranks { ranks, gpus });
    }
    let buffer_chunks = schedule.buffer_chunks();
    let all_chunks = collective.addresses() as u64 * u64::from(schedule.chunks);
    check_chunks(buffer_chunks)?;
    if all_chunks > u32::MAX.into() {
        return Err(CompileError::Chunks(buffer_chunks));
    }
    for transfer in &schedule.transfers {
        let (step, from, to) = (transfer.step, transfer.from, transfer.to);
        if from.max(to) >= ranks || u64::from(transfer.chunk) >= all_chunks || step == u32::MAX {
            return Err(CompileError::OutOfRange { step });
        }
        if topology.route(from, to).is_none() {
            return Err(CompileError::NoRoute { step, from, to });
        }
    }
    Ok(())
}
