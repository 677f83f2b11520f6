//! The simulator, on programs whose times can be worked out by hand.

use collsynth_model::{
    Block, Buffer, Calibration, Collective, Fabric, KernelCosts, Kind, LinkKind, Op, Peers,
    Program, Protocol, Rank, RankProgram, SharedCap, Slot, Step, StepRef, SwitchKind, Topology,
    Wiring,
};
use collsynth_simulate::{
    CostTable, Costs, FabricCosts, NCCL_COSTS, Prediction, SimulateError, least_time_us, simulate,
    timeline,
};

use crate::OWN_TILES;
use crate::ring::ring;

const GIB: u64 = 1 << 30;

/// Every pair is linked.
fn full(gpus: usize, bandwidth: f64) -> Wiring {
    let mut wiring = Wiring::with_gpus(gpus);
    for b in 0..gpus {
        (0..b).for_each(|a| wiring.join(a, b, bandwidth, LinkKind::Nvlink));
    }
    wiring
}

fn switched(gpus: usize, bandwidth: f64) -> Wiring {
    let mut wiring = Wiring::with_gpus(gpus);
    let switch = wiring.add_switch(SwitchKind::Nvswitch);
    (0..gpus).for_each(|gpu| wiring.join(gpu, switch, bandwidth, LinkKind::Nvlink));
    wiring
}

fn predict(program: &Program, wiring: Wiring, size: u64) -> Prediction {
    simulate(program, &Topology::new(wiring).unwrap(), size, &OWN_TILES).unwrap()
}

/// The time of these bytes on a link of this nominal bandwidth.
fn link_us(bytes: u64, bandwidth: f64) -> f64 {
    bytes as f64 / (1e3 * bandwidth * Topology::new(full(2, 1.0)).unwrap().rates()[0])
}

fn assert_within(time_us: f64, least_us: f64, excess: f64) {
    let ratio = time_us / least_us;
    assert!((1.0..=1.0 + excess).contains(&ratio), "{time_us} us is {ratio} times {least_us} us");
}

fn step(op: Op, index: u32) -> Step {
    let slot = Slot { buffer: Buffer::Output, index };
    Step::new(op, slot, slot, 1)
}

fn block(from: Option<Rank>, to: Option<Rank>, steps: &[Step]) -> Block {
    let [receive_from, send_to] = [from, to].map(Vec::from_iter);
    Block { receive_from, send_to, channel: 0, steps: steps.to_vec() }
}

/// In place, from rank 0.
fn broadcast(chunks: u32, ranks: Vec<Vec<Block>>) -> Program {
    Program {
        collective: Collective::new(Kind::Broadcast, ranks.len(), 0).unwrap(),
        chunks,
        in_place: true,
        protocol: Protocol::Simple,
        tile_bytes: 1 << 20,
        legs: None,
        ranks: ranks.into_iter().map(|blocks| RankProgram { scratch_chunks: 0, blocks }).collect(),
    }
}

/// Each rank passes the one chunk to the next.
fn chain(ranks: usize) -> Program {
    let of_rank = |rank: usize| {
        let (from, to) = (rank.checked_sub(1), Some(rank + 1).filter(|&to| to < ranks));
        let op = match (from, to) {
            (None, _) => Op::Send,
            (_, None) => Op::Receive,
            _ => Op::ReceiveCopySend,
        };
        vec![block(from, to, &[step(op, 0)])]
    };
    broadcast(1, (0..ranks).map(of_rank).collect())
}

#[test]
fn a_ring_with_enough_blocks_runs_at_the_rate_of_its_links() {
    let prediction =
        predict(&ring(Kind::Allgather, 8, 24, Protocol::Simple), switched(8, 300.0), GIB);
    assert_within(prediction.time_us, link_us(GIB / 8 * 7, 300.0), 0.03);
    assert_within(prediction.busiest_us, link_us(GIB / 8 * 7, 300.0) - 1e-6, 1e-6);
    assert_eq!(prediction.hops, 7);
}

#[test]
fn one_block_cannot_fill_a_fast_link() {
    let rate = Costs::new(&OWN_TILES, &Topology::new(full(2, 300.0)).unwrap(), Protocol::Simple)
        .block_rate();
    assert_within(predict(&chain(2), full(2, 300.0), GIB).time_us, GIB as f64 / rate, 0.1);
}

