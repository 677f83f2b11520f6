//! Runs a few tiles of a program against the clock.
//!
//! Each resource is a first-come queue of its own. A send ends when every resource on its route
//! has served it, and no sooner than its block can move the bytes. Only sends compete, so only
//! they wait their turn in the heap; any other step is timed as soon as its inputs are. A
//! message across the network also waits to be posted, which leaves its block free.
//!
//! A burst is timed as one step. It starts when all its messages have come, and all that it sends
//! leaves at its end.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use collsynth_model::{Burst, Op, Peers, Program, Rank, Step};

use crate::costs::Costs;
use crate::hops::Hops;
use crate::placement::{BLOCK_BITS, Placement, SimulateError};

const MAX_FIFO_DEPTH: usize = 8;
/// A step with many peers serves so many at a time.
pub(crate) const PEERS_AT_ONCE: u32 = 8;

/// The time for which one burst of one tile holds its block, counted from the kernel's start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub rank: Rank,
    pub block: usize,
    /// The first of the burst.
    pub step: usize,
    pub tile: usize,
    pub start_us: f64,
    pub end_us: f64,
}

/// How a chunk is cut up for the replay.
pub(crate) struct Tiles {
    pub(crate) count: usize,
    pub(crate) bytes: f64,
    pub(crate) last_bytes: f64,
    /// A runtime that splits steps pays for each message of this many bytes as for a step.
    pub(crate) message_bytes: Option<f64>,
}

pub(crate) struct Replayed {
    /// When each tile ended on the last block to finish it.
    pub(crate) tile_ends_us: Vec<f64>,
    /// The longest that one block needs for one full tile if it never waits.
    pub(crate) block_period_us: f64,
    pub(crate) hops: u32,
}

#[derive(Default)]
struct State {
    /// When its last step ended or, while it is in the heap, when its send starts.
    clock_us: f64,
    /// When its current step began.
    began_us: f64,
    /// The least time that its steps of the first tile take.
    work_us: f64,
    tile: usize,
    step: usize,
    /// Where in `ends_us` its first and its current step are.
    first: usize,
    next: usize,
    /// How long its current burst takes to move its bytes through the block.
    moving_us: f64,
    /// The connection on which it waits for a message, or for room.
    stalled_on: Option<usize>,
    /// The blocks that wait for this one, each with the place in `ends_us` that it waits for.
    waiters: Vec<(usize, u32)>,
    first_awaited: usize,
}

#[derive(Clone, Default)]
struct Fifo {
    sent: usize,
    taken: usize,
    /// A full slot holds its message's arrival time, and an empty slot the time at which the sender
    /// learns that it is empty.
    slots_us: [f64; MAX_FIFO_DEPTH],
    /// When its last message across the network was posted.
    posted_us: f64,
}

struct Replay<'a, F> {
    placement: &'a Placement<'a>,
    tiles: &'a Tiles,
    depth: usize,
    step_us: f64,
    wide_us: f64,
    tile_us: f64,
    wait_us: f64,
    peer_us: f64,
    message_us: f64,
    block_us_per_byte: f64,
    copy_us_per_byte: f64,
    states: Vec<State>,
    fifos: Vec<Fifo>,
    /// The end of every step of every tile, block by block.
    ends_us: Vec<f64>,
    resource_free_us: Vec<f64>,
    /// When each rank can start on another connection across the network.
    rank_free_us: Vec<f64>,
    runnable: Vec<u32>,
    /// A start time's high bits, which order like the time, above the block's number.
    sends: BinaryHeap<Reverse<u64>>,
    tile_ends_us: Vec<f64>,
    hops: Hops,
    on_span: F,
}

pub(crate) fn replay(
    program: &Program,
    placement: &Placement,
    costs: &Costs,
    tiles: &Tiles,
    on_span: impl FnMut(Span),
) -> Result<Replayed, SimulateError> {
    let mut total = 0;
    let states = placement.blocks.iter().map(|block| {
        let first = total;
        total += block.steps.len() * tiles.count;
        let tile = if block.steps.is_empty() { tiles.count } else { 0 };
        State { tile, first, next: first, first_awaited: usize::MAX, ..State::default() }
    });
    let states = states.collect();
    let mut replay = Replay {
        placement,
        tiles,
        depth: program.fifo_depth(),
        step_us: costs.step_us(),
        wide_us: costs.wide_us(),
        tile_us: costs.tile_us(),
        wait_us: costs.wait_us(),
        peer_us: costs.peer_us(),
        message_us: costs.message_us(),
        block_us_per_byte: costs.block_rate().recip(),
        copy_us_per_byte: costs.copy_rate().recip(),
        states,
        fifos: vec![Fifo::default(); placement.connections.len()],
        ends_us: vec![0.0; total],
        resource_free_us: vec![0.0; placement.resources],
        rank_free_us: vec![0.0; program.ranks.len()],
        runnable: (0..placement.blocks.len() as u32).rev().collect(),
        sends: BinaryHeap::new(),
        tile_ends_us: vec![0.0; tiles.count],
        hops: Hops::new(program, placement.connections.len())?,
        on_span,
    };
    replay.run()?;
    Ok(Replayed {
        block_period_us: replay.states.iter().map(|state| state.work_us).fold(0.0, f64::max)
            + replay.tile_us,
        hops: replay.hops.most(program),
        tile_ends_us: replay.tile_ends_us,
    })
}

