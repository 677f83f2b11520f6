//! For groups in lockstep, which have the same nodes. A GPU with a slow NIC, or with none, hands some
//! of its chunks to its neighbours, whatever their groups.
//!
//! A *rail* is here the GPUs that have the same place in each node, and so are of one group. Each
//! message stays on a rail. So it needs no communicator but its group's, and no spine of the network.

use std::collections::BTreeMap;

use collsynth_compile::LEG_SLACK;
use collsynth_model::Request;
use collsynth_target::{has_legs, target_of};
use itertools::{Itertools, iproduct};

use super::Layout;
use super::crossings::{Crossing, Crossings, Unit};
use super::nodes::Nodes;
use crate::{Method, Search};

const MOST_GROUPS: u64 = 48;
/// The turns of a group that are tried. With few, a NIC's share is far from whole chunks.
const TURNS: [usize; 3] = [6, 9, 15];
const LEAST_TURNS: usize = 3;
/// Every agent and every rank proves the plan, so its chunks are no finer than this allows.
const MOST_CROSSINGS: usize = 1 << 16;

pub struct Lockstep;

impl Method for Lockstep {
    fn name(&self) -> &'static str {
        "lockstep"
    }

    fn takes(&self, request: &Request) -> bool {
        let size = request.collective.group_size();
        let has_rails = |nodes: Nodes| {
            nodes
                .members
                .iter()
                .map(|gpus| gpus.iter().map(|gpu| gpu / size).collect_vec())
                .all_equal()
        };
        has_legs(request, target_of(request.runtime))
            && request.sketch.is_none()
            && Nodes::of(&request.topology).is_some_and(has_rails)
    }

    fn is_for_lockstep(&self) -> bool {
        true
    }

    fn joins_parts(&self) -> bool {
        true
    }

    fn is_pipelined(&self) -> bool {
        true
    }

    fn offer(&self, search: &mut Search) {
        let Request { topology, collective, size, .. } = search.pricing.request;
        let Some(nodes) = Nodes::of(topology).map(Nodes::with_nics_to_the_nearest) else { return };
        let others = nodes.count() - 1;
        // A longer pipeline fills sooner, and each of its groups costs a few launches.
        let groups = (size >> 20).isqrt().clamp(1, MOST_GROUPS) as usize;
        let shape = |turns_in_a_group: usize| {
            let turns = (groups * turns_in_a_group).min(MOST_CROSSINGS / nodes.gpus());
            let pieces = (turns / others).max(1);
            (pieces, (pieces * others).div_ceil(groups).max(LEAST_TURNS))
        };
        let mut left = search.effort.transfers;
        for (pieces, turns_in_a_group) in TURNS.map(shape).into_iter().unique() {
            let crossings =
                Dealer::new(&nodes, collective.group_size(), pieces).deal(turns_in_a_group);
            let schedule = Layout { collective, nodes: &nodes }.schedule(&crossings, pieces, 1);
            left = left.saturating_sub(2 * schedule.transfers.len());
            search.add(self, [schedule]);
            if left == 0 {
                break;
            }
        }
    }
}

/// A chunk on its way from one node to another, on its owner's rail or on another.
#[derive(Clone, Copy)]
struct Passage {
    nodes: [usize; 2],
    piece: usize,
    own_rail: usize,
    rail: usize,
}

/// Keeps what each NIC has carried, each way, near to an even deal.
struct Dealer<'a> {
    nodes: &'a Nodes<'a>,
    group_size: usize,
    pieces: usize,
    /// In chunks: by way, node and rail.
    carried: [Vec<Vec<f64>>; 2],
}

impl<'a> Dealer<'a> {
    fn new(nodes: &'a Nodes<'a>, group_size: usize, pieces: usize) -> Self {
        let none = vec![vec![0.0; nodes.members[0].len()]; nodes.count()];
        Self { nodes, group_size, pieces, carried: [none.clone(), none] }
    }

