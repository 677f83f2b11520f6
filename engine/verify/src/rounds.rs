//! Are these [`Rounds`] right, on a transport that buffers nothing?
//!
//! A send may wait until its receive has begun. It cannot wait for ever, because every message is
//! sent and received in the same round: once all ranks have ended one round, all messages of the
//! next have both ends begun. The messages of a round move in any order, so none may land on a
//! chunk that another one uses. Then one run on symbols shows what every run computes.

use std::ops::Range;

use collsynth_model::{Buffer, Local, Message, Pieces, Program, Protocol, Rank, RankProgram};
use collsynth_model::{Rounds, Slot};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::memory::Memories;
use crate::sums::{Sum, Sums};
use crate::{Fault, Mistake, Properties, Verified, limits};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RoundsFault {
    #[error(transparent)]
    Whole(#[from] Fault),
    #[error("rank {0} has another number of rounds than rank 0")]
    Uneven(Rank),
    #[error(
        "deadlock: in round {round}, rank {to} does not receive just what rank {from} sends it"
    )]
    Unmatched { round: usize, from: Rank, to: Rank },
    #[error("in round {round}, {slot} of rank {rank} {misuse}")]
    Misused { round: usize, rank: Rank, slot: Slot, misuse: Misuse },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misuse {
    #[error("starts a range that is empty, or does not lie in a buffer of the collective")]
    OutOfBounds,
    #[error("is taken for another piece of its part, whose length may differ")]
    OtherPiece,
    #[error("is read before anything is written there")]
    Unwritten,
    #[error("is written while something else uses it")]
    Race,
    #[error("is an input, which must be kept")]
    Input,
    #[error("is added to a chunk that it does not belong with")]
    Mixed,
}

/// Proves rounds right, or names the first fault found.
pub fn verify_rounds(rounds: Rounds) -> Result<Verified<Rounds>, RoundsFault> {
    let memories = memories(&rounds)?;
    let mut machine = Machine::new(&rounds, &memories);
    for round in 0..rounds.ranks[0].rounds.len() {
        machine.round = round;
        machine.exchange()?;
        for (rank, all) in rounds.ranks.iter().enumerate() {
            all.rounds[round].local.iter().try_for_each(|local| machine.compute(rank, local))?;
        }
    }
    let properties = Properties {
        either_placement: false,
        keeps_input: true,
        same_sum_order: machine.check_outputs()?,
        survives_splitting: true,
        ordered_within_ranks: true,
    };
    Ok(Verified { value: rounds, properties })
}

/// The buffers are those of a program with the same header.
fn memories(rounds: &Rounds) -> Result<Memories, RoundsFault> {
    let Rounds { collective, chunks, in_place, ranks } = rounds;
    let empty = |scratch_chunks| RankProgram { scratch_chunks, blocks: Vec::new() };
    let header = Program {
        collective: collective.clone(),
        chunks: *chunks,
        in_place: *in_place,
        protocol: Protocol::Simple,
        tile_bytes: 16,
        ranks: ranks.iter().map(|rank| empty(rank.scratch_chunks)).collect(),
    };
    crate::shape::check_header(&header)?;
    match ranks.iter().position(|rank| rank.rounds.len() != ranks[0].rounds.len()) {
        Some(rank) => Err(RoundsFault::Uneven(rank)),
        None => Ok(Memories::new(&header, *in_place)?),
    }
}

/// The inputs of some ranks for one piece of one address, added up.
#[derive(Clone, Copy)]
struct Value {
    address: u32,
    piece: u32,
    sum: Sum,
}

struct Machine<'a> {
    rounds: &'a Rounds,
    memories: &'a Memories,
    round: usize,
    /// The memory of each rank.
    cells: Vec<Vec<Option<Value>>>,
    sums: Sums<'a>,
    chunks_used: u64,
}

impl<'a> Machine<'a> {
    fn new(rounds: &'a Rounds, memories: &'a Memories) -> Self {
        let first_cells = |rank: Rank| {
            let mut cells = vec![None; memories.ranks[rank].cells()];
            for (index, cell) in (0..).zip(memories.ranks[rank].buffer(Buffer::Input).clone()) {
                let (part, piece) = (index / rounds.chunks, index % rounds.chunks);
                let value = |address| Value { address: address as u32, piece, sum: rank as Sum };
                cells[cell] = rounds.collective.input_address(rank, part as usize).map(value);
            }
            cells
        };
        let ranks = rounds.ranks.len();
        let cells = (0..ranks).map(first_cells).collect();
        Self { rounds, memories, round: 0, cells, sums: Sums::new(ranks), chunks_used: 0 }
    }

    fn misused(&self, rank: Rank, slot: Slot, misuse: Misuse) -> RoundsFault {
        RoundsFault::Misused { round: self.round, rank, slot, misuse }
    }

    /// The cells of a range, which must have the same length in bytes at any size.
    fn locate(
        &mut self,
        rank: Rank,
        slot: Slot,
        Pieces { first, count }: Pieces,
    ) -> Result<Range<usize>, RoundsFault> {
        let Rounds { collective, chunks, .. } = self.rounds;
        let memory = &self.memories.ranks[rank];
        let cells = memory.cell(slot)..memory.cell(slot) + count as usize;
        let is_used = |index: u32| match slot.buffer {
            Buffer::Input => collective.input_address(rank, (index / chunks) as usize).is_some(),
            Buffer::Output => collective.output_address(rank, (index / chunks) as usize).is_some(),
            Buffer::Scratch => true,
        };
        if count == 0
            || cells.end > memory.buffer(slot.buffer).end
            || !(slot.index..slot.index + count).all(is_used)
        {
            return Err(self.misused(rank, slot, Misuse::OutOfBounds));
        }
        let within_a_part = first < *chunks && (*chunks == 1 || count <= chunks - first);
        if !within_a_part || (slot.buffer != Buffer::Scratch && slot.index % chunks != first) {
            return Err(self.misused(rank, slot, Misuse::OtherPiece));
        }
        self.chunks_used += u64::from(count);
        limits::MOVES.check(self.chunks_used)?;
        Ok(cells)
    }