#[test]
fn ll_is_quicker_when_small_and_half_as_fast_when_large() {
    let time = |protocol, size| {
        predict(&ring(Kind::Allreduce, 4, 8, protocol), full(4, 25.0), size).time_us
    };
    assert!(time(Protocol::Ll, 1024) < time(Protocol::Simple, 1024) / 2.0);
    assert_within(time(Protocol::Ll, GIB), 1.95 * time(Protocol::Simple, GIB), 0.05);
}

#[test]
fn tiles_flow_down_a_chain_unless_there_is_only_one() {
    let mut program = chain(6);
    assert_within(predict(&program, full(6, 5.0), GIB).time_us, link_us(GIB, 5.0), 0.02);
    program.tile_bytes = GIB as u32;
    assert_within(predict(&program, full(6, 5.0), GIB).time_us, 5.0 * link_us(GIB, 5.0), 0.05);
}

#[test]
fn a_block_that_waits_for_its_own_data_to_come_back_stalls_the_pipeline() {
    let (send, receive) = (step(Op::Send, 0), step(Op::Receive, 0));
    let echo = vec![block(Some(0), Some(0), &[step(Op::ReceiveCopySend, 0)])];
    let together = vec![block(Some(1), Some(1), &[send, receive])];
    let apart = vec![block(None, Some(1), &[send]), block(Some(1), None, &[receive])];
    let time = |first| predict(&broadcast(1, vec![first, echo.clone()]), full(2, 1.0), GIB).time_us;
    assert_within(time(apart), link_us(GIB, 1.0), 0.01);
    assert_within(time(together), 2.0 * link_us(GIB, 1.0), 0.03);
}

#[test]
fn a_gpu_starts_its_peers_across_the_network_one_after_another() {
    let time = |peers: usize, fabric| {
        let send = |peer| block(None, Some(peer), &[step(Op::Send, 0)]);
        let mut ranks = vec![Vec::from_iter((1..=peers).map(send))];
        ranks.resize(peers + 1, vec![block(Some(0), None, &[step(Op::Receive, 0)])]);
        let mut wiring = Wiring { fabric, node_of_gpu: (0..=peers).collect(), ..Wiring::default() };
        (1..=peers).for_each(|peer| wiring.join(0, peer, 25.0, LinkKind::Network));
        predict(&Program { protocol: Protocol::Ll, ..broadcast(1, ranks) }, wiring, 16).time_us
    };
    for fabric in Fabric::ALL {
        assert_within(
            time(9, fabric) - time(1, fabric),
            8.0 * FabricCosts::of(fabric).peer_us,
            0.02,
        );
    }
}

#[test]
fn a_shared_cap_holds_back_links_that_are_otherwise_apart() {
    let mut wiring = full(3, 5.0);
    let cap = SharedCap { sources: vec![0, 1], destinations: vec![1, 2], bandwidth: 5.0 };
    wiring.shared_caps.push(cap);
    let prediction = predict(&chain(3), wiring, GIB);
    assert_within(prediction.time_us, 2.0 * link_us(GIB, 5.0), 0.01);
    assert_within(prediction.busiest_us, 2.0 * link_us(GIB, 5.0), 0.001);
}

#[test]
fn a_sender_runs_only_a_queue_ahead_of_a_slow_receiver() {
    let wiring = full(2, 25.0);
    let mut program = chain(2);
    program.ranks[1].blocks[0].steps.extend([step(Op::Copy, 0); 20]);
    let mut spans = Vec::new();
    let topology = Topology::new(wiring).unwrap();
    timeline(&program, &topology, 8 << 20, &OWN_TILES, |span| spans.push(span)).unwrap();
    let first =
        |rank, tile| spans.iter().find(|s| (s.rank, s.tile, s.step) == (rank, tile, 0)).unwrap();
    assert!(first(0, 7).start_us >= first(1, 5).end_us);
    assert!(first(0, 7).start_us < first(1, 6).start_us);
}

#[test]
fn hops_follow_the_data_and_not_the_order_of_steps() {
    let (send, receive) = (|index| step(Op::Send, index), |index| step(Op::Receive, index));
    let after = Some(StepRef { block: 0, step: 0 });
    let relay = |index| {
        let onward = block(None, Some(2), &[Step { after, ..send(index) }]);
        let passing = vec![block(Some(0), None, &[receive(0)]), onward];
        let (first, last) = (block(None, Some(1), &[send(0)]), block(Some(1), None, &[receive(0)]));
        predict(&broadcast(2, vec![vec![first], passing, vec![last]]), full(3, 25.0), 64).hops
    };
    assert_eq!((relay(0), relay(1)), (2, 1));
}

