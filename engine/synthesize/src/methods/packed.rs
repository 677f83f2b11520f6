//! The methods that pack a tree or a path for each chunk into the links: on which graphs, and with
//! how many chunks.

use std::ops::Range;

use collsynth_model::{Kind, Request, Schedule};
use fastrand::Rng;
use itertools::Itertools;

use super::overlay::Overlay;
use super::packing::Packing;
use super::paths::{self, Paths};
use super::prices::Prices;
use super::trees::Trees;
use crate::search::{Candidate, Effort, first_options};
use crate::{Method, Search};

/// The chunks per part that are tried: all that are few, and then those that many counts divide.
const LADDER: [u32; 17] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 20, 24, 32, 48, 64, 96];
/// A GPU has no blocks for more peers. Up to here, all routes are tried beside the thinned ones.
const WHOLE_GRAPH_PEERS: usize = 63;
/// A second packing doubles the work, so it needs this much to gain: twice the quick stage's gap.
const WORTH_ANOTHER: f64 = 0.035;
/// Within this factor of their links' time, a family's thread blocks are enough for them.
const KEEPS_UP: f64 = 1.1;
/// Across a network each message costs, and a packing has many. On more GPUs than the second figure,
/// it is not tried against a family whose links need at most this many times the bound.
const LIGHT_ENOUGH: (f64, usize) = (1.25, 15);
/// Where trees branch, the time to prove an allreduce grows with its transfers times their depth.
/// Beyond this product, only some GPUs get trees.
const MOST_TREE_WORK: u32 = 1 << 23;
/// Beside a family with the least load, a packing seldom wins, so it gets one part in this many of
/// the work.
const MINOR_SHARE: usize = 8;
/// Where the links' time is about this many times the latency, packings with equal loads and hops
/// differ by a tenth or more in time. Below, only hops count, and above, only loads.
const MIDDLING: Range<f64> = 0.2..30.0;
/// Transfers times GPUs, of packings that take no more than some tens of milliseconds.
const MOST_RESTARTED: usize = 200_000;

#[derive(PartialEq)]
pub enum Packed {
    Trees,
    Flow,
}

impl Method for Packed {
    fn name(&self) -> &'static str {
        if *self == Self::Trees { "trees" } else { "flow" }
    }

    fn takes(&self, request: &Request) -> bool {
        let by_paths = paths::has_one_receiver_per_chunk(&request.collective);
        request.topology.gpus() == 1 || by_paths == (*self == Self::Flow)
    }

    fn offer(&self, search: &mut Search) {
        let (pricing, topology) = (&search.pricing, &search.pricing.request.topology);
        if topology.gpus() == 1 {
            let collective = pricing.request.collective.clone();
            return search.add(self, [Schedule { collective, chunks: 1, transfers: Vec::new() }]);
        }
        let is_light = |known: &Candidate| known.link_us <= LIGHT_ENOUGH.0 * pricing.limit.link_us;
        let is_large = pricing.request.topology.gpus() > LIGHT_ENOUGH.1;
        if pricing.has_legs() && is_large && search.candidates().iter().any(is_light) {
            return;
        }
        // Beside a family at the bound, a packing can win only by fewer hops, and the first has the
        // fewest. But below two hops for each pass over the data it is all-pairs, a family too.
        let passes = if pricing.request.collective.kind() == Kind::Allreduce { 2 } else { 1 };
        let has_least_load =
            |known: &Candidate| !search.effort.could_save(pricing.limit.link_us, known.link_us);
        let work = match fewest_hops_at_bound(search) {
            Some(hops) if hops <= 2 * passes => return,
            Some(_) => 0,
            None if search.candidates().iter().any(has_least_load) => {
                search.effort.work / MINOR_SHARE
            }
            None => search.effort.work,
        };
        // The other half of the time is for compiling what is found.
        let effort = &Effort { work, ..search.effort.with_share_of_time(0.5) };
        let thinned = Overlay::thinned(topology);
        let packing = Packing { pricing, overlay: &thinned, effort };
        let mut found = self.pack(&packing);
        if work > 0 && depends_on_chance(&found) {
            for seed in (1..=effort.restarts).map(|restart| effort.seed + 100 * restart) {
                let effort = &Effort { seed, patience: effort.patience / 3, ..*effort };
                found.extend(self.pack(&Packing { effort, ..packing }));
            }
        }
        let has_few_peers = |gpu| topology.peers(gpu).nth(WHOLE_GRAPH_PEERS).is_none();
        if (0..topology.gpus()).all(has_few_peers) && is_far_from_bound(&packing, &found) {
            let whole = Overlay::whole(topology);
            if whole.edges.len() > thinned.edges.len() {
                found.extend(self.pack(&Packing { overlay: &whole, ..packing }));
            }
        }
        search.add(self, found.into_iter().map(|candidate| candidate.schedule));
    }
}

