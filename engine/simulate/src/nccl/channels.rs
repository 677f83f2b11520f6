//! Packs rings, or the chains of NCCL's trees, into the links of a topology.
//!
//! As in NCCL, a ring takes the nodes in order and visits all GPUs of one before the next, worse
//! kinds of path are tried only if better ones give no ring at all, and the search is bounded.
//! To NCCL, a whole NVLink domain is one node.

use collsynth_model::{LinkKind, Rank, Resource, SwitchKind, Vertex};
use fastrand::Rng;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::limits::Limits;
use super::node::{Node, SLACK};
use super::paths::{Path, Paths, Reach};

pub(super) const MOST_CHANNELS: usize = 32;
/// Divided by the square of the number of GPUs, this is how many packings are tried.
const PACKING_BUDGET: usize = 4_096;
/// The GPUs that are tried as the end of a chain.
const MOST_ENDS: usize = 2;
/// The ways out of a node that are tried before a ring is given up.
const MOST_EXITS: usize = 8;
/// A channel narrower than this share of the first is not worth its thread blocks.
const NARROWEST: f64 = 0.125;

/// Channels that run side by side.
#[derive(Clone, Default)]
pub(super) struct Channels {
    /// The GB/s that they deliver together.
    pub(super) bandwidth: f64,
    pub(super) limits: Limits,
    /// The fewest NICs through which they leave any node.
    pub(super) nics: usize,
    /// The kind and latency of each hop of the first.
    pub(super) hops: Vec<(LinkKind, f64)>,
    /// Every hop of every channel, with the channel's GB/s.
    pub(super) pairs: Vec<(Rank, Rank, f64)>,
    /// The worst path inside a node.
    pub(super) reach: Reach,
}

pub(super) struct Search<'a> {
    paths: &'a Paths<'a>,
    nodes: Vec<Node>,
}

/// One attempt to fill the links.
struct Packing<'a> {
    paths: &'a Paths<'a>,
    nodes: &'a [Node],
    reach: Reach,
    spare: Vec<f64>,
    rng: Rng,
}

#[derive(Clone, Copy, PartialEq)]
enum Pattern {
    Ring,
    Chain,
}

impl<'a> Search<'a> {
    pub(super) fn new(paths: &'a Paths) -> Self {
        Self { paths, nodes: paths.domains.iter().map(|gpus| Node::new(paths, gpus)).collect() }
    }

    /// `None` if the network does not join each node to the next.
    pub(super) fn rings(&self) -> Option<Channels> {
        let mut rings = self.best(&self.nodes, Pattern::Ring)?;
        // NCCL deals the data out evenly, so each NIC of a node carries as much as its slowest.
        // Its search finds better channels without a NIC of less than half the best one's rate.
        for nics in self.nics_used(&rings) {
            let fastest = nics.values().copied().fold(0.0, f64::max);
            let nics = Vec::from_iter(nics.into_values().filter(|&rate| 2.0 * rate >= fastest));
            let slowest = nics.iter().copied().fold(fastest, f64::min);
            rings.limits = rings.limits.at_most(LinkKind::Network, nics.len() as f64 * slowest);
            rings.nics = if rings.nics == 0 { nics.len() } else { rings.nics.min(nics.len()) };
        }
        Some(rings)
    }

    /// For each node that has any, the NICs through which the rings leave it, with their GB/s.
    fn nics_used(&self, rings: &Channels) -> Vec<FxHashMap<Vertex, f64>> {
        let (topology, wiring) = (self.paths.topology, self.paths.topology.wiring());
        let mut ports = FxHashMap::<Vertex, f64>::default();
        let network = wiring.links.iter().filter(|link| link.kind == LinkKind::Network);
        for link in network.filter(|link| wiring.switch_kind(link.from) == Some(SwitchKind::Nic)) {
            *ports.entry(link.from).or_default() += link.bandwidth;
        }
        // A NIC in a slow slot is as slow.
        let pcie = wiring.links.iter().filter(|link| link.kind == LinkKind::Pcie);
        for (nic, slots) in pcie.into_group_map_by(|link| link.to) {
            let slot = slots.iter().map(|link| link.bandwidth).fold(0.0, f64::max);
            ports.entry(nic).and_modify(|rate| *rate = rate.min(slot));
        }
        let mut used = vec![FxHashMap::default(); self.nodes.len()];
        for &(from, to, _) in &rings.pairs {
            let uses = topology.route(from, to).map_or(&[][..], |route| route.uses);
            let links = uses.iter().filter_map(|&(link, _)| wiring.links.get(link));
            for link in links.filter(|link| link.kind == LinkKind::Network) {
                used[topology.domain_of(from)].extend(ports.get_key_value(&link.from));
            }
        }
        used.into_iter().filter(|nics| !nics.is_empty()).collect()
    }

