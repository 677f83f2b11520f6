//! The bounds, against values that were computed elsewhere and against brute force.

use collsynth_model::{Collective, Kind, Topology};
use collsynth_target::bound::bandwidth_bound;
use fastrand::Rng;

use crate::{cluster, path_from, random};

fn algbw(topology: &Topology, kind: Kind) -> f64 {
    bandwidth_bound(topology, &Collective::new(kind, topology.gpus(), 0).unwrap()).algbw
}

#[test]
fn bounds_are_those_of_linear_programs_and_closed_forms() {
    let Some(corpus) = path_from("COLLSYNTH_CORPUS") else { return };
    let known: serde_json::Value =
        serde_json::from_slice(&std::fs::read(corpus.join("bounds.json")).unwrap()).unwrap();
    for row in known["values"].as_array().unwrap() {
        let name = row["topology"].as_str().unwrap();
        let topology = match name.split_once('_') {
            None => cluster(name, 1),
            Some(("a100" | "a100flat", nodes)) => cluster("dgx-a100", nodes.parse().unwrap()),
            Some(("mi250", nodes)) => cluster("mi250", nodes.parse().unwrap()),
            Some((grid, side)) => cluster(&format!("{grid}:{side}x{side}"), 1),
        };
        for (kind, field) in [
            (Kind::Allgather, "allgather_algbw"),
            (Kind::ReduceScatter, "allgather_algbw"),
            (Kind::Allreduce, "allreduce_partition_bound"),
            (Kind::Alltoall, "alltoall_algbw_lp"),
            (Kind::Alltoall, "alltoall_algbw_closed_form"),
        ] {
            let Some(expected) = row[field].as_f64() else { continue };
            let ratio = algbw(&topology, kind) / expected;
            assert!((0.999_999..1.005).contains(&ratio), "{name} {field}: {ratio} times as much");
        }
    }
}

#[test]
fn the_allgather_bound_is_the_tightest_of_all_cuts() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let gpus = rng.usize(2..=9);
        let topology = random::direct(gpus, rng.bool(), &mut rng);
        let rate = |senders: u32| {
            let sends = |gpu: usize| senders >> gpu & 1 == 1;
            let leaving = topology.wiring().links.iter().filter(|l| sends(l.from) && !sends(l.to));
            leaving.map(|link| link.bandwidth).sum::<f64>() / f64::from(senders.count_ones())
        };
        let expected = (1..(1 << gpus) - 1).map(rate).fold(f64::INFINITY, f64::min) * gpus as f64;
        assert!((algbw(&topology, Kind::Allgather) / expected - 1.0).abs() < 1e-6, "seed {seed}");
    }
}