    /// In a turn each GPU has one piece for one node, and each node hears from one other.
    fn deal(mut self, turns_in_a_group: usize) -> Crossings {
        let (count, rails) = (self.nodes.count(), self.nodes.members[0].len());
        // Two nodes may have few good rails in common, so a group has as many peers as it can.
        let turns = iproduct!(0..self.pieces, 1..count).collect_vec();
        let slowest = (0..count).map(|node| self.nodes.rate(node)).fold(f64::INFINITY, f64::min);
        let (mut all, mut dealt) = (Vec::new(), 0);
        for (turns, step) in turns.chunks(turns_in_a_group).zip(1..) {
            let passage = |(from, own_rail, &(piece, shift))| Passage {
                nodes: [from, (from + shift) % count],
                piece,
                own_rail,
                rail: own_rail,
            };
            let mut passages = iproduct!(0..count, 0..rails, turns).map(passage).collect_vec();
            passages.iter().for_each(|it| self.carry(it, 1.0));
            dealt += turns.len();
            self.relieve(&mut passages, (dealt * rails) as f64 / slowest);
            all.extend(passages.iter().map(|it| {
                let [near, far] = it.nodes.map(|node| self.nodes.members[node][it.rail]);
                let unit = self.unit(self.nodes.members[it.nodes[0]][it.own_rail], it.piece);
                Crossing { step, unit, near, far }
            }));
        }
        self.with_handovers(all)
    }

    fn unit(&self, owner: usize, piece: usize) -> Unit {
        Unit { owner, piece, chunk: (owner * self.pieces + piece) as u32 }
    }

    fn carry(&mut self, passage: &Passage, chunks: f64) {
        (0..2).for_each(|way| self.carried[way][passage.nodes[way]][passage.rail] += chunks);
    }

    /// The time of the busier of the two NICs on this rail, with this many more chunks.
    fn time(&self, nodes: [usize; 2], rail: usize, more: f64) -> f64 {
        let [sending, receiving] = [0, 1].map(|way| {
            let gpu = self.nodes.members[nodes[way]][rail];
            (self.carried[way][nodes[way]][rail] + more) / self.nodes.rates[gpu]
        });
        sending.max(receiving)
    }

    /// Moves chunks off the NICs that need longer than `fair`, while another rail would be done sooner.
    /// The busiest go first, so that they have the choice.
    fn relieve(&mut self, passages: &mut [Passage], fair: f64) {
        const ROUNDING: f64 = 1.0 + 1e-6;
        let mut moved = true;
        while std::mem::take(&mut moved) {
            let time = |dealer: &Self, it: &Passage| dealer.time(it.nodes, it.rail, 0.0);
            let late = passages.iter_mut().filter(|it| time(self, it) > fair * ROUNDING);
            let mut late = late.collect_vec();
            late.sort_by(|a, b| time(self, b).total_cmp(&time(self, a)));
            for passage in late {
                let rails = 0..self.nodes.members[0].len();
                let times = rails.map(|rail| (rail, self.time(passage.nodes, rail, 1.0)));
                let (rail, then) =
                    times.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there is a rail");
                if time(self, passage) > fair.max(then) * ROUNDING {
                    self.carry(passage, -1.0);
                    passage.rail = rail;
                    self.carry(passage, 1.0);
                    moved = true;
                }
            }
        }
    }

    /// A GPU is given another's chunk once, in the step before it first sends it.
    fn with_handovers(&self, all: Vec<Crossing>) -> Crossings {
        let units = iproduct!(0..self.nodes.gpus(), 0..self.pieces);
        let mut at_home =
            units.map(|(gpu, piece)| (self.unit(gpu, piece), LEG_SLACK)).collect_vec();
        let mut handed = BTreeMap::new();
        for &Crossing { step, unit, near, .. } in all.iter().filter(|it| it.near != it.unit.owner) {
            if near / self.group_size == unit.owner / self.group_size {
                let first = &mut at_home[unit.chunk as usize].1;
                *first = (step - 1).min(*first);
            } else {
                handed.entry((unit.chunk, near)).or_insert((unit, near, step - 1));
            }
        }
        let groups = all.last().map_or(0, |last| last.step);
        Crossings { groups, all, at_home, handed: handed.into_values().collect() }
    }
}
