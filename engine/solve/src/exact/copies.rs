//! The core problem: chunks that each start on one rank and must be copied to some others.
//! Sums that end on one rank are this problem on the reversed network, played backwards.

use std::sync::Arc;

use collsynth_model::{Arrival, Rank, Transfer};
use rustc_hash::FxHashSet;

use super::network::Network;
use super::ranks::Ranks;

#[derive(Clone, Debug)]
pub struct Demand {
    pub source: Rank,
    /// The ranks that must end up with the chunks. The source may be one of them.
    pub targets: Ranks,
    pub chunks: Vec<u32>,
}

impl Demand {
    pub fn receivers(&self) -> Ranks {
        self.targets - Ranks::only(self.source)
    }
}

#[derive(Clone, Debug)]
pub struct Copies {
    pub network: Arc<Network>,
    pub demands: Vec<Demand>,
}

impl Copies {
    /// The demands that need a transfer.
    pub fn moving(&self) -> impl Iterator<Item = &Demand> {
        self.demands.iter().filter(|demand| !demand.receivers().is_empty())
    }

    /// The hops and steps in which a chunk from `source` can be on its way to one of `receivers`.
    pub fn useful_sends(&self, source: Rank, receivers: Ranks, steps: u32) -> Vec<(usize, u32)> {
        let network = &self.network;
        let mut sends = Vec::new();
        for (index, hop) in network.hops.iter().enumerate().filter(|(_, hop)| hop.to != source) {
            let onward = receivers - Ranks::only(hop.from);
            let left = onward.iter().map(|target| network.distance(hop.to, target)).min();
            let end = left.map_or(0, |left| steps.saturating_sub(left));
            sends.extend((network.distance(source, hop.from)..end).map(|step| (index, step)));
        }
        sends
    }

    pub fn transfer(&self, chunk: u32, hop: usize, step: u32) -> Transfer {
        let hop = &self.network.hops[hop];
        Transfer { step, from: hop.from, to: hop.to, chunk, arrival: Arrival::Copy }
    }

    /// Drops the transfers that repeat an earlier one, and those that lead to no target.
    pub fn tidy(&self, mut transfers: Vec<Transfer>) -> Vec<Transfer> {
        transfers.sort_unstable();
        let mut received = FxHashSet::default();
        transfers.retain(|transfer| received.insert((transfer.chunk, transfer.to)));
        let mut wanted = FxHashSet::default();
        for demand in self.moving() {
            wanted
                .extend(itertools::iproduct!(demand.chunks.iter().copied(), demand.targets.iter()));
        }
        transfers.reverse();
        transfers.retain(|transfer| {
            let needed = wanted.contains(&(transfer.chunk, transfer.to));
            if needed {
                wanted.insert((transfer.chunk, transfer.from));
            }
            needed
        });
        transfers
    }
}

/// Turns copies on the reversed network into sums on the real one.
pub fn played_backwards(mut transfers: Vec<Transfer>, steps: u32) -> Vec<Transfer> {
    for transfer in &mut transfers {
        std::mem::swap(&mut transfer.from, &mut transfer.to);
        transfer.step = steps - 1 - transfer.step;
        transfer.arrival = Arrival::Reduce;
    }
    transfers
}
