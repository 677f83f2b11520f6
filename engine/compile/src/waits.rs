//! Writes one rank's steps into its blocks, each behind the waits that keep it from racing.

use std::ops::Range;

use collsynth_model::{Block, Buffer, Memory, Op, Slot, Step, StepRef};

use crate::fuse;

/// The steps that have touched one chunk of memory since it was last written, and that write.
#[derive(Clone, Default)]
struct History {
    writer: Option<StepRef>,
    readers: Vec<StepRef>,
}

/// Takes a rank's steps in an order in which they can run.
pub struct Writer {
    blocks: Vec<Block>,
    memory: Memory,
    histories: Vec<History>,
    /// `finished[a][b]`: how many steps of block b are known to be over when block a goes on.
    /// A row is empty until its block first waits.
    finished: Vec<Vec<u32>>,
    /// Per block and step, whether a later step reads what it wrote.
    used: Vec<Vec<bool>>,
    waits: Vec<StepRef>,
}

impl Writer {
    pub fn new(blocks: Vec<Block>, memory: Memory, scratch_chunks: u32) -> Self {
        let end = memory.locate(Slot { buffer: Buffer::Scratch, index: scratch_chunks });
        let count = blocks.len();
        let histories = vec![History::default(); end];
        let (finished, used) = (vec![Vec::new(); count], vec![Vec::new(); count]);
        Self { blocks, memory, histories, finished, used, waits: Vec::new() }
    }

    pub fn append(&mut self, block: usize, step: Step) {
        self.find_waits(block, &step);
        self.push(block, step);
    }

    /// A send that waits for nothing else joins the receive before it, if that brought its data.
    pub fn append_or_fuse(&mut self, block: usize, step: Step) {
        self.find_waits(block, &step);
        let last = self.blocks[block].steps.last_mut();
        if !(self.waits.is_empty() && last.is_some_and(|last| fuse::join(last, &step))) {
            self.push(block, step);
        }
    }

    pub fn finish(mut self, output_chunks: u32) -> Vec<Block> {
        self.mark_used(self.memory.span(Slot { buffer: Buffer::Output, index: 0 }, output_chunks));
        for (block, used) in self.blocks.iter_mut().zip(&self.used) {
            let unused = block.steps.iter_mut().zip(used).filter(|(_, used)| !**used);
            unused.for_each(|(step, _)| fuse::drop_store(step));
        }
        while self.blocks.pop_if(|copier| copier.steps.is_empty()).is_some() {}
        self.blocks
    }

    fn reads(&self, step: &Step) -> Range<usize> {
        self.memory.span(step.source, if step.op.reads_source() { step.count } else { 0 })
    }

    /// A copy of chunks onto themselves only reads.
    fn writes(&self, step: &Step) -> Range<usize> {
        let is_idle = step.op == Op::Copy
            && self.memory.locate(step.source) == self.memory.locate(step.destination);
        let count = if step.op.writes_destination() && !is_idle { step.count } else { 0 };
        self.memory.span(step.destination, count)
    }

    /// Finds the latest wait for each other block, unless `block` has already waited that long.
    fn find_waits(&mut self, block: usize, step: &Step) {
        let (reads, writes) = (self.reads(step), self.writes(step));
        self.waits.extend(self.histories[reads].iter().filter_map(|history| history.writer));
        for History { writer, readers } in &self.histories[writes] {
            self.waits.extend(readers.iter().chain(writer.iter().filter(|_| readers.is_empty())));
        }
        if self.waits.is_empty() {
            return;
        }
        self.waits.sort_unstable_by(|a, b| b.cmp(a));
        let finished = &mut self.finished[block];
        finished.resize(self.blocks.len(), 0);
        self.waits.retain(|wait| {
            let known = &mut finished[wait.block as usize];
            let new = wait.block as usize != block && *known <= wait.step;
            *known = (*known).max(wait.step + 1);
            new
        });
    }

    fn push(&mut self, block: usize, step: Step) {
        let (reads, writes) = (self.reads(&step), self.writes(&step));
        let steps = &mut self.blocks[block].steps;
        push_behind(steps, &mut self.waits, step);
        self.used[block].resize(steps.len(), false);
        let this = StepRef { block: block as u32, step: steps.len() as u32 - 1 };
        self.mark_used(reads.clone());
        if step.op == Op::Reduce {
            self.mark_used(writes.clone());
        }
        self.histories[reads].iter_mut().for_each(|history| history.readers.push(this));
        for history in &mut self.histories[writes] {
            history.writer = Some(this);
            history.readers.clear();
        }
    }

    fn mark_used(&mut self, cells: Range<usize>) {
        for writer in self.histories[cells].iter().filter_map(|history| history.writer) {
            self.used[writer.block as usize][writer.step as usize] = true;
        }
    }
}

/// Empties `waits`. A step has room for one, so each of the others becomes a step before it.
pub fn push_behind(steps: &mut Vec<Step>, waits: &mut Vec<StepRef>, step: Step) {
    let after = waits.pop();
    steps.extend(waits.drain(..).map(Step::wait));
    steps.push(Step { after, ..step });
}
