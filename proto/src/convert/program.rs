use collsynth_model::{Block, Peers, Program, Rank, RankProgram, Slot, Step, StepRef};

use super::{Invalid, WireEnum, check_columns, required};
use crate::v1;

impl From<&Program> for v1::Program {
    fn from(program: &Program) -> Self {
        let is_plain = program.is_plain();
        let (mut ranks, mut blocks, mut steps): (v1::Ranks, v1::Blocks, v1::Steps) =
            Default::default();
        for rank in &program.ranks {
            ranks.scratch_chunks.push(rank.scratch_chunks);
            ranks.block_counts.push(rank.blocks.len() as u32);
        }
        for (_, block) in program.blocks() {
            for (peers, ranks, counts) in [
                (&block.send_to, &mut blocks.send_to, &mut blocks.send_counts),
                (&block.receive_from, &mut blocks.receive_from, &mut blocks.receive_counts),
            ] {
                ranks.extend(peers.iter().map(|&rank| rank as i64));
                match is_plain {
                    true => ranks.extend(peers.is_empty().then_some(-1)),
                    false => counts.push(peers.len() as u32),
                }
            }
            blocks.channels.push(block.channel);
            blocks.step_counts.push(block.steps.len() as u32);
            block.steps.iter().for_each(|step| steps.push(step, is_plain));
        }
        Self {
            collective: Some((&program.collective).into()),
            chunks: program.chunks,
            in_place: program.in_place,
            protocol: program.protocol.to_wire(),
            tile_bytes: program.tile_bytes,
            ranks: Some(ranks),
            blocks: Some(blocks),
            steps: Some(steps),
            legs: program.legs.as_ref().map(Into::into),
        }
    }
}

impl TryFrom<v1::Program> for Program {
    type Error = Invalid;

    /// Checks only that the columns fit together. The rest is for the verifier.
    fn try_from(message: v1::Program) -> Result<Self, Invalid> {
        let ranks = message.ranks.unwrap_or_default();
        let blocks = message.blocks.unwrap_or_default();
        let steps = message.steps.unwrap_or_default();
        let rank_count = ranks.block_counts.len();
        let collective = required(message.collective, "program's collective")?.over(rank_count)?;
        check_columns("ranks", rank_count, &[ranks.scratch_chunks.len()])?;
        let (block_count, step_count) = (total(&ranks.block_counts), total(&blocks.step_counts));
        check_columns("blocks", block_count, &[blocks.channels.len(), blocks.step_counts.len()])?;
        check_columns("steps", step_count, &steps.lengths())?;
        let burst_rows = if blocks.send_counts.is_empty() { 0 } else { step_count };
        check_columns("steps", burst_rows, &steps.burst_lengths())?;
        let send_to = peer_lists(&blocks.send_to, &blocks.send_counts, block_count)?;
        let receive_from = peer_lists(&blocks.receive_from, &blocks.receive_counts, block_count)?;

        let mut step_rows = 0..steps.ops.len();
        let peers = send_to.into_iter().zip(receive_from);
        let mut all_blocks = peers.enumerate().map(|(row, (send_to, receive_from))| {
            let mut block = Block {
                send_to,
                receive_from,
                channel: blocks.channels[row],
                steps: Vec::with_capacity(blocks.step_counts[row] as usize),
            };
            for step_row in step_rows.by_ref().take(blocks.step_counts[row] as usize) {
                block.steps.push(steps.get(step_row)?);
            }
            Ok(block)
        });
        let ranks = ranks.scratch_chunks.into_iter().zip(ranks.block_counts);
        let ranks = ranks.map(|(scratch_chunks, count)| {
            let blocks = all_blocks.by_ref().take(count as usize).collect::<Result<_, _>>()?;
            Ok(RankProgram { scratch_chunks, blocks })
        });
        Ok(Self {
            collective,
            chunks: message.chunks,
            in_place: message.in_place,
            protocol: WireEnum::from_wire(message.protocol)?,
            tile_bytes: message.tile_bytes,
            ranks: ranks.collect::<Result<_, _>>()?,
            legs: message.legs.map(TryInto::try_into).transpose()?,
        })
    }
}

fn total(counts: &[u32]) -> usize {
    counts.iter().map(|&count| count as usize).sum()
}

/// The peers of each block, one way.
fn peer_lists(ranks: &[i64], counts: &[u32], blocks: usize) -> Result<Vec<Vec<Rank>>, Invalid> {
    let mut ranks = ranks.iter().map(|&rank| Rank::try_from(rank).ok());
    if counts.is_empty() {
        check_columns("blocks", blocks, &[ranks.len()])?;
        return Ok(ranks.map(Vec::from_iter).collect());
    }
    check_columns("blocks", blocks, &[counts.len()])?;
    check_columns("peers", total(counts), &[ranks.len()])?;
    let list = |&count: &u32| ranks.by_ref().take(count as usize).collect::<Option<_>>();
    let lists: Option<_> = counts.iter().map(list).collect();
    lists.ok_or_else(|| Invalid("a block lists a peer below 0".into()))
}

impl v1::Steps {
    fn lengths(&self) -> [usize; 8] {
        [
            self.ops.len(),
            self.source_buffers.len(),
            self.source_indices.len(),
            self.destination_buffers.len(),
            self.destination_indices.len(),
            self.counts.len(),
            self.after_blocks.len(),
            self.after_steps.len(),
        ]
    }

    fn burst_lengths(&self) -> [usize; 4] {
        [self.from_peers.len(), self.to_peers.len(), self.source_places.len(), self.joins.len()]
    }

    fn push(&mut self, step: &Step, is_plain: bool) {
        self.ops.push(step.op.to_wire());
        self.source_buffers.push(step.source.buffer.to_wire());
        self.source_indices.push(step.source.index);
        self.destination_buffers.push(step.destination.buffer.to_wire());
        self.destination_indices.push(step.destination.index);
        self.counts.push(step.count);
        self.after_blocks.push(step.after.map_or(-1, |after| after.block as i32));
        self.after_steps.push(step.after.map_or(0, |after| after.step));
        if !is_plain {
            self.from_peers.push(step.from.0);
            self.to_peers.push(step.to.0);
            self.source_places.push(step.source_place.into());
            self.joins.push(step.joins);
        }
    }

    fn get(&self, row: usize) -> Result<Step, Invalid> {
        let slot = |buffers: &[i32], indices: &[u32]| {
            Ok(Slot { buffer: WireEnum::from_wire(buffers[row])?, index: indices[row] })
        };
        let after_block = u32::try_from(self.after_blocks[row]).ok();
        Ok(Step {
            op: WireEnum::from_wire(self.ops[row])?,
            source: slot(&self.source_buffers, &self.source_indices)?,
            destination: slot(&self.destination_buffers, &self.destination_indices)?,
            count: self.counts[row],
            after: after_block.map(|block| StepRef { block, step: self.after_steps[row] }),
            from: self.from_peers.get(row).copied().map_or(Peers::FIRST, Peers),
            to: self.to_peers.get(row).copied().map_or(Peers::FIRST, Peers),
            source_place: self.source_places.get(row).map_or(0, |&at| at.min(255) as u8),
            joins: self.joins.get(row) == Some(&true),
        })
    }
}
