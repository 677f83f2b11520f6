//! For nodes on a network, equal or not. Each chunk crosses the network once for each node that it
//! must reach or leave, and all else happens inside the nodes. A node's GPUs share its crossings in
//! proportion to their NICs.
//!
//! A large call crosses in groups, a few peers at a time, so that the nodes pass one group on while
//! the next is under way.

mod collectives;
mod crossings;
mod nodes;
mod shape;

use collsynth_compile::LEG_SLACK;
use collsynth_model::{Arrival, Kind, Rank, Request, Schedule, Transfer};
use itertools::Itertools;

pub use self::collectives::RailCollectives;
use self::crossings::{Crossing, Crossings, Unit};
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
                let schedule = schedule(request, &nodes, &shape);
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

fn schedule(request: &Request, nodes: &Nodes, shape: &Shape) -> Schedule {
    let (Shape { owned, waves, .. }, crossings) = (shape, shape.crossings(nodes));
    let collective = request.collective.clone();
    let (chunks, transfers) = match collective.kind() {
        Kind::Allgather => (owned[0], outward(nodes, &crossings).collect()),
        Kind::ReduceScatter => (owned[0], inward(nodes, &crossings).collect()),
        Kind::Alltoall => (owned[0], exchange(nodes, &crossings, owned[0])),
        _ => (crossings.at_home.len() * waves, allreduce(nodes, &crossings, *waves as u32)),
    };
    Schedule { collective, chunks: chunks as u32, transfers }
}

/// One wave is summed while the one before is passed out.
fn allreduce(nodes: &Nodes, crossings: &Crossings, waves: u32) -> Vec<Transfer> {
    let (groups, chunks) = (crossings.groups, crossings.at_home.len() as u32);
    let later = |it: Transfer| Transfer { step: it.step + groups + 2 * LEG_SLACK - 1, ..it };
    let first = inward(nodes, crossings).chain(outward(nodes, crossings).map(later)).collect_vec();
    let in_wave = |(wave, it): (u32, &Transfer)| Transfer {
        step: it.step + wave * groups,
        chunk: it.chunk + wave * chunks,
        ..*it
    };
    (0..waves).cartesian_product(&first).map(in_wave).collect()
}

/// An allgather's transfers.
fn outward(nodes: &Nodes, crossings: &Crossings) -> impl Iterator<Item = Transfer> {
    let copy = move |step: u32, from: Rank, to: Rank, chunk: u32| Transfer {
        step,
        from,
        to,
        chunk,
        arrival: Arrival::Copy,
    };
    let spread =
        move |step, from, chunk| nodes.neighbours(from).map(move |to| copy(step, from, to, chunk));
    let at_home = crossings
        .at_home
        .iter()
        .flat_map(move |&(unit, step)| spread(step, unit.owner, unit.chunk));
    let abroad = crossings.all.iter().flat_map(move |&Crossing { step, unit, near, far }| {
        spread(step + LEG_SLACK, far, unit.chunk).chain([copy(step, near, far, unit.chunk)])
    });
    at_home.chain(abroad)
}

/// A reduce-scatter is an allgather run backwards.
fn inward(nodes: &Nodes, crossings: &Crossings) -> impl Iterator<Item = Transfer> {
    let last = crossings.groups + LEG_SLACK;
    outward(nodes, crossings).map(move |Transfer { step, from, to, chunk, .. }| Transfer {
        step: last - step,
        from: to,
        to: from,
        chunk,
        arrival: Arrival::Reduce,
    })
}

/// An alltoall goes the way of a reduce-scatter, with a chunk of each sender in the place of their
/// sum. All that a node has for one GPU crosses as one message.
fn exchange(nodes: &Nodes, crossings: &Crossings, pieces: usize) -> Vec<Transfer> {
    let mut transfers = Vec::new();
    let mut hop = |step: u32, sender: Rank, unit: Unit, from: Rank, to: Rank| {
        let chunk = (sender * nodes.gpus() * pieces) as u32 + unit.chunk;
        transfers.extend((from != to).then_some(Transfer {
            step,
            from,
            to,
            chunk,
            arrival: Arrival::Copy,
        }));
    };
    for &Crossing { step, unit, near, far } in &crossings.all {
        for sender in nodes.neighbours(far).chain([far]) {
            hop(step, sender, unit, sender, far);
            hop(step + LEG_SLACK, sender, unit, far, near);
            hop(step + LEG_SLACK + 1, sender, unit, near, unit.owner);
        }
    }
    for &(unit, _) in &crossings.at_home {
        for sender in nodes.neighbours(unit.owner) {
            hop(crossings.groups, sender, unit, sender, unit.owner);
        }
    }
    transfers
}
