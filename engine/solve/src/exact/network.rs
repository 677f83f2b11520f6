//! A topology as the exact search sees it: hops between GPUs, and limits in chunks per round.

use std::collections::BTreeMap;

use collsynth_model::graph;
use collsynth_model::{Rank, Topology};

use super::ranks::Ranks;

/// The distance between two ranks that no path joins. Sums of a few of these do not overflow.
pub const FAR: u32 = 1 << 20;

/// The slowest limit is cut into at most this many chunks per round.
const FINEST_CUT: u32 = 16;
/// The share of its bandwidth that a limit may lose when no unit divides them all.
const TOLERATED_LOSS: f64 = 0.1;
const ROUNDING_ERROR: f64 = 1e-6;
/// Far above the chunks of any instance, so that products with rounds stay small.
const MAX_CAPACITY: f64 = 1e5;

#[derive(Clone, Debug)]
pub struct Hop {
    pub from: Rank,
    pub to: Rank,
    /// Each limit that a chunk on this hop counts against, and how many times.
    pub uses: Vec<(usize, u32)>,
}

#[derive(Clone, Debug)]
pub struct Network {
    pub ranks: usize,
    pub hops: Vec<Hop>,
    /// The chunks per round of each limit.
    pub capacity: Vec<u32>,
    pub entering: Vec<Vec<usize>>,
    between: Vec<Option<usize>>,
    distance: Vec<u32>,
}

/// How bandwidths were turned into chunks per round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unit {
    /// The GB/s of a link that moves one chunk per round.
    pub bandwidth: f64,
    /// Whether some link's bandwidth was rounded to a whole number of units.
    pub rounded: bool,
}

/// The hops that share a resource, and the GB/s that they get from it together.
struct Limit {
    hops: Vec<usize>,
    bandwidth: f64,
    uneven: bool,
}

impl Network {
    pub fn new(ranks: usize, hops: Vec<Hop>, capacity: Vec<u32>) -> Self {
        let mut peers = vec![Vec::new(); ranks];
        let mut entering = vec![Vec::new(); ranks];
        let mut between = vec![None; ranks * ranks];
        for (index, hop) in hops.iter().enumerate() {
            peers[hop.from].push(hop.to);
            entering[hop.to].push(index);
            between[hop.from * ranks + hop.to] = Some(index);
        }
        let distance = graph::all_hops(&peers).into_iter().flatten();
        let distance =
            distance.map(|hops| if hops == graph::UNREACHED { FAR } else { hops.into() }).collect();
        Self { ranks, hops, capacity, entering, between, distance }
    }

    /// Without a `unit` in GB/s, takes the largest that fits the topology's bandwidths.
    pub fn of(topology: &Topology, unit: Option<f64>) -> (Self, Unit) {
        let mut hops = Vec::new();
        let mut users: BTreeMap<usize, Vec<(usize, f64)>> = BTreeMap::new();
        for from in 0..topology.gpus() {
            for to in topology.peers(from) {
                for &(resource, share) in topology.route(from, to).expect("it is a peer").uses {
                    users.entry(resource).or_default().push((hops.len(), share));
                }
                hops.push(Hop { from, to, uses: Vec::new() });
            }
        }
        let limits = users.into_iter().map(|(resource, users)| {
            let largest = users.iter().map(|&(_, share)| share).fold(0.0, f64::max);
            let hops = users.iter().map(|&(hop, _)| hop).collect();
            let uneven = users.iter().any(|&(_, share)| share < largest - ROUNDING_ERROR);
            Limit { hops, bandwidth: topology.bandwidth(resource) / largest, uneven }
        });
        let limits = without_implied(limits.collect(), hops.len());
        let bandwidth = unit.unwrap_or_else(|| fitting_unit(&limits));
        let rounded = limits.iter().any(|limit| limit.uneven)
            || worst_loss(&limits, bandwidth) > ROUNDING_ERROR;
        for (index, limit) in limits.iter().enumerate() {
            limit.hops.iter().for_each(|&hop| hops[hop].uses.push((index, 1)));
        }
        let capacity = limits.iter().map(|limit| whole_units(limit, bandwidth) as u32).collect();
        (Self::new(topology.gpus(), hops, capacity), Unit { bandwidth, rounded })
    }

    /// Every hop turned around, with the limits that it had.
    pub fn reversed(&self) -> Self {
        let turn = |hop: &Hop| Hop { from: hop.to, to: hop.from, uses: hop.uses.clone() };
        Self::new(self.ranks, self.hops.iter().map(turn).collect(), self.capacity.clone())
    }

    pub fn hop(&self, from: Rank, to: Rank) -> Option<usize> {
        self.between[from * self.ranks + to]
    }

