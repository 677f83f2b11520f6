//! One GPU's share of a communicator: its ranks' areas, their peers', and the plans loaded there.
//!
//! This only works out addresses, so it serves every device.

use std::ops::Range;

use bytemuck::{Pod, cast_slice};
use collsynth_model::{LINE_BYTES, Rank};

use crate::area::Area;
use crate::lower::{Connection, Lowered, Needs};
use crate::pages::{self, Counted, Page};
use crate::tables::{
    Action, Arithmetic, Block, Burst, Counter, Faults, FaultyLaunch, Launch, PageLayout, Port,
    Rows, Side, State, Sweep, area,
};
use crate::{DataType, Operator};

pub struct Communicator {
    pub area: Area,
    /// The ranks on this GPU. A job has one.
    pub own: Range<Rank>,
    /// By rank, the address of its area as this GPU sees it. 0 where that is out of reach.
    pub areas: Vec<u64>,
    /// For each of `own`, the ranks that may ever send to it.
    pub senders: Vec<Vec<Rank>>,
    /// A word that ends every wait once it is not 0.
    pub abort: u64,
}

/// A plan whose tables lie on the GPU.
pub struct Loaded {
    blocks: u64,
    block_count: u32,
    pages: u64,
    page: PageLayout,
    needs: Needs,
    input_parts: u32,
    ranks: usize,
    /// Whether every sum is over all ranks, so that one factor makes every average.
    sums_all_ranks: bool,
    hears_all: bool,
    reads_fresh_input: bool,
    inputs: Vec<Part>,
    sums: Vec<Part>,
}

/// A part of the input or the output of one of this GPU's ranks.
struct Part {
    rank_on_gpu: u64,
    number: u64,
    number_in_place: u64,
    terms: u32,
}

/// What a caller passes.
#[derive(Clone, Copy)]
pub struct Call {
    /// Of this GPU's first rank. In place, both are the start of the one buffer.
    pub input: u64,
    pub output: u64,
    pub in_place: bool,
    /// From one rank's buffers to those of the next on this GPU.
    pub rank_stride: u64,
    pub part_bytes: u64,
    pub data_type: DataType,
    pub operator: Operator,
}

/// One collective on one GPU. Of its sweeps, those that scale go before the launch.
#[derive(Clone)]
pub struct Work {
    pub launch: Launch,
    pub sweeps: Vec<Sweep>,
    /// Only tests inject any. They take a kernel of their own.
    pub faults: Option<Faults>,
}

impl Work {
    #[inline]
    pub(crate) fn argument(&self) -> FaultyLaunch {
        FaultyLaunch { launch: self.launch, faults: self.faults.unwrap_or(Faults::NONE) }
    }
}

impl Communicator {
    /// The plan, and the tables that must be copied to `address` before it is launched. The area
    /// must admit it, and its connections must be among `senders`.
    pub fn load(&self, lowered: &Lowered, address: u64) -> (Loaded, Vec<u8>) {
        let mut tables = Tables { address, bytes: Vec::new() };
        let page = layout(lowered.pages[self.own.clone()].iter().flatten().flatten());
        let mut first_pages = Vec::new();
        let collective = &lowered.collective;
        let (mut blocks, mut inputs, mut sums) = (Vec::new(), Vec::new(), Vec::new());
        for (rank_on_gpu, rank) in self.own.clone().enumerate() {
            let own = self.areas[rank];
            let greeting = |&sender: &Rank| self.areas[sender] + self.area.entered(rank);
            let greetings: Vec<_> = self.senders[rank_on_gpu].iter().map(greeting).collect();
            let (input_start, output_start) = collective.in_place_starts(rank);
            let of_rank = Block {
                states: own,
                scratch: own + self.area.scratch(),
                fifos: own + self.area.fifos(),
                greetings: tables.add(&greetings),
                greeting_count: greetings.len() as u32,
                rank: rank as u32,
                rank_on_gpu: rank_on_gpu as u32,
                blocks_of_rank: lowered.pages[rank].len() as u32,
                input_start: input_start as u32,
                output_start: output_start as u32,
                ..Block::default()
            };
            for (index, pages) in lowered.pages[rank].iter().enumerate() {
                let encode = |one| self.encode(one, &page, rank, &lowered.connections);
                first_pages.extend(encode(&pages[0]));
                let later_pages: Vec<_> = pages[1..].iter().flat_map(encode).collect();
                let entry = |c: &Connection| own + self.area.entered(c.receiver.0);
                let entries: Vec<_> = lowered.outgoing((rank, index)).iter().map(entry).collect();
                let mut sides = pages.iter().flat_map(|page| &page.sides);
                blocks.push(Block {
                    later_pages: tables.add(&later_pages),
                    page_count: pages.len() as u32,
                    entries: tables.add(&entries),
                    entry_count: entries.len() as u32,
                    index: index as u32,
                    uses_scratch: sides.any(|side| side.area == area::SCRATCH).into(),
                    ..of_rank
                });
            }
            let part = |number: usize, start: usize, terms: usize| Part {
                rank_on_gpu: rank_on_gpu as u64,
                number: number as u64,
                number_in_place: (start + number) as u64,
                terms: terms as u32,
            };
            let read = |&number: &usize| collective.input_address(rank, number).is_some();
            inputs.extend(
                (0..collective.input_parts()).filter(read).map(|n| part(n, input_start, 1)),
            );
            let output = |n| part(n, output_start, collective.contributors(rank, n).len());
            sums.extend((0..collective.output_parts()).map(output).filter(|part| part.terms > 1));
        }
        let loaded = Loaded {
            blocks: tables.add(&blocks),
            block_count: blocks.len() as u32,
            pages: tables.add(&first_pages),
            page,
            needs: lowered.needs,
            input_parts: collective.input_parts() as u32,
            ranks: collective.group_size(),
            sums_all_ranks: collective.kind().sums(),
            hears_all: lowered.hears_all,
            reads_fresh_input: lowered.reads_fresh_input,
            inputs,
            sums,
        };
        (loaded, tables.bytes)
    }

