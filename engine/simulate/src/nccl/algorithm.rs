//! NCCL's algorithms, each reduced to the few numbers that set its time.

use collsynth_model::{
    Collective, Generation, Kind, LinkKind, Protocol, Rank, SwitchKind, Topology,
};

use super::NCCL_COSTS;
use super::channels::{Channels, MOST_CHANNELS, Search};
use super::paths::{Paths, Reach};
use crate::costs::Costs;

// From NCCL's tuning model.
const TREE_SHARE: f64 = 0.92;
const PAT_SHARE: f64 = 0.75;
const PAT_US_PER_RANK: f64 = 2.8;
const NVLS_US: f64 = 25.0;
const NVLS_SHARE_HOPPER: f64 = 0.85;
const NVLS_SHARE_BLACKWELL: f64 = 0.74;
// Fitted: what a group of sends and receives costs on top of a launch.
const GROUP_US: f64 = 1.0;
const GROUP_US_PER_PEER: f64 = 0.15;

const SIMPLE: &[Protocol] = &[Protocol::Simple];
const NO_LL128: &[Protocol] = &[Protocol::Simple, Protocol::Ll];

pub(super) struct Algorithm {
    pub(super) name: &'static str,
    pub(super) protocols: &'static [Protocol],
    /// The hops that the data takes one after another: kind, latency, and how many of them.
    hops: Vec<(LinkKind, f64, f64)>,
    fixed_us: f64,
    /// The nominal GB/s that limit it, and the multiple of the size that must pass at that rate.
    bandwidth: f64,
    traffic: f64,
    /// The share of the size that the last step receives, while nothing is being sent.
    tail: f64,
    /// The hops that the first piece must pass before all links are at work.
    pipeline_depth: f64,
    most_blocks: usize,
    pub(super) reach: Reach,
}

impl Algorithm {
    /// Its time, and the number of channels that gives it.
    pub(super) fn time_us(&self, size: f64, costs: &Costs) -> (f64, usize) {
        let hops = self.hops.iter().map(|&(kind, latency_us, count)| {
            count * (costs.step_us() + costs.flight_us(kind, latency_us))
        });
        let latency_us = costs.scaled_us(self.fixed_us) + hops.sum::<f64>() + costs.step_us();
        let on_blocks = |blocks: usize| {
            let blocks_rate = blocks as f64 * costs.block_rate();
            let moving_us = size * self.traffic / costs.link_rate(self.bandwidth).min(blocks_rate);
            // With p pieces, filling costs depth * moving / p, and their steps cost p * step.
            let unpipelined_us = self.pipeline_depth * moving_us;
            let filling_us = unpipelined_us.min(2.0 * (unpipelined_us * costs.step_us()).sqrt());
            costs.launch_us(blocks) + moving_us + filling_us + size * self.tail / blocks_rate
        };
        let choices = (1..=self.most_blocks).map(|blocks| (latency_us + on_blocks(blocks), blocks));
        choices.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there is a block")
    }

    fn new(
        name: &'static str,
        protocols: &'static [Protocol],
        bandwidth: f64,
        traffic: f64,
    ) -> Self {
        Self {
            name,
            protocols,
            hops: Vec::new(),
            fixed_us: 0.0,
            bandwidth,
            traffic,
            tail: 0.0,
            pipeline_depth: 0.0,
            most_blocks: MOST_CHANNELS,
            reach: Reach::Nvlink,
        }
    }
}

/// All that NCCL could pick from. `None` if there is nothing.
pub(super) fn available(topology: &Topology, collective: &Collective) -> Option<Vec<Algorithm>> {
    let kind = collective.kind();
    if !Kind::STANDARD.contains(&kind) {
        return None;
    }
    if topology.gpus() == 1 {
        return Some(vec![Algorithm { tail: 1.0, ..Algorithm::new("copy", SIMPLE, 1.0, 0.0) }]);
    }
    let paths = Paths::new(topology);
    if matches!(kind, Kind::Alltoall | Kind::Gather | Kind::Scatter) {
        return Some(vec![direct_sends(&paths, collective)?]);
    }
    let search = Search::new(&paths);
    let rings = search.rings()?;
    let machine = Channelled { paths: &paths, rings };
    let others = match kind {
        Kind::Allreduce => [machine.tree(search.chains()), machine.in_switch(kind)],
        Kind::Allgather | Kind::ReduceScatter => [machine.pat(), machine.in_switch(kind)],
        _ => [None, None],
    };
    Some([machine.ring(kind)].into_iter().chain(others.into_iter().flatten()).collect())
}

