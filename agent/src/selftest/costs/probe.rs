//! Small programs whose times show one cost of the kernel each.

use collsynth_model::{
    Block, Buffer, Collective, Kind, Op, Program, Protocol, Rank, RankProgram, Slot, Step,
};
use collsynth_verify::{Verified, verify};

/// The shortest tile.
pub const LEAST_BYTES: u32 = 16;

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub shape: Shape,
    pub protocol: Protocol,
    /// With 2, the last rank has a GPU to itself.
    pub gpus: usize,
    pub in_graph: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    /// Two ranks pass one short message to and fro, an odd number of times. Each hop waits for the
    /// one before, so it adds a step and a latency.
    PingPong { hops: u32 },
    /// Rank 0 sends messages, rank 1 adds to each and sends it on, and rank 2 takes it. All three
    /// work at once, so each message adds a step and no latency.
    Relay { steps: u32, tiles: u32, tile_bytes: u32 },
}

impl Probe {
    /// The size to run its program at.
    pub fn bytes(self) -> u64 {
        match self.shape {
            Shape::PingPong { .. } => LEAST_BYTES.into(),
            Shape::Relay { steps, tiles, tile_bytes } => {
                u64::from(steps * tiles) * u64::from(tile_bytes)
            }
        }
    }

    pub fn program(self) -> Verified<Program> {
        let program = match self.shape {
            Shape::PingPong { hops } => ping_pong(self.protocol, hops),
            Shape::Relay { steps, tile_bytes, .. } => relay(self.protocol, steps, tile_bytes),
        };
        verify(program).expect("the probes are right")
    }
}

fn ping_pong(protocol: Protocol, hops: u32) -> Program {
    let data = slot(Buffer::Output, 0);
    let step = |number| match number {
        0 => Step::new(Op::Send, data, Slot::UNUSED, 1),
        last if last == hops => Step::new(Op::Receive, Slot::UNUSED, data, 1),
        _ => Step::new(Op::ReceiveCopySend, Slot::UNUSED, slot(Buffer::Scratch, number), 1),
    };
    let rank = |rank: Rank| {
        let steps = (rank as u32..=hops).step_by(2).map(step).collect();
        RankProgram { scratch_chunks: hops, ..one_block(vec![1 - rank], vec![1 - rank], steps) }
    };
    Program {
        collective: Collective::new(Kind::Broadcast, 2, 0).expect("the root is a rank"),
        chunks: 1,
        in_place: true,
        protocol,
        tile_bytes: LEAST_BYTES,
        legs: None,
        ranks: vec![rank(0), rank(1)],
    }
}

fn relay(protocol: Protocol, chunks: u32, tile_bytes: u32) -> Program {
    let steps = |op: Op| {
        let step = |chunk| {
            let to = if op.sends() { Slot::UNUSED } else { slot(Buffer::Output, chunk) };
            Step::new(op, slot(Buffer::Input, chunk), to, 1)
        };
        (0..chunks).map(step).collect()
    };
    Program {
        collective: Collective::new(Kind::Reduce, 3, 2).expect("the root is a rank"),
        chunks,
        in_place: false,
        protocol,
        tile_bytes,
        legs: None,
        ranks: vec![
            one_block(vec![], vec![1], steps(Op::Send)),
            one_block(vec![0], vec![2], steps(Op::ReceiveReduceSend)),
            one_block(vec![1], vec![], steps(Op::ReceiveReduceCopy)),
        ],
    }
}

fn one_block(receive_from: Vec<Rank>, send_to: Vec<Rank>, steps: Vec<Step>) -> RankProgram {
    let block = Block { send_to, receive_from, steps, ..Block::default() };
    RankProgram { scratch_chunks: 0, blocks: vec![block] }
}

fn slot(buffer: Buffer, index: u32) -> Slot {
    Slot { buffer, index }
}