#[test]
fn faults_are_errors() {
    let fault = |program: &Program, wiring| {
        simulate(program, &Topology::new(wiring).unwrap(), 64, &OWN_TILES).unwrap_err()
    };
    assert_eq!(fault(&chain(2), Wiring::with_gpus(2)), SimulateError::NoRoute { from: 0, to: 1 });
    assert_eq!(fault(&chain(2), full(3, 1.0)), SimulateError::Ranks { ranks: 2, gpus: 3 });
    let steps = [[step(Op::Send, 0); 3], [step(Op::Receive, 0); 3]].concat();
    let eager = |peer| vec![block(Some(peer), Some(peer), &steps)];
    let mut program = broadcast(1, vec![eager(1), eager(0)]);
    let deadlock = SimulateError::Deadlock { rank: 0, block: 0, step: 2 };
    assert_eq!(fault(&program, full(2, 1.0)), deadlock);
    program.protocol = Protocol::Ll;
    assert_eq!(predict(&program, full(2, 1.0), 64).hops, 1, "LL's queue is deeper");
}

/// Each rank sends its chunk to all others at once, and then sums theirs.
fn one_shot(ranks: usize) -> Program {
    let all = Peers((1 << (ranks - 1)) - 1);
    let steps = vec![
        Step { to: all, ..step(Op::Send, 0) },
        Step { from: all, ..step(Op::ReceiveReduceCopy, 0) },
    ];
    let of_rank = |rank| {
        let others = Vec::from_iter((0..ranks).filter(|&other| other != rank));
        vec![Block {
            send_to: others.clone(),
            receive_from: others,
            channel: 0,
            steps: steps.clone(),
        }]
    };
    let collective = Collective::new(Kind::Allreduce, ranks, 0).unwrap();
    Program {
        collective,
        protocol: Protocol::Ll,
        ..broadcast(1, (0..ranks).map(of_rank).collect())
    }
}

#[test]
fn a_step_with_many_peers_pays_one_hop_and_all_their_bytes() {
    let (size, topology) = (16 << 10, Topology::new(full(8, 5000.0)).unwrap());
    let costs = Costs::new(&OWN_TILES, &topology, Protocol::Ll);
    let flight_us = costs.flight_us(LinkKind::Nvlink, topology.route(0, 1).unwrap().latency_us);
    let step_us = costs.step_us() + 7.0 * size as f64 / costs.block_rate();
    let Prediction { time_us, hops, .. } = predict(&one_shot(8), full(8, 5000.0), size);
    assert_within(time_us, 0.999 * (costs.launch_us(1) + 2.0 * step_us + flight_us), 0.002);
    assert_eq!(hops, 1);
    // All seven messages leave through one slow port, with their flags.
    let time_us = predict(&one_shot(8), switched(8, 0.01), size).time_us;
    assert_within(time_us, link_us(2 * 7 * size, 0.01), 0.01);
}

#[test]
fn the_steps_of_a_burst_pay_for_one() {
    let time_us = |joins| {
        let of_rank = |from, to, op| {
            let steps =
                Vec::from_iter((0..4).map(|at| Step { joins: joins && at > 0, ..step(op, at) }));
            vec![block(from, to, &steps)]
        };
        let ranks = vec![of_rank(None, Some(1), Op::Send), of_rank(Some(0), None, Op::Receive)];
        let program = Program { protocol: Protocol::Ll, ..broadcast(4, ranks) };
        predict(&program, full(2, 100.0), 4).time_us
    };
    let costs = Costs::new(&OWN_TILES, &Topology::new(full(2, 100.0)).unwrap(), Protocol::Ll);
    assert_within(time_us(false) - time_us(true), 0.99 * 3.0 * costs.step_us(), 0.02);
}

#[test]
fn what_our_kernel_was_measured_to_cost_counts_for_it_alone() {
    static OUR_KERNEL: CostTable =
        CostTable { is_our_kernel: true, block_start_us: 0.0, ..OWN_TILES };
    let kernel = KernelCosts {
        launch_us: Some(30.0),
        start_us: Some(10.0),
        step_us: Some(2.0),
        ll_block_bandwidth: Some(1.0),
        ..KernelCosts::UNMEASURED
    };
    let time_us = |kernel, table| {
        let calibration =
            Calibration { kernel, latency_scale: Some(2.0), ..Calibration::default() };
        let mut wiring = Wiring { calibration, ..full(2, 100.0) };
        wiring.links.iter_mut().for_each(|link| link.latency_us = 0.5);
        simulate(&one_shot(2), &Topology::new(wiring).unwrap(), 4000, table).unwrap().time_us
    };
    assert_eq!(time_us(kernel, &OUR_KERNEL), 30.0 + 10.0 + 2.0 * (2.0 + 4.0) + 2.0 * 0.5);
    assert_eq!(time_us(kernel, &OWN_TILES), time_us(KernelCosts::UNMEASURED, &OWN_TILES));
}