fn depends_on_chance(found: &[Candidate]) -> bool {
    let size = |it: &Candidate| it.schedule.transfers.len() * it.schedule.collective.ranks();
    found.iter().map(size).sum::<usize>() <= MOST_RESTARTED
        && found.iter().any(|it| MIDDLING.contains(&(it.link_us / it.latency_us)))
}

fn is_far_from_bound(packing: &Packing, found: &[Candidate]) -> bool {
    packing.could_gain(found, packing.pricing.limit.bandwidth.algbw, WORTH_ANOTHER)
}

/// Of the schedules so far that are sure enough to reach the bound. The deep stage takes none for
/// that.
fn fewest_hops_at_bound(search: &Search) -> Option<u32> {
    let Search { pricing, effort, .. } = search;
    // The guess holds only where tiles pipeline freely, and never for a chain from one root.
    let has_root = pricing.request.collective.kind().has_root();
    if pricing.target.costs().cuts_messages || has_root || effort.deadline.is_some() {
        return None;
    }
    let is_at_bound = |known: &&Candidate| {
        let keeps_up = |&(_, guess_us): &(_, f64)| guess_us <= KEEPS_UP * known.ideal_us();
        !effort.could_save(pricing.limit.time_us, known.ideal_us())
            && first_options(pricing, known, effort.gap).iter().any(keeps_up)
    };
    let mut by_hops = search.candidates().iter().sorted_by_key(|known| known.traffic.steps());
    by_hops.find(is_at_bound).map(|known| known.traffic.steps())
}

impl Packed {
    fn pack(&self, packing: &Packing) -> Vec<Candidate> {
        let (overlay, collective) = (packing.overlay, &packing.pricing.request.collective);
        let gpus = collective.ranks() as u32;
        let affordable = |transfers_per_chunk: usize| {
            let most = (packing.effort.transfers / transfers_per_chunk) as u32;
            LADDER.into_iter().take_while(move |&chunks| chunks == 1 || chunks <= most)
        };
        if *self == Self::Flow {
            let hops =
                |it: &paths::Demand| usize::from(overlay.hops[it.from as usize][it.to as usize]);
            let may_alias = packing.pricing.target.options(packing.pricing.request).may_alias();
            let ladder = affordable(paths::demands(collective, 1).iter().map(hops).sum());
            return packing.search(ladder, |chunks, prices, rng| {
                Paths::new(overlay, collective, chunks, may_alias, prices, rng)
            });
        }
        let start = |chunks, prices: &mut Prices, rng: &mut Rng| {
            Trees::new(overlay, collective, chunks, prices, rng)
        };
        let per_root = affordable(collective.ranks() * collective.ranks());
        match collective.kind() {
            // Trees at every GPU suit even machines. Elsewhere a few central ones can be better.
            Kind::Allreduce => {
                let depth = overlay.hops.iter().flatten().max().map_or(1, |&hops| u32::from(hops));
                let most_roots = MOST_TREE_WORK / (2 * gpus * depth);
                let branches = overlay.leaving.iter().any(|peers| peers.len() > 2);
                let mut found = match most_roots >= gpus || !branches {
                    true => packing.search(per_root.map(|chunks| chunks * gpus), start),
                    false => packing.search([most_roots.max(1)].into_iter(), start),
                };
                let most = if is_far_from_bound(packing, &found) { gpus - 1 } else { 1 };
                found.extend(packing.search(LADDER.into_iter().filter(|&it| it <= most), start));
                // Trees at all the most central GPUs are as shallow as one, and spread its load.
                let radii = overlay.hops.iter().map(|hops| hops.iter().max());
                let centres = radii.min_set().len() as u32;
                let hops_count = found.iter().any(|it| it.link_us < MIDDLING.end * it.latency_us);
                if hops_count && (2..gpus.min(most_roots)).contains(&centres) {
                    found.extend(packing.search([centres].into_iter(), start));
                }
                found
            }
            Kind::Broadcast | Kind::Reduce => packing.search(affordable(collective.ranks()), start),
            _ => packing.search(per_root, start),
        }
    }
}
