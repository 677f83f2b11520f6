//! The model of NCCL, and the calibration that is fitted with it.

use collsynth_model::{
    Calibration, Collective, Generation, Kind, LinkKind, Protocol, SwitchKind, Topology, Wiring,
};
use collsynth_simulate::{Measured, NcclModel, NcclPrediction, calibrate, predict_nccl};
use collsynth_topology::{Network, Options, named, named_with};

const HUGE: u64 = 1 << 40;
const NOMINAL: Calibration = Calibration {
    link_efficiency: Some(1.0),
    latency_scale: None,
    network_efficiency: Some(1.0),
    network_latency_scale: None,
    kernel: collsynth_model::KernelCosts::UNMEASURED,
};

fn part(name: &str, nodes: usize, gpus: &[usize]) -> Topology {
    let gpus = if gpus.is_empty() { vec![] } else { vec![gpus.to_vec()] };
    named_with(name, &Options { nodes: Some(nodes), gpus, ..Options::default() }).unwrap().topology
}

fn predict(topology: &Topology, kind: Kind, size: u64) -> NcclPrediction {
    predict_nccl(topology, &Collective::new(kind, topology.gpus(), 0).unwrap(), size).unwrap()
}

/// The nominal GB/s of all rings together, which is what a huge broadcast runs at.
fn assert_rings(topology: &Topology, bandwidth: f64) {
    let broadcast = Collective::new(Kind::Broadcast, topology.gpus(), 0).unwrap();
    let time_us = NcclModel::new(topology, &broadcast).unwrap().predict_with(HUGE, NOMINAL).time_us;
    let found = HUGE as f64 / time_us / 1e3;
    assert!((found / bandwidth - 1.0).abs() < 0.02, "{found} GB/s, not {bandwidth}");
}

#[test]
fn rings_fill_the_links_however_the_gpus_are_numbered() {
    let mut rng = fastrand::Rng::with_seed(3);
    for (topology, bandwidth) in [
        (named("dgx1").unwrap(), 150.0),
        (named("ring:12").unwrap(), 50.0),
        (named("mesh:6x6").unwrap(), 100.0),
        (part("dgx1", 1, &[0, 1, 2, 3]), 100.0),
        (part("dgx-a100", 1, &[]), 300.0),
        (part("dgx-a100", 3, &[]), 200.0),
        (part("dgx-h100", 4, &[0, 1, 2]), 150.0),
    ] {
        for _ in 0..4 {
            let mut ranks: Vec<usize> = (0..topology.gpus()).collect();
            rng.shuffle(&mut ranks);
            assert_rings(&topology.renumbered(&ranks), bandwidth);
        }
    }
}

#[test]
fn a_ring_crosses_the_link_between_sockets_once_each_way() {
    let mut wiring = Wiring::with_gpus(8);
    let sockets = [0, 1].map(|_| wiring.add_switch(SwitchKind::Cpu));
    wiring.join(sockets[0], sockets[1], 10.0, LinkKind::Socket);
    (0..8).for_each(|gpu| wiring.join(gpu, sockets[gpu % 2], 16.0, LinkKind::Pcie));
    assert_rings(&Topology::new(wiring).unwrap(), 10.0);
}

#[test]
fn a_missing_link_is_bridged_by_a_gpu_or_else_by_assumed_pcie() {
    let with_a_leaf = part("dgx1", 1, &[0, 1, 2, 3, 7]);
    assert_rings(&with_a_leaf, 25.0);
    assert_eq!(predict(&with_a_leaf, Kind::Allgather, HUGE).assumption, None);

    let mut pairs = Wiring::with_gpus(4);
    pairs.join(0, 1, 300.0, LinkKind::Nvlink);
    pairs.join(2, 3, 300.0, LinkKind::Nvlink);
    let pairs = Topology::new(pairs).unwrap();
    assert_rings(&pairs, 64.0 * pairs.hardware().efficiency(LinkKind::Pcie));
    let assumption = predict(&pairs, Kind::Alltoall, HUGE).assumption.unwrap();
    assert!(assumption.contains("PCIe, at 32 GB/s"), "{assumption}");
}

