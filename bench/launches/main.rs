//! Prints what rank 0 hands to the kernel in an allreduce on 8 ranks, as JSON for `machine_code.py`.
//!
//!     launches ring|one-shot|two-shot LL|Simple TILE_BYTES TILES

use collsynth_model::{
    Block, Buffer, Collective, Kind, Op, Peers, Program, Protocol, Rank, RankProgram, Slot, Step,
};
use collsynth_runtime::{Area, Call, Communicator, DataType, Lowered, Operator};
use collsynth_verify::verify;

const RANKS: usize = 8;
const ALL_PEERS: Peers = Peers((1 << (RANKS - 1)) - 1);

/// Addresses on a GPU that does not exist.
const TABLES: u64 = 1 << 32;
const INPUT: u64 = 2 << 32;
const OUTPUT: u64 = 3 << 32;
const ABORT: u64 = 4 << 32;
const AREAS: u64 = 5 << 32;

fn step(op: Op, chunk: usize) -> Step {
    let slot =
        |buffer, is_used| if is_used { Slot { buffer, index: chunk as u32 } } else { Slot::UNUSED };
    Step::new(
        op,
        slot(Buffer::Input, op.reads_source()),
        slot(Buffer::Output, op.writes_destination()),
        1,
    )
}

fn ring(rank: Rank) -> Block {
    let op = |hop| match hop {
        0 => Op::Send,
        _ if hop < RANKS - 1 => Op::ReceiveReduceSend,
        _ if hop == RANKS - 1 => Op::ReceiveReduceCopySend,
        _ if hop < 2 * RANKS - 2 => Op::ReceiveCopySend,
        _ => Op::Receive,
    };
    Block {
        send_to: vec![(rank + 1) % RANKS],
        receive_from: vec![(rank + RANKS - 1) % RANKS],
        channel: 0,
        steps: (0..2 * RANKS - 1)
            .map(|hop| step(op(hop), (rank + 2 * RANKS - hop) % RANKS))
            .collect(),
    }
}

fn peers(rank: Rank) -> Vec<Rank> {
    (0..RANKS).filter(|&peer| peer != rank).collect()
}

fn with_all(rank: Rank, steps: Vec<Step>) -> Block {
    Block { send_to: peers(rank), receive_from: peers(rank), channel: 0, steps }
}

fn to_all(rank: Rank, op: Op, chunk: usize) -> Step {
    let source_place = if op.receives() { rank as u8 } else { 0 };
    Step { from: ALL_PEERS, to: ALL_PEERS, source_place, ..step(op, chunk) }
}

fn one_shot(rank: Rank) -> Block {
    with_all(rank, vec![to_all(rank, Op::Send, 0), to_all(rank, Op::ReceiveReduceCopy, 0)])
}

fn two_shot(rank: Rank) -> Block {
    let with_each = |op| {
        peers(rank).into_iter().enumerate().map(move |(place, peer)| {
            let one = Peers::NONE.with(place);
            Step { from: one, to: one, joins: place > 0, ..step(op, peer) }
        })
    };
    let sum = to_all(rank, Op::ReceiveReduceCopySend, rank);
    with_all(rank, with_each(Op::Send).chain([sum]).chain(with_each(Op::Receive)).collect())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [pattern, protocol, tile_bytes, tiles] = &arguments[..] else {
        return Err("usage: launches ring|one-shot|two-shot LL|Simple TILE_BYTES TILES".into());
    };
    let (block, chunks): (fn(Rank) -> Block, _) = match pattern.as_str() {
        "ring" => (ring, RANKS as u32),
        "one-shot" => (one_shot, 1),
        "two-shot" => (two_shot, RANKS as u32),
        _ => return Err("no such pattern".into()),
    };
    let rank = |rank| RankProgram { scratch_chunks: 0, blocks: vec![block(rank)] };
    let program = verify(Program {
        collective: Collective::new(Kind::Allreduce, RANKS, 0)?,
        chunks,
        in_place: false,
        protocol: *Protocol::SAFE
            .iter()
            .find(|p| p.name() == protocol)
            .ok_or("no such protocol")?,
        tile_bytes: tile_bytes.parse()?,
        legs: None,
        ranks: (0..RANKS).map(rank).collect(),
    })?;
    let area = Area::for_job(RANKS, 32);
    let areas = (0..RANKS as u64).map(|rank| AREAS + (rank << 32)).collect();
    let communicator =
        Communicator { area, own: 0..1, areas, senders: vec![peers(0)], abort: ABORT };
    let (loaded, tables) = communicator.load(&Lowered::new(&program), TABLES);
    let part_bytes = u64::from(chunks * program.tile_bytes) * tiles.parse::<u64>()?;
    let call = Call {
        input: INPUT,
        output: OUTPUT,
        in_place: false,
        rank_stride: 0,
        part_bytes,
        data_type: DataType::F32,
        operator: Operator::Sum,
    };
    let launch = communicator.work(&loaded, &call).launch;
    let described = serde_json::json!({
        "argument": hex::encode(bytemuck::bytes_of(&launch)),
        "tables": hex::encode(tables),
        "tables_at": TABLES,
        "input_at": INPUT,
        "output_at": OUTPUT,
        "part_bytes": part_bytes,
        "counters_at": AREAS + area.states_bytes(),
        "fifos_at": AREAS + area.fifos(),
    });
    println!("{described}");
    Ok(())
}
