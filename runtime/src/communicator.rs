//! One GPU's share of a communicator: its ranks' areas, their peers', and the plans loaded there.
//!
//! This only works out addresses, so it serves every device.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::Pod;
use collsynth_model::{Kind, Rank};

use crate::area::{Area, LINE_BYTES};
use crate::lower::{self, Lowered, Needs};
use crate::tables::{Action, Arithmetic, Block, Connection, Launch, Place, Sweep};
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
    needs: Needs,
    input_parts: u32,
    ranks: usize,
    /// Whether every sum is over all ranks, so that one factor makes every average.
    sums_all_ranks: bool,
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
}

impl Communicator {
    /// The plan, and the tables that must be copied to `address` before it is launched. The area
    /// must admit it, and its connections must be among `senders`.
    pub fn load(&self, lowered: &Lowered, address: u64) -> (Loaded, Vec<u8>) {
        let mut tables = Tables { address, bytes: Vec::new() };
        let into: HashMap<_, _> = lowered.connections.iter().map(|c| (c.receiver, c)).collect();
        let out_of: HashMap<_, _> = lowered.connections.iter().map(|c| (c.sender, c)).collect();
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
                incoming: Connection { fifos: own + self.area.fifos(), ..Connection::default() },
                greetings: tables.add(&greetings),
                greeting_count: greetings.len() as u32,
                rank: rank as u32,
                rank_on_gpu: rank_on_gpu as u32,
                blocks_of_rank: lowered.steps[rank].len() as u32,
                input_start: input_start as u32,
                output_start: output_start as u32,
                ..Block::default()
            };
            for (index, steps) in lowered.steps[rank].iter().enumerate() {
                let mut places = steps.iter().flat_map(|step| [step.from, step.with, step.to]);
                let (incoming, outgoing) = (into.get(&(rank, index)), out_of.get(&(rank, index)));
                blocks.push(Block {
                    steps: tables.add(steps),
                    incoming: incoming.map_or(of_rank.incoming, |c| self.place(c)),
                    outgoing: outgoing.map(|c| self.place(c)).unwrap_or_default(),
                    entered: outgoing.map_or(0, |c| own + self.area.entered(c.receiver.0)),
                    step_count: steps.len() as u32,
                    index: index as u32,
                    uses_scratch: places.any(|place| place.area == Place::SCRATCH_AREA).into(),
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
        let kind = collective.kind();
        let loaded = Loaded {
            blocks: tables.add(&blocks),
            block_count: blocks.len() as u32,
            needs: lowered.needs,
            input_parts: collective.input_parts() as u32,
            ranks: collective.ranks(),
            sums_all_ranks: matches!(kind, Kind::Allreduce | Kind::ReduceScatter | Kind::Reduce),
            reads_fresh_input: lowered.reads_fresh_input,
            inputs,
            sums,
        };
        (loaded, tables.bytes)
    }

    fn place(&self, connection: &lower::Connection) -> Connection {
        let &lower::Connection { sender: (from, _), receiver: (to, _), number, .. } = connection;
        Connection {
            fifos: self.areas[to] + self.area.fifos(),
            sent: self.areas[to] + self.area.sent(from, number),
            consumed: self.areas[from] + self.area.consumed(to, number),
            first_chunk: connection.first_chunk,
            slot_chunks: connection.slot_chunks,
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
            _ if !averages || scales_on_read => return Work { launch, sweeps: Vec::new() },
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
        Work { launch, sweeps: parts.iter().map(sweep).collect() }
    }
}

struct Tables {
    address: u64,
    bytes: Vec<u8>,
}

impl Tables {
    /// Returns where the rows will lie.
    fn add<T: Pod>(&mut self, rows: &[T]) -> u64 {
        let address = self.address + self.bytes.len() as u64;
        self.bytes.extend_from_slice(bytemuck::cast_slice(rows));
        self.bytes.resize(self.bytes.len().next_multiple_of(LINE_BYTES as usize), 0);
        address
    }
}
