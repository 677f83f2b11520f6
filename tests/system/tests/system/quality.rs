//! How near the quick stage comes to the bound, and with how many hops.

use collsynth_compile::compile;
use collsynth_model::{Kind, Plan, Request, Runtime, Topology};
use collsynth_synthesize::{quick, runners_up};
use collsynth_topology::{Options, named_with, parse_bandwidth};
use fastrand::Rng;

use crate::{GIB, cluster, deep, prediction, random, request, share_by_links, shuffled};

/// Also checks that the plan fits a real GPU.
fn plan(topology: &Topology, kind: Kind, size: u64) -> Plan {
    let plan = Plan::clone(&quick(&request(topology, kind, size)).unwrap());
    let scratch = plan.program.ranks.iter().map(|rank| rank.scratch_chunks).max().unwrap();
    assert!(plan.program.most_blocks_on_a_rank() <= 64);
    assert!(plan.program.legs.is_some() || u64::from(scratch) <= 2 * plan.program.buffer_chunks());
    plan
}

/// Across a network fewer messages can be worth more than the lightest load, so there this asks for
/// the trees, and for a runtime that does not send them in groups.
fn allgather_on_trees(topology: &Topology) -> Plan {
    let mut request = request(topology, Kind::Allgather, GIB);
    if topology.domains() > 1 {
        (request.runtime, request.method) = (Runtime::Msccl, Some("trees".into()));
    }
    quick(&request).unwrap().into_inner()
}

#[test]
fn allgather_reaches_the_bound_with_shallow_trees_however_the_gpus_are_numbered() {
    let mut rng = Rng::with_seed(0);
    for (name, nodes, hops) in [("dgx-a100", 2, 3), ("dgx-a100", 8, 3), ("torus:8x8", 1, 11)] {
        let topology = cluster(name, nodes);
        for topology in [shuffled(&topology, &mut rng), topology] {
            let plan = allgather_on_trees(&topology);
            let share = share_by_links(&plan);
            // MSCCL's chunks are a power of two, which costs a little.
            assert!(share >= if nodes > 1 { 0.96 } else { 0.98 }, "{nodes} x {name}: {share}");
            assert!(prediction(&plan).hops <= hops, "{nodes} x {name}");
        }
    }
}

#[test]
fn allgather_nearly_reaches_the_bound_on_uneven_graphs() {
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        let topology = random::any(rng.usize(6..=20), &mut rng);
        let share = share_by_links(&allgather_on_trees(&topology));
        assert!(share >= 0.97, "seed {seed}: {share}");
    }
}

#[test]
fn mixed_and_damaged_clusters_lose_no_quality() {
    let nodes = |count| Options { nodes: Some(count), ..Options::default() };
    let unequal = vec![(0..8).collect(), (0..4).collect(), (1..7).collect()];
    for (name, options) in [
        ("dgx-a100", Options { gpus: unequal, ..nodes(3) }),
        ("dgx1", Options { without_links: vec![(3, 7), (8, 9)], ..nodes(2) }),
    ] {
        let topology = named_with(name, &options).unwrap().topology;
        for (kind, least) in
            [(Kind::Allgather, 0.97), (Kind::Allreduce, 0.95), (Kind::Alltoall, 0.95)]
        {
            let share = share_by_links(&plan(&topology, kind, GIB));
            assert!(share >= least, "{kind:?} on {name}: {share}");
        }
    }
}

#[test]
fn an_allreduce_on_unequal_nodes_keeps_its_trees_shallow_enough_to_pipeline() {
    let gpus = vec![(0..8).collect(), (0..3).collect()];
    let options = Options { nodes: Some(2), gpus, ..Options::default() };
    let plan = plan(&named_with("dgx-h100", &options).unwrap().topology, Kind::Allreduce, GIB);
    assert!(prediction(&plan).hops <= 4);
    assert!(plan.predicted_us <= 1.12 * plan.bound_us);
}

#[test]
fn allreduce_on_a_mesh_beats_any_reduce_scatter_followed_by_an_allgather() {
    assert!(share_by_links(&plan(&cluster("mesh:4x4", 1), Kind::Allreduce, GIB)) >= 0.95);
}

#[test]
fn alltoall_through_many_relays_keeps_to_its_scratch() {
    assert!(share_by_links(&plan(&cluster("mesh:6x6", 1), Kind::Alltoall, GIB)) >= 0.95);
}

#[test]
fn small_messages_cross_a_cluster_in_few_hops() {
    let topology = cluster("dgx-a100", 8);
    let allgather = plan(&topology, Kind::Allgather, 64 << 10);
    assert!(prediction(&allgather).hops <= 6);
    assert!(allgather.predicted_us <= allgather.nccl_us.unwrap() / 1.9);
    // Each peer across the network costs more than a hop, so halving and doubling may win.
    let allreduce = plan(&topology, Kind::Allreduce, 64 << 10);
    assert!(prediction(&allreduce).hops <= 12);
    assert!(allreduce.predicted_us < allreduce.nccl_us.unwrap());
}

