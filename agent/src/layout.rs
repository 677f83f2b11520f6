//! Where everything of a run lies in the memory of each GPU, and the tables that tell the kernel.

use std::collections::HashMap;

use bytemuck::Pod;
use collsynth_model::{Program, Rank};

use crate::device::Region;
use crate::lower::{BlockId, Lowered};
use crate::tables::{Block, Buffers, Connection, Launch, NOBODY, PACK_BYTES, Quotient, State};

/// Everything starts a cache line, so that no two counters share one.
const LINE_BYTES: u64 = 128;
/// Poison on both sides of inputs and outputs, which shows a write past their ends.
pub const GUARD_BYTES: u64 = LINE_BYTES;

#[derive(Clone, Copy)]
pub struct Arena {
    pub gpu: usize,
    pub start: u64,
    pub bytes: u64,
}

impl Arena {
    fn take(&mut self, bytes: u64) -> Region {
        let address = self.start + self.bytes;
        self.bytes += bytes.next_multiple_of(LINE_BYTES);
        Region { gpu: self.gpu, address, bytes }
    }

    pub fn region(&self) -> Region {
        Region { gpu: self.gpu, address: self.start, bytes: self.bytes }
    }
}

/// The three allocations on one GPU.
#[derive(Clone, Copy)]
pub struct Arenas {
    /// Written once.
    pub tables: Arena,
    /// Zero at first and after a stuck run: counters, and LL FIFOs, whose flags are counters too.
    pub counters: Arena,
    /// What no launch may rely on, but for the inputs.
    pub data: Arena,
}

impl Arenas {
    pub fn at(gpu: usize, starts: [u64; 3]) -> Self {
        let [tables, counters, data] = starts.map(|start| Arena { gpu, start, bytes: 0 });
        Self { tables, counters, data }
    }

    pub fn sizes(&self) -> [u64; 3] {
        [self.tables.bytes, self.counters.bytes, self.data.bytes]
    }
}

pub struct RankLayout {
    pub input: Region,
    pub output: Region,
    pub states: Region,
    pub guards: Vec<Region>,
    buffers: Buffers,
}

/// What a layout is made from.
pub struct Demand<'a> {
    pub program: &'a Program,
    pub lowered: &'a Lowered,
    pub gpu_of_rank: &'a [usize],
    /// All but the addresses and counts that differ from GPU to GPU.
    pub launch: Launch,
    pub misalignment_bytes: u64,
    pub averages: bool,
}

pub struct Layout {
    pub arenas: Vec<Arenas>,
    pub ranks: Vec<RankLayout>,
    /// By GPU: the contents of its `tables` arena, and the kernel's argument.
    pub tables: Vec<Vec<u8>>,
    pub launches: Vec<Launch>,
}

/// The fields of a launch that say how a part of `part_bytes` is cut.
pub fn cut(program: &Program, part_bytes: u64) -> Launch {
    let chunk_bytes =
        part_bytes.div_ceil(program.chunks.into()).max(1).next_multiple_of(PACK_BYTES);
    let tile_bytes = chunk_bytes.min(program.tile_bytes.into());
    Launch {
        part_bytes,
        chunk_bytes,
        tiles: chunk_bytes.div_ceil(tile_bytes),
        chunks: program.chunks,
        tile_bytes: tile_bytes as u32,
        most_steps: program.most_steps_in_a_block() as u32,
        absent_rank: NOBODY,
        ..Launch::default()
    }
}

impl Layout {
    /// With arenas at address 0 this measures them; with real ones it fills the tables.
    pub fn new(demand: &Demand, arenas: Vec<Arenas>) -> Self {
        let tables = vec![Vec::new(); arenas.len()];
        let mut layout = Self { arenas, ranks: Vec::new(), tables, launches: Vec::new() };
        for rank in 0..demand.program.ranks.len() {
            let placed = place_rank(demand, rank, &mut layout.arenas[demand.gpu_of_rank[rank]]);
            layout.ranks.push(placed);
        }
        let (mut incoming, mut outgoing) = (HashMap::new(), HashMap::new());
        for connection in &demand.lowered.connections {
            let placed = layout.place_connection(demand, connection);
            incoming.insert(connection.receiver, placed);
            outgoing.insert(connection.sender, placed);
        }
        for gpu in 0..layout.arenas.len() {
            let launch = layout.write_tables(demand, gpu, &incoming, &outgoing);
            layout.launches.push(launch);
        }
        layout
    }

