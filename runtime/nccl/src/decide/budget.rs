//! Bounds what plans across nodes cost each rank of a communicator: about 2 s of CPU in all, and
//! 100 MB at any time. The work is counted and not timed, so that a rerun takes the same routes.
//!
//! The costs are in microseconds, as `bench/start_up.py` finds them.

use collsynth_model::{Buffer, Program};

/// The rest is for meeting.
const MOST_US: u64 = 1_750_000;
/// For one plan and its proof.
const MOST_BYTES: u64 = 80 << 20;
const MOST_RANKS_THAT_PLAN: usize = 256;
const MOST_NODES_THAT_PLAN: usize = 32;

const PLANNING_US_PER_RANK: u64 = 2_000;
/// This is what the rounds cost the hub, but all ranks count it.
const RACE_US_PER_RANK: u64 = 90;
/// What is built and proved in a microsecond.
const BYTES_PER_US: u64 = 300;
/// A file's byte in memory, once it is decoded.
const DECODED_BYTES: u64 = 4;
/// What the proof notes about each chunk of each rank.
const CELL_BYTES: u64 = 16;

/// Each refusal is the reason for which a class stays on NCCL.
#[derive(Default)]
pub struct Budget {
    spent_us: u64,
    /// Of the plan that was read last.
    decoded_bytes: u64,
}

impl Budget {
    pub fn admit_planning(ranks: usize, nodes: usize) -> Result<(), String> {
        if ranks > MOST_RANKS_THAT_PLAN || nodes > MOST_NODES_THAT_PLAN {
            return Err(format!(
                "over {MOST_RANKS_THAT_PLAN} ranks or {MOST_NODES_THAT_PLAN} nodes take only plans that were staged for them"
            ));
        }
        Ok(())
    }

    pub fn plan(&mut self, ranks: usize) -> Result<(), String> {
        self.spend(PLANNING_US_PER_RANK * ranks as u64)
    }

    pub fn race(&mut self, ranks: usize) -> Result<(), String> {
        self.spend(RACE_US_PER_RANK * ranks as u64)
    }

    pub fn read(&mut self, file_bytes: u64) -> Result<(), String> {
        let bytes = file_bytes.saturating_mul(DECODED_BYTES);
        self.decoded_bytes = 0;
        self.hold(bytes).map(|()| self.decoded_bytes = bytes)
    }

    pub fn prove(&mut self, program: &Program) -> Result<(), String> {
        let buffers = [Buffer::Input, Buffer::Output, Buffer::Scratch];
        let lengths = itertools::iproduct!(0..program.ranks.len(), buffers)
            .map(|(rank, it)| program.length(rank, it));
        self.hold(lengths.fold(0, u64::saturating_add).saturating_mul(CELL_BYTES))
    }

    fn hold(&mut self, bytes: u64) -> Result<(), String> {
        if bytes > MOST_BYTES - self.decoded_bytes {
            return Err("its plan would take too much memory to prove".into());
        }
        self.spend(bytes / BYTES_PER_US)
    }

    fn spend(&mut self, us: u64) -> Result<(), String> {
        if self.spent_us + us > MOST_US {
            return Err("earlier classes have used up the communicator's time for starting".into());
        }
        self.spent_us += us;
        Ok(())
    }
}
