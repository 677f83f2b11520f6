//! Steps with many peers, and steps that run at once, give the right elements.

use collsynth_agent::selftest::programs::{self, Pattern};
use collsynth_agent::{DataType, Device, Executor, Operator, Options, Repeat, Trouble};
use collsynth_model::{
    Block, Collective, Kind, Op, Peers, Program, Protocol, Rank, RankProgram, Slot, Step,
};
use collsynth_verify::Verified;
use half::{bf16, f16};

use crate::support::{input, output, step, verified};

const NONE: Slot = Slot::UNUSED;

fn peers(rank: Rank, ranks: usize) -> Vec<Rank> {
    (0..ranks).filter(|&peer| peer != rank).collect()
}

/// Each rank has one block, which talks to all others.
fn allreduce(
    ranks: usize,
    chunks: u32,
    protocol: Protocol,
    steps: impl Fn(Rank) -> Vec<Step>,
) -> Verified<Program> {
    let of_rank = |rank| {
        let peers = peers(rank, ranks);
        let block =
            Block { send_to: peers.clone(), receive_from: peers, channel: 0, steps: steps(rank) };
        RankProgram { scratch_chunks: 0, blocks: vec![block] }
    };
    verified(Program {
        collective: Collective::new(Kind::Allreduce, ranks, 0).unwrap(),
        chunks,
        in_place: false,
        protocol,
        tile_bytes: 160,
        legs: None,
        ranks: (0..ranks).map(of_rank).collect(),
    })
}

fn with_all(rank: Rank, ranks: usize, step: Step) -> Step {
    let all = (0..ranks - 1).fold(Peers::NONE, Peers::with);
    let source_place = if step.op.receives() && ranks > 2 { rank as u8 } else { 0 };
    Step { from: all, to: all, source_place, ..step }
}

pub fn one_shot(ranks: usize, chunks: u32, protocol: Protocol) -> Verified<Program> {
    let send = step(Op::Send, input(0), NONE, chunks);
    let sum = step(Op::ReceiveReduceCopy, input(0), output(0), chunks);
    allreduce(ranks, chunks, protocol, |rank| {
        [send, sum].map(|one| with_all(rank, ranks, one)).into()
    })
}

pub fn two_shot(ranks: usize, protocol: Protocol) -> Verified<Program> {
    allreduce(ranks, ranks as u32, protocol, |rank| {
        let with_each = |of_chunk: fn(u32) -> Step| {
            peers(rank, ranks).into_iter().enumerate().map(move |(place, peer)| {
                let one = Peers::NONE.with(place);
                Step { from: one, to: one, joins: place > 0, ..of_chunk(peer as u32) }
            })
        };
        let sum = step(Op::ReceiveReduceCopySend, input(rank as u32), output(rank as u32), 1);
        with_each(|chunk| step(Op::Send, input(chunk), NONE, 1))
            .chain([with_all(rank, ranks, sum)])
            .chain(with_each(|chunk| step(Op::Receive, NONE, output(chunk), 1)))
            .collect()
    })
}

fn assert_right(program: &Verified<Program>, threads: u32, options: Options) {
    let device = Device::host_with_threads(threads);
    let wrong = Executor::new(&device, program, options).unwrap().check(0, Repeat::launches(3));
    let (ranks, protocol) = (program.ranks.len(), program.protocol);
    assert_eq!(wrong.unwrap(), 0, "{ranks} ranks, {threads} threads, {protocol:?}, {options:?}");
}

#[test]
fn sums_of_many_peers_are_right_for_all_types_and_operators() {
    let mut random = fastrand::Rng::with_seed(0);
    for protocol in Protocol::SAFE {
        for program in [one_shot(3, 1, protocol), one_shot(6, 1, protocol), two_shot(5, protocol)] {
            for (data_type, operator) in
                DataType::ALL.into_iter().flat_map(|t| Operator::ALL.map(|o| (t, o)))
            {
                let options = Options {
                    data_type,
                    operator,
                    elements_per_part: random.choice([1, 16, 80, 101, 640]).unwrap(),
                    misalignment: random.choice([0, 0, 1]).unwrap(),
                    in_place_on: random.choice([0, 0b101, u64::MAX]).unwrap(),
                    ..Options::default()
                };
                assert_right(&program, random.choice([1, 2, 8]).unwrap(), options);
            }
        }
    }
}

/// The kernel takes 4 or 8 peers at a time, and a page has 128 rows of each kind.
#[test]
fn any_number_of_peers_and_chunks_runs() {
    for protocol in Protocol::SAFE {
        for ranks in [2, 4, 5, 8, 9, 16, 17, 33] {
            for (threads, elements_per_part) in [(1, 3001), (4, 4 * ranks as u64)] {
                let options = Options { elements_per_part, ..Options::default() };
                assert_right(&one_shot(ranks, 1, protocol), threads, options);
                assert_right(&two_shot(ranks, protocol), threads, options);
            }
        }
        let options = Options { elements_per_part: 30_011, ..Options::default() };
        assert_right(&one_shot(3, 200, protocol), 4, options);
    }
}