    /// Chains through the GPUs of the node where they are narrowest, each used in both directions.
    /// `None` if no node has two GPUs.
    pub(super) fn chains(&self) -> Option<Channels> {
        let several = self.nodes.iter().filter(|node| node.gpus.len() > 1);
        let chains =
            several.filter_map(|node| self.best(std::slice::from_ref(node), Pattern::Chain));
        chains.min_by(|a, b| a.bandwidth.total_cmp(&b.bandwidth))
    }

    fn best(&self, nodes: &[Node], pattern: Pattern) -> Option<Channels> {
        let attempts = (PACKING_BUDGET / self.paths.topology.gpus().pow(2)).clamp(2, 64) as u64;
        let reaches = [Reach::Nvlink, Reach::Relayed, Reach::Described, Reach::Assumed];
        let adds_paths =
            |&reach: &Reach| reach == Reach::Nvlink || nodes.iter().any(|node| node.has(reach));
        reaches.into_iter().filter(adds_paths).find_map(|reach| {
            let mut best = Channels::default();
            for seed in 0..attempts {
                let spare = self.paths.rates.clone();
                let rng = Rng::with_seed(seed);
                let mut packing = Packing { paths: self.paths, nodes, reach, spare, rng };
                // A wide channel can block several narrow ones, and so can a ring's reverse.
                let found = packing.fill(pattern, seed % 2 == 1, seed < 4 || seed % 8 < 2);
                if found.bandwidth > best.bandwidth + SLACK {
                    best = found;
                }
                if packing.widest() < SLACK && reach == Reach::Nvlink {
                    break;
                }
            }
            (best.bandwidth > 0.0).then_some(best)
        })
    }
}