#[test]
fn no_damage_to_a_program_makes_the_simulator_panic() {
    let topology = Topology::new(full(3, 25.0)).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..2_000 {
        let mut program = ring(Kind::Allreduce, 3, 2, Protocol::Simple);
        let block = &mut program.ranks[rng.usize(..3)].blocks[rng.usize(..2)];
        let step = &mut block.steps[rng.usize(..5)];
        match rng.u8(..10) {
            0 => step.op = [Op::Send, Op::Receive, Op::Reduce, Op::Wait][rng.usize(..4)],
            1 => step.count = [0, 2, u32::MAX][rng.usize(..3)],
            2 => step.source.index = rng.u32(..),
            3 => step.after = Some(StepRef { block: rng.u32(..3), step: rng.u32(..6) }),
            4 => block.send_to = vec![rng.usize(..5)],
            5 => block.receive_from.clear(),
            6 => step.joins = true,
            7 => step.from = Peers(rng.u32(..4)),
            8 => step.to = Peers(rng.u32(..4) << 30),
            _ => block.channel = rng.u32(..3),
        }
        refused += usize::from(simulate(&program, &topology, 1 << 25, &OWN_TILES).is_err());
    }
    assert!(refused > 1_000, "{refused}");
}

#[test]
fn no_prediction_is_below_either_floor() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..300 {
        let ranks = rng.usize(2..7);
        let mut wiring = if rng.bool() { full(ranks, 1.0) } else { switched(ranks, 1.0) };
        for link in &mut wiring.links {
            (link.bandwidth, link.latency_us) = (1.0 + 200.0 * rng.f64(), 3.0 * rng.f64());
        }
        let topology = Topology::new(wiring).unwrap();
        let (kind, laps) = [(Kind::Allgather, 1), (Kind::Allreduce, 2)][rng.usize(..2)];
        let protocol = [Protocol::Simple, Protocol::Ll, Protocol::Ll128][rng.usize(..3)];
        let mut program = ring(kind, ranks, rng.u32(1..20), protocol);
        program.tile_bytes = 16 << rng.u32(..18);
        let (size, costs) =
            (rng.u64(1..1000) << rng.u32(..25), [&NCCL_COSTS, &OWN_TILES][rng.usize(..2)]);

        let Prediction { time_us, hops, .. } = simulate(&program, &topology, size, costs).unwrap();
        let hop = |from| topology.route(from, (from + 1) % ranks).unwrap().bandwidth;
        let slowest = (0..ranks).map(hop).fold(f64::INFINITY, f64::min);
        assert_eq!(hops as usize, laps * (ranks - 1));
        assert!(time_us >= link_us(size * u64::from(hops) / ranks as u64, slowest));
        assert!(time_us >= least_time_us(&topology, hops, costs));
    }
}

#[test]
fn extrapolated_times_continue_replayed_ones() {
    let program = ring(Kind::Allgather, 4, 3, Protocol::Simple);
    let time = |tiles: u64| predict(&program, switched(4, 50.0), tiles * (12 << 20)).time_us;
    let (replayed, extrapolated) = ((time(16) - time(8)) / 8.0, (time(116) - time(16)) / 100.0);
    assert!((extrapolated / replayed - 1.0).abs() < 0.02, "{replayed} and {extrapolated}");
}

#[test]
fn a_calibration_scales_rates_and_fixed_costs() {
    let program = ring(Kind::Allgather, 4, 4, Protocol::Simple);
    let time = |link_efficiency, latency_scale, size| {
        let calibration = Calibration { link_efficiency, latency_scale, ..Calibration::default() };
        predict(&program, Wiring { calibration, ..full(4, 25.0) }, size).time_us
    };
    assert_within(time(Some(0.3), None, GIB), 1.98 * time(Some(0.6), None, GIB), 0.02);
    assert_within(time(None, Some(3.0), 16), 2.99 * time(None, None, 16), 0.01);
}
