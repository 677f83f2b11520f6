//! Random programs stay right under every choice of passes, and each pass does its job.

use collsynth_compile::trace::{End, Operation, Passes, Trace, TraceOptions, compile_trace, lower};
use collsynth_model::{Arrival, Buffer, Collective, Kind, Op, Program, Protocol, Rank, Slot};
use collsynth_verify::verify;
use fastrand::Rng;

const NONE: Passes = Passes {
    fuse: false,
    fuse_loosely: false,
    coalesce: false,
    remove_implied: false,
    reuse_scratch: false,
    gather_waits: false,
};

type At = (Rank, Buffer, u32);

fn empty(kind: Kind, ranks: usize, chunks: u32, in_place: bool) -> Trace {
    let collective = Collective::new(kind, ranks, 0).unwrap();
    Trace { collective, chunks, in_place, scratch_chunks: vec![0; ranks], operations: Vec::new() }
}

fn push(trace: &mut Trace, from: At, to: At, arrival: Arrival) -> At {
    let end = |(rank, buffer, index): At| End { rank, slot: Slot { buffer, index }, block: None };
    let (source, destination) = (end(from), end(to));
    let operation = Operation { from: source, to: destination, count: 1, arrival, channel: None };
    trace.operations.push(operation);
    to
}

fn park(trace: &mut Trace, from: At, rank: Rank) -> At {
    trace.scratch_chunks[rank] += 1;
    let to = (rank, Buffer::Scratch, trace.scratch_chunks[rank] - 1);
    push(trace, from, to, Arrival::Copy)
}

/// Each chunk is summed up one random tree and copied down another, with detours through scratch.
fn random(rng: &mut Rng) -> Trace {
    let kind = rng
        .choice([Kind::Allreduce, Kind::Allgather, Kind::ReduceScatter, Kind::Alltoall])
        .unwrap();
    let (ranks, chunks) = (rng.usize(2..=6), rng.u32(1..=3));
    let mut trace = empty(kind, ranks, chunks, kind == Kind::Allreduce && rng.bool());
    let collective = trace.collective.clone();
    let mut route = rng.fork();
    for (address, piece) in (0..collective.addresses())
        .flat_map(|address| (0..chunks).map(move |piece| (address, piece)))
    {
        // Often the pieces of a part take one way, so that they can be joined.
        if piece == 0 || rng.bool() {
            route = rng.fork();
        }
        let mut rng = route.clone();
        let index = |part: usize| part as u32 * chunks + piece;
        let inputs = (0..ranks).filter_map(|rank| {
            Some((rank, Buffer::Input, index(collective.input_part(rank, address)?)))
        });
        let mut partial: Vec<At> = inputs.collect();
        while partial.len() > 1 {
            let mut from = partial.swap_remove(rng.usize(..partial.len()));
            if rng.u32(..4) == 0 {
                from = park(&mut trace, from, rng.usize(..ranks));
            }
            push(&mut trace, from, partial[rng.usize(..partial.len())], Arrival::Reduce);
        }
        let mut holders = vec![park(&mut trace, partial[0], rng.usize(..ranks))];
        for (rank, part) in
            (0..ranks).flat_map(|rank| (0..collective.output_parts()).map(move |part| (rank, part)))
        {
            if collective.output_address(rank, part) == Some(address) {
                let from = holders[rng.usize(..holders.len())];
                let to = (rank, Buffer::Output, index(part));
                holders.push(push(&mut trace, from, to, Arrival::Copy));
            }
        }
    }
    trace
}

fn options(passes: Passes) -> TraceOptions {
    TraceOptions { protocol: Protocol::Simple, instances: 1, manual: false, passes }
}

#[test]
fn a_random_program_verifies_after_each_pass() {
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let (trace, instances) = (random(&mut rng), rng.u32(1..=3));
        let protocol = rng.choice([Protocol::Simple, Protocol::Ll]).unwrap();
        for count in 0..=5 {
            let passes = Passes {
                fuse: count > 0,
                fuse_loosely: count > 1,
                coalesce: count > 2,
                remove_implied: count > 3,
                reuse_scratch: count > 4,
                ..NONE
            };
            let program =
                lower(&trace, &TraceOptions { protocol, instances, ..options(passes) }).unwrap();
            verify(program).unwrap_or_else(|fault| panic!("seed {seed}, {count} passes: {fault}"));
        }
        let passes = Passes { gather_waits: true, ..Passes::default() };
        compile_trace(&trace, &TraceOptions { protocol, instances, ..options(passes) })
            .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
}

#[test]
fn each_pass_saves_something() {
    let total = |passes: Passes, measure: fn(&Program) -> usize| -> usize {
        let lowered = |seed| lower(&random(&mut Rng::with_seed(seed)), &options(passes)).unwrap();
        (0..20).map(|seed| measure(&lowered(seed))).sum()
    };
    let scratch =
        |program: &Program| program.ranks.iter().map(|rank| rank.scratch_chunks as usize).sum();
    assert!(total(Passes { fuse: true, ..NONE }, Program::steps) < total(NONE, Program::steps));
    assert!(total(Passes { coalesce: true, ..NONE }, Program::steps) < total(NONE, Program::steps));
    assert!(total(Passes { reuse_scratch: true, ..NONE }, scratch) < total(NONE, scratch));
}

#[test]
fn a_wait_that_another_implies_is_removed() {
    let mut trace = empty(Kind::Allreduce, 1, 1, false);
    let first = park(&mut trace, (0, Buffer::Input, 0), 0);
    let second = park(&mut trace, first, 0);
    let third = push(&mut trace, second, (0, Buffer::Output, 0), Arrival::Copy);
    push(&mut trace, first, third, Arrival::Reduce);
    for (operation, block) in trace.operations.iter_mut().zip([0, 1, 2, 2]) {
        (operation.from.block, operation.to.block) = (Some(block), Some(block));
    }
    let waits = |passes| {
        let program = lower(&trace, &TraceOptions { manual: true, ..options(passes) }).unwrap();
        program.blocks().flat_map(|(_, block)| &block.steps).filter_map(|step| step.after).count()
    };
    assert_eq!([NONE, Passes { remove_implied: true, ..NONE }].map(waits), [3, 2]);
}

#[test]
fn a_ring_fuses_into_one_block_of_rrs_rrcs_and_rcs() {
    let mut trace = empty(Kind::Allreduce, 4, 4, true);
    for chunk in 0..4 {
        let at = |hop: u32| (((chunk + hop) % 4) as Rank, Buffer::Input, chunk);
        for hop in 0..6 {
            let arrival = if hop < 3 { Arrival::Reduce } else { Arrival::Copy };
            push(&mut trace, at(hop), at(hop + 1), arrival);
        }
    }
    let program = compile_trace(&trace, &options(Passes::default())).unwrap();
    let [block] = &program.ranks[0].blocks[..] else { panic!("{:?}", program.ranks[0]) };
    use Op::*;
    let expected = [
        Send,
        ReceiveReduceSend,
        ReceiveReduceSend,
        ReceiveReduceCopySend,
        ReceiveCopySend,
        ReceiveCopySend,
        Receive,
    ];
    assert_eq!(Vec::from_iter(block.steps.iter().map(|step| step.op)), expected);
}
