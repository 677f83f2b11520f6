//! Bounds what plans across nodes cost each rank of a communicator: 2 s of CPU in all, and 100 MB
//! at any time. The work is counted and not timed, so that a rerun takes the same routes.

use collsynth_model::{Buffer, Program};

/// `docs/library.md` has the measurements from which these follow.
const MOST_WORK: u64 = 1 << 30;
const MOST_BYTES: u64 = 64 << 20;
const MOST_RANKS_THAT_PLAN: usize = 256;
/// What planning costs, as the bytes of a proof that takes as long.
const PLANNING_FOR_A_PAIR_OF_RANKS: u64 = 1000;
/// A file's bytes in memory, once they are decoded.
const DECODED_BYTES: u64 = 4;
/// What the proof notes about each chunk of each rank.
const CELL_BYTES: u64 = 16;

#[derive(Default)]
pub struct Budget {
    /// In bytes that were built and proved.
    spent: u64,
}

impl Budget {
    pub fn admit_planning(ranks: usize) -> Result<(), String> {
        if ranks > MOST_RANKS_THAT_PLAN {
            return Err(format!(
                "over {MOST_RANKS_THAT_PLAN} ranks take plans only from a staged job"
            ));
        }
        Ok(())
    }

    pub fn plan(&mut self, ranks: usize) -> Result<(), String> {
        Self::admit_planning(ranks)?;
        self.spend(PLANNING_FOR_A_PAIR_OF_RANKS * (ranks * ranks) as u64)
    }

    pub fn read(&mut self, file_bytes: u64) -> Result<(), String> {
        self.hold(file_bytes.saturating_mul(DECODED_BYTES))
    }

    pub fn prove(&mut self, program: &Program) -> Result<(), String> {
        let buffers = [Buffer::Input, Buffer::Output, Buffer::Scratch];
        let cells = itertools::iproduct!(0..program.ranks.len(), buffers)
            .map(|(rank, it)| u64::from(program.length(rank, it)));
        self.hold(cells.sum::<u64>() * CELL_BYTES)
    }

    fn hold(&mut self, bytes: u64) -> Result<(), String> {
        if bytes > MOST_BYTES {
            return Err("its plan would take too much memory to prove".into());
        }
        self.spend(bytes)
    }

    fn spend(&mut self, work: u64) -> Result<(), String> {
        if self.spent + work > MOST_WORK {
            return Err("earlier plans have used up the communicator's time for starting".into());
        }
        self.spent += work;
        Ok(())
    }
}
