//! Bounds for groups in lockstep. Any NIC of a domain may carry the data of any of its groups.

use collsynth_model::{Collective, Kind, Rank, Topology, graph};
use itertools::Itertools;

use super::Bound;
use super::cut::{self, Crossing};
use super::flow::Network;

/// How many of these GPUs each group has that also has others.
fn shares<'a>(collective: &Collective, gpus: &'a [Rank]) -> impl Iterator<Item = usize> + 'a {
    let size = collective.group_size();
    gpus.chunk_by(move |a, b| a / size == b / size).map(<[_]>::len).filter(move |&own| own < size)
}

/// What must enter a domain, or with `reversed` leave it.
pub fn busiest_domain(
    topology: &Topology,
    network: &Network,
    collective: &Collective,
    reversed: bool,
) -> Crossing {
    let parts = |inside: usize| {
        let outside = collective.group_size() - inside;
        match (collective.kind(), reversed) {
            (Kind::Allgather, false) | (Kind::ReduceScatter, true) => outside,
            (Kind::Allgather | Kind::ReduceScatter, _) => inside,
            (Kind::Alltoall, _) => inside * outside,
            _ => 1,
        }
    };
    let around = |gpus: Vec<Rank>| {
        Crossing::new(network, &network.around(&gpus), shares(collective, &gpus).map(parts).sum())
    };
    cut::tightest(graph::domains(topology).into_iter().map(around))
}

/// Each element of an allreduce enters a domain twice for all domains of its group but one.
pub fn all_domains(
    topology: &Topology,
    network: &Network,
    collective: &Collective,
) -> Option<Bound> {
    let domains = (collective.kind() == Kind::Allreduce).then(|| graph::domains(topology))?;
    let entering = |gpus: &Vec<Rank>| network.entering(&network.around(gpus)).collect_vec();
    let places =
        (0..topology.gpus()).map(|it| (it / collective.group_size(), topology.domain_of(it)));
    let crossing = Crossing {
        inside: Vec::new(),
        capacities: domains.iter().flat_map(entering).collect(),
        parts: 2 * (places.unique().count() - collective.groups()),
    };
    let limited_by = "the links into all nodes together".into();
    Some(Bound { algbw: crossing.rate(), limited_by, crossing: Some(crossing) })
}
