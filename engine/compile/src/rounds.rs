//! Turns a [`Schedule`] into [`Rounds`]: one round for each step that moves anything.
//!
//! A plain send or receive cannot add. So what is to be added lands in a staging area behind the
//! scratch, which every round uses anew, and is added once the round's messages have all come.

use collsynth_model::{
    Arrival, Buffer, Kind, Local, Message, Pieces, RankRounds, Round, Rounds, Schedule, Slot,
    Topology,
};
use rustc_hash::FxHashSet;

use crate::place::{self, Move};
use crate::{CompileError, check};

/// The result is not yet verified.
///
/// It is in place where PyTorch's call takes one tensor. Other calls may be in place on some ranks
/// only, and all ranks must run the same rounds.
pub fn compile_rounds(schedule: &Schedule, topology: &Topology) -> Result<Rounds, CompileError> {
    let in_place =
        matches!(schedule.collective.kind(), Kind::Allreduce | Kind::Broadcast | Kind::Reduce);
    check(schedule, topology)?;
    let placed =
        place::place(schedule, topology, &crate::Options { in_place, ..Default::default() })?;
    let chunks = schedule.chunks;
    let piece = |index: u32| Pieces { first: index % chunks, count: 1 };
    let pieces = schedule.transfers.iter().map(|transfer| piece(transfer.chunk));
    let mut moves: Vec<_> = placed.moves.into_iter().zip(pieces).collect();
    moves.sort_by_key(|(moved, _)| (moved.step, moved.from, moved.to, moved.source));

    let staging: Vec<_> = placed.ranks.iter().map(|rank| rank.scratch_chunks).collect();
    let no_rounds = |&scratch_chunks| RankRounds { scratch_chunks, rounds: Vec::new() };
    let mut writer = Writer { chunks, ranks: staging.iter().map(no_rounds).collect() };
    for step in moves.chunk_by(|(a, _), (b, _)| a.step == b.step) {
        writer.add_round(step, staging.clone());
    }
    if moves.is_empty() {
        writer.add_round(&[], staging);
    }
    for (rank, placed) in placed.ranks.iter().enumerate() {
        for &(source, destination) in &placed.copies {
            let pieces = piece(destination.index);
            writer.add_local(rank, Local { source, operand: None, destination, pieces });
        }
    }
    Ok(Rounds { collective: schedule.collective.clone(), chunks, in_place, ranks: writer.ranks })
}

/// Appends work to the last round, and joins it to the work before where it can: every call
/// costs the runtime far more than a few bytes do.
struct Writer {
    chunks: u32,
    ranks: Vec<RankRounds>,
}

impl Writer {
    /// `staging` is the first free chunk of each rank's scratch.
    fn add_round(&mut self, moves: &[(Move, Pieces)], mut staging: Vec<u32>) {
        for rank in &mut self.ranks {
            rank.rounds.push(Round::default());
        }
        let mut started = FxHashSet::default();
        for &(moved, pieces) in moves {
            let Move { to, destination, .. } = moved;
            let is_first = started.insert((to, destination));
            let operand = match moved.arrival {
                Arrival::Reduce if !is_first => Some(destination),
                _ => moved.operand,
            };
            if is_first && operand.is_none() {
                self.add_message(moved, destination, pieces);
                continue;
            }
            let source = Slot { buffer: Buffer::Scratch, index: staging[to] };
            staging[to] += 1;
            self.add_message(moved, source, pieces);
            self.add_local(to, Local { source, operand, destination, pieces });
        }
        for (rank, used) in self.ranks.iter_mut().zip(staging) {
            rank.scratch_chunks = rank.scratch_chunks.max(used);
        }
    }

    fn round(&mut self, rank: usize) -> &mut Round {
        self.ranks[rank].rounds.last_mut().expect("a round was begun")
    }

    fn add_message(&mut self, Move { from, to, source, .. }: Move, landing: Slot, pieces: Pieces) {
        let chunks = self.chunks;
        let continues = |last: Option<&Message>, peer, slot| {
            last.is_some_and(|last| {
                (last.peer, last.slot.plus(last.pieces.count)) == (peer, slot)
                    && follows(last.pieces, pieces, chunks)
            })
        };
        let joins = continues(self.round(from).sends.last(), to, source)
            && continues(self.round(to).receives.last(), from, landing);
        let append = |messages: &mut Vec<Message>, peer, slot| match messages.last_mut() {
            Some(last) if joins => last.pieces.count += 1,
            _ => messages.push(Message { peer, slot, pieces }),
        };
        append(&mut self.round(from).sends, to, source);
        append(&mut self.round(to).receives, from, landing);
    }

    fn add_local(&mut self, rank: usize, next: Local) {
        let chunks = self.chunks;
        let continues = |last: &Local| {
            let after = |slot: Slot| slot.plus(last.pieces.count);
            (after(last.source), last.operand.map(after), after(last.destination))
                == (next.source, next.operand, next.destination)
                && follows(last.pieces, next.pieces, chunks)
        };
        let local = &mut self.round(rank).local;
        match local.last_mut() {
            Some(last) if continues(last) => last.pieces.count += 1,
            _ => local.push(next),
        }
    }
}

fn follows(run: Pieces, next: Pieces, chunks: u32) -> bool {
    chunks == 1 || run.first + run.count == next.first
}
