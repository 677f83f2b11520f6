//! Alltoall, gather and scatter, which NCCL makes of sends and receives.

use collsynth_model::{Collective, Kind, LinkKind, Rank};

use super::algorithm::{Algorithm, NO_LL128};
use super::group::{GROUP_US, GROUP_US_PER_PEER};
use super::limits::Limits;
use super::paths::{Paths, Reach};

/// Every pair sends at once, each on its one path.
pub(super) fn direct_sends(paths: &Paths, collective: &Collective) -> Option<Algorithm> {
    let (topology, ranks, root) = (paths.topology, collective.ranks(), collective.root());
    let sends = |&(from, to): &(Rank, Rank)| match collective.kind() {
        _ if from == to => false,
        Kind::Gather => to == root,
        Kind::Scatter => from == root,
        _ => true,
    };
    let pairs = (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to))).filter(sends);
    let rails = Rails::new(paths);
    let (mut parts, mut remote_peers) = (vec![0.0; paths.rates.len()], vec![0_u32; ranks]);
    let (mut slowest, mut reach) = ((LinkKind::Nvlink, 0.0), Reach::Nvlink);
    for (from, to) in pairs.clone() {
        let on_rail = rails.exit(from, to).and_then(|exit| paths.by_way_of(from, exit, to));
        let path = on_rail.or_else(|| paths.between(from, to))?;
        path.uses.iter().for_each(|&(resource, share)| parts[resource] += share);
        if (path.kind, path.latency_us) > slowest {
            slowest = (path.kind, path.latency_us);
        }
        remote_peers[from] += u32::from(path.kind == LinkKind::Network);
        reach = reach.max(path.reach);
    }
    let unrelayed = pairs.filter(|&(from, to)| !paths.is_relayed(from, to));
    let rates = [&topology.rates_under(unrelayed), &paths.rates[topology.resources()..]].concat();
    let peers = (ranks - 1) as f64;
    let limits = Limits::of(paths, &rates, parts.into_iter().map(|parts| parts / peers));
    Some(Algorithm {
        hops: vec![(slowest.0, slowest.1, 1.0)],
        fixed_us: GROUP_US + GROUP_US_PER_PEER * peers,
        remote_starts: f64::from(slowest.0 == LinkKind::Network),
        remote_peers: remote_peers.into_iter().max().unwrap_or(0).into(),
        tail: 1.0 / ranks as f64,
        reach,
        ..Algorithm::new("direct sends", NO_LL128, limits, peers / ranks as f64)
    })
}

/// PXN: NCCL first sends over NVLink to the GPU whose NIC is nearest to the receiver's.
struct Rails<'a> {
    paths: &'a Paths<'a>,
    /// For each node and each receiver, that GPU.
    exits: Vec<Vec<Option<Rank>>>,
}

impl<'a> Rails<'a> {
    fn new(paths: &'a Paths) -> Self {
        let topology = paths.topology;
        let mut exits = vec![vec![None; topology.gpus()]; topology.nodes()];
        for from in 0..topology.gpus() {
            for (to, exit) in exits[topology.node_of(from)].iter_mut().enumerate() {
                if exit.is_none_or(|known| Self::is_nearer(paths, from, known, to)) {
                    *exit = Some(from);
                }
            }
        }
        Self { paths, exits }
    }

    /// `None` if the sender's own NIC is as near.
    fn exit(&self, from: Rank, to: Rank) -> Option<Rank> {
        let exit = self.exits[self.paths.topology.node_of(from)][to];
        exit.filter(|&exit| Self::is_nearer(self.paths, exit, from, to))
    }

    fn is_nearer(paths: &Paths, one: Rank, other: Rank, to: Rank) -> bool {
        let links = |from| Some(paths.topology.network_links(&paths.topology.route(from, to)?));
        links(one).zip(links(other)).is_some_and(|(one, other)| 0 < one && one < other)
    }
}