    fn read(&mut self, rank: Rank, slot: Slot, pieces: Pieces) -> Result<Vec<Value>, RoundsFault> {
        let cells = self.locate(rank, slot, pieces)?;
        let read = |(offset, cell): (u32, usize)| match self.cells[rank][cell] {
            Some(value) if value.piece == (pieces.first + offset) % self.rounds.chunks => Ok(value),
            Some(_) => Err(self.misused(rank, slot.plus(offset), Misuse::OtherPiece)),
            None => Err(self.misused(rank, slot.plus(offset), Misuse::Unwritten)),
        };
        (0..).zip(cells).map(read).collect()
    }

    /// Returns the cells that it wrote.
    fn write(
        &mut self,
        rank: Rank,
        slot: Slot,
        pieces: Pieces,
        values: Vec<Value>,
    ) -> Result<Range<usize>, RoundsFault> {
        let cells = self.locate(rank, slot, pieces)?;
        if slot.buffer == Buffer::Input {
            return Err(self.misused(rank, slot, Misuse::Input));
        }
        for (cell, value) in self.cells[rank][cells.clone()].iter_mut().zip(values) {
            *cell = Some(value);
        }
        Ok(cells)
    }

    /// Moves the messages of the current round.
    fn exchange(&mut self) -> Result<(), RoundsFault> {
        let (ranks, round) = (&self.rounds.ranks, self.round);
        let (mut in_flight, mut busy) = (FxHashMap::<_, Vec<_>>::default(), FxHashSet::default());
        for (from, all) in ranks.iter().enumerate() {
            for &Message { peer, slot, pieces } in all.rounds[round].sends.iter().rev() {
                let values = self.read(from, slot, pieces)?;
                in_flight.entry((from, peer)).or_default().push((pieces, values));
                busy.extend(self.locate(from, slot, pieces)?.map(|cell| (from, cell)));
            }
        }
        for (to, all) in ranks.iter().enumerate() {
            for &Message { peer: from, slot, pieces } in &all.rounds[round].receives {
                let (_, values) = (in_flight.get_mut(&(from, to)).and_then(Vec::pop))
                    .filter(|(sent, _)| *sent == pieces && from != to)
                    .ok_or(RoundsFault::Unmatched { round, from, to })?;
                if !self.write(to, slot, pieces, values)?.all(|cell| busy.insert((to, cell))) {
                    return Err(self.misused(to, slot, Misuse::Race));
                }
            }
        }
        let left = in_flight.into_iter().filter(|(_, messages)| !messages.is_empty());
        match left.map(|(pair, _)| pair).min() {
            Some((from, to)) => Err(RoundsFault::Unmatched { round, from, to }),
            None => Ok(()),
        }
    }

    fn compute(&mut self, rank: Rank, local: &Local) -> Result<(), RoundsFault> {
        let &Local { source, operand, destination, pieces } = local;
        let mut values = self.read(rank, source, pieces)?;
        if let Some(operand) = operand {
            for (value, other) in values.iter_mut().zip(self.read(rank, operand, pieces)?) {
                if value.address != other.address {
                    return Err(self.misused(rank, source, Misuse::Mixed));
                }
                value.sum = self.sums.add(value.sum, other.sum)?;
            }
        }
        let written = self.write(rank, destination, pieces, values)?;
        // Elements are computed in any order, so each may overwrite only its own operands.
        for slot in operand.into_iter().chain([source]) {
            let distance = self.memories.ranks[rank].cell(slot).abs_diff(written.start);
            if (1..written.len()).contains(&distance) {
                return Err(self.misused(rank, destination, Misuse::Race));
            }
        }
        Ok(())
    }

    /// If all outputs are right, says whether equal sums were added in the same order everywhere.
    fn check_outputs(&mut self) -> Result<bool, Fault> {
        let Rounds { collective, chunks, .. } = self.rounds;
        let (mut first_sums, mut same_sum_order) = (FxHashMap::default(), true);
        for (rank, memory) in self.memories.ranks.iter().enumerate() {
            for (index, cell) in (0..).zip(memory.buffer(Buffer::Output).clone()) {
                let part = (index / chunks) as usize;
                let Some(address) = collective.output_address(rank, part) else { continue };
                let wanted = collective.contributors(rank, part);
                let mistake = match self.cells[rank][cell] {
                    None => Some(Mistake::Unwritten),
                    Some(value) if value.address as usize != address => Some(self.misplaced(value)),
                    Some(Value { piece, sum, .. }) => {
                        let first = first_sums.entry((address, piece, wanted.clone()));
                        same_sum_order &= *first.or_insert(sum) == sum;
                        self.sums.compare(sum, &wanted)?
                    }
                };
                if let Some(mistake) = mistake {
                    let slot = Slot { buffer: Buffer::Output, index };
                    return Err(Fault::WrongOutput { rank, slot, mistake, writer: None });
                }
            }
        }
        Ok(same_sum_order)
    }

    fn misplaced(&self, Value { address, piece, sum }: Value) -> Mistake {
        let rank = self.sums.terms(sum).next().expect("a sum has a term");
        let part = self.rounds.collective.input_part(rank, address as usize);
        let index = part.expect("it began as an input") as u32 * self.rounds.chunks + piece;
        Mistake::Misplaced { rank, slot: Slot { buffer: Buffer::Input, index } }
    }
}
