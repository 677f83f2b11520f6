//! The bandwidth that the links allow each collective.

use collsynth_model::{Collective, Kind, Link, Rank, Topology, graph};
use itertools::Itertools;

use super::cut::{self, Crossing};
use super::flow::Network;
use super::{distance, lockstep, partition};

/// The visits of a pair of ranks that the bounds from shared caps may make.
const SHARED_CAP_WORK: usize = 50_000_000;
const MOST_SIDES: usize = 128;

#[derive(Clone)]
pub struct Bound {
    /// The collective's size over its least time, in GB/s.
    /// Infinite where nothing has to move.
    pub algbw: f64,
    pub limited_by: String,
    pub(crate) crossing: Option<Crossing>,
}

impl Bound {
    fn without_cut(algbw: f64, limited_by: impl Into<String>) -> Self {
        Self { algbw, limited_by: limited_by.into(), crossing: None }
    }

    /// The limit for plans that cut each part into this many chunks, which is at most `algbw`.
    pub fn algbw_in_whole_chunks(&self, collective: &Collective, chunks: u32) -> f64 {
        let limit =
            |crossing: &Crossing| collective.parts() as f64 / crossing.time_in_whole_chunks(chunks);
        self.crossing.as_ref().map_or(self.algbw, limit)
    }
}

/// At the links' nominal bandwidths. The topology must have the paths that the collective needs.
pub fn bandwidth_bound(topology: &Topology, collective: &Collective) -> Bound {
    let nominal = (0..topology.resources()).map(|resource| topology.bandwidth(resource));
    bound_at(topology, &nominal.collect_vec(), collective)
}

/// With each resource at its GB/s in `rates`.
pub(super) fn bound_at(topology: &Topology, rates: &[f64], collective: &Collective) -> Bound {
    let gpus = topology.gpus();
    let unlimited = Bound::without_cut(f64::INFINITY, "no link: no data has to move");
    if gpus == 1 {
        return unlimited;
    }
    let networks = [false, true].map(|reversed| Network::new(topology.wiring(), rates, reversed));
    let parts = collective.parts() as f64;
    let of_cut = |crossing: Crossing, reversed: bool| Bound {
        algbw: parts * crossing.rate(),
        limited_by: crossing.describe(gpus, reversed),
        crossing: Some(crossing),
    };
    let multicast = |sources: &[Rank], sinks: &[Rank], reversed: bool| {
        of_cut(cut::multicast(&networks[usize::from(reversed)], sources, sinks), reversed)
    };
    let (all, root): (Vec<Rank>, _) = ((0..gpus).collect(), [collective.root()]);
    let mut bounds = match collective.kind() {
        _ if collective.is_in_lockstep() => {
            let cuts = [false, true].map(|reversed| {
                let network = &networks[usize::from(reversed)];
                of_cut(lockstep::busiest_domain(topology, network, collective, reversed), reversed)
            });
            cuts.into_iter()
                .chain(lockstep::all_domains(topology, &networks[0], collective))
                .collect()
        }
        Kind::Allgather => vec![multicast(&all, &all, false)],
        Kind::ReduceScatter => vec![multicast(&all, &all, true)],
        Kind::Broadcast => vec![multicast(&root, &all, false)],
        Kind::Reduce => vec![multicast(&root, &all, true)],
        Kind::Gather => vec![multicast(&all, &root, false)],
        Kind::Scatter => vec![multicast(&all, &root, true)],
        Kind::Allreduce => {
            let cuts = [false, true].map(|reversed| multicast(&root, &all, reversed));
            partition::allreduce(topology, &networks).chain(cuts).collect()
        }
        Kind::Alltoall => {
            let mut groups = graph::islands(topology);
            groups.extend(all.iter().map(|&gpu| vec![gpu]));
            groups.extend(sides_of_links(topology));
            groups.retain(|group| group.len() < gpus);
            let [into, out_of] = [false, true].map(|reversed| {
                let network = &networks[usize::from(reversed)];
                let around = |group: &Vec<Rank>| {
                    let pairs = group.len() * (gpus - group.len());
                    Crossing::new(network, &network.around(group), pairs)
                };
                of_cut(cut::tightest(groups.iter().map(around)), reversed)
            });
            let known = into.algbw.min(out_of.algbw) / parts;
            let algbw = parts * distance::pair_rate(&networks[0], known);
            vec![into, out_of, Bound::without_cut(algbw, "the links that all pairs must share")]
        }
        Kind::Scan | Kind::Custom => {
            let into = |rank: Rank| {
                let foreign =
                    |&part: &usize| collective.contributors(rank, part).any(|from| from != rank);
                let parts = (0..collective.output_parts()).filter(foreign).count();
                Crossing::new(&networks[0], &networks[0].around(&[rank]), parts)
            };
            vec![of_cut(cut::tightest((0..gpus).map(into)), false)]
        }
    };
    bounds.extend(shared_caps(topology, rates, collective));
    // Of equal bounds the first is kept, since it has the plainest description.
    let tighter = |best: Bound, other: Bound| {
        if other.algbw < best.algbw * (1.0 - 1e-9) { other } else { best }
    };
    bounds.into_iter().fold(unlimited, tighter)
}

/// For links between two GPUs, the GPUs that are nearer to one end. In a grid these are its halves.
fn sides_of_links(topology: &Topology) -> Vec<Vec<Rank>> {
    let gpus = topology.gpus();
    let direct =
        topology.wiring().links.iter().filter(|link| link.from < link.to && link.to < gpus);
    let mut peers = vec![Vec::new(); gpus];
    for link in direct.clone() {
        peers[link.from].push(link.to);
        peers[link.to].push(link.from);
    }
    let hops = graph::all_hops(&peers);
    let side = |link: &Link| {
        (0..gpus).filter(|&gpu| hops[link.from][gpu] < hops[link.to][gpu]).collect_vec()
    };
    direct.take(MOST_SIDES * MOST_SIDES).map(side).unique().take(MOST_SIDES).collect()
}

/// Flows know nothing of shared caps. A cap must carry each address that cannot get round it.
fn shared_caps(topology: &Topology, rates: &[f64], collective: &Collective) -> Vec<Bound> {
    let caps = topology.wiring().links.len()..topology.resources();
    let caps = caps.take(SHARED_CAP_WORK / topology.gpus().pow(3));
    let bound = |cap: usize| {
        let hops = graph::all_hops(&graph::peers(topology, |route| {
            route.uses.iter().all(|&(used, _)| used != cap)
        }));
        let mut crossing = rustc_hash::FxHashSet::default();
        for (rank, part) in itertools::iproduct!(0..topology.gpus(), 0..collective.output_parts()) {
            if collective.contributors(rank, part).any(|from| hops[from][rank] == graph::UNREACHED)
            {
                crossing.insert(collective.output_address(rank, part));
            }
        }
        let algbw = rates[cap] * collective.parts() as f64 / crossing.len() as f64;
        Bound::without_cut(algbw, topology.resource_name(cap))
    };
    caps.map(bound).collect()
}

/// The most hops that some input needs to reach an output.
pub(crate) fn least_hops(topology: &Topology, collective: &Collective) -> u32 {
    let hops = graph::all_hops(&graph::peers(topology, |_| true));
    let outputs = itertools::iproduct!(0..topology.gpus(), 0..collective.output_parts());
    let farthest =
        |(rank, part)| collective.contributors(rank, part).map(|from| hops[from][rank]).max();
    outputs.filter_map(farthest).max().map_or(0, u32::from)
}
