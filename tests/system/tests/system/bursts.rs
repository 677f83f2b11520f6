//! Programs of bursts: the compiler makes them from any schedule, and the search finds the short ones.

use collsynth_compile::{Options, compile};
use collsynth_formats::msccl_xml::{ExportOptions, export};
use collsynth_formats::sketch::read_sketch;
use collsynth_model::{Collective, Kind, Plan, Protocol, Request, Runtime, Topology};
use collsynth_proto::{decode_plan, encode_plan};
use collsynth_renumber::renumbered;
use collsynth_simulate::Costs;
use collsynth_synthesize::{METHODS, as_plain, plan_schedule, quick, quick_for_job};
use collsynth_target::{reprice, target_of};
use collsynth_verify::{longest_chain, verify};
use fastrand::Rng;
use itertools::iproduct;

use crate::{cluster, path_from, random, request};

fn part(machine: &str, gpus: impl IntoIterator<Item = usize>) -> Topology {
    let options =
        collsynth_topology::Options { gpus: vec![Vec::from_iter(gpus)], ..Default::default() };
    collsynth_topology::named_with(machine, &options).unwrap().topology
}

#[test]
fn the_schedule_of_any_method_verifies_as_bursts() {
    let mut shortened = 0;
    for (seed, (kind, method, _)) in (0..).zip(iproduct!(Kind::STANDARD, METHODS, 0..3)) {
        let mut rng = Rng::with_seed(seed);
        let gpus = rng.usize(1..=8);
        let collective = Collective::new(kind, gpus, rng.usize(..gpus)).unwrap();
        let topology = random::any(gpus, &mut rng);
        let request = Request::new(topology, collective, 1 << rng.u32(10..=24)).unwrap();
        let request = Request { method: Some(method.name().into()), ..request };
        let Ok(plan) = quick(&request) else { continue };
        for (in_place, either_placement) in [(false, false), (true, false), (false, true)] {
            let (lanes, protocol) = (rng.u32(1..=3), rng.choice(Protocol::SAFE).unwrap());
            let options = Options {
                bursts: true,
                in_place,
                either_placement,
                lanes,
                protocol,
                ..Options::default()
            };
            let [usual, shorter] = [false, true].map(|one_shot| {
                let options = Options { one_shot, ..options };
                let program = compile(plan.schedule.as_ref().unwrap(), &request.topology, &options);
                let program = verify(program.unwrap());
                let program = program.unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
                let has = program.properties();
                assert!(
                    has.keeps_input && has.same_sum_order && has.ordered_within_ranks,
                    "seed {seed}"
                );
                assert!(has.either_placement || !either_placement, "seed {seed}");
                assert!(program.most_blocks_on_a_rank() <= lanes as usize, "seed {seed}");
                longest_chain(&program)
            });
            shortened += usize::from(shorter < usual);
        }
    }
    assert!(shortened >= 9, "{shortened}");
}

#[test]
fn on_a_switch_a_small_call_takes_one_hop_or_two() {
    let limits = [(Kind::Allreduce, 3), (Kind::Allgather, 2), (Kind::ReduceScatter, 2)];
    for (machine, (kind, most)) in iproduct!(["dgx2", "dgx-a100", "dgx-h100", "dgx-b200"], limits) {
        for gpus in 2..=cluster(machine, 1).gpus() {
            let request = request(&part(machine, 0..gpus), kind, 32 << 10);
            for plan in [quick(&request).unwrap(), quick_for_job(&request, 32).unwrap()] {
                assert!(longest_chain(&plan) <= most, "{kind} on {gpus} of {machine}");
            }
        }
    }
}

