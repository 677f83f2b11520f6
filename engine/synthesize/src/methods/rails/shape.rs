//! Into how many chunks, groups and waves a call is cut. The choice is the best by a rough time.

use std::rc::Rc;

use collsynth_model::{Kind, Protocol};
use collsynth_simulate::Costs;
use collsynth_target::{MOST_TRANSFERS, Pricing};
use itertools::{Itertools, iproduct};

use super::crossings::{Crossings, Unit};
use super::nodes::Nodes;

/// Eight groups and a part are in scratch at once, so one should bring a GPU no more than this.
const MOST_GROUP_BYTES: f64 = (13 << 20) as f64;
const MOST_GROUPS: usize = 96;
const MOST_WAVES: usize = 16;
/// The chunks that a GPU may own in all waves together: the first figure in any cluster, and up to
/// the second while the schedule has no more transfers than the third.
const OWNED: (usize, usize, usize) = (4, 24, 600_000);
/// Each of those adds this share to the time, for the kernel's tables and for our own work.
const OWNED_SURCHARGE: f64 = 0.002;
/// By how many times its node's lack of bandwidth a GPU's share of an allreduce may be cut.
const CUTS: [f64; 4] = [0.0, 1.5, 3.0, 8.0];
/// A launch with its first and last step costs about this many bare launches.
const LAUNCHES_IN_A_LEG: f64 = 5.0;
/// Messages are started unevenly, so their starts must take well less time than their data.
const POSTING_HEADROOM: f64 = 1.5;

/// On unequal nodes the rough time cannot tell how evenly the groups load the NICs. So the best shapes
/// are dealt out, within these two limits, and the best of those are offered.
const MOST_DEALT: usize = 48;
const MOST_CROSSINGS_DEALT: usize = 100_000;
const MOST_OFFERED: usize = 8;
/// Neighbouring groups overlap, which hides the rest.
const UNEVENNESS_SHOWN: f64 = 0.4;

pub struct Shape {
    /// The chunks of each GPU: those of its part, or in an allreduce those that it sums in a wave.
    pub owned: Rc<[usize]>,
    /// A turn gives each GPU of a node one chunk. This many make a group on the busiest node.
    pub turns_in_a_group: usize,
    pub waves: usize,
}

/// What it takes the network to carry one wave of the whole size, in microseconds.
#[derive(Clone, Copy)]
struct Load {
    one_way_us: f64,
    /// For an allreduce's two ways at once. A GPU with few chunks of its own gains by that.
    both_ways_us: f64,
    most_turns: usize,
    /// What a GPU carries in a turn.
    turn_bytes: f64,
}