#[test]
fn the_algorithm_and_protocol_follow_the_machine_and_the_size() {
    for (name, nodes, gpus, kind, size, algorithm, protocol) in [
        ("dgx-a100", 1, &[][..], Kind::Allreduce, 1 << 10, "Ring", Protocol::Ll),
        ("dgx-a100", 1, &[], Kind::Allreduce, 1 << 24, "Ring", Protocol::Ll128),
        ("dgx-a100", 1, &[], Kind::Allreduce, 1 << 32, "Ring", Protocol::Simple),
        ("dgx-a100", 16, &[], Kind::Allreduce, 1 << 10, "Tree", Protocol::Ll),
        ("dgx-a100", 16, &[], Kind::Allgather, 1 << 10, "Ring", Protocol::Ll),
        ("dgx-a100", 64, &[0], Kind::Allgather, 1 << 20, "PAT", Protocol::Simple),
        ("dgx-h100", 1, &[], Kind::Allreduce, 1 << 30, "NVLS", Protocol::Simple),
        ("dgx-h100", 2, &[], Kind::Allreduce, 1 << 30, "NVLSTree", Protocol::Simple),
        ("dgx-h100", 1, &[], Kind::Gather, 1 << 30, "direct sends", Protocol::Simple),
        ("dgx-h100", 1, &[0], Kind::Allreduce, 1 << 30, "copy", Protocol::Simple),
    ] {
        let choice = predict(&part(name, nodes, gpus), kind, size);
        assert_eq!((choice.algorithm, choice.protocol), (algorithm, protocol), "{name} x {nodes}");
    }
}

#[test]
fn direct_sends_are_limited_by_the_busiest_link() {
    let cluster = part("dgx-a100", 4, &[]);
    let over_one_nic_us = |parts: f64| {
        parts / 32.0 * HUGE as f64 / 25e3 / cluster.hardware().efficiency(LinkKind::Network)
    };
    for kind in [Kind::Alltoall, Kind::Gather, Kind::Scatter] {
        let ratio = predict(&cluster, kind, HUGE).time_us / over_one_nic_us(24.0);
        assert!((1.0..1.01).contains(&ratio), "{kind}: {ratio}");
    }
}

/// The time of a huge call on one topology over that on another.
fn slowdown(kind: Kind, slow: &Topology, fast: &Topology) -> f64 {
    predict(slow, kind, HUGE).time_us / predict(fast, kind, HUGE).time_us
}

#[test]
fn one_slow_nic_slows_all_channels_unless_it_is_left_out() {
    let healthy = part("dgx-a100", 4, &[]);
    for (share, expected) in [(0.75, 4.0 / 3.0), (0.5, 2.0), (0.25, 8.0 / 7.0), (0.01, 8.0 / 7.0)] {
        let mut wiring = healthy.wiring().clone();
        let nic =
            (0..wiring.vertices()).rfind(|&it| wiring.switch_kind(it) == Some(SwitchKind::Nic));
        let on_network = wiring.links.iter_mut().filter(|link| link.kind == LinkKind::Network);
        for link in on_network.filter(|link| [link.from, link.to].contains(&nic.unwrap())) {
            link.bandwidth *= share;
        }
        let ratio = slowdown(Kind::Allgather, &Topology::new(wiring).unwrap(), &healthy);
        assert!((ratio - expected).abs() < 0.02, "{ratio} at {share}");
    }
}

