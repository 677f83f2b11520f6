//! The GPUs as a graph whose edges are the routes between them.

use crate::{LinkKind, Rank, Route, Topology};

pub const UNREACHED: u16 = u16::MAX;

/// For each GPU, the GPUs that it reaches by a route that `keep` accepts.
pub fn peers(topology: &Topology, keep: impl Fn(&Route) -> bool) -> Vec<Vec<Rank>> {
    let kept = |from, to| topology.route(from, to).is_some_and(|route| keep(&route));
    (0..topology.gpus())
        .map(|from| (0..topology.gpus()).filter(|&to| kept(from, to)).collect())
        .collect()
}

/// The fewest hops from any of `sources` to each of `count` vertices.
pub fn hops<I: IntoIterator<Item = usize>>(
    count: usize,
    sources: impl IntoIterator<Item = usize>,
    onward: impl Fn(usize) -> I,
) -> Vec<u16> {
    let (mut hops, mut reached) = (vec![UNREACHED; count], Vec::from_iter(sources));
    reached.iter().for_each(|&source| hops[source] = 0);
    let mut next = 0;
    while next < reached.len() && reached.len() < count {
        let near = reached[next];
        for far in onward(near) {
            if hops[far] == UNREACHED {
                hops[far] = hops[near] + 1;
                reached.push(far);
            }
        }
        next += 1;
    }
    hops
}

/// The fewest hops from each GPU to each GPU.
pub fn all_hops(peers: &[Vec<Rank>]) -> Vec<Vec<u16>> {
    let from = |source| hops(peers.len(), [source], |near| peers[near].iter().copied());
    (0..peers.len()).map(from).collect()
}

/// The groups of GPUs that the accepted routes join, in either direction.
pub fn groups(topology: &Topology, joins: impl Fn(&Route) -> bool) -> Vec<Vec<Rank>> {
    let joined = &|from, to| topology.route(from, to).is_some_and(|route| joins(&route));
    let (mut left, mut groups) = (Vec::from_iter(0..topology.gpus()), Vec::new());
    while let Some(&first) = left.first() {
        let is_peer = |near| move |&far: &Rank| joined(near, far) || joined(far, near);
        let hops =
            hops(topology.gpus(), [first], |near| left.iter().copied().filter(is_peer(near)));
        groups.push(left.extract_if(.., |&mut gpu| hops[gpu] != UNREACHED).collect());
    }
    groups
}

/// The GPUs of each domain, in rising order.
pub fn domains(topology: &Topology) -> Vec<Vec<Rank>> {
    let mut members = vec![Vec::new(); topology.domains()];
    (0..topology.gpus()).for_each(|gpu| members[topology.domain_of(gpu)].push(gpu));
    members
}

/// The groups of GPUs that reach each other without the network.
pub fn islands(topology: &Topology) -> Vec<Vec<Rank>> {
    groups(topology, |route| route.kind != LinkKind::Network)
}
