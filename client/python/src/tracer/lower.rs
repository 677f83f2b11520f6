//! What has been traced, as the compiler takes it.

use collsynth_compile::trace::{End, Operation, Trace};
use collsynth_model::{Buffer, Slot};
use pyo3::prelude::*;

use super::{Cell, INPUT, Move, OUTPUT, Place, Setup, Tracer};
use crate::{ProgramError, definition};

impl Tracer {
    pub(super) fn outputs(&self) -> Vec<Vec<Option<u32>>> {
        let of_rank = |rank| {
            (0..self.length(rank, OUTPUT))
                .map(|index| self.cell(Place { rank, buffer: OUTPUT, index }).value)
                .collect()
        };
        (0..self.cells.len()).map(of_rank).collect()
    }

    pub(super) fn trace(&self, manual: bool) -> PyResult<Trace> {
        let Setup { name, chunks, in_place, has_input, .. } = &self.setup;
        let (collective, chunks) = match &self.standard {
            Some(collective) => (collective.clone(), *chunks),
            None => {
                let custom =
                    definition::custom(name.clone(), has_input, &self.values, &self.outputs());
                (custom.map_err(ProgramError::new_err)?, 1)
            }
        };
        // Each rank's named areas lie one after another, and the last start is the total.
        let starts_of = |rows: &Vec<Vec<Cell>>| {
            let ends = rows[2..].iter().scan(0u32, |end, row| {
                *end = end.saturating_add(row.len() as u32);
                Some(*end)
            });
            std::iter::once(0).chain(ends).collect::<Vec<_>>()
        };
        let starts: Vec<_> = self.cells.iter().map(starts_of).collect();
        let end = |Place { rank, buffer, index }, block: Option<u32>| {
            let slot = match buffer {
                INPUT => Slot { buffer: Buffer::Input, index },
                OUTPUT => Slot { buffer: Buffer::Output, index },
                area => Slot { buffer: Buffer::Scratch, index: starts[rank][area - 2] + index },
            };
            End { rank, slot, block: block.filter(|_| manual) }
        };
        let operations =
            self.moves.iter().map(|&(Move { from, to, count, arrival, blocks, channel }, _)| {
                Operation {
                    from: end(from, blocks[0]),
                    to: end(to, blocks[1]),
                    count,
                    arrival,
                    channel,
                }
            });
        let scratch_chunks = starts.iter().map(|starts| starts[starts.len() - 1]).collect();
        Ok(Trace {
            collective,
            chunks,
            in_place: *in_place,
            scratch_chunks,
            operations: operations.collect(),
        })
    }
}
