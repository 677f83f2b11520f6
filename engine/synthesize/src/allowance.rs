//! What a program may take of a GPU. In a job that is less than its runtime allows, since the job
//! computes beside its collectives.

use collsynth_model::{Program, Protocol, RankProgram};

/// The most blocks of a plan in a job, unless its user says otherwise. NCCL takes as many.
pub const JOB_BLOCKS: usize = 32;
/// A rank's room for all its incoming FIFOs under Simple.
pub const JOB_FIFO_BYTES: u64 = 32 << 20;
/// The same under LL, where flags double each message.
pub const JOB_LL_FIFO_BYTES: u64 = 8 << 20;
/// A rank's room for one tile of all its scratch chunks.
pub const JOB_SCRATCH_BYTES: u64 = 20 << 20;

/// Blocks spin on each other, so all must be resident at once. Every GPU has room for this many.
const MOST_BLOCKS: usize = 64;
/// Bounds the memory of a connection's queue.
const LARGEST_MESSAGE: u64 = 4 << 20;
/// A tile that is cut down to fit stays a whole number of cache lines.
const LINE_BYTES: u64 = 128;

#[derive(Clone, Copy)]
pub struct Allowance {
    pub blocks: usize,
    /// There each rank picks its own placement, and FIFOs and scratch have a fixed size.
    pub in_job: bool,
}

impl Allowance {
    pub const WHOLE_GPU: Self = Self { blocks: MOST_BLOCKS, in_job: false };

    pub fn in_job(blocks: usize) -> Self {
        Self { blocks: blocks.min(MOST_BLOCKS), in_job: true }
    }

    /// The most blocks that send or receive. Where blocks are not scarce, one is left for copies.
    pub fn talking_blocks(self) -> usize {
        self.blocks - usize::from(!self.in_job)
    }

    /// The most bytes in a message to a rank that has this many incoming connections.
    pub fn largest_message(self, protocol: Protocol, connections: usize) -> u64 {
        if self.in_job {
            LARGEST_MESSAGE.min(fifo_slot_bytes(protocol, connections))
        } else {
            LARGEST_MESSAGE
        }
    }

    /// The program's tile, or the largest one below it that fits. `None` if none does.
    pub fn fitting_tile(self, program: &Program) -> Option<u32> {
        if !self.in_job {
            return Some(program.tile_bytes);
        }
        let most = program.ranks.iter().map(|rank| largest_tile(rank, program.protocol)).min()?;
        let tile_bytes = (most - most % LINE_BYTES).min(program.tile_bytes.into());
        (tile_bytes > 0).then_some(tile_bytes as u32)
    }
}

/// The payload of one message, if a rank's FIFOs share its room evenly.
fn fifo_slot_bytes(protocol: Protocol, connections: usize) -> u64 {
    let payload = if protocol == Protocol::Simple { JOB_FIFO_BYTES } else { JOB_LL_FIFO_BYTES / 2 };
    payload / (connections.max(1) * protocol.fifo_depth()) as u64
}

fn largest_tile(rank: &RankProgram, protocol: Protocol) -> u64 {
    let connections = rank.blocks.iter().filter(|block| block.receive_from.is_some()).count();
    let steps = rank.blocks.iter().flat_map(|block| &block.steps);
    let longest = steps.filter(|step| step.op.receives()).map(|step| step.count).max();
    let by_fifos = longest.map(|count| fifo_slot_bytes(protocol, connections) / u64::from(count));
    let by_scratch = JOB_SCRATCH_BYTES.checked_div(rank.scratch_chunks.into());
    by_fifos.into_iter().chain(by_scratch).min().unwrap_or(u64::MAX)
}