impl Packing<'_> {
    fn fill(&mut self, pattern: Pattern, in_halves: bool, with_reverses: bool) -> Channels {
        let mut channels = Channels::default();
        let mut width = self.widest() / if in_halves { 2.0 } else { 1.0 };
        let (mut count, mut narrowest) = (0, SLACK);
        while width >= narrowest && count < MOST_CHANNELS {
            let Some(found) = self.find(pattern, width) else {
                width = self.widest().min(if count == 0 { width / 4.0 } else { width / 2.0 });
                // Below the narrowest path, a smaller width opens no further hop.
                let links = self.paths.rates.iter().copied();
                narrowest = narrowest.max(links.fold(f64::INFINITY, f64::min) * NARROWEST);
                continue;
            };
            if count == 0 {
                channels.hops = found[0].iter().map(|path| (path.kind, path.latency_us)).collect();
            }
            for hops in found.iter().take(1 + usize::from(with_reverses)) {
                let taken = self.take(hops, if in_halves { width } else { f64::INFINITY });
                if taken < SLACK {
                    continue;
                }
                let inside = hops.iter().filter(|path| path.kind != LinkKind::Network);
                channels.reach = inside.map(|path| path.reach).fold(channels.reach, Ord::max);
                channels.bandwidth += taken;
                channels.pairs.extend(hops.iter().map(|path| (path.ends.0, path.ends.1, taken)));
                narrowest = narrowest.max(taken * NARROWEST);
                count += 1;
            }
            if channels.bandwidth < SLACK {
                break;
            }
        }
        let taken = self.paths.rates.iter().zip(&self.spare).map(|(rate, spare)| rate - spare);
        let loads = taken.map(|taken| taken / channels.bandwidth);
        Channels { limits: Limits::of(self.paths, &self.paths.rates, loads), ..channels }
    }

    /// No further channel is wider than this.
    fn widest(&self) -> f64 {
        let inside = self.nodes.iter().map(|node| node.widest(self.reach, &self.spare));
        let crossings = (0..self.nodes.len()).filter(|_| self.nodes.len() > 1).map(|node| {
            self.crossings(node).first().map_or(0.0, |(_, _, path)| path.width(&self.spare))
        });
        inside.chain(crossings).fold(f64::INFINITY, f64::min)
    }

    /// Gives a channel all that its hops have to spare, up to `most`, and returns how much that is.
    fn take(&mut self, hops: &[Path], most: f64) -> f64 {
        let mut loads = FxHashMap::<Resource, f64>::default();
        for &(resource, share) in hops.iter().flat_map(|path| &path.uses) {
            *loads.entry(resource).or_default() += share;
        }
        let widths = loads.iter().map(|(&resource, load)| self.spare[resource] / load);
        let width = widths.fold(most, f64::min).max(0.0);
        for (resource, load) in loads {
            self.spare[resource] -= width * load;
        }
        width
    }

    /// The hops of one channel. A ring in one node comes with its reverse, if that exists.
    fn find(&mut self, pattern: Pattern, width: f64) -> Option<Vec<Vec<Path>>> {
        let [node] = self.nodes else { return Some(vec![self.ring_of_nodes(width)?]) };
        let open = node.open(self.reach, width, &self.spare);
        let rng = &mut self.rng;
        let mut order = match pattern {
            Pattern::Ring => open.order(0, Some(0), rng)?,
            Pattern::Chain => {
                // An order keeps its first GPU, and one with few links is the likeliest end.
                let mut firsts: Vec<usize> = (0..node.gpus.len()).collect();
                firsts.sort_by_cached_key(|&gpu| (open.ways_out(gpu), rng.u32(..)));
                let mut firsts = firsts.into_iter().take(MOST_ENDS);
                firsts.find_map(|first| open.order(first, None, rng))?
            }
        };
        let forward = hops_along(node, &order)?;
        order.reverse();
        let allowed = |hops: &Vec<Path>| hops.iter().all(|path| path.reach <= self.reach);
        let backward = hops_along(node, &order).filter(allowed);
        Some(match pattern {
            Pattern::Ring => [Some(forward), backward].into_iter().flatten().collect(),
            Pattern::Chain => vec![[forward, backward?].concat()],
        })
    }

    /// Picks the way into the first node, and then each node's order with its way out.
    fn ring_of_nodes(&mut self, width: f64) -> Option<Vec<Path>> {
        let last = self.nodes.len() - 1;
        let closing = self.crossings(last).into_iter().next()?;
        let (mut entry, mut hops) = (closing.1, Vec::new());
        for (index, node) in self.nodes.iter().enumerate() {
            let open = node.open(self.reach, width, &self.spare);
            let mut exits =
                if index == last { vec![closing.clone()] } else { self.crossings(index) };
            exits.retain(|(_, _, path)| path.width(&self.spare) + SLACK >= width);
            // To leave a node by the GPU that it was entered by takes one more hop, so that is the
            // last resort.
            exits.sort_by_key(|&(exit, next, _)| {
                (exit == entry, index + 1 == last && next == closing.0)
            });
            let mut tried = FxHashSet::default();
            exits.retain(|&(exit, ..)| tried.insert(exit));
            let mut exits = exits.into_iter().take(MOST_EXITS);
            let (order, next, crossing) = exits.find_map(|(exit, next, crossing)| {
                let order = open.order(entry, Some(exit), &mut self.rng)?;
                Some((order, next, crossing))
            })?;
            hops.extend(hops_along(node, &order)?);
            hops.push(crossing);
            entry = next;
        }
        Some(hops)
    }

    /// The (exit, entry, path) from a node to the next, widest first and then shortest.
    fn crossings(&self, index: usize) -> Vec<(usize, usize, Path)> {
        let (node, next) = (&self.nodes[index], &self.nodes[(index + 1) % self.nodes.len()]);
        let mut crossings = Vec::new();
        for (exit, &from) in node.gpus.iter().enumerate() {
            for (entry, &to) in next.gpus.iter().enumerate() {
                if self.paths.topology.route(from, to).is_some() {
                    crossings.extend(self.paths.between(from, to).map(|path| (exit, entry, path)));
                }
            }
        }
        crossings.sort_by_cached_key(|(_, _, path)| {
            (std::cmp::Reverse((path.width(&self.spare) / SLACK).round() as u64), path.uses.len())
        });
        crossings
    }
}

fn hops_along(node: &Node, order: &[usize]) -> Option<Vec<Path>> {
    order.windows(2).map(|pair| node.path(pair[0], pair[1]).cloned()).collect()
}