    fn place_connection(
        &mut self,
        demand: &Demand,
        connection: &crate::lower::Connection,
    ) -> Connection {
        let Launch { tile_bytes, fifo_depth, low_latency, .. } = demand.launch;
        let sender = &mut self.arenas[demand.gpu_of_rank[connection.sender.0]].counters;
        let consumed = sender.take(8).address;
        let entered = if connection.has_direct_writes { sender.take(8).address } else { 0 };

        let Arenas { counters, data, .. } =
            &mut self.arenas[demand.gpu_of_rank[connection.receiver.0]];
        let sent = counters.take(8).address;
        let (arena, bytes_per_byte) = if low_latency == 1 { (counters, 2) } else { (data, 1) };
        let slot_bytes = u64::from(connection.slot_chunks) * u64::from(tile_bytes) * bytes_per_byte;
        let fifo = arena.take(slot_bytes * u64::from(fifo_depth)).address;
        Connection { fifo, slot_bytes, sent, consumed, entered }
    }

    fn write_tables(
        &mut self,
        demand: &Demand,
        gpu: usize,
        incoming: &HashMap<BlockId, Connection>,
        outgoing: &HashMap<BlockId, Connection>,
    ) -> Launch {
        let (mut blocks, mut quotients) = (Vec::new(), Vec::new());
        for rank in (0..self.ranks.len()).filter(|&rank| demand.gpu_of_rank[rank] == gpu) {
            for (index, steps) in demand.lowered.steps[rank].iter().enumerate() {
                let send_to = demand.program.ranks[rank].blocks[index].send_to;
                blocks.push(Block {
                    steps: self.write_table(gpu, steps),
                    states: self.ranks[rank].states.address,
                    own: self.ranks[rank].buffers,
                    peer: send_to.map(|peer| self.ranks[peer].buffers).unwrap_or_default(),
                    incoming: incoming.get(&(rank, index)).copied().unwrap_or_default(),
                    outgoing: outgoing.get(&(rank, index)).copied().unwrap_or_default(),
                    step_count: steps.len() as u32,
                    rank: rank as u32,
                    index: index as u32,
                    unused: 0,
                });
            }
            let collective = &demand.program.collective;
            for part in 0..collective.output_parts() {
                let divisor = collective.contributors(rank, part).len() as u64;
                if demand.averages && divisor > 1 {
                    let data = self.ranks[rank].output.part(part, demand.launch.part_bytes).address;
                    quotients.push(Quotient { data, divisor });
                }
            }
        }
        Launch {
            blocks: self.write_table(gpu, &blocks),
            block_count: blocks.len() as u32,
            quotients: self.write_table(gpu, &quotients),
            quotient_count: quotients.len() as u32,
            abort: self.arenas[gpu].counters.take(8).address,
            ..demand.launch
        }
    }

    fn write_table<T: Pod>(&mut self, gpu: usize, rows: &[T]) -> u64 {
        let arena = &mut self.arenas[gpu].tables;
        let address = arena.take(size_of_val(rows) as u64).address;
        self.tables[gpu].extend_from_slice(bytemuck::cast_slice(rows));
        self.tables[gpu].resize(arena.bytes as usize, 0);
        address
    }
}

fn place_rank(demand: &Demand, rank: Rank, arenas: &mut Arenas) -> RankLayout {
    let Demand { program, launch, .. } = demand;
    let (collective, part_bytes) = (&program.collective, launch.part_bytes);
    let padding = u64::from(launch.chunks) * launch.chunk_bytes - part_bytes;
    let mut guards = Vec::new();
    let mut buffer = |parts: usize| {
        let (before, bytes) = (GUARD_BYTES + demand.misalignment_bytes, parts as u64 * part_bytes);
        let whole = arenas.data.take(before + bytes + GUARD_BYTES);
        guards.extend([whole.slice(0, before), whole.slice(before + bytes, GUARD_BYTES)]);
        (whole.slice(before, bytes), arenas.data.take(parts as u64 * padding).address)
    };
    let (inputs, outputs) = (collective.input_parts(), collective.output_parts());
    let [(input, input_spill), (output, output_spill)] = if program.in_place {
        let (shared, spill) = buffer(collective.parts());
        let (input_start, output_start) = collective.in_place_starts(rank);
        [(input_start as u64, inputs as u64), (output_start as u64, outputs as u64)].map(
            |(start, parts)| {
                (shared.slice(start * part_bytes, parts * part_bytes), spill + start * padding)
            },
        )
    } else {
        // As in NCCL, a rank has no buffer that the collective does not use.
        // A custom collective may use any, since its definition can be unknown.
        let is_custom = collective.definition().is_some();
        let reads =
            is_custom || (0..inputs).any(|part| collective.input_address(rank, part).is_some());
        let writes =
            is_custom || (0..outputs).any(|part| collective.output_address(rank, part).is_some());
        [buffer(if reads { inputs } else { 0 }), buffer(if writes { outputs } else { 0 })]
    };
    let collsynth_model::RankProgram { scratch_chunks, blocks } = &program.ranks[rank];
    let scratch = arenas.data.take(u64::from(*scratch_chunks) * launch.chunk_bytes);
    let buffers = Buffers {
        data: [input.address, output.address, scratch.address],
        spill: [input_spill, output_spill],
    };
    let states = arenas.counters.take((blocks.len() * size_of::<State>()) as u64);
    RankLayout { input, output, states, guards, buffers }
}