impl<'a, F: FnMut(Span)> Replay<'a, F> {
    fn run(&mut self) -> Result<(), SimulateError> {
        loop {
            while let Some(index) = self.runnable.pop() {
                self.advance(index as usize)?;
            }
            let Some(Reverse(event)) = self.sends.pop() else { break };
            let index = (event & ((1 << BLOCK_BITS) - 1)) as usize;
            self.send(index)?;
            self.advance(index)?;
        }
        let Some(index) = self.states.iter().position(|state| state.tile < self.tiles.count) else {
            return Ok(());
        };
        let placed = &self.placement.blocks[index];
        let block = index - placed.first_of_rank as usize;
        Err(SimulateError::Deadlock { rank: placed.rank, block, step: self.states[index].step })
    }

    fn current_burst(&self, index: usize) -> Burst<'a> {
        let steps = self.placement.blocks[index].steps;
        Burst::at(steps, self.states[index].step).expect("the block has not ended")
    }

    /// Runs a block until it must wait, or has a send ready.
    fn advance(&mut self, index: usize) -> Result<(), SimulateError> {
        while self.states[index].tile < self.tiles.count {
            let burst = self.current_burst(index);
            let Some(ready_us) = self.ready_us(index, burst) else { break };
            let chunk_bytes = self.chunk_bytes(index);
            let fixed_us = self.fixed_us(burst, chunk_bytes);
            let moving_us = burst.steps.iter().map(|step| self.moving_us(step, chunk_bytes)).sum();
            let state = &mut self.states[index];
            (state.began_us, state.moving_us) = (ready_us, moving_us);
            state.clock_us = ready_us + fixed_us;
            if state.tile == 0 {
                state.work_us += fixed_us + moving_us;
            }
            if burst.receivers() != Peers::NONE {
                let time_bits = state.clock_us.to_bits() >> BLOCK_BITS << BLOCK_BITS;
                self.sends.push(Reverse(time_bits | index as u64));
                break;
            }
            state.clock_us += moving_us;
            self.finish(index, burst)?;
        }
        Ok(())
    }

    fn fixed_us(&self, burst: Burst, chunk_bytes: f64) -> f64 {
        let bytes = f64::from(burst.steps[0].count) * chunk_bytes;
        let messages = self.tiles.message_bytes.map_or(1.0, |most| (bytes / most).ceil());
        let only_waits = burst.steps.iter().all(|step| step.op == Op::Wait);
        let steps_us = if only_waits { 0.0 } else { self.step_us * messages.max(1.0) };
        let peers = burst.steps.iter().map(Step::most_peers).max().filter(|&peers| peers > 1);
        let steps_us =
            steps_us + self.wide_us * f64::from(peers.unwrap_or(0).div_ceil(PEERS_AT_ONCE));
        steps_us + if burst.after().is_some() { self.wait_us } else { 0.0 }
    }

    fn moving_us(&self, step: &Step, chunk_bytes: f64) -> f64 {
        let is_local = !step.op.sends() && !step.op.receives();
        let us_per_byte = if is_local { self.copy_us_per_byte } else { self.block_us_per_byte };
        step.chunks_moved() as f64 * chunk_bytes * us_per_byte
    }

    /// When a burst can begin. If that is not yet known, arranges for the block to be woken.
    fn ready_us(&mut self, index: usize, burst: Burst) -> Option<f64> {
        let block = &self.placement.blocks[index];
        let State { clock_us: mut ready_us, tile, .. } = self.states[index];
        if let Some(after) = burst.after() {
            let other = (block.first_of_rank + after.block) as usize;
            let steps = self.placement.blocks[other].steps.len();
            let other = &mut self.states[other];
            let awaited = other.first + tile * steps + after.step as usize;
            if other.next <= awaited {
                other.waiters.push((awaited, index as u32));
                other.first_awaited = other.first_awaited.min(awaited);
                return None;
            }
            ready_us = ready_us.max(self.ends_us[awaited]);
        }
        for place in burst.senders().places() {
            let connection = self.placement.incoming(block, place);
            let Fifo { sent, taken, ref slots_us, .. } = self.fifos[connection];
            if taken == sent {
                self.states[index].stalled_on = Some(connection);
                return None;
            }
            ready_us = ready_us.max(slots_us[taken % MAX_FIFO_DEPTH]);
        }
        for place in burst.receivers().places() {
            let connection = block.outgoing(place);
            let Fifo { sent, taken, ref slots_us, .. } = self.fifos[connection];
            if sent - taken == self.depth {
                self.states[index].stalled_on = Some(connection);
                return None;
            }
            if sent >= self.depth {
                ready_us = ready_us.max(slots_us[(sent - self.depth) % MAX_FIFO_DEPTH]);
            }
        }
        Some(ready_us)
    }

    fn chunk_bytes(&self, index: usize) -> f64 {
        let is_last = self.states[index].tile + 1 == self.tiles.count;
        if is_last { self.tiles.last_bytes } else { self.tiles.bytes }
    }

    fn send(&mut self, index: usize) -> Result<(), SimulateError> {
        let placement = self.placement;
        let (block, burst) = (&placement.blocks[index], self.current_burst(index));
        let chunk_bytes = self.chunk_bytes(index);
        let start_us = self.states[index].clock_us;
        let mut end_us = start_us + self.states[index].moving_us;
        for place in burst.receivers().places() {
            let bytes = burst.chunks_to(place) as f64 * chunk_bytes;
            let connection = &placement.connections[block.outgoing(place)];
            for &(resource, us_per_byte) in placement.uses_of(connection) {
                let free_us = &mut self.resource_free_us[resource];
                *free_us = free_us.max(start_us) + bytes * us_per_byte;
                end_us = end_us.max(*free_us);
            }
        }
        for number in burst.receivers().places().map(|place| block.outgoing(place)) {
            let (connection, fifo) = (&placement.connections[number], &mut self.fifos[number]);
            if connection.crosses_network {
                fifo.posted_us = fifo.posted_us.max(start_us) + self.message_us;
            }
            if connection.crosses_network && fifo.sent == 0 {
                let free_us = &mut self.rank_free_us[block.rank];
                *free_us = free_us.max(start_us) + self.peer_us;
                fifo.posted_us = fifo.posted_us.max(*free_us);
            }
            let arrival_us = end_us.max(fifo.posted_us) + connection.flight_us;
            fifo.slots_us[fifo.sent % MAX_FIFO_DEPTH] = arrival_us;
            fifo.sent += 1;
            self.wake(connection.receiver, number);
        }
        self.states[index].clock_us = end_us;
        self.finish(index, burst)
    }

    /// Ends the block's current burst at its clock.
    fn finish(&mut self, index: usize, burst: Burst) -> Result<(), SimulateError> {
        let placement = self.placement;
        let block = &placement.blocks[index];
        let State { began_us: start_us, clock_us: end_us, tile, step, .. } = self.states[index];
        let number = index - block.first_of_rank as usize;
        (self.on_span)(Span { rank: block.rank, block: number, step, tile, start_us, end_us });
        if tile == 0 {
            burst.steps.iter().try_for_each(|step| self.hops.apply(placement, block, step))?;
        }
        for number in burst.senders().places().map(|place| placement.incoming(block, place)) {
            let (connection, fifo) = (&placement.connections[number], &mut self.fifos[number]);
            fifo.slots_us[fifo.taken % MAX_FIFO_DEPTH] = end_us + connection.return_us;
            fifo.taken += 1;
            self.wake(connection.sender, number);
        }

        let state = &mut self.states[index];
        let next = state.next + burst.steps.len();
        self.ends_us[state.next..next].fill(end_us);
        (state.next, state.step) = (next, burst.end());
        if state.step == block.steps.len() {
            self.tile_ends_us[tile] = self.tile_ends_us[tile].max(end_us);
            (state.tile, state.step) = (tile + 1, 0);
            state.clock_us += self.tile_us;
        }
        if state.first_awaited < next {
            state.first_awaited = usize::MAX;
            state.waiters.retain(|&(awaited, waiter)| {
                if awaited < next {
                    self.runnable.push(waiter);
                } else {
                    state.first_awaited = state.first_awaited.min(awaited);
                }
                awaited >= next
            });
        }
        Ok(())
    }

    fn wake(&mut self, index: u32, connection: usize) {
        if self.states[index as usize].stalled_on.take_if(|it| *it == connection).is_some() {
            self.runnable.push(index);
        }
    }
}
