//! Turns one block's bursts into the kernel's: what each waits for, moves and signals.

use std::collections::HashSet;

use bytemuck::Zeroable;
use collsynth_model::{Block, Buffer, Burst, Memory, Op, Peers, Program, Slot, Step, StepRef};

use crate::lower::{BlockId, Connection, Needs};
use crate::pages::{Counted, Counter, Move, Page, Pager, Port};
use crate::tables::{NO_PLACE, Side, area};

/// One end of a connection, as far as the block's steps have used it.
#[derive(Clone, Copy, Default)]
pub struct End {
    connection: usize,
    messages: u32,
    chunks: u32,
}

impl End {
    pub fn of(connection: usize) -> Self {
        Self { connection, ..Self::default() }
    }
}

pub struct BlockLowering<'a> {
    pub program: &'a Program,
    pub needs: &'a Needs,
    pub connections: &'a [Connection],
    pub id: BlockId,
    /// The rank's memory if input and output are one buffer.
    pub in_place: Memory,
    /// The steps of this rank that another waits for.
    pub awaited: &'a HashSet<StepRef>,
    /// By the peers' places in the block's lists.
    pub incoming: Vec<End>,
    pub outgoing: Vec<End>,
}

impl BlockLowering<'_> {
    pub fn pages(mut self, block: &Block) -> Vec<Page> {
        let mut pager = Pager::default();
        for burst in block.bursts() {
            let (waits, signals) = (self.waits(burst), self.signals(burst));
            let mut moves = Vec::new();
            for (number, step) in (burst.first..).zip(burst.steps) {
                // The proof counts a copy onto itself as no write.
                if step.op != Op::Copy || step.source != step.destination {
                    moves.extend((0..step.count).map(|chunk| self.move_of(number, step, chunk)));
                }
            }
            pager.add_burst(&waits, &moves, &signals);
            next_message(&mut self.incoming, burst.senders());
            next_message(&mut self.outgoing, burst.receivers());
        }
        pager.finish()
    }

    fn waits(&self, burst: Burst) -> Vec<Counter> {
        let depth = self.needs.fifo_depth;
        let room = ends(&self.outgoing, burst.receivers()).map(|end| {
            let counter = self.counter(burst, end, Counted::Consumed);
            let idle_tiles = depth.saturating_sub(end.messages).div_ceil(counter.per_tile);
            Counter { first: counter.first - depth as i32, idle_tiles, ..counter }
        });
        let after = burst.after().map(|after| self.progress(burst, after));
        let messages = ends(&self.incoming, burst.senders());
        room.chain(after)
            .chain(messages.map(|end| self.counter(burst, end, Counted::Sent)))
            .collect()
    }

    fn signals(&self, burst: Burst) -> Vec<Counter> {
        let room = ends(&self.incoming, burst.senders()).map(|end| {
            // A sender asks for room only if this launch has another message for the same slot.
            let counter = self.counter(burst, end, Counted::Consumed);
            let idle_tiles = (end.messages + self.needs.fifo_depth) / counter.per_tile;
            Counter { idle_tiles, ..counter }
        });
        let last = StepRef { block: self.id.1 as u32, step: burst.end() as u32 - 1 };
        let progress = self.awaited.contains(&last).then(|| self.progress(burst, last));
        let messages = ends(&self.outgoing, burst.receivers());
        let sent = messages.map(|end| self.counter(burst, end, Counted::Sent));
        room.chain(progress).chain(sent).collect()
    }

    /// Counts up to the message that this end is at.
    fn counter(&self, burst: Burst, end: &End, counted: fn(usize) -> Counted) -> Counter {
        Counter {
            step: burst.first,
            counted: counted(end.connection),
            first: end.messages as i32 + 1,
            per_tile: self.connections[end.connection].messages,
            idle_tiles: 0,
        }
    }

    fn progress(&self, burst: Burst, ended: StepRef) -> Counter {
        Counter {
            step: burst.first,
            counted: Counted::Steps(ended.block as usize),
            first: ended.step as i32 + 1,
            per_tile: self.needs.steps,
            idle_tiles: 0,
        }
    }

    fn move_of(&mut self, number: usize, step: &Step, chunk: u32) -> Move {
        let source = step.op.reads_source().then(|| step.source.plus(chunk));
        let destination = step.op.writes_destination().then(|| step.destination.plus(chunk));
        let (mut from, mut to) = (self.side(source), self.side(destination));
        to.accumulates = (step.op == Op::Reduce).into();
        let in_place = |slot| self.in_place.locate(slot);
        if step.op == Op::Copy && source.map(in_place) == destination.map(in_place) {
            (from.same_in_place, to.same_in_place) = (1, 1);
        }
        let mut senders = next_chunk(&mut self.incoming, step.senders(), number);
        if senders.len() > 1 && source.is_some() {
            let place = senders.len().min(step.source_place.into());
            senders.insert(place, None);
            from.own_place = place as u8;
        }
        let receivers = next_chunk(&mut self.outgoing, step.receivers(), number);
        Move { sides: [from, to], ports: [senders, receivers] }
    }

    fn side(&self, slot: Option<Slot>) -> Side {
        let chunks = self.program.chunks;
        let (area, part, chunk) = match slot {
            None => (area::NONE, 0, 0),
            Some(Slot { buffer: Buffer::Input, index }) => {
                (area::INPUT, index / chunks, index % chunks)
            }
            Some(Slot { buffer: Buffer::Output, index }) => {
                (area::OUTPUT, index / chunks, index % chunks)
            }
            Some(Slot { buffer: Buffer::Scratch, index }) => (area::SCRATCH, 0, index),
        };
        Side { area, part, chunk, own_place: NO_PLACE, ..Side::zeroed() }
    }
}

fn ends(all: &[End], peers: Peers) -> impl Iterator<Item = &End> {
    peers.places().map(|place| &all[place])
}

fn next_chunk(ends: &mut [End], peers: Peers, step: usize) -> Vec<Option<Port>> {
    let take = |place: usize| {
        let End { connection, messages: message, chunks: chunk } = ends[place];
        ends[place].chunks += 1;
        Some(Port { step, connection, message, chunk })
    };
    peers.places().map(take).collect()
}

fn next_message(ends: &mut [End], peers: Peers) {
    for place in peers.places() {
        ends[place].messages += 1;
        ends[place].chunks = 0;
    }
}
