//! Which groups of a set would gain from using each other's NICs, and their bindings if they do.

use std::collections::HashMap;

use collsynth_model::{Collective, Kind, Request, Topology};
use collsynth_proto::job::{predicted_us, tuned_size};
use collsynth_proto::{WireEnum, v1};
use collsynth_topology::{ClusterNetwork, Member};
use itertools::Itertools;

use super::groups::Placed;

/// No plan is believed to gain less than this, so no smaller promise is worth a synthesis.
const LEAST_GAIN: f64 = 1.1;

/// Groups that have equally many GPUs on each of the same nodes.
pub struct Tie {
    groups: Vec<usize>,
    /// With the groups' ranks one group after another.
    topology: Topology,
}

/// A tie's request for one piece of one need.
pub struct TieWish {
    /// Indices into the job's requests, and into its bindings.
    pub request: usize,
    bindings: Vec<usize>,
    margin: f64,
}

/// Those whose NICs are uneven, of up to `most_ranks` in all.
pub fn find(groups: &[Placed], network: &ClusterNetwork, most_ranks: usize) -> Vec<Tie> {
    let can_be_tied = |&group: &usize| {
        let (members, order) = &groups[group];
        // The library maps no memory between the hosts of a rack for a tie.
        order.is_ok()
            && members.len() > 1
            && members.iter().map(|it| it.domain).all_unique()
            && members.iter().map(|it| it.gpus.len()).all_equal()
    };
    let shape = |&group: &usize| {
        groups[group].0.iter().map(|it| (it.name, it.gpus.len())).sorted().collect_vec()
    };
    let alike =
        (0..groups.len()).filter(can_be_tied).into_group_map_by(shape).into_values().sorted();
    let ranks = |tied: &[usize]| tied.len() * groups[tied[0]].1.as_ref().map_or(0, Vec::len);
    let uneven = alike
        .filter(|tied| tied.len() > 1 && ranks(tied) <= most_ranks && is_uneven(groups, tied))
        .collect_vec();
    if uneven.is_empty() {
        return Vec::new();
    }
    // The set's other groups run meanwhile, and keep their shares of the network.
    let (mut all, orders): (Vec<_>, Vec<_>) =
        uneven.iter().map(|tied| joined(groups, tied)).unzip();
    let others = (0..groups.len()).filter(|group| !uneven.iter().any(|tied| tied.contains(group)));
    all.extend(others.map(|group| groups[group].0.clone()));
    let ties = itertools::izip!(uneven, network.topologies(&all), orders);
    ties.filter_map(|(groups, topology, order)| {
        Some(Tie { groups, topology: topology.ok()?.renumbered(&order) })
    })
    .collect()
}

/// For each node, what each of the groups has there.
fn by_node<'a>(groups: &'a [Placed], tied: &[usize]) -> Vec<Vec<&'a Member<'a>>> {
    let mut all = tied.iter().flat_map(|&group| &groups[group].0).into_group_map_by(|it| it.name);
    groups[tied[0]].0.iter().filter_map(|first| all.remove(first.name)).collect()
}

/// Whether the slowest group's NICs are well below an equal share of the slowest node's.
fn is_uneven(groups: &[Placed], tied: &[usize]) -> bool {
    let (mut alone, mut shared) = (f64::INFINITY, f64::INFINITY);
    let nodes = by_node(groups, tied)
        .into_iter()
        .map(|members| (members[0].node, members.iter().map(|it| &it.gpus[..]).collect_vec()));
    for (node, gpus) in nodes.unique_by(|(node, gpus)| (std::ptr::from_ref(*node), gpus.clone())) {
        let rates = node.network_rates(&gpus).unwrap_or_default();
        alone = rates.iter().copied().fold(alone, f64::min);
        shared = shared.min(rates.iter().sum::<f64>() / tied.len() as f64);
    }
    alone * LEAST_GAIN < shared
}

