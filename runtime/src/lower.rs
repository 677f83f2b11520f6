//! Turns a verified program's blocks into the kernel's pages, and counts what they need.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use collsynth_model::{
    Block, Buffer, Collective, Kind, LINE_BYTES, Memory, Op, PACK_BYTES, Program, Protocol, Rank,
    Step,
};
use collsynth_verify::Verified;

use crate::bursts::{BlockLowering, End};
use crate::pages::Page;
use crate::tables::area;

/// A block: its rank, and its number there.
pub type BlockId = (Rank, usize);

pub struct Connection {
    pub sender: BlockId,
    pub receiver: BlockId,
    /// Its number among the connections between these two ranks.
    pub number: usize,
    /// The chunks of its longest message, and those of all slots of the receiver's earlier ones.
    pub slot_chunks: u32,
    pub first_chunk: u32,
    /// In one tile.
    pub messages: u32,
    channel: u32,
}

/// What decides how a size is cut into tiles. Each count is the most on any rank.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub chunks: u32,
    pub tile_bytes: u64,
    pub steps: u32,
    /// Of one connection in one tile.
    pub messages: u32,
    pub blocks: usize,
    pub connections_of_a_pair: usize,
    /// The depth at which the program was proved, whichever protocol runs it.
    pub fifo_depth: u32,
    /// The chunks that a rank's FIFOs hold when they are full.
    pub fifo_chunks: u64,
    pub scratch_chunks: u64,
    pub spill_bytes: u64,
    pub low_latency: bool,
}

pub struct Lowered {
    pub collective: Collective,
    /// By rank and block. Every rank has a block, since it must tell its peers of each launch.
    pub(crate) pages: Vec<Vec<Vec<Page>>>,
    /// In the order of their senders.
    pub connections: Vec<Connection>,
    pub needs: Needs,
    /// Whether each read of the input finds what the caller put there, so that an average can
    /// scale its terms as it reads them. Otherwise it scales the input beforehand.
    pub reads_fresh_input: bool,
    /// Whether every rank's result depends on every rank.
    pub(crate) hears_all: bool,
}

/// The protocol that the kernel runs a program with.
pub fn protocol_used(program: &Verified<impl AsRef<Program>>) -> Protocol {
    // LL has no fences, so its messages cannot order other accesses.
    match (**program).as_ref().protocol {
        Protocol::Ll if program.properties().ordered_within_ranks => Protocol::Ll,
        _ => Protocol::Simple,
    }
}

impl Lowered {
    pub fn new(verified: &Verified<impl AsRef<Program>>) -> Self {
        let program: &Program = (**verified).as_ref();
        let low_latency = protocol_used(verified) == Protocol::Ll;
        Self {
            reads_fresh_input: !program.in_place && verified.properties().keeps_input,
            hears_all: !program.collective.is_in_lockstep()
                && matches!(
                    program.collective.kind(),
                    Kind::Allreduce | Kind::ReduceScatter | Kind::Allgather | Kind::Alltoall
                ),
            ..Self::of_ranks(program, 0..program.ranks.len(), low_latency)
        }
    }

    /// With pages for these ranks alone. The program may be one launch of several that make up a
    /// collective, and that leave its input as it is.
    pub(crate) fn of_ranks(program: &Program, ranks: Range<Rank>, low_latency: bool) -> Self {
        let fifo_depth = program.fifo_depth().next_power_of_two() as u32;
        let (collective, connections) =
            (program.collective.clone(), connections(program, fifo_depth));
        let most = |of: &dyn Fn(&Connection) -> u64| connections.iter().map(of).max().unwrap_or(0);
        let needs = Needs {
            chunks: program.chunks,
            tile_bytes: program.tile_bytes.into(),
            steps: program.most_steps_in_a_block().max(1) as u32,
            messages: most(&|c| c.messages.into()) as u32,
            blocks: program.most_blocks_on_a_rank().max(1),
            connections_of_a_pair: most(&|c| c.number as u64 + 1) as usize,
            fifo_depth,
            fifo_chunks: most(&|c| (c.first_chunk + c.slot_chunks * fifo_depth).into()),
            scratch_chunks: program.most_scratch_chunks().into(),
            spill_bytes: spill_bytes(&collective, program.chunks.into()),
            low_latency,
        };
        let pages = pages(program, ranks, &needs, &connections);
        Self { collective, pages, connections, needs, reads_fresh_input: true, hears_all: false }
    }

