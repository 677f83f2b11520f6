//! What the GPUs run: per rank, thread blocks of steps.
//!
//! A *connection* is (sender, receiver, channel): a queue of messages, first in, first out. A chunk
//! longer than `tile_bytes` is cut into tiles, and every block runs all its steps once per tile.
//!
//! A *plain* program keeps to MSCCL's model: a block has one peer each way, and runs one step at a
//! time. In others a step may have many peers, and steps may run at once as a [`Burst`]. A program
//! for our kernel across a network has [`Legs`] in the place of blocks.

use std::fmt;

use crate::{Burst, Collective, Kind, Legs, Peers, Rank};

pub const MAX_TILE_BYTES: u32 = 1 << 30;

/// The messages that a connection holds in a program that is not plain. One message carries all that
/// a burst has for a peer, so two keep a sender going.
const BURST_FIFO_DEPTH: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Buffer {
    Input,
    Output,
    Scratch,
}

/// The place of one chunk on a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    pub buffer: Buffer,
    pub index: u32,
}

impl Slot {
    /// Stands in the field that an operation does not use.
    pub const UNUSED: Slot = Slot { buffer: Buffer::Input, index: 0 };

    pub fn plus(self, chunks: u32) -> Slot {
        Slot { index: self.index + chunks, ..self }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let buffer = match self.buffer {
            Buffer::Input => "input",
            Buffer::Output => "output",
            Buffer::Scratch => "scratch",
        };
        write!(f, "{buffer}[{}]", self.index)
    }
}

/// Where a step has several senders, its "message" is the sum of theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Sends source.
    Send,
    /// destination = message.
    Receive,
    /// destination = message, and sends it on.
    ReceiveCopySend,
    /// Sends message + source.
    ReceiveReduceSend,
    /// destination = message + source.
    ReceiveReduceCopy,
    /// destination = message + source, and sends that on.
    ReceiveReduceCopySend,
    /// destination = source.
    Copy,
    /// destination = destination + source.
    Reduce,
    /// Only waits, for a later step that needs more than one other block.
    Wait,
}

impl Op {
    pub fn receives(self) -> bool {
        !matches!(self, Op::Send | Op::Copy | Op::Reduce | Op::Wait)
    }

    pub fn sends(self) -> bool {
        matches!(
            self,
            Op::Send | Op::ReceiveCopySend | Op::ReceiveReduceSend | Op::ReceiveReduceCopySend
        )
    }

    pub fn reads_source(self) -> bool {
        !matches!(self, Op::Receive | Op::ReceiveCopySend | Op::Wait)
    }

    pub fn writes_destination(self) -> bool {
        !matches!(self, Op::Send | Op::ReceiveReduceSend | Op::Wait)
    }
}

/// A step of some block on the same rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StepRef {
    pub block: u32,
    pub step: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub op: Op,
    pub source: Slot,
    pub destination: Slot,
    /// Consecutive chunks. 0 for [`Op::Wait`].
    pub count: u32,
    /// This step starts only once that one has finished the same tile. Only the first step of a
    /// burst may wait, and only the last may be waited for.
    pub after: Option<StepRef>,
    /// If it receives: from which of the block's `receive_from`.
    pub from: Peers,
    /// If it sends: to which of the block's `send_to`. All get the same.
    pub to: Peers,
    /// A sum takes its messages in the order of the block's peers, and the source after this many of
    /// them. It is rounded to the data's type once, at its end.
    pub source_place: u8,
    /// Whether it belongs to the burst of the step before it.
    pub joins: bool,
}

impl Step {
    /// A step that runs alone, with the first peer of its block.
    pub fn new(op: Op, source: Slot, destination: Slot, count: u32) -> Self {
        let (from, to) = (Peers::FIRST, Peers::FIRST);
        Self {
            op,
            source,
            destination,
            count,
            after: None,
            from,
            to,
            source_place: 0,
            joins: false,
        }
    }

    pub fn wait(after: StepRef) -> Self {
        Self { after: Some(after), ..Self::new(Op::Wait, Slot::UNUSED, Slot::UNUSED, 0) }
    }

    pub fn senders(&self) -> Peers {
        if self.op.receives() { self.from } else { Peers::NONE }
    }

    pub fn receivers(&self) -> Peers {
        if self.op.sends() { self.to } else { Peers::NONE }
    }

    /// The chunks that pass through its block. It reads and writes side by side, so the side with
    /// more peers counts.
    pub fn chunks_moved(&self) -> u64 {
        u64::from(self.count) * u64::from(self.most_peers().max(1))
    }

    /// Its senders or its receivers, whichever are more.
    pub fn most_peers(&self) -> u32 {
        self.senders().count().max(self.receivers().count())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub send_to: Vec<Rank>,
    pub receive_from: Vec<Rank>,
    pub channel: u32,
    pub steps: Vec<Step>,
}

impl Block {
    pub fn bursts(&self) -> impl Iterator<Item = Burst<'_>> + Clone {
        let next = |last: &Burst| Burst::at(&self.steps, last.end());
        std::iter::successors(Burst::at(&self.steps, 0), next)
    }

    /// The chunks of each message that it sends to the peer at this place, in one tile.
    pub fn messages_to(&self, place: usize) -> impl Iterator<Item = u64> {
        self.bursts().map(move |burst| burst.chunks_to(place)).filter(|&chunks| chunks > 0)
    }

    /// The same for those that it receives.
    pub fn messages_from(&self, place: usize) -> impl Iterator<Item = u64> {
        self.bursts().map(move |burst| burst.chunks_from(place)).filter(|&chunks| chunks > 0)
    }

