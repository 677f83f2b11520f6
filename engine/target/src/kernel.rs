//! Our kernel, as a job runs it. It leaves most of a GPU to the job, which computes beside it.

use collsynth_compile::Options;
use collsynth_model::{
    JOB_BLOCKS, LINE_BYTES, MOST_BLOCKS, PACK_BYTES, Program, Protocol, RankProgram, Request,
    Runtime,
};
use collsynth_simulate::CostTable;

use crate::kernel_costs::COSTS;
use crate::{LARGEST_MESSAGE, Limits, Target};

/// A rank's room for all its incoming FIFOs under Simple.
const JOB_FIFO_BYTES: u64 = 32 << 20;
/// The same under LL, where flags double each message.
const JOB_LL_FIFO_BYTES: u64 = 8 << 20;
/// A rank's room for one tile of all its scratch chunks.
const JOB_SCRATCH_BYTES: u64 = 20 << 20;
/// The same for legs, whose messages lie there. It also holds a pack for each lane of each chunk.
const LEG_SCRATCH_BYTES: u64 = 128 << 20;

#[derive(Clone, Copy)]
pub struct Kernel {
    blocks: usize,
    /// There each rank picks its own placement, and FIFOs and scratch have a fixed size.
    in_job: bool,
}

impl Kernel {
    pub const IN_JOB: Self = Self { blocks: JOB_BLOCKS, in_job: true };
    /// For programs that leave as MSCCL XML.
    pub const PLAIN: Self = Self { blocks: MOST_BLOCKS, in_job: false };
}

/// The request and the target for a job that allows this many blocks. One program serves both
/// placements there.
pub fn in_job(request: &Request, blocks: usize) -> (Request, impl Target + use<>) {
    let request =
        Request { in_place: false, runtime: Runtime::Agent, fewer_chunks: None, ..request.clone() };
    (request, Kernel { blocks: blocks.min(MOST_BLOCKS), in_job: true })
}

impl Target for Kernel {
    fn costs(&self) -> &'static CostTable {
        &COSTS
    }

    /// Where blocks are not scarce, one is left for copies.
    fn limits(&self) -> Limits {
        let (blocks, talking_blocks) = (self.blocks, self.blocks - usize::from(!self.in_job));
        let (steps_per_block, steps_per_rank) = (usize::MAX, usize::MAX);
        Limits {
            blocks,
            talking_blocks,
            channels: u32::MAX,
            steps_per_block,
            steps_per_rank,
            bursts: self.in_job,
        }
    }

    fn options(&self, request: &Request) -> Options {
        Options {
            in_place: request.in_place,
            either_placement: self.in_job && !request.in_place,
            ..Options::default()
        }
    }

    fn tiles(&self) -> &'static [u32] {
        &[1 << 20, 512 << 10, 256 << 10, 128 << 10, 64 << 10, 32 << 10, 16 << 10]
    }

    fn largest_message(&self, options: &Options, connections: usize) -> u64 {
        let messages = (connections.max(1) * options.protocol.fifo_depth()) as u64;
        let room = self.in_job.then(|| fifo_payload(options.protocol) / messages);
        LARGEST_MESSAGE.min(room.unwrap_or(u64::MAX))
    }

    fn shorten_passes(&self, program: &mut Program) {
        let slot_bytes = slot_bytes(program);
        if let Some(legs) = &mut program.legs {
            legs.pass_bytes = legs.pass_bytes.min(slot_bytes as u32 / legs.lanes.max(1));
        }
    }

    fn largest_tile(&self, program: &Program) -> u64 {
        if let Some(legs) = &program.legs {
            let packs = u64::from(legs.lanes) * PACK_BYTES;
            let room = LEG_SCRATCH_BYTES.saturating_sub(2 * program.buffer_chunks() * packs);
            let most = room.checked_div(program.most_scratch_chunks().into());
            return most.map_or(u64::MAX, |most| most - most % packs);
        }
        let ranks = program.ranks.iter().filter(|_| self.in_job);
        let slot_bytes = slot_bytes(program);
        let most = ranks.map(|rank| largest_tile(rank, slot_bytes)).min();
        // A tile that is cut down to fit stays a whole number of cache lines.
        most.map_or(u64::MAX, |most| most - most % LINE_BYTES)
    }
}

/// The data that a rank's FIFOs hold.
fn fifo_payload(protocol: Protocol) -> u64 {
    if protocol == Protocol::Simple { JOB_FIFO_BYTES } else { JOB_LL_FIFO_BYTES / 2 }
}

/// A rank's room for one message of each of its incoming connections.
fn slot_bytes(program: &Program) -> u64 {
    fifo_payload(program.protocol) / program.fifo_depth() as u64
}

/// `slot_bytes` must hold the longest message of each of the rank's incoming connections.
fn largest_tile(rank: &RankProgram, slot_bytes: u64) -> u64 {
    let longest_messages = rank.blocks.iter().flat_map(|block| {
        (0..block.receive_from.len()).filter_map(|place| block.messages_from(place).max())
    });
    let by_fifos = slot_bytes.checked_div(longest_messages.sum());
    let by_scratch = JOB_SCRATCH_BYTES.checked_div(rank.scratch_chunks.into());
    by_fifos.into_iter().chain(by_scratch).min().unwrap_or(u64::MAX)
}
