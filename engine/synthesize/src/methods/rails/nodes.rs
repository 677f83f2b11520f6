//! A cluster as nodes, and what each GPU can send to the network.

use collsynth_model::{LinkKind, Peers, Rank, Resource, SwitchKind, Topology, graph};
use itertools::Itertools;
use rustc_hash::FxHashMap;

const ROUNDING: f64 = 1e-6;

pub struct Nodes<'a> {
    pub topology: &'a Topology,
    /// The GPUs of each domain.
    pub members: Vec<Vec<Rank>>,
    /// By GPU, in GB/s, while all GPUs of its node send. 0 for one that reaches no other node.
    pub rates: Vec<f64>,
}

impl<'a> Nodes<'a> {
    /// `None` unless there are several, each reaches the network, and in each all GPUs reach all.
    pub fn of(topology: &'a Topology) -> Option<Self> {
        let members = graph::domains(topology);
        let is_joined = |gpus: &Vec<Rank>| {
            let mut pairs = gpus.iter().cartesian_product(gpus);
            gpus.len() <= Peers::MOST + 1
                && pairs.all(|(&a, &b)| a == b || topology.route(a, b).is_some())
        };
        if members.len() < 2 || !members.iter().all(is_joined) {
            return None;
        }
        let mut rates = vec![0.0; topology.gpus()];
        for gpus in &members {
            let ways = gpus.iter().map(|&gpu| way_out(topology, gpu)).collect_vec();
            let mut users = FxHashMap::<Resource, f64>::default();
            ways.iter()
                .flatten()
                .for_each(|&(link, share)| *users.entry(link).or_default() += share);
            for (&gpu, way) in gpus.iter().zip(ways) {
                let of_links = way.iter().map(|(link, _)| topology.rates()[*link] / users[link]);
                rates[gpu] = of_links.reduce(f64::min).unwrap_or(0.0);
            }
        }
        let nodes = Self { topology, members, rates };
        (0..nodes.count()).all(|node| nodes.rate(node) > 0.0).then_some(nodes)
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    pub fn gpus(&self) -> usize {
        self.rates.len()
    }

    pub fn rate(&self, node: usize) -> f64 {
        self.members[node].iter().map(|&gpu| self.rates[gpu]).sum()
    }

    pub fn node_of(&self, gpu: Rank) -> &[Rank] {
        &self.members[self.topology.domain_of(gpu)]
    }

    /// The other GPUs of its node.
    pub fn neighbours(&self, gpu: Rank) -> impl Iterator<Item = Rank> {
        self.node_of(gpu).iter().copied().filter(move |&other| other != gpu)
    }

    /// Where GPUs share their NICs, the nearest get the others' rates, and those next to nothing.
    pub fn with_nics_to_the_nearest(mut self) -> Self {
        const LEFT: f64 = 1e-4;
        let links = &self.topology.wiring().links;
        for gpus in &self.members {
            let place = |&gpu: &Rank| {
                let way = way_out(self.topology, gpu).into_iter().map(|(link, _)| links[link]);
                let nics = way.clone().filter(|it| it.kind == LinkKind::Network).map(|it| it.from);
                (nics.sorted().collect_vec(), (gpu, way.map(|it| it.latency_us).sum::<f64>()))
            };
            for sharers in gpus.iter().map(place).into_group_map().into_values() {
                let least_us = sharers.iter().map(|it| it.1).fold(f64::INFINITY, f64::min);
                let (near, far): (Vec<_>, Vec<_>) =
                    sharers.iter().partition(|(_, us)| *us <= least_us + ROUNDING);
                let freed: f64 = far.iter().map(|&(gpu, _): &(Rank, f64)| self.rates[gpu]).sum();
                far.iter().for_each(|&(gpu, _)| self.rates[gpu] *= LEFT);
                near.iter().for_each(|&(gpu, _)| self.rates[gpu] += freed / near.len() as f64);
            }
        }
        self
    }

    pub fn are_equal(&self) -> bool {
        self.members.iter().map(Vec::len).all_equal() && self.rates.iter().all_equal()
    }

    fn fastest(&self, node: usize) -> f64 {
        self.members[node].iter().map(|&gpu| self.rates[gpu]).fold(0.0, f64::max)
    }

    /// The chunks that it carries while its fastest GPU carries one.
    pub fn carriers(&self, node: usize) -> f64 {
        self.rate(node) / self.fastest(node)
    }

    /// The turns in which it carries this many chunks.
    pub fn turns(&self, node: usize, chunks: usize) -> usize {
        (chunks as f64 / self.carriers(node) - ROUNDING).ceil() as usize
    }

    /// A group ends with its slowest GPU, so each is left the rate of the whole chunks that it can carry
    /// in that many turns. `None` if that changes nothing.
    pub fn in_groups_of(&self, turns: usize) -> Option<Self> {
        let (mut rates, turns) = (self.rates.clone(), turns as f64);
        for (node, gpus) in self.members.iter().enumerate() {
            let fastest = self.fastest(node);
            for &gpu in gpus.iter().filter(|&&gpu| self.rates[gpu] < fastest) {
                rates[gpu] = (turns * rates[gpu] / fastest + ROUNDING).floor() / turns * fastest;
            }
        }
        (rates != self.rates).then(|| Self {
            topology: self.topology,
            members: self.members.clone(),
            rates,
        })
    }

    /// About what a GPU can send inside its node, in GB/s.
    pub fn rate_inside(&self) -> f64 {
        let routes = (0..self.gpus())
            .filter_map(|gpu| self.topology.route(gpu, self.neighbours(gpu).next()?));
        let rates =
            routes.flat_map(|it| it.uses).map(|&(link, share)| self.topology.rates()[link] / share);
        rates.fold(f64::INFINITY, f64::min)
    }
}

/// The links from a GPU to the network's first switch, with their shares of what it sends.
fn way_out(topology: &Topology, gpu: Rank) -> Vec<(Resource, f64)> {
    let wiring = topology.wiring();
    let routes = (0..topology.gpus()).filter_map(|to| topology.route(gpu, to));
    let best =
        routes.filter(|it| it.kind == LinkKind::Network).max_by_key(|it| it.bandwidth.to_bits());
    // A route lists its links from the receiver back.
    let links = best.into_iter().flat_map(|route| route.uses.iter().rev().copied());
    let is_own = |&(link, _): &(Resource, f64)| {
        wiring.switch_kind(wiring.links[link].from) != Some(SwitchKind::Network)
    };
    links.filter(|&(link, _)| link < wiring.links.len()).take_while(is_own).collect()
}
