//! For nodes on a network, equal or not. Each chunk crosses the network once for each node that it
//! must reach or leave, and all else happens inside the nodes. A node's GPUs share its crossings in
//! proportion to their NICs.
//!
//! A large call crosses in groups, a few peers at a time, so that the nodes pass one group on while
//! the next is under way.

mod collectives;
mod crossings;
mod lockstep;
mod nodes;
mod shape;

use collsynth_compile::LEG_SLACK;
use collsynth_model::{Arrival, Collective, Kind, Rank, Request, Schedule, Transfer};
use itertools::Itertools;

pub use self::collectives::RailCollectives;
use self::crossings::{Crossing, Crossings, Unit};
pub use self::lockstep::Lockstep;
use self::nodes::Nodes;
use self::shape::Shape;
use crate::{Method, Search};

pub struct Rails;

impl Method for Rails {
    fn name(&self) -> &'static str {
        "rails"
    }

    fn takes(&self, request: &Request) -> bool {
        !request.collective.kind().has_root() && Nodes::of(&request.topology).is_some()
    }

    fn joins_parts(&self) -> bool {
        true
    }

    fn is_pipelined(&self) -> bool {
        true
    }

    fn offer(&self, search: &mut Search) {
        let request = search.pricing.request;
        let Some(nodes) = Nodes::of(&request.topology) else { return };
        // Where a runtime overlaps by itself, equal nodes have `hierarchical`.
        if search.pricing.has_legs() || !nodes.are_equal() || request.method.is_some() {
            let mut left = 2 * search.effort.transfers;
            for shape in Shape::best(&search.pricing, &nodes) {
                let layout = Layout { collective: &request.collective, nodes: &nodes };
                let schedule =
                    layout.schedule(&shape.crossings(&nodes), shape.owned[0], shape.waves);
                let transfers = schedule.transfers.len();
                search.add(self, [schedule]);
                left = left.saturating_sub(transfers);
                if left < transfers {
                    break;
                }
            }
        }
    }
}

/// Turns crossings into a collective's transfers.
#[derive(Clone, Copy)]
struct Layout<'a> {
    collective: &'a Collective,
    nodes: &'a Nodes<'a>,
}

impl Layout<'_> {
    /// Each part has `pieces` chunks. An allreduce has a chunk for each unit of a group, in each wave.
    fn schedule(self, crossings: &Crossings, pieces: usize, waves: usize) -> Schedule {
        let collective = self.collective.clone();
        let (chunks, transfers) = match collective.kind() {
            Kind::Allgather => (pieces, self.outward(crossings).collect()),
            Kind::ReduceScatter => (pieces, self.inward(crossings).collect()),
            Kind::Alltoall => (pieces, self.exchange(crossings, pieces)),
            _ => {
                let units = crossings.at_home.len() / collective.groups();
                (units * waves, self.allreduce(crossings, units as u32, waves as u32))
            }
        };
        Schedule { collective, chunks: chunks as u32, transfers }
    }

    /// The GPUs of this one's node that are in the group of the unit's owner.
    fn members(self, gpu: Rank, unit: Unit) -> impl Iterator<Item = Rank> {
        let group = self.collective.group_of(unit.owner);
        self.nodes.node_of(gpu).iter().copied().filter(move |other| group.contains(other))
    }

    /// One wave is summed while the one before is passed out.
    fn allreduce(self, crossings: &Crossings, units: u32, waves: u32) -> Vec<Transfer> {
        let groups = crossings.groups;
        let later = |it: Transfer| Transfer { step: it.step + groups + 2 * LEG_SLACK - 1, ..it };
        let first = self.inward(crossings).chain(self.outward(crossings).map(later)).collect_vec();
        let in_wave = |(wave, it): (u32, &Transfer)| Transfer {
            step: it.step + wave * groups,
            chunk: (it.chunk / units * waves + wave) * units + it.chunk % units,
            ..*it
        };
        (0..waves).cartesian_product(&first).map(in_wave).collect()
    }

    /// An allgather's transfers.
    fn outward(self, crossings: &Crossings) -> impl Iterator<Item = Transfer> {
        let copy = move |step: u32, from: Rank, to: Rank, unit: Unit| Transfer {
            step,
            from,
            to,
            chunk: unit.chunk,
            arrival: Arrival::Copy,
        };
        let spread = move |step, from, unit| {
            let others = self.members(from, unit).filter(move |&to| to != from);
            others.map(move |to| copy(step, from, to, unit))
        };
        let at_home =
            crossings.at_home.iter().flat_map(move |&(unit, step)| spread(step, unit.owner, unit));
        let handed =
            crossings.handed.iter().map(move |&(unit, to, step)| copy(step, unit.owner, to, unit));
        let abroad = crossings.all.iter().flat_map(move |&Crossing { step, unit, near, far }| {
            spread(step + LEG_SLACK, far, unit).chain([copy(step, near, far, unit)])
        });
        at_home.chain(handed).chain(abroad)
    }

    /// A reduce-scatter is an allgather run backwards.
    fn inward(self, crossings: &Crossings) -> impl Iterator<Item = Transfer> {
        let last = crossings.groups + LEG_SLACK;
        self.outward(crossings).map(move |Transfer { step, from, to, chunk, .. }| Transfer {
            step: last - step,
            from: to,
            to: from,
            chunk,
            arrival: Arrival::Reduce,
        })
    }

    /// An alltoall goes the way of a reduce-scatter, with a chunk of each sender in the place of
    /// their sum. All that a node has for one GPU crosses as one message.
    fn exchange(self, crossings: &Crossings, pieces: usize) -> Vec<Transfer> {
        let (mut transfers, chunks) = (Vec::new(), (self.collective.group_size() * pieces) as u32);
        let mut hop = |step: u32, sender: Rank, unit: Unit, from: Rank, to: Rank| {
            let (chunk, arrival) = (sender as u32 * chunks + unit.chunk % chunks, Arrival::Copy);
            transfers.extend((from != to).then_some(Transfer { step, from, to, chunk, arrival }));
        };
        for &Crossing { step, unit, near, far } in &crossings.all {
            for sender in self.members(far, unit) {
                hop(step, sender, unit, sender, far);
                hop(step + LEG_SLACK, sender, unit, far, near);
                hop(step + LEG_SLACK + 1, sender, unit, near, unit.owner);
            }
        }
        for &(unit, _) in &crossings.at_home {
            for sender in self.members(unit.owner, unit) {
                hop(crossings.groups, sender, unit, sender, unit.owner);
            }
        }
        transfers
    }
}