#[test]
fn random_compiled_programs() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let kind = random.choice(Kind::STANDARD).unwrap();
        let ranks = random.usize(2..=9);
        let collective = Collective::new(kind, ranks, random.usize(..ranks)).unwrap();
        let pattern = random.choice(Pattern::ALL).unwrap();
        let in_place = random.bool();
        let compiling = collsynth_compile::Options {
            bursts: true,
            one_shot: kind == Kind::Allreduce && pattern == Pattern::AllPairs && random.bool(),
            in_place,
            either_placement: !in_place,
            protocol: random.choice(Protocol::SAFE).unwrap(),
            tile_bytes: random.choice([16, 48, 256, 1 << 20]).unwrap(),
            lanes: random.u32(1..=3),
            ..Default::default()
        };
        let schedule = programs::schedule(&collective, pattern, random.u32(1..=9));
        let program = programs::program(&schedule, &compiling);
        let options = Options {
            data_type: random.choice(DataType::ALL).unwrap(),
            operator: random.choice(Operator::ALL).unwrap(),
            elements_per_part: random.choice([0, 1, 13, 64, 251, 720]).unwrap(),
            misalignment: random.choice([0, 0, 1, 3]).unwrap(),
            in_place_on: if in_place || random.bool() { 0 } else { random.u64(..) },
            gpus: Some(random.usize(1..=ranks)),
            ..Options::default()
        };
        let device = Device::host_with_threads(random.choice([1, 2, 4, 8]).unwrap());
        let mut executor = Executor::new(&device, &program, options).unwrap();
        let most_delay_ns = if seed % 4 == 0 { 20_000 } else { 0 };
        executor.inject(Trouble { most_delay_ns, ..Trouble::default() });
        let wrong = executor.check(seed, Repeat::launches(3)).unwrap();
        assert_eq!(wrong, 0, "seed {seed}: {collective:?} {pattern:?} {compiling:?} {options:?}");
    }
}

/// Random terms, whose sum depends on their order and on where it is rounded.
fn assert_rounds_once(data_type: DataType, widen: fn(u16) -> f32, narrow: fn(f32) -> u16) {
    const RANKS: usize = 11;
    const ELEMENTS: usize = 1001;
    let mut random = fastrand::Rng::with_seed(2);
    // Large terms that cancel make even a sum in f32 depend on its order.
    let mut term =
        |_| narrow(if random.bool() { random.f32() } else { [-3e4, 3e4][random.usize(..2)] });
    let inputs: [Vec<u16>; RANKS] = std::array::from_fn(|_| (0..ELEMENTS).map(&mut term).collect());
    let device = Device::host_with_threads(2);
    for (operator, factor) in [(Operator::Sum, 1.0), (Operator::Avg, 1.0 / RANKS as f32)] {
        let scaled = |bits| widen(narrow(widen(bits) * widen(narrow(factor))));
        let sum = |at: usize| narrow(inputs.iter().map(|input| scaled(input[at])).sum());
        let expected: Vec<u16> = (0..ELEMENTS).map(sum).collect();
        for program in
            Protocol::SAFE.into_iter().flat_map(|p| [one_shot(RANKS, 1, p), two_shot(RANKS, p)])
        {
            let elements_per_part = ELEMENTS as u64;
            let options = Options { data_type, operator, elements_per_part, ..Options::default() };
            let mut executor = Executor::new(&device, &program, options).unwrap();
            for (rank, input) in inputs.iter().enumerate() {
                executor.write_input(rank, 0, bytemuck::cast_slice(input)).unwrap();
            }
            executor.run(Repeat::ONCE).unwrap();
            for rank in 0..RANKS {
                let found = executor.read_output(rank, 0).unwrap();
                assert!(
                    found == bytemuck::cast_slice::<_, u8>(&expected),
                    "{operator:?} on rank {rank}"
                );
            }
        }
    }
}

#[test]
fn sums_of_f16_are_rounded_once_and_alike_on_all_ranks() {
    assert_rounds_once(
        DataType::F16,
        |bits| f16::from_bits(bits).to_f32(),
        |x| f16::from_f32(x).to_bits(),
    );
}

#[test]
fn sums_of_bf16_are_rounded_once_and_alike_on_all_ranks() {
    assert_rounds_once(
        DataType::Bf16,
        |bits| bf16::from_bits(bits).to_f32(),
        |x| bf16::from_f32(x).to_bits(),
    );
}