/// Every pair sends at once, each on its one path.
fn direct_sends(paths: &Paths, collective: &Collective) -> Option<Algorithm> {
    let (ranks, root) = (collective.ranks(), collective.root());
    let sends = |&(from, to): &(Rank, Rank)| match collective.kind() {
        _ if from == to => false,
        Kind::Gather => to == root,
        Kind::Scatter => from == root,
        _ => true,
    };
    let mut parts = vec![0.0; paths.bandwidths.len()];
    let (mut slowest, mut reach) = ((LinkKind::Nvlink, 0.0), Reach::Nvlink);
    for (from, to) in (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to))).filter(sends)
    {
        let path = paths.between(from, to)?;
        path.uses.iter().for_each(|&(resource, share)| parts[resource] += share);
        if (path.kind, path.latency_us) > slowest {
            slowest = (path.kind, path.latency_us);
        }
        reach = reach.max(path.reach);
    }
    let peers = (ranks - 1) as f64;
    let rates = paths.bandwidths.iter().zip(parts).map(|(bandwidth, parts)| bandwidth / parts);
    let bandwidth = peers * rates.fold(f64::INFINITY, f64::min);
    Some(Algorithm {
        hops: vec![(slowest.0, slowest.1, 1.0)],
        fixed_us: GROUP_US + GROUP_US_PER_PEER * peers,
        tail: 1.0 / ranks as f64,
        reach,
        ..Algorithm::new("direct sends", NO_LL128, bandwidth, peers / ranks as f64)
    })
}

struct Channelled<'a> {
    paths: &'a Paths<'a>,
    rings: Channels,
}

