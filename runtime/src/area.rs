//! The memory that a communicator holds for each rank, and how a size is cut to fit it.
//!
//! In order: the blocks' states, the counters that peers write, the FIFOs, and scratch. The FIFOs
//! are two halves for LL and then two for Simple. Everything starts a cache line, so that no two
//! counters share one.

use collsynth_model::{LINE_BYTES, PACK_BYTES, Rank};

use crate::Error;
use crate::lower::Needs;
use crate::tables::{Launch, State};

/// An LL flag holds 16 bits of a message's number.
const MOST_LL_MESSAGES: u64 = (1 << 16) - 1;

/// The same on all ranks of a communicator.
#[derive(Clone, Copy, Debug)]
pub struct Area {
    ranks: usize,
    blocks: usize,
    connections_of_a_pair: usize,
    low_latency_half: u64,
    simple_half: u64,
    scratch_bytes: u64,
}

impl Area {
    /// For all the plans that a job may come to need: 120 MiB, and the counters.
    pub fn for_job(ranks: usize, blocks: usize) -> Self {
        Self {
            ranks,
            blocks,
            connections_of_a_pair: blocks,
            low_latency_half: 8 << 20,
            simple_half: 32 << 20,
            scratch_bytes: 40 << 20,
        }
    }

    /// For a job's ranks in several domains. What NCCL carries between those lies in scratch.
    pub fn for_legs(ranks: usize, blocks: usize) -> Self {
        Self { scratch_bytes: 128 << 20, ..Self::for_job(ranks, blocks) }
    }

    /// As much as one program needs to run at one size as it would in a job. That is more than a
    /// job has only if not even the shortest tile fits there.
    pub fn for_one_run(ranks: usize, needs: &Needs, part_bytes: u64) -> Self {
        let job = Self::for_job(ranks, needs.blocks);
        let sized = |tile_bytes: u64, scratch_tiles: u64| Self {
            connections_of_a_pair: needs.connections_of_a_pair,
            low_latency_half: 2 * needs.fifo_chunks * tile_bytes,
            simple_half: needs.fifo_chunks * tile_bytes,
            scratch_bytes: needs.spill_bytes + needs.scratch_chunks * scratch_tiles * tile_bytes,
            ..job
        };
        let least = sized(PACK_BYTES, 1);
        let enough = Self {
            low_latency_half: job.low_latency_half.max(least.low_latency_half),
            simple_half: job.simple_half.max(least.simple_half),
            scratch_bytes: job.scratch_bytes.max(least.scratch_bytes),
            ..job
        };
        let cut = enough.cut(needs, part_bytes);
        let tile_bytes = u64::from(cut.tile_bytes);
        let exact = sized(tile_bytes.next_multiple_of(unit(tile_bytes)), cut.scratch_tiles);
        if cut.low_latency == 1 { exact } else { Self { low_latency_half: 0, ..exact } }
    }

    /// Refuses a program that cannot run here at every size.
    pub fn admit(&self, needs: &Needs) -> Result<(), Error> {
        if needs.blocks > self.blocks {
            Err(Error::DoesNotFit("thread blocks"))
        } else if needs.spill_bytes > self.scratch_bytes || self.longest_tile(needs, false) == 0 {
            Err(Error::DoesNotFit("memory"))
        } else {
            Ok(())
        }
    }

    pub(crate) fn scratch_bytes(&self) -> u64 {
        self.scratch_bytes
    }

    fn longest_tile(&self, needs: &Needs, low_latency: bool) -> u64 {
        let fifos = if low_latency { self.low_latency_half / 2 } else { self.simple_half };
        let scratch = self.scratch_bytes - needs.spill_bytes;
        let share = |bytes: u64, chunks| bytes.checked_div(chunks).unwrap_or(u64::MAX);
        let longest = share(fifos, needs.fifo_chunks).min(share(scratch, needs.scratch_chunks));
        if longest >= needs.tile_bytes {
            needs.tile_bytes
        } else {
            longest - longest % unit(longest)
        }
    }

    /// The fields of a launch that follow from the program, this area and the size. All ranks
    /// work them out alike. The proof of a program holds for every length of tile.
    pub fn cut(&self, needs: &Needs, part_bytes: u64) -> Launch {
        let chunk_bytes = chunk_bytes(part_bytes, needs.chunks.into());
        let tile = |low_latency| self.longest_tile(needs, low_latency).min(chunk_bytes);
        let short_tile = if needs.low_latency { tile(true) } else { 0 };
        let low_latency = short_tile > 0
            && chunk_bytes.div_ceil(short_tile) * u64::from(needs.messages) <= MOST_LL_MESSAGES;
        let tile_bytes = if low_latency { short_tile } else { tile(false) };
        let tiles = chunk_bytes.div_ceil(tile_bytes);
        let scratch_room = self.scratch_bytes - needs.spill_bytes;
        let scratch_tiles = scratch_room.checked_div(needs.scratch_chunks * tile_bytes);
        let scratch_tiles = scratch_tiles.unwrap_or(tiles).min(tiles);
        Launch {
            part_stride: part_bytes,
            scratch_stride: scratch_tiles * tile_bytes,
            part_bytes,
            chunk_bytes,
            tiles,
            spill_bytes: needs.spill_bytes,
            scratch_tiles,
            halves_start: if low_latency { 0 } else { 2 * self.low_latency_half },
            half_bytes: if low_latency { self.low_latency_half } else { self.simple_half },
            state_count: self.blocks as u32,
            chunks: needs.chunks,
            tile_bytes: tile_bytes as u32,
            most_steps: needs.steps,
            fifo_depth: needs.fifo_depth,
            low_latency: low_latency.into(),
            ..Launch::default()
        }
    }

    // The rest are offsets from the start of a rank's area.

    /// The states come first.
    pub fn states_bytes(&self) -> u64 {
        (self.blocks * size_of::<State>()) as u64
    }

    /// The last launch of each protocol that `writer` has entered. Its other counters follow.
    pub(crate) fn entered(&self, writer: Rank) -> u64 {
        self.states_bytes() + (writer * (1 + 2 * self.connections_of_a_pair)) as u64 * LINE_BYTES
    }

    pub(crate) fn sent(&self, writer: Rank, connection: usize) -> u64 {
        self.entered(writer) + (1 + 2 * connection as u64) * LINE_BYTES
    }

    pub(crate) fn consumed(&self, writer: Rank, connection: usize) -> u64 {
        self.sent(writer, connection) + LINE_BYTES
    }

    pub fn fifos(&self) -> u64 {
        self.entered(self.ranks)
    }

    /// What must be zero at first, and again after a stuck launch. LL flags are counters too.
    pub fn counters_bytes(&self) -> u64 {
        self.fifos() + 2 * self.low_latency_half
    }

    pub(crate) fn scratch(&self) -> u64 {
        (self.counters_bytes() + 2 * self.simple_half).next_multiple_of(LINE_BYTES)
    }

    pub fn bytes(&self) -> u64 {
        (self.scratch() + self.scratch_bytes).next_multiple_of(LINE_BYTES)
    }
}

/// All chunks of a part are equally long, so the last ones may reach past its end.
pub(crate) fn chunk_bytes(part_bytes: u64, chunks: u64) -> u64 {
    part_bytes.div_ceil(chunks).max(1).next_multiple_of(PACK_BYTES)
}

/// Whole lines, where there is room for them, keep every tile as aligned as the first.
pub(crate) fn unit(tile_bytes: u64) -> u64 {
    if tile_bytes < LINE_BYTES { PACK_BYTES } else { LINE_BYTES }
}
