//! All steps under one numbering, with each receive matched to its send.

use std::ops::Range;

use collsynth_model::{Block, Program, Rank, Step, StepRef};
use rustc_hash::FxHashMap;

use crate::{Direction, Fault, Place};

/// A step's number. Steps are numbered rank by rank and block by block.
pub type StepId = u32;
/// A block's number among the blocks of all ranks.
pub type BlockId = u32;
/// No step, or no block.
pub const NONE: u32 = u32::MAX;

pub struct BlockNode<'a> {
    pub block: &'a Block,
    pub rank: Rank,
    /// Its number on its rank.
    pub index: u32,
    pub first_step: StepId,
    /// The block at the other end of the connection that it sends on.
    pub receiver: BlockId,
    pub sender: BlockId,
}

pub struct Graph<'a> {
    pub blocks: Vec<BlockNode<'a>>,
    /// The blocks of each rank.
    pub ranks: Vec<Range<BlockId>>,
    pub block_of: Vec<BlockId>,
    /// For a step that receives, the step that sends its message.
    pub sent_by: Vec<StepId>,
}

/// The peer that a block sends to, and then the one that it receives from.
pub fn ends(block: &Block) -> impl Iterator<Item = (Direction, Rank)> {
    let send = block.send_to.map(|peer| (Direction::Send, peer));
    send.into_iter().chain(block.receive_from.map(|peer| (Direction::Receive, peer)))
}

impl<'a> Graph<'a> {
    pub fn new(program: &'a Program) -> Result<Self, Fault> {
        let steps = program.steps();
        let (mut blocks, mut ranks) = (Vec::new(), Vec::new());
        let mut block_of = Vec::with_capacity(steps);
        for (rank, rank_program) in program.ranks.iter().enumerate() {
            let first_block = blocks.len() as BlockId;
            for (index, block) in (0..).zip(&rank_program.blocks) {
                let first_step = block_of.len() as StepId;
                block_of.resize(block_of.len() + block.steps.len(), first_block + index);
                let (receiver, sender) = (NONE, NONE);
                blocks.push(BlockNode { block, rank, index, first_step, receiver, sender });
            }
            ranks.push(first_block..blocks.len() as BlockId);
        }
        let mut graph = Graph { blocks, ranks, block_of, sent_by: vec![NONE; steps] };
        graph.connect_blocks()?;
        for sender in 0..graph.blocks.len() {
            graph.match_messages(sender)?;
        }
        Ok(graph)
    }

    pub fn steps(&self) -> usize {
        self.block_of.len()
    }

    pub fn node_of(&self, step: StepId) -> &BlockNode<'a> {
        &self.blocks[self.block_of[step as usize] as usize]
    }

    pub fn step(&self, step: StepId) -> &'a Step {
        let node = self.node_of(step);
        &node.block.steps[(step - node.first_step) as usize]
    }

    pub fn place(&self, step: StepId) -> Place {
        let node = self.node_of(step);
        let step = (step - node.first_step) as usize;
        Place { rank: node.rank, block: node.index as usize, step }
    }

    pub fn resolve(&self, rank: Rank, step: StepRef) -> StepId {
        self.blocks[(self.ranks[rank].start + step.block) as usize].first_step + step.step
    }

    fn connect_blocks(&mut self) -> Result<(), Fault> {
        let mut owners = FxHashMap::default();
        owners.reserve(2 * self.blocks.len());
        for (id, node) in (0..).zip(&self.blocks) {
            let (rank, channel) = (node.rank, node.block.channel);
            for (direction, peer) in ends(node.block) {
                if let Some(other) =
                    owners.insert((direction, rank as u32, peer as u32, channel), id)
                {
                    let blocks = [self.blocks[other as usize].index as usize, node.index as usize];
                    return Err(Fault::SharedEnd { rank, blocks, direction, peer, channel });
                }
            }
        }
        for node in &mut self.blocks {
            let (rank, block, channel) = (node.rank, node.index as usize, node.block.channel);
            for (direction, peer) in ends(node.block) {
                let (opposite, other_end) = match direction {
                    Direction::Send => (Direction::Receive, &mut node.receiver),
                    Direction::Receive => (Direction::Send, &mut node.sender),
                };
                *other_end = *owners
                    .get(&(opposite, peer as u32, rank as u32, channel))
                    .ok_or(Fault::LooseEnd { rank, block, direction, peer, channel })?;
            }
        }
        Ok(())
    }

    /// A connection has no tags: its k-th send meets its k-th receive.
    fn match_messages(&mut self, sender: usize) -> Result<(), Fault> {
        let from = &self.blocks[sender];
        let Some(to) = self.blocks.get(from.receiver as usize) else { return Ok(()) };
        let numbered = |node: &BlockNode<'a>| (node.first_step..).zip(&node.block.steps);
        let mut receives = numbered(to).filter(|(_, step)| step.op.receives());
        for (send, sending) in numbered(from).filter(|(_, step)| step.op.sends()) {
            let Some((receive, receiving)) = receives.next() else {
                return Err(Fault::NeverReceived { place: self.place(send), to: to.rank });
            };
            if sending.count != receiving.count {
                let (sender, receiver) = (self.place(send), self.place(receive));
                let (sent, received) = (sending.count, receiving.count);
                return Err(Fault::CountsDiffer { sender, sent, receiver, received });
            }
            self.sent_by[receive as usize] = send;
        }
        match receives.next() {
            Some((step, _)) => Err(Fault::NeverSent { place: self.place(step), from: from.rank }),
            None => Ok(()),
        }
    }
}