impl Shape {
    /// The most promising first. Equal nodes get one, and none if any schedule would be too large.
    pub fn best(pricing: &Pricing, nodes: &Nodes) -> Vec<Self> {
        let mut all = Self::timed(pricing, nodes);
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        if nodes.are_equal() {
            return all.into_iter().map(|(_, shape)| shape).take(1).collect();
        }
        let mut left = MOST_CROSSINGS_DEALT;
        let distinct = all.into_iter().unique_by(|(_, it)| (it.owned.clone(), it.turns_in_a_group));
        let afforded = distinct.take(MOST_DEALT).take_while_inclusive(|(_, shape)| {
            left = left.saturating_sub(shape.owned.iter().sum::<usize>() * nodes.count());
            left > 0
        });
        let refined = afforded.map(|(time_us, shape)| {
            (time_us * (1.0 + UNEVENNESS_SHOWN * shape.crossings(nodes).unevenness(nodes)), shape)
        });
        refined
            .sorted_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, shape)| shape)
            .take(MOST_OFFERED)
            .collect()
    }

    pub fn crossings(&self, nodes: &Nodes) -> Crossings {
        // A GPU's chunks are neighbours, so that they can travel as one message.
        let pieces = (0..)
            .zip(&*self.owned)
            .flat_map(|(owner, &owned)| (0..owned).map(move |piece| (owner, piece)));
        let units = pieces
            .zip(0..)
            .map(|((owner, piece), chunk)| Unit { owner, piece, chunk })
            .collect_vec();
        let in_groups = nodes.in_groups_of(self.turns_in_a_group);
        Crossings::deal(in_groups.as_ref().unwrap_or(nodes), &units, self.turns_in_a_group)
    }

    /// With their rough times. Of those that differ only in their waves, it has the best.
    fn timed(pricing: &Pricing, nodes: &Nodes) -> Vec<(f64, Self)> {
        let kind = pricing.request.collective.kind();
        let passes = if matches!(kind, Kind::Allreduce | Kind::Alltoall) { 2 } else { 1 };
        let transfers = passes * nodes.gpus().pow(2);
        let most_owned =
            (OWNED.2 / transfers).clamp(OWNED.0, OWNED.1).min(MOST_TRANSFERS / transfers);
        let is_uneven = kind == Kind::Allreduce && !nodes.are_equal();
        let most_waves = if is_uneven && pricing.has_legs() { MOST_WAVES } else { 1 };
        let (clock, mut all) = (Clock::new(pricing, nodes), Vec::new());
        for (each, &cut) in
            iproduct!(1..=most_owned, if is_uneven { &CUTS[..] } else { &CUTS[..1] })
        {
            let owned = Rc::<[usize]>::from(if is_uneven {
                shares(nodes, each, cut)
            } else {
                vec![each; nodes.gpus()]
            });
            let load = Load::of(pricing, nodes, &owned);
            // A runtime without legs overlaps by itself.
            let least_turns =
                load.most_turns.div_ceil(if pricing.has_legs() { MOST_GROUPS } else { 1 });
            for turns_in_a_group in least_turns..=load.most_turns {
                let in_groups = nodes.in_groups_of(turns_in_a_group);
                let load = in_groups.map_or(load, |nodes| Load::of(pricing, &nodes, &owned));
                let timed = (1..=most_waves.min(most_owned / each)).map(|waves| {
                    let surcharge = 1.0 + OWNED_SURCHARGE * (each * waves) as f64;
                    let shape = Self { owned: owned.clone(), turns_in_a_group, waves };
                    (clock.time_us(&load, turns_in_a_group, waves) * surcharge, shape)
                });
                all.extend(timed.min_by(|a, b| a.0.total_cmp(&b.0)));
            }
        }
        all
    }
}

/// The chunks that each GPU sums, if the best placed has `most`.
fn shares(nodes: &Nodes, most: usize, cut: f64) -> Vec<usize> {
    let rates = (0..nodes.count()).map(|node| nodes.rate(node)).collect_vec();
    let fastest = rates.iter().copied().fold(0.0, f64::max);
    let weight = |(gpu, rate): (usize, &f64)| {
        rate * (1.0 - cut * (1.0 - rates[nodes.topology.domain_of(gpu)] / fastest)).max(0.0)
    };
    let weights = nodes.rates.iter().enumerate().map(weight).collect_vec();
    let heaviest = weights.iter().copied().fold(0.0, f64::max);
    weights.iter().map(|weight| (most as f64 * weight / heaviest).round() as usize).collect()
}

