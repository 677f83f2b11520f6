//! A numbering of a topology that does not depend on the one it came in.
//!
//! Vertices are coloured by what they are, and then by the colours of their neighbours, until that
//! tells no more apart. One vertex of a shared colour is then singled out, and so on. Where equal
//! colours mean that a symmetry swaps the vertices, as on real machines, the choice does not matter.
//! Elsewhere two copies may get different numberings, which costs a synthesis and is never wrong.

use collsynth_model::{Collective, Link, Rank, Request, SharedCap, Topology, Wiring, mix};
use itertools::Itertools;

/// Beyond, finding a canonical numbering takes longer than a plan, and the usual ones put the parts
/// that travel together side by side.
const MOST_GPUS_OF_A_REQUEST: usize = 32;

pub struct Canonical {
    pub topology: Topology,
    /// For each of its ranks, the rank that it had.
    pub original: Vec<Rank>,
}

/// The request in the canonical numbering, and for each of its ranks the rank that it had. `None`
/// with a sketch or groups in lockstep, which name GPUs by their numbers, and for a large one.
pub fn canonical_request(request: &Request) -> Option<(Request, Vec<Rank>)> {
    let (kind, gpus) = (request.collective.kind(), request.topology.gpus());
    let collective = Collective::new(kind, gpus, 0).ok().filter(|_| {
        request.sketch.is_none()
            && !request.collective.is_in_lockstep()
            && gpus <= MOST_GPUS_OF_A_REQUEST
    })?;
    let root = kind.has_root().then(|| request.collective.root());
    let Canonical { topology, original } = canonical(&request.topology, root);
    Some((Request { topology, collective, ..request.clone() }, original))
}

/// A `root` becomes rank 0. The GPUs of a node get consecutive ranks.
pub fn canonical(topology: &Topology, root: Option<Rank>) -> Canonical {
    let wiring = topology.wiring();
    let mut graph = Graph::of(topology);
    root.into_iter().for_each(|root| graph.single_out(root));
    graph.refine();
    graph.colour_by_views(wiring.gpus());
    // GPUs go first, since that settles most switches too.
    for vertices in [0..wiring.gpus(), wiring.gpus()..wiring.vertices()] {
        while let Some(vertex) = graph.first_tied(vertices.clone()) {
            graph.single_out(vertex);
            graph.refine();
        }
    }
    let node = |gpu: Rank| topology.node_of(gpu);
    let place = |&gpu: &Rank| {
        let node_colour = graph.colours[wiring.vertices() + node(gpu)];
        (root.map(node) != Some(node(gpu)), node_colour, root != Some(gpu), graph.colours[gpu])
    };
    let original = (0..wiring.gpus()).sorted_by_key(place).collect_vec();
    let switches =
        (wiring.gpus()..wiring.vertices()).sorted_by_key(|&vertex| graph.colours[vertex]);
    let order = original.iter().copied().chain(switches).collect_vec();
    let topology = Topology::new(in_order(wiring, &order)).expect("a permutation keeps it valid");
    Canonical { topology, original }
}

fn in_order(wiring: &Wiring, order: &[usize]) -> Wiring {
    let mut new = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, &old)| new[old] = place);
    let (gpus, switches) = order.split_at(wiring.gpus());
    let link = |link: &Link| Link { from: new[link.from], to: new[link.to], ..*link };
    let ranks = |ranks: &[Rank]| ranks.iter().map(|&rank| new[rank]).collect();
    let cap = |cap: &SharedCap| SharedCap {
        sources: ranks(&cap.sources),
        destinations: ranks(&cap.destinations),
        bandwidth: cap.bandwidth,
    };
    Wiring {
        node_of_gpu: gpus.iter().map(|&gpu| wiring.node_of_gpu[gpu]).collect(),
        switches: switches.iter().filter_map(|&switch| wiring.switch_kind(switch)).collect(),
        links: wiring.links.iter().map(link).collect(),
        shared_caps: wiring.shared_caps.iter().map(cap).collect(),
        barred: wiring.barred.iter().map(|&(from, to)| (new[from], new[to])).collect(),
        ..*wiring
    }
}

/// The topology's vertices, then one for each node, then one for each shared cap.
struct Graph {
    colours: Vec<u64>,
    /// (from, to, colour).
    edges: Vec<(usize, usize, u64)>,
}

impl Graph {
    fn of(topology: &Topology) -> Self {
        let wiring = topology.wiring();
        let kind = |vertex| wiring.switch_kind(vertex).map_or(0, |kind| 1 + kind as u64);
        let mut colours = (0..wiring.vertices()).map(|vertex| mix(1, kind(vertex))).collect_vec();
        colours.resize(wiring.vertices() + topology.nodes(), 2);
        let links = wiring.links.iter().map(|link| {
            let rates = mix(link.bandwidth.to_bits(), link.latency_us.to_bits());
            (link.from, link.to, mix(rates, link.kind as u64))
        });
        let mut edges = links.collect_vec();
        edges.extend(
            (0..wiring.gpus()).map(|gpu| (gpu, wiring.vertices() + topology.node_of(gpu), 1)),
        );
        edges.extend(wiring.barred.iter().map(|&(from, to)| (from, to, 2)));
        for cap in &wiring.shared_caps {
            let vertex = colours.len();
            colours.push(mix(3, cap.bandwidth.to_bits()));
            edges.extend(cap.sources.iter().map(|&source| (source, vertex, 3)));
            edges.extend(cap.destinations.iter().map(|&destination| (vertex, destination, 3)));
        }
        Self { colours, edges }
    }

    fn refine(&mut self) {
        let count = |colours: &[u64]| colours.iter().sorted_unstable().dedup().count();
        let mut distinct = count(&self.colours);
        loop {
            let mut next = self.colours.iter().map(|&colour| mix(4, colour)).collect_vec();
            for &(from, to, colour) in &self.edges {
                next[from] = next[from].wrapping_add(mix(colour, self.colours[to]));
                next[to] = next[to].wrapping_add(mix(!colour, self.colours[from]));
            }
            self.colours = next;
            let before = std::mem::replace(&mut distinct, count(&self.colours));
            if distinct == before {
                return;
            }
        }
    }

    /// Neighbours alone cannot tell apart the two kinds of GPU in a DGX-1, where each has the same
    /// links. What the graph looks like with that GPU singled out can.
    fn colour_by_views(&mut self, gpus: usize) {
        let plain = self.colours.clone();
        let mut viewed = plain.clone();
        for (gpu, view) in viewed[..gpus].iter_mut().enumerate() {
            self.colours.clone_from(&plain);
            self.single_out(gpu);
            self.refine();
            *view = self.colours.iter().copied().fold(0, u64::wrapping_add);
        }
        self.colours = viewed;
        self.refine();
    }

    /// A vertex with the lowest colour that several of `vertices` have.
    fn first_tied(&self, vertices: std::ops::Range<usize>) -> Option<usize> {
        let sorted = vertices.map(|vertex| (self.colours[vertex], vertex)).sorted_unstable();
        sorted.tuple_windows().find(|(a, b)| a.0 == b.0).map(|((_, vertex), _)| vertex)
    }

    fn single_out(&mut self, vertex: usize) {
        self.colours[vertex] = mix(5, self.colours[vertex]);
    }
}