#[test]
fn a_small_allreduce_on_many_nodes_beats_nccl_however_the_gpus_are_numbered() {
    let topology = cluster("dgx-h100", 24);
    for topology in [shuffled(&topology, &mut Rng::with_seed(0)), topology] {
        let plan = plan(&topology, Kind::Allreduce, 64 << 10);
        assert!(plan.predicted_us < plan.nccl_us.unwrap(), "by {}", plan.method);
    }
}

#[test]
fn a_cluster_too_large_for_fine_trees_still_reaches_the_bound() {
    let share = share_by_links(&plan(&cluster("dgx-h100", 64), Kind::Allgather, 16 * GIB));
    assert!(share >= 0.98, "{share}");
}

#[test]
fn a_prime_number_of_nodes_is_no_obstacle() {
    for (kind, nodes) in [(Kind::Allreduce, 31), (Kind::Allgather, 61)] {
        let plan = plan(&cluster("dgx-h100", nodes), kind, 16 * GIB);
        assert!(plan.predicted_us <= 1.05 * plan.bound_us, "{kind} on {nodes}");
    }
}

#[test]
fn hierarchies_are_correct_for_any_count_of_nodes() {
    for (nodes, kind) in itertools::iproduct!([2, 5, 7, 11, 14], Kind::STANDARD) {
        let options =
            Options { nodes: Some(nodes), gpus: vec![vec![0, 1, 2]], ..Options::default() };
        let topology = named_with("dgx-a100", &options).unwrap().topology;
        let request = request(&topology, kind, 1 << 20);
        let request = Request { method: Some("hierarchical".into()), ..request };
        assert_eq!(quick(&request).unwrap().method, "hierarchical");
    }
}

#[test]
fn no_classic_family_is_much_faster_than_the_portfolio() {
    let topology = cluster("dgx-a100", 2);
    for size in [1 << 12, 1 << 20, 1 << 26] {
        let best_us = plan(&topology, Kind::Allreduce, size).predicted_us;
        for method in ["ring", "doubling", "all-pairs", "hierarchical"] {
            let request = request(&topology, Kind::Allreduce, size);
            let classic = quick(&Request { method: Some(method.into()), ..request }).unwrap();
            assert_eq!(classic.method, method);
            assert!(best_us <= classic.predicted_us * 1.05, "{method} at {size}");
        }
    }
}

#[test]
fn one_methods_bad_guess_does_not_keep_the_others_from_being_tried() {
    let options = Options {
        nodes: Some(9),
        nic_bandwidth: Some(parse_bandwidth("800Gb/s").unwrap()),
        ..Options::default()
    };
    let fast_nics = named_with("full:8", &options).unwrap().topology;
    let small = request(&cluster("dgx-h100", 4), Kind::ReduceScatter, 1 << 20);
    for request in
        [request(&fast_nics, Kind::Allreduce, GIB), Request { runtime: Runtime::Msccl, ..small }]
    {
        let best_us = quick(&request).unwrap().predicted_us;
        let mut times = Vec::new();
        assert_eq!(runners_up(&request, &mut |plan| times.push(plan.predicted_us)), [""; 0]);
        assert!(times.len() >= 2 && times.iter().all(|us| best_us <= 1.05 * us), "{times:?}");
    }
}

#[test]
fn deep_trees_are_compiled_to_near_their_link_load_and_trade_none_for_a_near_tie() {
    let first = quick(&request(&cluster("mi250", 1), Kind::Allreduce, GIB)).unwrap();
    let found = deep(&first, 30);
    let best_us = found.last().expect("the deep stage gains").predicted_us;
    let load = |plan: &Plan| prediction(plan).busiest_us;
    for plan in &found {
        assert!(
            load(plan) <= 1.012 * load(&first) || 1.12 * plan.predicted_us < first.predicted_us
        );
    }
    assert!(best_us <= 1.2 * first.bound_us, "{best_us} against {}", first.bound_us);
}

#[test]
fn each_step_of_a_doubling_allreduce_can_be_one_message() {
    let request = request(&cluster("dgx2", 1), Kind::Allreduce, GIB);
    let plan = quick(&Request { method: Some("doubling".into()), ..request }).unwrap();
    let options = collsynth_compile::Options { lanes: 1, max_count: 64, ..Default::default() };
    let program =
        compile(plan.schedule.as_ref().unwrap(), &plan.request.topology, &options).unwrap();
    let steps = program.ranks[0].blocks.iter().flat_map(|block| &block.steps);
    assert_eq!(steps.filter(|step| step.op.sends()).count(), 8);
}

#[test]
fn a_chain_that_loads_its_links_ideally_does_not_end_the_search_for_trees() {
    let runtimes = [Runtime::Agent, Runtime::Msccl];
    for (kind, runtime) in itertools::iproduct!([Kind::Broadcast, Kind::Reduce], runtimes) {
        let request = Request { runtime, ..request(&cluster("dgx2", 1), kind, GIB) };
        let trees = quick(&Request { method: Some("trees".into()), ..request.clone() }).unwrap();
        let best_us = quick(&request).unwrap().predicted_us;
        assert!(best_us <= 1.03 * trees.predicted_us, "{kind} on {runtime}");
    }
}
