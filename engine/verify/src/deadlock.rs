//! Runs one tile without data. Either it ends, in an order that later stages use, or no
//! interleaving does.

use std::collections::VecDeque;

use crate::graph::{BlockId, Graph, NONE, StepId};
use crate::{Fault, Wait};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Messages {
    OnePerStep,
    OnePerChunk,
}

#[derive(Clone)]
struct Progress {
    /// The steps that it has finished.
    steps: u32,
    /// The messages that its current step has moved.
    moved: u32,
    /// The messages that it has sent and its peer has not yet received.
    in_flight: usize,
    wait: Option<Wait>,
    /// The next block that waits for the same step.
    next_waiter: BlockId,
}

struct Run<'a> {
    graph: &'a Graph<'a>,
    depth: usize,
    messages: Messages,
    blocks: Vec<Progress>,
    /// For each step, the first block that waits for it.
    first_waiter: Vec<BlockId>,
    ready: VecDeque<BlockId>,
    order: Vec<StepId>,
}

/// All steps, in an order in which they can finish.
pub fn find_order(graph: &Graph, depth: usize, messages: Messages) -> Result<Vec<StepId>, Fault> {
    let start = Progress { steps: 0, moved: 0, in_flight: 0, wait: None, next_waiter: NONE };
    let blocks = vec![start; graph.blocks.len()];
    let first_waiter = vec![NONE; graph.steps()];
    let ready = (0..graph.blocks.len() as BlockId).collect();
    let order = Vec::with_capacity(graph.steps());
    let mut run = Run { graph, depth, messages, blocks, first_waiter, ready, order };
    while let Some(block) = run.ready.pop_front() {
        run.blocks[block as usize].wait = run.advance(block as usize).err();
    }
    match run.blocks.iter().position(|block| block.wait.is_some()) {
        Some(stuck) => Err(run.cycle_behind(stuck)),
        None => Ok(run.order),
    }
}

impl Run<'_> {
    /// Runs a block to its end, or until it must wait.
    fn advance(&mut self, id: usize) -> Result<(), Wait> {
        let graph = self.graph;
        let node = &graph.blocks[id];
        let (sender, receiver) = (node.sender as usize, node.receiver as usize);
        while let Some(step) = node.block.steps.get(self.blocks[id].steps as usize) {
            if let Some(after) = step.after {
                let awaited = (graph.ranks[node.rank].start + after.block) as usize;
                if self.blocks[awaited].steps <= after.step {
                    let first = &mut self.first_waiter[graph.resolve(node.rank, after) as usize];
                    self.blocks[id].next_waiter = std::mem::replace(first, id as BlockId);
                    return Err(Wait::Step(after));
                }
            }
            let (receives, sends) = (step.op.receives(), step.op.sends());
            let split = self.messages == Messages::OnePerChunk && (receives || sends);
            while self.blocks[id].moved < if split { step.count } else { 1 } {
                // A step that forwards keeps its message queued until it has room to send.
                if receives && self.blocks[sender].in_flight == 0 {
                    return Err(Wait::Message { from: graph.blocks[sender].rank });
                }
                if sends && self.blocks[id].in_flight >= self.depth {
                    return Err(Wait::Room { to: graph.blocks[receiver].rank });
                }
                if receives {
                    self.blocks[sender].in_flight -= 1;
                    if let Some(Wait::Room { .. }) = self.blocks[sender].wait {
                        self.wake(node.sender);
                    }
                }
                if sends {
                    self.blocks[id].in_flight += 1;
                    if let Some(Wait::Message { .. }) = self.blocks[receiver].wait {
                        self.wake(node.receiver);
                    }
                }
                self.blocks[id].moved += 1;
            }
            self.finish_step(id);
        }
        Ok(())
    }

    fn finish_step(&mut self, id: usize) {
        let progress = &mut self.blocks[id];
        let step = self.graph.blocks[id].first_step + progress.steps;
        progress.steps += 1;
        progress.moved = 0;
        self.order.push(step);
        let mut waiter = self.first_waiter[step as usize];
        while waiter != NONE {
            self.wake(waiter);
            waiter = self.blocks[waiter as usize].next_waiter;
        }
    }

    fn wake(&mut self, block: BlockId) {
        self.blocks[block as usize].wait = None;
        self.ready.push_back(block);
    }

    /// Every message has both its steps, so a stuck block waits for another stuck block, and
    /// following the waits must come round.
    fn cycle_behind(&self, mut id: usize) -> Fault {
        let mut path = Vec::new();
        let mut reached_at = vec![None; self.blocks.len()];
        loop {
            if let Some(start) = reached_at[id] {
                return Fault::Deadlock { cycle: path.split_off(start) };
            }
            reached_at[id] = Some(path.len());
            let (node, progress) = (&self.graph.blocks[id], &self.blocks[id]);
            let wait = progress.wait.expect("a stuck block waits for a stuck block");
            path.push((self.graph.place(node.first_step + progress.steps), wait));
            id = match wait {
                Wait::Step(after) => self.graph.ranks[node.rank].start + after.block,
                Wait::Message { .. } => node.sender,
                Wait::Room { .. } => node.receiver,
            } as usize;
        }
    }
}