/// The groups as one, and the rank in the tie of each of its GPUs.
fn joined<'a>(groups: &'a [Placed], tied: &[usize]) -> (Vec<Member<'a>>, Vec<usize>) {
    let mut ranks = HashMap::new();
    for (members, order) in tied.iter().map(|&group| &groups[group]) {
        let gpus = members.iter().flat_map(|it| it.gpus.iter().map(|&gpu| (it.name, gpu)));
        let first = ranks.len();
        ranks.extend(gpus.zip(order.iter().flatten().map(|rank| first + rank)));
    }
    let whole = |members: Vec<&Member<'a>>| Member {
        gpus: members.iter().flat_map(|it| &it.gpus).copied().collect(),
        ..members[0].clone()
    };
    let members = by_node(groups, tied).into_iter().map(whole).collect_vec();
    let order =
        members.iter().flat_map(|it| it.gpus.iter().map(|&gpu| ranks[&(it.name, gpu)])).collect();
    (members, order)
}

impl Tie {
    /// `bindings` are those of the set, and start at `first` among the job's.
    pub fn wishes(
        &self,
        spec: &v1::JobSpec,
        bindings: &[v1::Binding],
        first: usize,
        requests: &mut Vec<Request>,
    ) -> Vec<TieWish> {
        let set = &spec.group_sets[bindings[0].group_set as usize];
        // The library knows a group by its ranks alone, and would tie such a set's calls too.
        let is_twin = |other: &&v1::GroupSet| {
            let is_tied =
                |group: &v1::Group| self.groups.iter().any(|&it| set.groups[it] == *group);
            other.name != set.name && !other.lockstep && other.groups.iter().any(is_tied)
        };
        let unpromised =
            spec.group_sets.iter().filter(is_twin).flat_map(|twin| &twin.needs).collect_vec();
        let is_ours = |it: &v1::Binding| {
            let kind = set.needs[it.need as usize].kind;
            self.groups.binary_search(&(it.group as usize)).is_ok()
                && unpromised.iter().all(|need| need.kind != kind)
        };
        let ours = bindings.iter().positions(is_ours);
        let pieces = ours.into_group_map_by(|&at| (bindings[at].need, bindings[at].min_size));
        let wish = |piece: Vec<usize>| {
            let binding = &bindings[piece[0]];
            let kind = Kind::from_wire(set.needs[binding.need as usize].kind).ok()?;
            let collective =
                Collective::in_lockstep(kind, self.topology.gpus(), self.groups.len()).ok()?;
            let request = Request::new(self.topology.clone(), collective, tuned_size(binding)).ok();
            let request = request.filter(|request| !request.lacks_peer_access())?;
            let (margin, bindings) =
                (request.margin(), piece.iter().map(|at| first + at).collect());
            requests.push(request);
            Some(TieWish { request: requests.len() - 1, bindings, margin })
        };
        pieces.into_values().sorted().filter_map(wish).collect()
    }
}

impl TieWish {
    /// Changes the groups' own bindings, if the slowest of them would gain from this plan.
    pub fn bind(&self, plan: &v1::PlanSummary, spec: &v1::JobSpec, bindings: &mut [v1::Binding]) {
        let ours = || self.bindings.iter().map(|&at| &bindings[at]);
        let apart_us = ours().filter_map(predicted_us).fold(0.0, f64::max);
        let nccl_us = ours().filter_map(|it| it.plan.as_ref()?.nccl_us).reduce(f64::max);
        let is_promised = spec.group_sets[bindings[self.bindings[0]].group_set as usize].lockstep;
        if plan.predicted_us * (1.0 + self.margin) >= apart_us
            && !(is_promised && spec.prefer_plans)
        {
            return;
        }
        let tie = v1::Tie {
            groups: ours().map(|it| it.group).collect(),
            predicted_us: plan.predicted_us,
        };
        for &at in &self.bindings {
            let binding = &mut bindings[at];
            binding.tie = Some(tie.clone());
            if is_promised {
                binding.plan = Some(v1::PlanSummary { nccl_us, ..plan.clone() });
                (binding.fallback, binding.group_ranks) = (None, Vec::new());
            }
        }
    }
}
