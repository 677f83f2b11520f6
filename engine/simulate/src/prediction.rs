//! The time of a whole program, from a replay of its first tiles.

use collsynth_model::{Program, Topology};

use crate::costs::{CostTable, Costs};
use crate::placement::{Placement, SimulateError};
use crate::replay::{Span, Tiles, replay};

/// A replay runs about this many steps, within the limits on tiles below.
const STEP_BUDGET: usize = 200_000;
/// Fewer tiles than this do not show the rate at which a pipeline runs.
const LEAST_TILES: usize = 3;
const MOST_TILES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    pub time_us: f64,
    /// The longest chain of sends behind any output.
    pub hops: u32,
    /// How long the busiest resource is busy. `time_us` is never less.
    pub busiest_us: f64,
}

/// A prediction, with the detail behind it.
#[derive(Clone, Debug)]
pub struct Timeline {
    pub prediction: Prediction,
    /// How long each resource is busy, over the whole program.
    pub busy_us: Vec<f64>,
    /// The tiles of the whole program.
    pub tiles: u64,
    /// The first tiles, which were replayed. The time of the rest is extrapolated.
    pub replayed_tiles: usize,
    /// When the last of those ended, counted from the kernel's start.
    pub replayed_us: f64,
}

/// How many of a program's tiles are replayed.
pub fn replayed_tiles(steps: usize, tiles: u64) -> usize {
    let affordable = (STEP_BUDGET / steps.max(1)).clamp(LEAST_TILES, MOST_TILES);
    tiles.clamp(1, affordable as u64) as usize
}

/// Predicts the time of `program` when a rank's longer buffer has `size` bytes.
pub fn simulate(
    program: &Program,
    topology: &Topology,
    size: u64,
    table: &'static CostTable,
) -> Result<Prediction, SimulateError> {
    Ok(timeline(program, topology, size, table, |_| {})?.prediction)
}

/// As [`simulate`], and tells `on_span` of every step that is replayed, in each block's order.
pub fn timeline(
    program: &Program,
    topology: &Topology,
    size: u64,
    table: &'static CostTable,
    on_span: impl FnMut(Span),
) -> Result<Timeline, SimulateError> {
    if let Some(legs) = &program.legs {
        return crate::legs::timeline(program, legs, topology, size, table, on_span);
    }
    let costs = Costs::new(table, topology, program.protocol);
    let placement = Placement::new(program, topology, &costs)?;
    let chunk_bytes = size as f64 / program.buffer_chunks() as f64;
    let message_bytes =
        table.cuts_messages.then(|| f64::from(program.protocol.nccl_message_bytes()));
    let tile_bytes = message_bytes.unwrap_or(program.tile_bytes.into());
    let exact_tiles = chunk_bytes / tile_bytes;
    let all_tiles = (exact_tiles.ceil() as u64).max(1);
    let count = replayed_tiles(program.steps(), all_tiles);
    let last_bytes = tile_bytes.min(chunk_bytes - (count - 1) as f64 * tile_bytes);
    let tiles = Tiles { count, bytes: tile_bytes, last_bytes, message_bytes };
    let replayed = replay(program, &placement, &costs, &tiles, on_span)?;

    let busy_us = placement.busy_us(chunk_bytes);
    let busiest_us = busy_us.iter().copied().fold(0.0, f64::max);
    let replayed_us = replayed.tile_ends_us[count - 1];
    let mut time_us = costs.launch_us(program.most_blocks_on_a_rank()) + replayed_us;
    if all_tiles > count as u64 {
        let settled = count / 3;
        let seen_us = (replayed_us - replayed.tile_ends_us[settled]) / (count - 1 - settled) as f64;
        let period_us = seen_us.max(replayed.block_period_us).max(busiest_us / exact_tiles);
        time_us += (exact_tiles - count as f64) * period_us;
    }
    let prediction = Prediction { time_us, hops: replayed.hops, busiest_us };
    Ok(Timeline { prediction, busy_us, tiles: all_tiles, replayed_tiles: count, replayed_us })
}