#[test]
fn a_nic_in_a_slow_slot_slows_all_channels_too() {
    let healthy = part("dgx-h100", 4, &[]);
    let mut wiring = healthy.wiring().clone();
    let nic = (0..wiring.vertices()).rfind(|&it| wiring.switch_kind(it) == Some(SwitchKind::Nic));
    let slot = wiring.links.iter_mut().filter(|link| link.kind == LinkKind::Pcie);
    for link in slot.filter(|link| [link.from, link.to].contains(&nic.unwrap())) {
        link.bandwidth = 25.0;
    }
    let ratio = slowdown(Kind::Allgather, &Topology::new(wiring).unwrap(), &healthy);
    assert!((1.7..2.1).contains(&ratio), "{ratio}");
}

#[test]
fn a_network_with_room_to_spare_is_not_blamed_for_a_small_miss() {
    let fit = |slowdown: f64| {
        let collective = Collective::new(Kind::Allreduce, 16, 0).unwrap();
        let model = NcclModel::new(&part("dgx-h100", 2, &[]), &collective).unwrap();
        let row = |power: u32| (1 << power, slowdown * model.predict(1 << power).time_us);
        let run = Measured { times_us: (28..34).map(row).collect(), model };
        calibrate(&[run], Calibration::default()).network_efficiency
    };
    assert_eq!(fit(1.1), None);
    assert!(fit(2.0).is_some_and(|efficiency| efficiency < 0.5));
}

#[test]
fn an_alltoall_on_rails_stays_off_the_spines() {
    let (network, oversubscription) = (Network::Rails, vec![8.0]);
    let options = Options { nodes: Some(4), network, oversubscription, ..Options::default() };
    let rails = named_with("dgx-h100", &options).unwrap().topology;
    let ratio = slowdown(Kind::Alltoall, &rails, &part("dgx-h100", 4, &[]));
    assert!((ratio - 1.0).abs() < 0.01, "{ratio}");
}

#[test]
fn a_ring_of_two_comes_to_the_rate_of_its_link() {
    let pair = part("dgx-a100", 1, &[0, 1]);
    let excess_us = |size: u64| {
        predict(&pair, Kind::Allgather, size).time_us - size as f64 / 2.0 / pair.rates()[0] / 1e3
    };
    assert!((excess_us(HUGE) / excess_us(1 << 30) - 1.0).abs() < 0.01);
}

#[test]
fn a_rack_is_one_node_that_sums_in_its_switches() {
    for (trays, algorithm) in [(18, "NVLS"), (36, "NVLSTree")] {
        assert_eq!(
            predict(&part("gb200", trays, &[]), Kind::Allreduce, 1 << 33).algorithm,
            algorithm
        );
    }
}

#[test]
fn a_host_slows_gpus_that_lack_peer_access_or_write_to_many() {
    let host = |switch_kind, no_peer_access| {
        let mut wiring =
            Wiring { no_peer_access, generation: Generation::Hopper, ..Wiring::with_gpus(4) };
        let switch = wiring.add_switch(switch_kind);
        (0..4).for_each(|gpu| wiring.join(gpu, switch, 64.0, LinkKind::Pcie));
        Topology::new(wiring).unwrap()
    };
    let (on_cpu, on_switch) = (host(SwitchKind::Cpu, false), host(SwitchKind::Pcie, false));
    assert!(slowdown(Kind::Allgather, &on_cpu, &on_switch) < 1.01);
    assert!(slowdown(Kind::Scatter, &on_cpu, &on_switch) < 1.01);
    assert!(slowdown(Kind::Alltoall, &on_cpu, &on_switch) > 2.0);
    assert!(slowdown(Kind::Allgather, &host(SwitchKind::Cpu, true), &on_cpu) > 1.8);
}

#[test]
fn the_network_is_fitted_apart_from_the_links_inside() {
    let truth = Calibration {
        link_efficiency: Some(0.6),
        latency_scale: Some(1.5),
        network_efficiency: Some(0.4),
        network_latency_scale: Some(3.0),
        ..Calibration::default()
    };
    let run = |nodes| {
        let collective = Collective::new(Kind::Allgather, 8 * nodes, 0).unwrap();
        let model = NcclModel::new(&part("dgx-a100", nodes, &[]), &collective).unwrap();
        let row = |power: u32| (1 << power, model.predict_with(1 << power, truth).time_us);
        Measured { times_us: (10..33).map(row).collect(), model }
    };
    assert_eq!(calibrate(&[run(4), run(1)], Calibration::default()), truth);
    assert_eq!(calibrate(&[run(1)], Calibration::default()).network_efficiency, None);
    assert_eq!(calibrate(&[run(4)], Calibration::default()).link_efficiency, None);
}