    pub fn distance(&self, from: Rank, to: Rank) -> u32 {
        self.distance[from * self.ranks + to]
    }

    pub fn farthest(&self, from: Rank, among: Ranks) -> u32 {
        among.iter().map(|to| self.distance(from, to)).max().unwrap_or(0)
    }

    /// The hops that count against each limit, in rising order.
    pub fn hops_of_limits(&self) -> Vec<Vec<usize>> {
        let mut members = vec![Vec::new(); self.capacity.len()];
        for (index, hop) in self.hops.iter().enumerate() {
            hop.uses.iter().for_each(|&(limit, _)| members[limit].push(index));
        }
        members
    }
}

/// Drops each limit that cannot bind, because a slower one covers all of its hops.
fn without_implied(mut limits: Vec<Limit>, hops: usize) -> Vec<Limit> {
    limits
        .sort_by(|a, b| a.bandwidth.total_cmp(&b.bandwidth).then(b.hops.len().cmp(&a.hops.len())));
    let mut kept: Vec<Limit> = Vec::new();
    let mut kept_on_hop = vec![Vec::new(); hops];
    for limit in limits {
        let covers = |&other: &usize| {
            let other: &Limit = &kept[other];
            !other.uneven && limit.hops.iter().all(|hop| other.hops.binary_search(hop).is_ok())
        };
        if !kept_on_hop[limit.hops[0]].iter().any(covers) {
            limit.hops.iter().for_each(|&hop| kept_on_hop[hop].push(kept.len()));
            kept.push(limit);
        }
    }
    kept
}

/// The largest unit that divides every bandwidth or, failing that, that wastes little of any.
fn fitting_unit(limits: &[Limit]) -> f64 {
    let slowest = limits.first().map_or(1.0, |limit| limit.bandwidth);
    let mut units = (1..=FINEST_CUT).map(|cut| slowest / f64::from(cut));
    let exact = units.clone().find(|&unit| worst_loss(limits, unit) <= ROUNDING_ERROR);
    let unit = exact.or_else(|| units.find(|&unit| worst_loss(limits, unit) <= TOLERATED_LOSS));
    unit.expect("the finest cut loses less than is tolerated")
}

fn whole_units(limit: &Limit, unit: f64) -> f64 {
    (limit.bandwidth / unit + ROUNDING_ERROR).floor().clamp(1.0, MAX_CAPACITY)
}

fn worst_loss(limits: &[Limit], unit: f64) -> f64 {
    let usable = |limit: &Limit| limit.bandwidth.min(MAX_CAPACITY * unit);
    let loss = |limit: &Limit| (1.0 - whole_units(limit, unit) * unit / usable(limit)).abs();
    limits.iter().map(loss).fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use collsynth_model::{LinkKind, SwitchKind, Wiring};

    use super::*;

    fn line(bandwidths: &[f64], unit: Option<f64>) -> (Vec<u32>, Unit) {
        let mut wiring = Wiring::with_gpus(bandwidths.len() + 1);
        for (from, &bandwidth) in bandwidths.iter().enumerate() {
            wiring.add_link(from, from + 1, bandwidth, LinkKind::Nvlink);
        }
        let (network, unit) = Network::of(&Topology::new(wiring).unwrap(), unit);
        (network.capacity, unit)
    }

    #[test]
    fn the_unit_is_the_largest_that_divides_every_link() {
        let exact = |bandwidth| Unit { bandwidth, rounded: false };
        assert_eq!(line(&[125.0, 150.0], None), (vec![5, 6], exact(25.0)));
        assert_eq!(line(&[50.0, 50.0], None), (vec![1, 1], exact(50.0)));
        assert_eq!(line(&[50.0, 50.0], Some(25.0)), (vec![2, 2], exact(25.0)));
    }

    #[test]
    fn links_with_no_common_unit_are_rounded_down_a_little() {
        assert_eq!(line(&[10.0, 15.7], None), (vec![2, 3], Unit { bandwidth: 5.0, rounded: true }));
    }

    #[test]
    fn parallel_switches_become_one_limit_for_each_port() {
        let mut wiring = Wiring::with_gpus(4);
        for _ in 0..6 {
            let switch = wiring.add_switch(SwitchKind::Nvswitch);
            (0..4).for_each(|gpu| wiring.join(gpu, switch, 25.0, LinkKind::Nvlink));
        }
        let (network, unit) = Network::of(&Topology::new(wiring).unwrap(), None);
        assert_eq!(network.capacity, [1; 8]);
        assert!((unit.bandwidth - 150.0).abs() < 1e-9 && !unit.rounded);
    }
}
