//! The symbols that a program is run on, and how its outputs compare with the collective's
//! definition.

use collsynth_model::{Buffer, Program, Rank, Slot};
use rustc_hash::FxHashMap;

use crate::memory::Memory;
use crate::sums::{Sum, Sums};
use crate::{Fault, Mistake, Place};

/// The inputs of some ranks for one chunk, added up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Value {
    /// Piece `chunk % chunks` of address `chunk / chunks`.
    pub chunk: u32,
    sum: Sum,
}

impl Value {
    pub const UNWRITTEN: Value = Value { chunk: u32::MAX, sum: 0 };
    /// A sum of different chunks, which is a fault only if it reaches an output. Also what a read
    /// of an unwritten cell gives, and a message that depends on its sender's placement.
    pub const MIXED: Value = Value { chunk: u32::MAX - 1, sum: 0 };

    pub fn plus(self, other: Value, sums: &mut Sums, is_rounded: bool) -> Result<Value, Fault> {
        Ok(match self != Value::MIXED && self.chunk == other.chunk {
            true => Value { sum: sums.add(self.sum, other.sum, is_rounded)?, ..self },
            false => Value::MIXED,
        })
    }
}

/// What a rank's cells hold before the call.
pub fn first_values(program: &Program, memory: &Memory, rank: Rank) -> Vec<Value> {
    let mut cells = vec![Value::UNWRITTEN; memory.cells()];
    let input = &mut cells[memory.buffer(Buffer::Input).clone()];
    for (part, cells) in input.chunks_mut(program.chunks as usize).enumerate() {
        if let Some(address) = program.collective.input_address(rank, part) {
            for (chunk, cell) in (address as u32 * program.chunks..).zip(cells) {
                *cell = Value { chunk, sum: rank as Sum };
            }
        }
    }
    cells
}

/// If all outputs are right, says whether equal sums were added in the same order everywhere.
pub fn check<'a>(
    program: &'a Program,
    sums: &mut Sums<'a>,
    value_of: impl Fn(Rank, Slot) -> Value,
    last_writer: impl Fn(Rank, Slot) -> Option<Place>,
) -> Result<bool, Fault> {
    let Program { collective, chunks, .. } = program;
    let mut first_sums = FxHashMap::default();
    let mut same_sum_order = true;
    for rank in 0..collective.ranks() {
        for part in 0..collective.output_parts() {
            let Some(address) = collective.output_address(rank, part) else { continue };
            let wanted = collective.contributors(rank, part);
            for piece in 0..*chunks {
                let slot = Slot { buffer: Buffer::Output, index: part as u32 * chunks + piece };
                let value = value_of(rank, slot);
                let mistake = match value.chunk == address as u32 * chunks + piece {
                    true => sums.compare(value.sum, &wanted)?,
                    false => Some(describe_stranger(program, sums, value)),
                };
                if let Some(mistake) = mistake {
                    let writer = last_writer(rank, slot);
                    return Err(Fault::WrongOutput { rank, slot, mistake, writer });
                }
                // Two terms have only one order.
                if same_sum_order && wanted.len() > 2 {
                    let first = first_sums.entry((value.chunk, wanted.clone()));
                    same_sum_order = *first.or_insert(value.sum) == value.sum;
                }
            }
        }
    }
    Ok(same_sum_order)
}

/// What an output holds in place of its own chunk.
fn describe_stranger(program: &Program, sums: &Sums, value: Value) -> Mistake {
    match value {
        Value::UNWRITTEN => Mistake::Unwritten,
        Value::MIXED => Mistake::Mixed,
        Value { chunk, sum } => {
            let Program { collective, chunks, .. } = program;
            let rank = sums.terms(sum).next().expect("a sum has a term");
            let part = collective.input_part(rank, (chunk / chunks) as usize);
            let index = part.expect("it began as an input") as u32 * chunks + chunk % chunks;
            Mistake::Misplaced { rank, slot: Slot { buffer: Buffer::Input, index } }
        }
    }
}