    fn is_plain(&self) -> bool {
        self.send_to.len().max(self.receive_from.len()) <= 1
            && self.steps.iter().all(|step| !step.joins)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RankProgram {
    pub scratch_chunks: u32,
    pub blocks: Vec<Block>,
}

/// How a receiver learns that data has come. The names are NCCL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// A fence and a counter: full bandwidth.
    Simple,
    /// A flag beside every 4 bytes: least latency, half the bandwidth.
    Ll,
    /// A flag in every 128 bytes.
    Ll128,
}

impl Protocol {
    pub const ALL: [Protocol; 3] = [Protocol::Simple, Protocol::Ll, Protocol::Ll128];
    /// Those that plans may use. LL128 corrupts data on paths that split a 128-byte store, and a
    /// topology does not say which paths do.
    pub const SAFE: [Protocol; 2] = [Protocol::Simple, Protocol::Ll];

    /// The most bytes in one message of NCCL and the MSCCL runtimes, with their default buffers.
    pub fn nccl_message_bytes(self) -> u32 {
        match self {
            Protocol::Simple => 2 << 20,
            Protocol::Ll => 32 << 10,
            Protocol::Ll128 => 576_000,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Protocol::Simple => "Simple",
            Protocol::Ll => "LL",
            Protocol::Ll128 => "LL128",
        }
    }

    /// The share of the bytes on a link that are data and not flags.
    pub fn payload(self) -> f64 {
        match self {
            Protocol::Simple => 1.0,
            Protocol::Ll => 0.5,
            Protocol::Ll128 => 120.0 / 128.0,
        }
    }

    /// The messages that a connection holds before its sender must wait, as in MSCCL.
    pub fn fifo_depth(self) -> usize {
        match self {
            Protocol::Simple => 2,
            Protocol::Ll | Protocol::Ll128 => 8,
        }
    }
}

/// Nothing about a program is checked until the verifier has seen it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    pub collective: Collective,
    /// The chunks that each part is cut into. Chunk c of part p is at index `p * chunks + c`.
    pub chunks: u32,
    pub in_place: bool,
    pub protocol: Protocol,
    /// The most bytes of each chunk that one pass over the steps moves. A multiple of 16.
    pub tile_bytes: u32,
    pub ranks: Vec<RankProgram>,
    /// With these, its ranks have scratch but no blocks.
    pub legs: Option<Legs>,
}

impl Program {
    /// The chunks of the longer of input and output: MSCCL's `nchunksperloop`.
    pub fn buffer_chunks(&self) -> u64 {
        self.collective.parts() as u64 * u64::from(self.chunks)
    }

    /// Whether a call of this size has whole floats in each chunk, as MSCCL's runtimes demand.
    pub fn divides(&self, bytes: u64) -> bool {
        self.collective.floats_in_a_part(bytes).is_multiple_of(self.chunks.into())
    }

    /// The length of a buffer, in chunks.
    pub fn length(&self, rank: Rank, buffer: Buffer) -> u64 {
        match buffer {
            Buffer::Input => self.collective.input_parts() as u64 * u64::from(self.chunks),
            Buffer::Output => self.collective.output_parts() as u64 * u64::from(self.chunks),
            Buffer::Scratch => self.ranks[rank].scratch_chunks.into(),
        }
    }

    /// Every block, with its rank.
    pub fn blocks(&self) -> impl Iterator<Item = (Rank, &Block)> {
        let ranks = self.ranks.iter().enumerate();
        ranks.flat_map(|(rank, program)| program.blocks.iter().map(move |block| (rank, block)))
    }

    /// The sender and the receiver of every connection, or of every move.
    pub fn pairs(&self) -> impl Iterator<Item = (Rank, Rank)> {
        let of_legs = self.legs.iter().flat_map(|legs| legs.moves().flat_map(|it| legs.pairs(it)));
        let blocks = self.blocks();
        blocks.flat_map(|(from, it)| it.send_to.iter().map(move |&to| (from, to))).chain(of_legs)
    }

    /// Whether it keeps to MSCCL's model.
    pub fn is_plain(&self) -> bool {
        self.legs.is_none() && self.blocks().all(|(_, block)| block.is_plain())
    }

    /// Whether a job can do without its being right in place. NCCL has no alltoall in place, and one
    /// on legs would need all its data in scratch.
    pub fn is_never_called_in_place(&self) -> bool {
        !self.in_place && self.legs.is_some() && self.collective.kind() == Kind::Alltoall
    }

    /// The messages that a connection holds before its sender must wait.
    pub fn fifo_depth(&self) -> usize {
        if self.is_plain() { self.protocol.fifo_depth() } else { BURST_FIFO_DEPTH }
    }

    pub fn steps(&self) -> usize {
        self.blocks().map(|(_, block)| block.steps.len()).sum()
    }

    pub fn most_steps_in_a_block(&self) -> usize {
        self.blocks().map(|(_, block)| block.steps.len()).max().unwrap_or(0)
    }

    pub fn most_blocks_on_a_rank(&self) -> usize {
        let lanes = self.legs.as_ref().map(|legs| legs.lanes as usize);
        self.ranks.iter().map(|rank| rank.blocks.len()).chain(lanes).max().unwrap_or(0)
    }

    pub fn most_scratch_chunks(&self) -> u32 {
        self.ranks.iter().map(|rank| rank.scratch_chunks).max().unwrap_or(0)
    }
}

impl AsRef<Program> for Program {
    fn as_ref(&self) -> &Program {
        self
    }
}