#[test]
fn on_uneven_wiring_a_small_allreduce_has_about_half_the_chain_that_it_has_without_bursts() {
    let file = |path: &str| {
        let path = format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"));
        let options =
            collsynth_topology::Options { gpu_model: "a100".parse().ok(), ..Default::default() };
        collsynth_topology::load(&path, &options).unwrap().topology
    };
    let parts = (4..=8).map(|gpus| part("dgx1", 0..gpus)).chain([part("dgx1", [0, 1, 4])]);
    for topology in parts.chain(["bench/bridged_pairs.txt", "runtime/tests/pcie.txt"].map(file)) {
        let request = request(&topology, Kind::Allreduce, 32 << 10);
        let [ours, plain] = [Runtime::Agent, Runtime::Msccl]
            .map(|runtime| longest_chain(&quick(&Request { runtime, ..request.clone() }).unwrap()));
        assert!(ours <= plain.div_ceil(2), "{ours} against {plain} on {} GPUs", topology.gpus());
    }
}

#[test]
fn without_its_launch_a_small_allreduce_is_predicted_near_the_best_special_kernels() {
    let Some(corpus) = path_from("COLLSYNTH_CORPUS") else { return };
    for gpu in ["a100", "h100", "b200"] {
        let read =
            |name| std::fs::read_to_string(corpus.join(format!("measured/{name}-{gpu}.csv")));
        let others = ["vllm", "trtllm"].map(|name| read(name).unwrap());
        let topology = cluster(&format!("dgx-{gpu}"), 1);
        let costs = Costs::new(target_of(Runtime::Agent).costs(), &topology, Protocol::Ll);
        let ratio = |size: u64| {
            let start = format!("allreduce,{size},");
            let rows =
                others.iter().flat_map(|it| it.lines()).filter_map(|it| it.strip_prefix(&start));
            let best_us = rows.map(|time| time.parse().unwrap()).reduce(f64::min).unwrap();
            let plan = quick(&request(&topology, Kind::Allreduce, size)).unwrap();
            (plan.predicted_us - costs.host_launch_us()) / best_us
        };
        let mut ratios = Vec::from_iter((12..=20).map(|power| ratio(1 << power)));
        ratios.sort_by(f64::total_cmp);
        // Far below them, the costs would be too kind.
        assert!((0.6..=1.25).contains(&ratios[4]), "{gpu}: {ratios:?}");
    }
}

#[test]
fn a_plan_of_bursts_is_stored_renumbered_and_exported() {
    for (machine, kind) in iproduct!(["dgx-h100", "dgx1"], [Kind::Allreduce, Kind::ReduceScatter]) {
        let plan = quick(&request(&cluster(machine, 1), kind, 16 << 10)).unwrap();
        assert!(!plan.program.is_plain());
        assert!(decode_plan(&encode_plan(&plan)).unwrap() == *plan);

        let copy = renumbered(Plan::clone(&plan), &[3, 0, 7, 1, 2, 6, 5, 4]).unwrap();
        assert!(copy.marks() == plan.marks() && copy.properties() == plan.properties());

        assert!(export(&plan, &ExportOptions::default()).is_err());
        let for_msccl = Request { runtime: Runtime::Msccl, ..plan.request.clone() };
        assert!(reprice(Plan { request: for_msccl, ..Plan::clone(&plan) }).is_err());
        for runtime in [None].into_iter().chain(Runtime::XML.map(Some)) {
            let plain = verify(as_plain(&plan, runtime).unwrap()).unwrap();
            export(&plain, &ExportOptions { runtime, ..ExportOptions::default() }).unwrap();
            assert!(runtime.is_none() || plain.program.divides(plan.request.size));
        }
    }
}

#[test]
fn a_schedule_that_is_given_or_sketched_keeps_its_hops() {
    let request = request(&cluster("gb200", 2), Kind::Allreduce, 1024);
    let free = quick(&request).unwrap();
    assert!(free.layout.one_shot);
    let given = plan_schedule(&request, free.schedule.clone().unwrap(), "given").unwrap();
    assert!(longest_chain(&given) > longest_chain(&free));

    let text = r#"{"nnodes": 2, "intranode_sketch": {"strategy": "none"},
        "internode_sketch": {"strategy": "relay", "internode_conn": {"0": [1]}}}"#;
    let sketch = Some(read_sketch(text).unwrap());
    let plan = quick(&Request { sketch, ..request }).unwrap();
    let mut across = plan.program.pairs().filter(|(from, to)| from / 4 != to / 4);
    assert!(across.all(|(from, to)| (from % 4, to % 4) == (0, 1)));
}