#[test]
fn there_is_no_prediction_where_nccl_cannot_run() {
    let collective = |kind| Collective::new(kind, 2, 0).unwrap();
    assert_eq!(predict_nccl(&named("ring:2").unwrap(), &collective(Kind::Scan), 64), None);
    let apart = Topology::new(Wiring { node_of_gpu: vec![0, 1], ..Wiring::default() }).unwrap();
    for kind in Kind::STANDARD {
        assert_eq!(predict_nccl(&apart, &collective(kind), 64), None);
    }
}

#[test]
fn any_single_machine_has_a_time_that_grows_with_size() {
    let mut rng = fastrand::Rng::with_seed(4);
    for _ in 0..150 {
        let gpus = rng.usize(1..12);
        let mut wiring = Wiring::with_gpus(gpus);
        for _ in 0..rng.usize(..4 * gpus) {
            let (from, to) = (rng.usize(..gpus), rng.usize(..gpus));
            let kind = if rng.u8(..4) == 0 { LinkKind::Pcie } else { LinkKind::Nvlink };
            if from != to {
                wiring.add_link(from, to, 10f64.powf(6.0 * rng.f64() - 2.0), kind);
            }
        }
        let topology = Topology::new(wiring).unwrap();
        let collective = Collective::new(Kind::STANDARD[rng.usize(..8)], gpus, gpus - 1).unwrap();
        let model = NcclModel::new(&topology, &collective).unwrap();
        let times: Vec<f64> = (0..40).map(|power| model.predict(1 << power).time_us).collect();
        assert!(times.is_sorted() && times[0] > 0.0 && times[39].is_finite(), "{topology:?}");
    }
}

/// Fits the times that a machine with this calibration would give, with noise and one wild row.
fn fitted(truth: Calibration, powers: std::ops::Range<u32>) -> Calibration {
    let collective = Collective::new(Kind::Allreduce, 8, 0).unwrap();
    let model = NcclModel::new(&named("dgx-a100").unwrap(), &collective).unwrap();
    let mut rng = fastrand::Rng::with_seed(5);
    let mut time_us = |size| model.predict_with(size, truth).time_us * (0.99 + 0.02 * rng.f64());
    let mut times_us: Vec<_> = powers.map(|power| (1 << power, time_us(1 << power))).collect();
    times_us[1].1 *= 5.0;
    calibrate(&[Measured { model, times_us }], Calibration::default())
}

#[test]
fn a_calibration_is_recovered_as_far_as_the_sizes_tell_it() {
    let near = |found: Option<f64>, truth: f64| (found.unwrap() / truth - 1.0).abs() < 0.02;
    for (efficiency, scale) in [(0.55, 2.5), (0.9, 0.4), (0.05, 20.0)] {
        let truth = Calibration {
            link_efficiency: Some(efficiency),
            latency_scale: Some(scale),
            ..Calibration::default()
        };
        let fit = fitted(truth, 8..34);
        assert!(near(fit.link_efficiency, efficiency) && near(fit.latency_scale, scale), "{fit:?}");
    }
    let truth = Calibration {
        link_efficiency: Some(0.55),
        latency_scale: Some(2.5),
        ..Calibration::default()
    };
    let (small, large) = (fitted(truth, 4..12), fitted(truth, 29..35));
    assert!(small.link_efficiency.is_none() && near(small.latency_scale, 2.5), "{small:?}");
    assert!(large.latency_scale.is_none() && near(large.link_efficiency, 0.55), "{large:?}");
}
