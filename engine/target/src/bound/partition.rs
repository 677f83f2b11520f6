//! The allreduce bound. However the GPUs are split into P groups, every element must pass between
//! groups 2(P - 1) times. This holds for algorithms that add on GPUs, and not in switches.

use collsynth_model::{Rank, Topology, graph};
use itertools::Itertools;

use super::Bound;
use super::cut::{self, Crossing};
use super::flow::Network;

/// The most link speeds at which groups are tried.
const SPEEDS: usize = 8;

/// Tries single GPUs, and the groups that the faster routes join.
pub fn allreduce(topology: &Topology, networks: &[Network; 2]) -> impl Iterator<Item = Bound> {
    let pairs = (0..topology.gpus()).cartesian_product(0..topology.gpus());
    let speeds = pairs.filter_map(|(from, to)| Some(topology.route(from, to)?.bandwidth.to_bits()));
    let speeds: Vec<f64> =
        speeds.dedup().unique().map(f64::from_bits).sorted_by(f64::total_cmp).collect();
    let stride = speeds.len().div_ceil(SPEEDS).max(1);
    let thresholds = speeds.into_iter().skip(1).step_by(stride).chain([f64::INFINITY]);
    thresholds.map(move |least| {
        let groups = graph::groups(topology, |route| route.bandwidth >= least);
        let crossing = |network: &Network| {
            let entering =
                |group: &Vec<Rank>| network.entering(&network.around(group)).collect::<Vec<_>>();
            let capacities = groups.iter().flat_map(entering).collect();
            Crossing { inside: Vec::new(), capacities, parts: 2 * (groups.len() - 1) }
        };
        let crossing = cut::tightest(networks.iter().map(crossing));
        let limited_by = match groups.len() {
            count if count == topology.gpus() => "the links of all ranks together".into(),
            count => format!("the links between {count} groups of ranks"),
        };
        Bound { algbw: crossing.rate(), limited_by, crossing: Some(crossing) }
    })
}
