//! Groups in lockstep, on nodes with faulty NICs.

use collsynth_agent::wrong_elements_on_host;
use collsynth_formats::msccl_json::write_algorithm;
use collsynth_formats::msccl_xml::{ExportError, ExportOptions, export};
use collsynth_model::{Collective, Kind, Request, Runtime, Topology};
use collsynth_proto::{decode_plan, encode_plan};
use collsynth_renumber::renumbered;
use collsynth_simulate::predict_nccl;
use collsynth_synthesize::{SynthesisError, quick};
use collsynth_topology::{ClusterNetwork, Member, Network, Node, Options, named_with};
use collsynth_verify::verify;
use fastrand::Rng;
use itertools::{Itertools, iproduct};

use crate::legs::gives_right_result;
use crate::{GIB, cluster};

/// A node, one of its NICs, and the Gb/s that are left of 400.
type Fault = (usize, usize, u32);

/// The first GPUs of H100 nodes as so many groups, one after another, as `--tp` makes them.
fn groups_on(
    nodes: usize,
    gpus: usize,
    groups: usize,
    faults: &[Fault],
    shape: Network,
) -> Topology {
    let healthy = named_with("dgx-h100", &Options::default()).unwrap().to_json();
    let node = |node: usize| {
        let mut pieces =
            healthy.split(r#""bandwidth": "400 Gb/s""#).map(String::from).collect_vec();
        for (nic, piece) in pieces.iter_mut().enumerate().take(8) {
            *piece += &match faults.iter().find(|it| (it.0, it.1) == (node, nic)).map(|it| it.2) {
                Some(0) => r#""down": true"#.into(),
                rate => format!(r#""bandwidth": "{} Gb/s""#, rate.unwrap_or(400)),
            };
        }
        (node.to_string(), Node::parse(&pieces.concat(), &Options::default()).unwrap())
    };
    let all = (0..nodes).map(node).collect_vec();
    let members = all.iter().enumerate().map(|(domain, (name, node))| Member {
        name,
        node,
        domain,
        gpus: (0..gpus).collect(),
    });
    let network = ClusterNetwork { shape, ..ClusterNetwork::default() };
    let topology = network.topologies(&[members.collect()]).remove(0).unwrap();
    let size = nodes * gpus / groups;
    topology
        .renumbered(&(0..nodes * gpus).map(|gpu| gpu % groups * size + gpu / groups).collect_vec())
}

fn tied(topology: Topology, kind: Kind, groups: usize, size: u64) -> Request {
    let collective = Collective::in_lockstep(kind, topology.gpus(), groups).unwrap();
    Request::new(topology, collective, size).unwrap()
}

/// The predicted time of 8 tied groups, over that of NCCL for one healthy group.
fn slowdown(nodes: usize, kind: Kind, faults: &[Fault], shape: Network) -> f64 {
    let plan = quick(&tied(groups_on(nodes, 8, 8, faults, shape), kind, 8, GIB)).unwrap();
    let (alone, collective) =
        (groups_on(nodes, 1, 1, &[], Network::Flat), Collective::new(kind, nodes, 0));
    plan.predicted_us / predict_nccl(&alone, &collective.unwrap(), GIB).unwrap().time_us
}

fn draw_faults(rng: &mut Rng, nodes: usize, nics: usize, count: usize) -> Vec<Fault> {
    let draw = |_| (rng.usize(..nodes), rng.usize(..nics), [0, 0, 100, 200][rng.usize(..4)]);
    (0..count).map(draw).unique_by(|it| (it.0, it.1)).collect()
}

#[test]
fn a_bad_nic_costs_its_share() {
    for (nodes, kind) in iproduct!([4, 7, 24, 64], [Kind::Allgather, Kind::ReduceScatter]) {
        for (rate, most) in [(0, 1.25), (200, 1.15)] {
            let found = slowdown(nodes, kind, &[(nodes / 2, 3, rate)], Network::Flat);
            assert!((1.0..=most).contains(&found), "{kind} on {nodes} at {rate} Gb/s: {found}");
        }
    }
}

#[test]
fn several_faults_cost_what_the_worst_nodes_nics_allow() {
    for (seed, (nodes, kind)) in
        (0..).zip(iproduct!([4, 4, 5, 6, 9, 16, 33], [Kind::Allgather, Kind::ReduceScatter]))
    {
        let mut rng = Rng::with_seed(seed);
        let faults = draw_faults(&mut rng, 4, 8, 2 + seed as usize % 7);
        let lost =
            faults.iter().map(|&(node, _, rate)| (node, 400 - rate)).into_grouping_map().sum();
        let allowed = 3200.0 / f64::from(3200 - lost.into_values().max().unwrap());
        let shape = if rng.bool() { Network::Rails } else { Network::Flat };
        let found = slowdown(nodes, kind, &faults, shape);
        assert!(found <= 1.1 * allowed, "{kind} on {nodes} with {faults:?}: {found} for {allowed}");
    }
}

#[test]
fn tied_plans_are_right_and_keep_their_messages_within_groups() {
    for (seed, (kind, _)) in (0..).zip(iproduct!(Kind::IN_LOCKSTEP, 0..8)) {
        let mut rng = Rng::with_seed(seed);
        let (nodes, groups) = (rng.usize(2..=4), rng.usize(2..=4));
        let gpus = groups * rng.usize(1..=2);
        let topology =
            groups_on(nodes, gpus, groups, &draw_faults(&mut rng, nodes, gpus, 3), Network::Flat);
        let plan = quick(&tied(topology, kind, groups, 1 << rng.u32(4..=28))).unwrap();
        let (collective, legs) = (&plan.request.collective, plan.program.legs.as_ref().unwrap());
        let messages = legs.list.iter().filter(|leg| leg.on_network).flat_map(|leg| leg.moves());
        assert!(
            messages
                .flat_map(|it| legs.pairs(it))
                .all(|(from, to)| collective.group_of(from).contains(&to))
        );
        assert!(plan.predicted_us >= plan.bound_us, "seed {seed}");
        assert!(plan.properties().either_placement || kind == Kind::Alltoall, "seed {seed}");
        assert!(decode_plan(&encode_plan(&plan)).unwrap() == *plan, "seed {seed}");
        assert!(gives_right_result(&plan.program, &mut rng), "seed {seed}");
        assert_eq!(wrong_elements_on_host(&plan, 251).unwrap(), 0, "seed {seed}");
    }
}

#[test]
fn a_tied_plan_passes_for_no_other_collective() {
    let request =
        tied(groups_on(3, 4, 4, &[(1, 2, 0)], Network::Flat), Kind::Allgather, 4, 1 << 24);
    let plan = quick(&request).unwrap();
    let whole = crate::request(&request.topology, Kind::Allgather, request.size);
    assert_ne!(request.key(), whole.key());
    assert_eq!(plan.nccl_us, None);
    assert_eq!(export(&plan, &ExportOptions::default()).unwrap_err(), ExportError::InLockstep);
    assert!(write_algorithm(&plan).is_err());
    assert!(renumbered(plan.clone().into_inner(), &(0..12).rev().collect_vec()).is_err());

    // The first message goes to the same place in the next group.
    let mut program = plan.program.clone();
    let legs = program.legs.as_mut().unwrap();
    let message = &mut legs.list.iter_mut().find(|leg| leg.on_network).unwrap().steps[0][0];
    message.from += 3;
    assert!(verify(program).is_err());

    let on_one_node = tied(cluster("dgx-h100", 1), Kind::Allgather, 2, 1024);
    let node_by_node = tied(cluster("dgx-h100", 2), Kind::Allgather, 2, 1024);
    for request in [on_one_node, node_by_node, Request { runtime: Runtime::Msccl, ..request }] {
        assert!(matches!(quick(&request), Err(SynthesisError::NotInLockstep)));
    }
}
