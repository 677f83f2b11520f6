//! Tests that take a request through the whole engine, and tests of the workspace itself.

mod bounds;
mod corpus;
mod dependencies;
mod exact;
mod job;
mod quality;
mod random;
mod referee;
mod renumber;
mod results;
mod sketch;

use collsynth_formats::topology::{Options, named_with};
use collsynth_model::{Collective, Kind, Plan, Request, Runtime, Topology};
use collsynth_simulate::{Prediction, simulate};

const GIB: u64 = 1 << 30;

fn cluster(name: &str, nodes: usize) -> Topology {
    let options = Options { nodes: (nodes > 1).then_some(nodes), ..Options::default() };
    named_with(name, &options).unwrap().topology
}

fn request(topology: &Topology, kind: Kind, size: u64) -> Request {
    let collective = Collective::new(kind, topology.gpus(), 0).unwrap();
    Request::new(topology.clone(), collective, size).unwrap()
}

fn prediction(plan: &Plan) -> Prediction {
    simulate(&plan.program, &plan.request.topology, plan.request.size, Runtime::Agent).unwrap()
}

/// The share of the bound that the plan's busiest link allows.
fn share_by_links(plan: &Plan) -> f64 {
    plan.bound_us / prediction(plan).busiest_us
}

/// The path in an environment variable. A test that needs it skips without it.
fn path_from(variable: &str) -> Option<std::path::PathBuf> {
    let path = std::env::var_os(variable).map(Into::into);
    if path.is_none() {
        eprintln!("skipped: {variable} is not set");
    }
    path
}
