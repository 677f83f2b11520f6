//! Where the ranks' inputs and outputs lie, each between guards.

use std::ops::Range;

use collsynth_model::{Collective, LINE_BYTES, Rank};

use crate::device::Region;

/// Poison on both sides of inputs and outputs, which shows a write past their ends.
const GUARD_BYTES: u64 = LINE_BYTES;

/// The buffers of the ranks on one GPU, as offsets. Each rank's lie `stride` after those before.
#[derive(Clone)]
pub struct Layout {
    pub ranks: Range<Rank>,
    pub in_place: bool,
    pub input: u64,
    pub output: u64,
    pub stride: u64,
    part_bytes: u64,
}

pub struct RankBuffers {
    pub input: Region,
    pub output: Region,
    /// All else of the rank's memory. That includes a buffer that the collective does not use.
    pub guards: Vec<Region>,
}

impl Layout {
    pub fn new(
        collective: &Collective,
        ranks: Range<Rank>,
        in_place: bool,
        part_bytes: u64,
        misalignment_bytes: u64,
    ) -> Self {
        let start = GUARD_BYTES + misalignment_bytes;
        let room = |parts: usize| {
            (start + parts as u64 * part_bytes + GUARD_BYTES).next_multiple_of(LINE_BYTES)
        };
        let (output, stride) = if in_place {
            (start, room(collective.parts()))
        } else {
            let inputs = room(collective.input_parts());
            (inputs + start, inputs + room(collective.output_parts()))
        };
        Self { ranks, in_place, input: start, output, stride, part_bytes }
    }

    pub fn bytes(&self) -> u64 {
        self.stride * self.ranks.len() as u64
    }

    /// Where the rank's input and output start, within its own memory.
    pub fn starts(&self, collective: &Collective, rank: Rank) -> (u64, u64) {
        let (input, output) = if self.in_place { collective.in_place_starts(rank) } else { (0, 0) };
        (self.input + input as u64 * self.part_bytes, self.output + output as u64 * self.part_bytes)
    }

    pub fn place(&self, collective: &Collective, rank: Rank, memory: Region) -> RankBuffers {
        let own = memory.part(rank - self.ranks.start, self.stride);
        let (inputs, outputs) = (collective.input_parts(), collective.output_parts());
        let bytes = |parts: usize| parts as u64 * self.part_bytes;
        let (input_start, output_start) = self.starts(collective, rank);
        let input = own.slice(input_start, bytes(inputs));
        let output = own.slice(output_start, bytes(outputs));

        // A custom collective may use any buffer, since its definition can be unknown.
        let uses_all = self.in_place || collective.definition().is_some();
        let reads = (0..inputs).any(|part| collective.input_address(rank, part).is_some());
        let writes = (0..outputs).any(|part| collective.output_address(rank, part).is_some());
        let mut used = Vec::from_iter((uses_all || reads).then_some(input));
        used.extend((uses_all || writes).then_some(output));
        used.sort_by_key(|region| region.address);
        let (mut guards, mut next) = (Vec::new(), own.address);
        for region in used.into_iter().chain([own.slice(own.bytes, 0)]) {
            if next < region.address {
                guards.push(Region { address: next, bytes: region.address - next, ..own });
            }
            next = next.max(region.address + region.bytes);
        }
        RankBuffers { input, output, guards }
    }
}