impl Channelled<'_> {
    fn ring(&self, kind: Kind) -> Algorithm {
        let ranks = self.paths.topology.gpus() as f64;
        let share = (ranks - 1.0) / ranks;
        let laps = if kind == Kind::Allreduce { 2.0 } else { 1.0 };
        let mut ring = self.along("Ring", &self.rings, laps * share);
        ring.hops = tally(&self.rings.hops, laps * share);
        if kind.has_root() {
            (ring.traffic, ring.pipeline_depth) = (1.0, ranks - 1.0);
        } else {
            ring.tail = 1.0 / ranks;
        }
        ring
    }

    /// A chain through each node, and a double binary tree between the nodes.
    fn tree(&self, chains: Option<Channels>) -> Option<Algorithm> {
        let mut channels =
            chains.unwrap_or(Channels { bandwidth: f64::INFINITY, ..<_>::default() });
        let mut hops = tally(&channels.hops, 1.0);
        hops.extend(self.tree_hops());
        // Each GPU sends the whole size up and again down.
        channels.bandwidth = 2.0 * TREE_SHARE * channels.bandwidth.min(self.tree_bandwidth());
        let pipeline_depth = hops.iter().map(|&(_, _, count)| count).sum();
        let tree = || Algorithm { hops, pipeline_depth, ..self.along("Tree", &channels, 2.0) };
        channels.bandwidth.is_finite().then(tree)
    }

    /// Up and down the tree of nodes.
    fn tree_hops(&self) -> Option<(LinkKind, f64, f64)> {
        let &(kind, latency_us) = self.rings.hops.last()?;
        let levels = self.paths.nodes.len().ilog2();
        (levels > 0).then_some((kind, latency_us, 2.0 * f64::from(levels)))
    }

    /// What the network lets through. Two nodes send each other the size once, and more twice.
    fn tree_bandwidth(&self) -> f64 {
        match self.paths.nodes.len() {
            1 => f64::INFINITY,
            2 => self.rings.bandwidth,
            _ => self.rings.bandwidth / 2.0,
        }
    }

    /// NVLS: the NVSwitch sums and multicasts. Between nodes it needs a tree, so allreduce only.
    fn in_switch(&self, kind: Kind) -> Option<Algorithm> {
        let Paths { topology, nodes, .. } = self.paths;
        let share = match topology.generation() {
            Generation::Hopper => NVLS_SHARE_HOPPER,
            Generation::Blackwell => NVLS_SHARE_BLACKWELL,
            _ => return None,
        };
        let wiring = topology.wiring();
        let mut ports = vec![0.0; topology.gpus()];
        for link in wiring.links.iter().filter(|link| link.from < topology.gpus()) {
            if wiring.switch_kind(link.to) == Some(SwitchKind::Nvswitch) {
                ports[link.from] += link.bandwidth;
            }
        }
        let port = ports.into_iter().fold(f64::INFINITY, f64::min);
        let gpus = nodes.iter().map(Vec::len).min()?;
        let joined = self.rings.reach == Reach::Nvlink;
        if port == 0.0 || !joined || gpus <= 2 || (nodes.len() > 1 && kind != Kind::Allreduce) {
            return None;
        }
        // In an allreduce a GPU sends its whole input to be summed, and then its share of the sums.
        let traffic = if kind == Kind::Allreduce { 1.0 + 1.0 / gpus as f64 } else { 1.0 };
        let bandwidth = (share * port).min(self.tree_bandwidth() * traffic);
        let name = if nodes.len() > 1 { "NVLSTree" } else { "NVLS" };
        let hops = Vec::from_iter(self.tree_hops());
        let pipeline_depth = 1.0 + hops.iter().map(|&(_, _, count)| count).sum::<f64>();
        let plain = Algorithm::new(name, SIMPLE, bandwidth, traffic);
        Some(Algorithm { fixed_us: NVLS_US, pipeline_depth, hops, ..plain })
    }

    /// Parallel aggregated trees, which NCCL runs only with one GPU in each node.
    fn pat(&self) -> Option<Algorithm> {
        let ranks = self.paths.topology.gpus();
        let (kind, latency_us, up_and_down) = self.tree_hops()?;
        let share = (ranks - 1) as f64 / ranks as f64;
        (self.paths.nodes.len() == ranks).then(|| Algorithm {
            // NCCL's tuning model charges 1 / 3.5 of a hop for each level.
            hops: vec![(kind, latency_us, up_and_down / 2.0 / 3.5)],
            fixed_us: PAT_US_PER_RANK * ranks as f64,
            ..Algorithm::new("PAT", SIMPLE, PAT_SHARE * self.rings.bandwidth, share)
        })
    }

    fn along(&self, name: &'static str, channels: &Channels, traffic: f64) -> Algorithm {
        let topology = self.paths.topology;
        // LL128 needs 128-byte stores to arrive whole, which NCCL trusts only NVLink to do.
        let has_ll128 =
            topology.generation() >= Generation::Volta && channels.reach <= Reach::Relayed;
        let protocols = if has_ll128 { &Protocol::ALL } else { NO_LL128 };
        // NCCL finds channels that one block can fill, and then doubles them.
        let block_rate = Costs::new(&NCCL_COSTS, topology, Protocol::Simple).block_rate();
        let blocks = 2.0 * (channels.bandwidth * 1e3 / block_rate).ceil();
        let most_blocks = (blocks as usize).clamp(2, MOST_CHANNELS);
        let plain = Algorithm::new(name, protocols, channels.bandwidth, traffic);
        Algorithm { most_blocks, reach: channels.reach, ..plain }
    }
}

/// Joins equal hops, and counts each `times`.
fn tally(hops: &[(LinkKind, f64)], times: f64) -> Vec<(LinkKind, f64, f64)> {
    let mut tallied: Vec<(LinkKind, f64, f64)> = Vec::new();
    for &(kind, latency_us) in hops {
        match tallied.iter_mut().find(|hop| (hop.0, hop.1) == (kind, latency_us)) {
            Some(hop) => hop.2 += times,
            None => tallied.push((kind, latency_us, times)),
        }
    }
    tallied
}
