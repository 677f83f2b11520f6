//! Which slots are the same memory.

use std::ops::Range;

use crate::{Buffer, Collective, Rank, Slot};

/// Where a rank's slots lie in its memory, as if input, output and scratch were one row of
/// chunks. Slots that alias in place get the same location.
#[derive(Clone, Copy)]
pub struct Memory {
    input: usize,
    output: usize,
    scratch: usize,
}

impl Memory {
    pub fn of(collective: &Collective, chunks: u32, in_place: bool, rank: Rank) -> Self {
        let (input, output) =
            if in_place { collective.in_place_starts(rank) } else { (0, collective.input_parts()) };
        let scratch = collective.input_parts() + collective.output_parts();
        let chunks = chunks as usize;
        Self { input: input * chunks, output: output * chunks, scratch: scratch * chunks }
    }

    pub fn locate(self, slot: Slot) -> usize {
        let start = match slot.buffer {
            Buffer::Input => self.input,
            Buffer::Output => self.output,
            Buffer::Scratch => self.scratch,
        };
        start + slot.index as usize
    }

    pub fn span(self, first: Slot, count: u32) -> Range<usize> {
        self.locate(first)..self.locate(first.plus(count))
    }
}
