//! The quick stage over a few hundred seeded requests, as a line of JSON for each. bench/search.py
//! sums them up. The argument is `times`, `methods`, `numberings` or `links`.

#[path = "../../tests/system/tests/system/random.rs"]
mod random;

use std::time::Duration;

use collsynth_model::{Collective, Kind, Request, Runtime, Topology};
use collsynth_simulate::simulate;
use collsynth_synthesize::quick;
use collsynth_target::target_of;
use collsynth_topology::{Options, named_with};
use fastrand::Rng;
use nix::time::{ClockId, clock_gettime};

const KINDS: [Kind; 4] = [Kind::Allgather, Kind::ReduceScatter, Kind::Allreduce, Kind::Alltoall];
const METHODS: [&str; 6] = ["ring", "doubling", "all-pairs", "hierarchical", "trees", "flow"];

fn machine(name: &str, nodes: usize, gpus: &[usize]) -> (String, Topology) {
    let gpus = Vec::from_iter((!gpus.is_empty()).then(|| gpus.to_vec()));
    let label = format!("{nodes} x {name} {}", gpus.concat().len());
    let options = Options { nodes: (nodes > 1).then_some(nodes), gpus, ..Options::default() };
    (label, named_with(name, &options).expect("it is built in").topology)
}

fn request(topology: &Topology, kind: Kind, size: u64) -> Request {
    let collective = Collective::new(kind, topology.gpus(), 0).expect("it has GPUs");
    Request::new(topology.clone(), collective, size).expect("it is connected")
}

/// The machines and sizes of the other benchmarks.
fn built_in() -> Vec<(String, Request)> {
    let whole = |name, nodes| machine(name, nodes, &[]);
    let mut machines = Vec::from(["dgx1", "dgx-a100", "dgx-h100", "mi250"].map(|it| whole(it, 1)));
    machines.extend(
        [&[0, 1, 4][..], &[0, 1, 2, 3, 4], &[0, 1, 2, 3, 4, 5]].map(|it| machine("dgx1", 1, it)),
    );
    machines.extend([2, 4, 8].map(|nodes| whole("dgx-a100", nodes)));
    machines.extend([whole("dgx-h100", 32), whole("mi250", 2)]);
    machines.extend(["mesh:4x4", "torus:8x8", "mesh:8x8"].map(|name| whole(name, 1)));
    let cases = itertools::iproduct!(&machines, KINDS, [64 << 10, 16 << 20, 1 << 30]);
    cases
        .map(|((name, topology), kind, size)| (name.clone(), request(topology, kind, size)))
        .collect()
}

fn seeded(seed: u64) -> (String, Request) {
    let rng = &mut Rng::with_seed(seed);
    let (topology, kind) = (random::any(rng.usize(3..=16), rng), Kind::STANDARD[rng.usize(..8)]);
    let runtime = [Runtime::Agent, Runtime::Agent, Runtime::Agent, Runtime::Azure][rng.usize(..4)];
    let request = Request {
        in_place: rng.bool(),
        runtime: if matches!(kind, Kind::Gather | Kind::Scatter) {
            Runtime::Agent
        } else {
            runtime
        },
        ..request(&topology, kind, 1 << rng.u32(10..=30))
    };
    (format!("seed {seed}, {} GPUs", topology.gpus()), request)
}

/// One link is twice as fast, in both directions.
fn with_a_faster_link(request: &Request) -> Request {
    let mut wiring = request.topology.wiring().clone();
    let chosen = &wiring.links[Rng::with_seed(request.size).usize(..wiring.links.len())];
    let ends = [(chosen.from, chosen.to), (chosen.to, chosen.from)];
    for link in wiring.links.iter_mut().filter(|link| ends.contains(&(link.from, link.to))) {
        link.bandwidth *= 2.0;
    }
    Request { topology: Topology::new(wiring).expect("only a rate changed"), ..request.clone() }
}

fn cpu_s() -> f64 {
    clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)
        .map(Duration::from)
        .expect("Linux has it")
        .as_secs_f64()
}

fn time_us(request: &Request) -> Option<f64> {
    quick(request).ok().map(|plan| plan.predicted_us)
}

fn main() {
    let mode = std::env::args().nth(1).unwrap_or_default();
    let regular = if mode == "times" || mode == "methods" { built_in() } else { Vec::new() };
    for (name, request) in regular.into_iter().chain((0..160).map(seeded)) {
        let Request { topology, collective, size, runtime, .. } = &request;
        let case = format!("{} of {size} for {runtime} on {name}", collective.name());
        let began = cpu_s();
        let Ok(plan) = quick(&request) else { continue };
        let cpu_s = cpu_s() - began;
        let others: Vec<f64> = match &*mode {
            "methods" if topology.gpus() <= 32 => {
                let named =
                    METHODS.map(|name| Request { method: Some(name.into()), ..request.clone() });
                named.iter().filter_map(time_us).collect()
            }
            "numberings" => (0..2)
                .filter_map(|seed| {
                    time_us(&random::renumbered(&request, &mut Rng::with_seed(seed)))
                })
                .collect(),
            "links" => Vec::from_iter(time_us(&with_a_faster_link(&request))),
            _ => Vec::new(),
        };
        let prediction = simulate(&plan.program, topology, *size, target_of(*runtime).costs())
            .expect("it was priced");
        println!(
            r#"{{"case": {case:?}, "method": {:?}, "us": {}, "cpu_s": {cpu_s}, "others": {others:?}, "by_links": {}, "hops": {}}}"#,
            plan.method,
            plan.predicted_us,
            plan.bound_us / prediction.busiest_us,
            prediction.hops,
        );
    }
}