    /// The chunks that one launch reads, plus those that it writes.
    pub fn chunks_touched(&self) -> u64 {
        let touched = |page: &Page| {
            let chunks = page.sides.iter().filter(|side| side.area != area::NONE);
            let own: u64 = chunks.map(|side| 1 + u64::from(side.accumulates)).sum();
            own + page.ports.iter().flatten().count() as u64
        };
        self.pages.iter().flatten().flatten().map(touched).sum()
    }

    pub(crate) fn outgoing(&self, sender: BlockId) -> &[Connection] {
        let end = self.connections.partition_point(|c| c.sender <= sender);
        &self.connections[self.connections.partition_point(|c| c.sender < sender)..end]
    }
}

/// Room for what each part's chunks have beyond its end.
pub(crate) fn spill_bytes(collective: &Collective, chunks: u64) -> u64 {
    let parts = (collective.input_parts() + collective.output_parts()) as u64;
    (parts * chunks * PACK_BYTES).next_multiple_of(LINE_BYTES)
}

/// Whether an out-of-place program can also average on a rank that calls in place. There a copy
/// from input to output scales the input itself, which no other step may then read.
pub fn averages_in_place(program: &Program) -> bool {
    program.ranks.iter().all(|rank| {
        let steps = rank.blocks.iter().flat_map(|block| &block.steps);
        let readers =
            steps.filter(|step| step.op.reads_source() && step.source.buffer == Buffer::Input);
        let chunks = |step: &Step| step.source.index..step.source.index + step.count;
        let mut reads = HashMap::<u32, u32>::new();
        readers.clone().flat_map(chunks).for_each(|chunk| *reads.entry(chunk).or_default() += 1);
        let copies =
            readers.filter(|step| step.op == Op::Copy && step.destination.buffer == Buffer::Output);
        copies.flat_map(chunks).all(|chunk| reads[&chunk] == 1)
    })
}

fn blocks(program: &Program) -> impl Iterator<Item = (BlockId, &Block)> {
    program.ranks.iter().enumerate().flat_map(|(rank, program)| {
        program.blocks.iter().enumerate().map(move |(index, block)| ((rank, index), block))
    })
}

/// Only those that carry a message.
fn connections(program: &Program, depth: u32) -> Vec<Connection> {
    let mut receivers = HashMap::new();
    for (id, block) in blocks(program) {
        receivers.extend(block.receive_from.iter().map(|&from| ((from, id.0, block.channel), id)));
    }
    let mut chunks_into = vec![0; program.ranks.len()];
    let mut of_pair = HashMap::<_, usize>::new();
    let mut connections = Vec::new();
    for (sender, block) in blocks(program) {
        for (place, &to) in block.send_to.iter().enumerate() {
            let Some(longest) = block.messages_to(place).max() else { continue };
            let count = of_pair.entry((sender.0, to)).or_default();
            connections.push(Connection {
                sender,
                receiver: receivers[&(sender.0, to, block.channel)],
                number: *count,
                slot_chunks: longest as u32,
                first_chunk: chunks_into[to],
                messages: block.messages_to(place).count() as u32,
                channel: block.channel,
            });
            *count += 1;
            chunks_into[to] += longest as u32 * depth;
        }
    }
    connections
}

fn pages(
    program: &Program,
    ranks: Range<Rank>,
    needs: &Needs,
    connections: &[Connection],
) -> Vec<Vec<Vec<Page>>> {
    let name = |(number, c): (usize, &Connection)| ((c.sender.0, c.receiver.0, c.channel), number);
    let numbers: HashMap<_, _> = connections.iter().enumerate().map(name).collect();
    // A block may list a peer that none of its steps names.
    let end = |name| numbers.get(&name).map_or(End::default(), |&number| End::of(number));
    let idle = [Block::default()];
    let of_rank = |rank: Rank| {
        let blocks = &program.ranks[rank].blocks[..];
        let steps = blocks.iter().flat_map(|block| &block.steps);
        let awaited: &HashSet<_> = &steps.filter_map(|step| step.after).collect();
        let in_place = Memory::of(&program.collective, program.chunks, true, rank);
        let lower = |(index, block): (usize, &Block)| {
            let Block { receive_from, send_to, channel, .. } = block;
            let incoming = receive_from.iter().map(|&from| end((from, rank, *channel))).collect();
            let outgoing = send_to.iter().map(|&to| end((rank, to, *channel))).collect();
            let id = (rank, index);
            BlockLowering { program, needs, connections, id, in_place, awaited, incoming, outgoing }
                .pages(block)
        };
        if blocks.is_empty() { &idle } else { blocks }.iter().enumerate().map(lower).collect()
    };
    let if_wanted = |rank| if ranks.contains(&rank) { of_rank(rank) } else { Vec::new() };
    (0..program.ranks.len()).map(if_wanted).collect()
}