impl Load {
    /// A node carries the other nodes' chunks one way, and its own the other way, once for each node.
    fn of(pricing: &Pricing, nodes: &Nodes, owned: &[usize]) -> Self {
        let (chunks, others) = (owned.iter().sum::<usize>(), nodes.count() - 1);
        // An alltoall has a chunk of each of the node's GPUs where the others have one.
        let is_alltoall = pricing.request.collective.kind() == Kind::Alltoall;
        let copies = if is_alltoall { nodes.gpus() as f64 / nodes.count() as f64 } else { 1.0 };
        let turn_bytes = copies * pricing.request.size as f64 / chunks as f64;
        let mut load = Self { one_way_us: 0.0, both_ways_us: 0.0, most_turns: 1, turn_bytes };
        for (node, gpus) in nodes.members.iter().enumerate() {
            let own: usize = gpus.iter().map(|&gpu| owned[gpu]).sum();
            let turns = nodes.turns(node, chunks - own);
            let [theirs_us, ours_us] = [turns as f64 * nodes.carriers(node), (own * others) as f64]
                .map(|chunks| chunks * turn_bytes / nodes.rate(node) / 1e3);
            load.one_way_us = load.one_way_us.max(theirs_us).max(ours_us);
            load.both_ways_us = load.both_ways_us.max(theirs_us + ours_us);
            load.most_turns = load.most_turns.max(turns);
        }
        load
    }
}

struct Clock {
    kind: Kind,
    /// What the links inside a node need for one way: in all, and for the other nodes' chunks.
    kernel_us: f64,
    abroad_us: f64,
    leg_us: f64,
    /// What it takes a GPU to start a message.
    message_us: f64,
    other_nodes: usize,
}

impl Clock {
    fn new(pricing: &Pricing, nodes: &Nodes) -> Self {
        let (request, count) = (pricing.request, nodes.count() as f64);
        let costs = Costs::new(pricing.target.costs(), &request.topology, Protocol::Simple);
        let passed_on = 1.0 - count / nodes.gpus() as f64;
        let kernel_us = request.size as f64 * passed_on / nodes.rate_inside() / 1e3;
        Self {
            kind: request.collective.kind(),
            kernel_us,
            abroad_us: kernel_us * (1.0 - 1.0 / count),
            leg_us: LAUNCHES_IN_A_LEG * costs.launch_us(0),
            message_us: costs.peer_us(),
            other_nodes: nodes.count() - 1,
        }
    }

    fn time_us(&self, load: &Load, turns_in_a_group: usize, waves: usize) -> f64 {
        let &Self { kind, kernel_us, abroad_us, leg_us, message_us, other_nodes } = self;
        let groups = load.most_turns.div_ceil(turns_in_a_group);
        // The shares of a wave that its longest group has, and its first.
        let [longest, first] =
            [turns_in_a_group, load.most_turns - (groups - 1) * turns_in_a_group]
                .map(|turns| turns as f64 / load.most_turns as f64);
        let (groups, waves) = (groups as f64, waves as f64);
        // Where scratch is too small for the groups, all runs again for each tile.
        let in_scratch = if kind == Kind::Allgather { 0.0 } else { load.turn_bytes / waves };
        let tiles = (in_scratch * turns_in_a_group as f64 / MOST_GROUP_BYTES).ceil().max(1.0);
        let leg_us = tiles * leg_us;
        let posting_us = tiles * groups * turns_in_a_group.min(other_nodes) as f64 * message_us;
        if waves > 1.0 {
            let links_us = load.both_ways_us + (2.0 * load.one_way_us - load.both_ways_us) / waves;
            let ends_us = 2.0 * abroad_us.max(load.one_way_us) * longest / waves;
            let kernel_us = 2.0 * kernel_us + ((waves + 1.0) * groups + 4.0) * leg_us;
            let posting_us = POSTING_HEADROOM * 2.0 * waves * posting_us;
            return links_us.max(kernel_us).max(posting_us) + ends_us;
        }
        // A node passes its own chunks round while the first group is under way.
        let network_us = load.one_way_us.max(POSTING_HEADROOM * posting_us) + posting_us * longest;
        let by_kernel_us = kernel_us.max(network_us * first + abroad_us) + (groups + 1.0) * leg_us;
        let by_network_us = network_us + abroad_us * longest + (2.0 + groups / 8.0) * leg_us;
        by_kernel_us.max(by_network_us) * if kind == Kind::Allreduce { 2.0 } else { 1.0 }
    }
}
