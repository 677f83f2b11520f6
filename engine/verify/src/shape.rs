//! The faults that show in the header or in a single step. Later stages index without checking.

use collsynth_model::{Block, Buffer, MAX_TILE_BYTES, Op, Peers, Program, Rank, Slot, Step};

use crate::graph::ends;
use crate::memory::Memory;
use crate::{Direction, Fault, Place, limits};

pub fn check_header(program: &Program) -> Result<(), Fault> {
    let ranks = program.collective.ranks();
    if program.ranks.len() != ranks {
        return Err(Fault::Ranks { programs: program.ranks.len(), ranks });
    }
    if program.chunks == 0 {
        return Err(Fault::NoChunks);
    }
    let tile_bytes = program.tile_bytes;
    if !(1..=MAX_TILE_BYTES).contains(&tile_bytes) || !tile_bytes.is_multiple_of(16) {
        return Err(Fault::TileBytes(tile_bytes));
    }
    limits::BLOCKS_ON_A_RANK.check(program.most_blocks_on_a_rank() as u64)?;
    limits::STEPS.check(program.steps() as u64)
}

pub fn check_steps(program: &Program, memories: &[Memory]) -> Result<(), Fault> {
    let mut moves = 0;
    for (rank, memory) in memories.iter().enumerate() {
        let checker = RankChecker { program, memory, absent: absent_buffer(program, rank) };
        for (index, block) in program.ranks[rank].blocks.iter().enumerate() {
            limits::PEERS.check(block.send_to.len().max(block.receive_from.len()) as u64)?;
            let is_bad = |peer| peer == rank || peer >= program.ranks.len();
            if let Some((direction, peer)) = ends(block).find(|&(_, peer)| is_bad(peer)) {
                return Err(Fault::BadPeer { rank, block: index, direction, peer });
            }
            for (at, step) in block.steps.iter().enumerate() {
                checker.check_step(Place { rank, block: index, step: at }, block, step)?;
                moves += step.chunks_moved();
            }
        }
    }
    limits::MOVES.check(moves)
}

/// The buffer that only the root of a collective has, if `rank` is not the root.
pub fn absent_buffer(program: &Program, rank: Rank) -> Option<Buffer> {
    let collective = &program.collective;
    if !collective.kind().has_root() || rank == collective.root() {
        return None;
    }
    Some(if collective.input_address(rank, 0).is_none() { Buffer::Input } else { Buffer::Output })
}

fn check_peers(
    place: Place,
    direction: Direction,
    peers: Peers,
    listed: &[Rank],
) -> Result<(), Fault> {
    if listed.is_empty() {
        return Err(Fault::NoPeer { place, direction });
    }
    if peers == Peers::NONE || !peers.are_among(listed.len()) {
        return Err(Fault::UnlistedPeer { place, direction });
    }
    Ok(())
}

struct RankChecker<'a> {
    program: &'a Program,
    memory: &'a Memory,
    absent: Option<Buffer>,
}

impl RankChecker<'_> {
    fn check_step(&self, place: Place, block: &Block, step: &Step) -> Result<(), Fault> {
        let Step { op, source, destination, count, after, .. } = *step;
        if op.sends() {
            check_peers(place, Direction::Send, step.to, &block.send_to)?;
        }
        if op.receives() {
            check_peers(place, Direction::Receive, step.from, &block.receive_from)?;
        }
        if u32::from(step.source_place) > step.senders().count() {
            return Err(Fault::SourcePlace { place });
        }
        if step.joins && (place.step == 0 || after.is_some()) {
            return Err(Fault::Joins { place });
        }
        if (op == Op::Wait) != (count == 0) {
            return Err(Fault::Count { place, count });
        }
        if let Some(after) = after {
            let awaited = self.program.ranks[place.rank].blocks.get(after.block as usize);
            match awaited.and_then(|block| block.steps.get(after.step as usize..)) {
                None | Some([]) => return Err(Fault::NoSuchStep { place, after }),
                Some([_, next, ..]) if next.joins => {
                    return Err(Fault::InsideBurst { place, after });
                }
                Some(_) => {}
            }
        }
        if op.reads_source() {
            self.check_range(place, source, count)?;
        }
        if op.writes_destination() {
            self.check_range(place, destination, count)?;
        }
        if op.reads_source() && op.writes_destination() {
            // A step works on all its elements at once, so each may only replace itself.
            let shift = self.memory.cell(source).abs_diff(self.memory.cell(destination));
            if (1..count as usize).contains(&shift) {
                return Err(Fault::Overlap { place, from: source, to: destination });
            }
        }
        Ok(())
    }

    fn check_range(&self, place: Place, first: Slot, count: u32) -> Result<(), Fault> {
        let length = self.memory.buffer(first.buffer).len() as u64;
        if u64::from(first.index) + u64::from(count) > length {
            let slot = Slot { index: first.index.max(length as u32), ..first };
            return Err(Fault::OutOfBounds { place, slot, length });
        }
        if self.absent == Some(first.buffer) {
            // In place it is still another name for the cells of the buffer that the rank has.
            let other = if first.buffer == Buffer::Input { Buffer::Output } else { Buffer::Input };
            let (present, start) = (self.memory.buffer(other), self.memory.cell(first));
            if let Some(offset) = (0..count).find(|&i| !present.contains(&(start + i as usize))) {
                return Err(Fault::UnusedBuffer { place, slot: first.plus(offset) });
            }
        }
        Ok(())
    }
}
