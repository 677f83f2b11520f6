//! Where a rank's buffers lie in its memory. In place, input and output overlap.

use std::ops::Range;

use collsynth_model::{Buffer, Op, Program, Rank, Slot, Step};

use crate::{Fault, limits};

/// The memory of one rank, as one row of chunks called *cells*.
pub struct Memory {
    input: Range<usize>,
    output: Range<usize>,
    scratch: Range<usize>,
}

/// A run of cells that a step uses.
pub struct Access {
    pub slot: Slot,
    pub cells: Range<usize>,
    pub writes: bool,
}

impl Memory {
    pub fn of_each_rank(program: &Program, in_place: bool) -> Result<Vec<Self>, Fault> {
        let (input, output) = (program.length(0, Buffer::Input), program.length(0, Buffer::Output));
        let shared = if in_place { input.max(output) } else { input + output };
        let cells = program.ranks.iter().map(|rank| shared + u64::from(rank.scratch_chunks));
        limits::CHUNKS.check(cells.fold(0, u64::saturating_add))?;

        let (input, output, shared) = (input as usize, output as usize, shared as usize);
        let chunks = program.chunks as usize;
        let memory = |rank: Rank| {
            let (input_part, output_part) = program.collective.in_place_starts(rank);
            let (input_at, output_at) = match in_place {
                true => (input_part * chunks, output_part * chunks),
                false => (0, input),
            };
            let scratch = shared..shared + program.ranks[rank].scratch_chunks as usize;
            let (input, output) = (input_at..input_at + input, output_at..output_at + output);
            Memory { input, output, scratch }
        };
        Ok((0..program.ranks.len()).map(memory).collect())
    }

    pub fn cells(&self) -> usize {
        self.scratch.end
    }

    pub fn buffer(&self, buffer: Buffer) -> &Range<usize> {
        match buffer {
            Buffer::Input => &self.input,
            Buffer::Output => &self.output,
            Buffer::Scratch => &self.scratch,
        }
    }

    pub fn cell(&self, slot: Slot) -> usize {
        self.buffer(slot.buffer).start + slot.index as usize
    }

    /// What a step reads as its source, and then what it writes. A copy of cells onto themselves
    /// changes nothing, so it only reads.
    pub fn accesses(&self, step: &Step) -> impl Iterator<Item = Access> + use<> {
        let access = |slot, writes| {
            let first = self.cell(slot);
            Access { slot, cells: first..first + step.count as usize, writes }
        };
        let idle = step.op == Op::Copy && self.cell(step.source) == self.cell(step.destination);
        let read = step.op.reads_source().then(|| access(step.source, false));
        let write = (step.op.writes_destination() && !idle).then(|| access(step.destination, true));
        read.into_iter().chain(write)
    }
}

impl Access {
    /// The step's own name for one of these cells.
    pub fn slot_of(&self, cell: usize) -> Slot {
        self.slot.plus((cell - self.cells.start) as u32)
    }

    pub fn overlaps(&self, other: &Access) -> bool {
        self.cells.start < other.cells.end && other.cells.start < self.cells.end
    }
}
