//! Plans obey their sketches.

use std::collections::BTreeSet;

use collsynth_formats::sketch::{load_sketch, read_sketch};
use collsynth_model::{Buffer, Crossings, Kind, Plan, Policy, Request, Sketch, Topology};
use collsynth_synthesize::quick;
use collsynth_topology as topology;
use collsynth_topology::Options;
use itertools::Itertools;

use crate::{GIB, cluster, deep, path_from, request};

fn sketched(topology: &Topology, kind: Kind, size: u64, sketch: &Sketch) -> Request {
    Request {
        sketch: Some(sketch.clone()),
        method: Some("sketch".into()),
        ..request(topology, kind, size)
    }
}

/// The plan of the MILP stages. The greedy one before it must obey the sketch too.
fn solved(request: &Request, seconds: u64) -> Plan {
    let first = quick(request).unwrap();
    assert_obeys(&first);
    let best = deep(&first, seconds).pop().unwrap();
    assert_eq!(best.method, "sketch");
    assert_obeys(&best);
    best
}

fn assert_obeys(Plan { request, program, schedule, .. }: &Plan) {
    let (sketch, schedule) = (request.sketch.as_ref().unwrap(), schedule.as_ref().unwrap());
    let (gpus, kind) = (request.topology.gpus(), request.collective.kind());
    let node = gpus / sketch.nodes;
    for (from, block) in program.blocks() {
        let Some(to) = block.send_to.iter().copied().find(|to| to / node != from / node) else {
            continue;
        };
        assert!(sketch.crossings.allow(from % node, to % node), "{from} sends to {to}");
        if kind != Kind::Allgather {
            continue;
        }
        // In an allgather, the slot that a step sends shows whose chunks they are.
        let owners = block.steps.iter().filter(|step| step.op.sends()).flat_map(|step| {
            let slot = if step.op.receives() { step.destination } else { step.source };
            (0..step.count).map(move |offset| match slot.buffer {
                Buffer::Input => from,
                _ => ((slot.index + offset) / program.chunks) as usize,
            })
        });
        let owners = owners.collect_vec();
        for owner in &owners {
            assert_eq!(owner / node, from / node);
            assert!(
                sketch.relays.is_empty() || sketch.relays.contains(&(owner % node, from % node))
            );
        }
        assert!(!sketch.own_chunks_first || owners.is_sorted_by_key(|&owner| owner != from));
    }
    let owners = if kind == Kind::Allreduce { gpus as u32 } else { 1 };
    assert_eq!(schedule.chunks, sketch.chunks * owners);
    let batches = schedule
        .transfers
        .iter()
        .map(|transfer| (transfer.step, transfer.from, transfer.to))
        .counts();
    for &(offset, group) in &sketch.symmetries {
        let turn = |rank: usize| (rank % group + offset) % group + rank / group * group;
        assert!(batches.iter().all(|(&(step, from, to), count)| batches.get(&(
            step,
            turn(from),
            turn(to)
        )) == Some(count)));
    }
}

fn relayed() -> Sketch {
    let text = r#"{
        "nnodes": 3,
        "intranode_sketch": {"strategy": "minmax"},
        "internode_sketch": {"strategy": "relay", "internode_conn": {"1": [0], "3": [2]},
            "gpus_to_sender_rev_map": {"1": [0, 1], "3": [2, 3]}, "enforce_ordering": true},
        "symmetry_offsets": [[2, 4], [4, 12]],
        "hyperparameters": {"input_chunkup": 2}
    }"#;
    read_sketch(&format!("\u{feff}$ cat sketch.json\r\n{text}")).unwrap()
}

#[test]
fn all_four_collectives_obey_relays_ordering_and_symmetries() {
    for (kind, size) in [Kind::Allgather, Kind::Alltoall, Kind::ReduceScatter, Kind::Allreduce]
        .into_iter()
        .cartesian_product([1 << 12, 1 << 26])
    {
        solved(&sketched(&cluster("ring:4", 3), kind, size, &relayed()), 20);
    }
}

#[test]
fn a_switch_policy_decides_how_many_peers_talk() {
    let peers = |policy| {
        let sketch = Sketch {
            switches: vec![(0..8).collect()],
            policy: Some(policy),
            symmetries: vec![(1, 8)],
            ..Sketch::open(1)
        };
        let plan = solved(&sketched(&cluster("dgx-a100", 1), Kind::Allgather, GIB, &sketch), 20);
        plan.program.ranks[0]
            .blocks
            .iter()
            .flat_map(|block| &block.send_to)
            .collect::<BTreeSet<_>>()
            .len()
    };
    let (fewest, most) = (peers(Policy::FewestPeers), peers(Policy::MostPeers));
    assert!(fewest <= 4 && most == 7, "{fewest} and {most}");
}

#[test]
fn an_impossible_sketch_is_refused_with_the_constraint_at_fault() {
    for (sketch, fault) in [
        (Sketch { nodes: 2, ..relayed() }, "`nnodes`"),
        (
            Sketch { relays: vec![(0, 1), (2, 3)], ..relayed() },
            "`gpus_to_sender_rev_map` leaves no way",
        ),
        (
            Sketch { crossings: Crossings::Listed(vec![]), ..relayed() },
            "`internode_conn` leaves no way",
        ),
        (
            Sketch { crossings: Crossings::Listed(vec![(4, 0)]), ..relayed() },
            "`internode_conn` names GPU 4",
        ),
        (Sketch { symmetries: vec![(1, 4)], ..relayed() }, "`symmetry_offsets` turn a send"),
        (Sketch { symmetries: vec![(1, 0)], ..relayed() }, "does not divide"),
        (Sketch { switches: vec![vec![0, 1], vec![1, 2]], ..relayed() }, "two different switches"),
        (Sketch { chunks: 0, ..relayed() }, "`input_chunkup`"),
    ] {
        let error =
            quick(&sketched(&cluster("ring:4", 3), Kind::Allgather, GIB, &sketch)).unwrap_err();
        assert!(error.is_bad_request() && error.to_string().contains(fault), "{error}");
    }
}

#[test]
fn with_no_sketch_one_is_derived_from_the_graph() {
    let request = Request {
        method: Some("sketch".into()),
        ..request(&cluster("dgx-a100", 4), Kind::Allgather, GIB)
    };
    let found = deep(&quick(&request).unwrap(), 20);
    assert!(found[0].method == "sketch" && found[0].bound_us > 0.85 * found[0].predicted_us);
}

#[test]
fn every_sketch_of_taccl_gives_a_plan_from_the_milp_stages() {
    let Some(corpus) = path_from("COLLSYNTH_CORPUS") else { return };
    for file in std::fs::read_dir(corpus.join("taccl/sketch")).unwrap() {
        let path = file.unwrap().path().display().to_string();
        let sketch = load_sketch(&path).unwrap();
        let node = corpus.join(format!(
            "taccl/topo/topo-{}-1MB.json",
            if path.contains("dgx2") { "dgx2" } else { "ndv2" }
        ));
        let options = Options { nodes: Some(sketch.nodes), ..Options::default() };
        let topology = topology::load(node.to_str().unwrap(), &options).unwrap().topology;
        solved(&sketched(&topology, Kind::Allgather, 1 << 26, &sketch), 8);
        for (kind, least) in [(Kind::Allgather, 0.9), (Kind::Alltoall, 0.95)]
            .into_iter()
            .filter(|_| path.ends_with("sk1-ndv2-n2.json"))
        {
            let plan = solved(&sketched(&topology, kind, GIB, &sketch), 8);
            assert!(plan.bound_us >= least * plan.predicted_us, "{kind}");
        }
    }
}
