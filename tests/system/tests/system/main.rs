//! Tests that take a request through the whole engine, and tests of the workspace itself.

mod bounds;
mod bursts;
mod corpus;
mod dependencies;
mod exact;
mod faults;
mod job;
mod legs;
mod lockstep;
mod msccl;
#[path = "../../../needs.rs"]
mod needs;
mod quality;
mod random;
mod referee;
mod renumber;
mod results;
mod search;
mod sketch;
mod snapshots;

use std::time::Duration;

use collsynth_model::{Collective, Kind, Plan, Request, Runtime, Topology};
use collsynth_simulate::Prediction;
use collsynth_simulate::simulate;
use collsynth_target::target_of;
use collsynth_topology::{Options, named_with};
use collsynth_verify::Verified;
use fastrand::Rng;
use needs::path_from;

const GIB: u64 = 1 << 30;

fn cluster(name: &str, nodes: usize) -> Topology {
    let options = Options { nodes: (nodes > 1).then_some(nodes), ..Options::default() };
    named_with(name, &options).unwrap().topology
}

fn shuffled(topology: &Topology, rng: &mut Rng) -> Topology {
    topology.renumbered(&random::order(topology.gpus(), rng))
}

fn request(topology: &Topology, kind: Kind, size: u64) -> Request {
    let collective = Collective::new(kind, topology.gpus(), 0).unwrap();
    Request::new(topology.clone(), collective, size).unwrap()
}

fn prediction(plan: &Plan) -> Prediction {
    simulate(
        &plan.program,
        &plan.request.topology,
        plan.request.size,
        target_of(Runtime::Agent).costs(),
    )
    .unwrap()
}

/// The share of the bound that the plan's busiest link allows.
fn share_by_links(plan: &Plan) -> f64 {
    plan.bound_us / prediction(plan).busiest_us
}

/// The deep stage's plans, each better than the last. It must meet no fault.
#[track_caller]
fn deep(first: &Verified<Plan>, seconds: u64) -> Vec<Plan> {
    let mut found = Vec::new();
    let budget = Duration::from_secs(seconds);
    let faults =
        collsynth_solve::deep(first, budget, &mut |plan| found.push(plan.into_inner())).faults;
    assert!(faults.is_empty(), "{faults:?}");
    found
}