    fn encode(&self, page: &Page, layout: &PageLayout, rank: Rank, all: &[Connection]) -> Vec<u8> {
        let port = |port: pages::Port| {
            let connection = &all[port.connection];
            Port {
                fifos: self.areas[connection.receiver.0] + self.area.fifos(),
                chunk: connection.first_chunk + port.chunk,
                slot_chunks: connection.slot_chunks,
                message: port.message,
                messages: connection.messages,
                unused: 0,
            }
        };
        let counter = |&pages::Counter { counted, first, per_tile, .. }: &pages::Counter| Counter {
            address: self.address_of(counted, rank, all),
            first,
            per_tile,
        };
        let ports: Vec<_> =
            page.ports.iter().map(|one| one.map(port).unwrap_or_default()).collect();
        let counters: Vec<_> = page.counters.iter().map(counter).collect();
        let mut bytes = vec![0; layout.bytes as usize];
        for (rows, content) in [
            (layout.bursts, cast_slice::<_, u8>(&page.bursts)),
            (layout.sides, cast_slice(&page.sides)),
            (layout.ports, cast_slice(&ports)),
            (layout.counters, cast_slice(&counters)),
        ] {
            bytes[rows.start as usize..][..content.len()].copy_from_slice(content);
        }
        bytes
    }

    fn address_of(&self, counted: Counted, rank: Rank, all: &[Connection]) -> u64 {
        let ends = |c: &Connection| (c.sender.0, c.receiver.0, c.number);
        match counted {
            Counted::Sent(connection) => {
                let (from, to, number) = ends(&all[connection]);
                self.areas[to] + self.area.sent(from, number)
            }
            Counted::Consumed(connection) => {
                let (from, to, number) = ends(&all[connection]);
                self.areas[from] + self.area.consumed(to, number)
            }
            Counted::Steps(block) => self.areas[rank] + (block * size_of::<State>()) as u64,
        }
    }

    /// What to launch for a call. Its waits have no deadline.
    ///
    /// As in NCCL, an average of floats scales its terms, so that their sum cannot overflow, and
    /// one of integers divides the sum. So does a scan, whose sums differ in length.
    pub fn work(&self, plan: &Loaded, call: &Call) -> Work {
        let averages = call.operator == Operator::Avg;
        let scales = averages && call.data_type.is_float() && plan.sums_all_ranks;
        let scales_on_read = scales && plan.reads_fresh_input;
        let operator = if averages && !scales_on_read { Operator::Sum } else { call.operator };
        let launch = Launch {
            blocks: plan.blocks,
            block_count: plan.block_count,
            pages: plan.pages,
            page: plan.page,
            states: if self.own.len() == 1 { self.areas[self.own.start] } else { 0 },
            hears_all: plan.hears_all.into(),
            abort: self.abort,
            input: call.input,
            output: call.output,
            rank_stride: call.rank_stride,
            timeout_ns: i64::MAX as u64,
            scale: 1.0 / plan.ranks as f64,
            input_parts: plan.input_parts,
            in_place: call.in_place.into(),
            arithmetic: Arithmetic::new(call.data_type, operator),
            ..self.area.cut(&plan.needs, call.part_bytes)
        };
        let (parts, buffer, action) = match scales {
            _ if !averages || scales_on_read => {
                return Work { launch, sweeps: Vec::new(), faults: None };
            }
            true => (&plan.inputs, call.input, Action::Scale),
            false => (&plan.sums, call.output, Action::Divide),
        };
        let sweep = |part: &Part| {
            let number = if call.in_place { part.number_in_place } else { part.number };
            Sweep {
                to: buffer + part.rank_on_gpu * call.rank_stride + number * call.part_bytes,
                from: 0,
                bytes: call.part_bytes,
                scale: launch.scale,
                action,
                divisor: part.terms,
                arithmetic: launch.arithmetic,
            }
        };
        Work { launch, sweeps: parts.iter().map(sweep).collect(), faults: None }
    }
}

/// All pages of a plan have room for as many rows, so that a block finds its own without a look.
fn layout<'a>(pages: impl Iterator<Item = &'a Page> + Clone) -> PageLayout {
    let mut bytes = 0;
    let mut rows = |count: fn(&Page) -> usize, row_bytes: usize| {
        let (start, count) = (bytes, pages.clone().map(count).max().unwrap_or(0));
        bytes += count * row_bytes;
        Rows { start: start as u32, count: count as u32 }
    };
    let bursts = rows(|page| page.bursts.len(), size_of::<Burst>());
    let sides = rows(|page| page.sides.len(), size_of::<Side>());
    let ports = rows(|page| page.ports.len(), size_of::<Port>());
    let counters = rows(|page| page.counters.len(), size_of::<Counter>());
    PageLayout { bursts, sides, ports, counters, bytes: bytes as u32, unused: 0 }
}

struct Tables {
    address: u64,
    bytes: Vec<u8>,
}

impl Tables {
    /// Returns where the rows will lie.
    fn add<T: Pod>(&mut self, rows: &[T]) -> u64 {
        let address = self.address + self.bytes.len() as u64;
        self.bytes.extend_from_slice(cast_slice(rows));
        self.bytes.resize(self.bytes.len().next_multiple_of(LINE_BYTES as usize), 0);
        address
    }
}
