//! The methods that need no solver: the classic families, tree packing and flow.

mod classic;
mod forest;
mod levels;
mod overlay;
mod packing;
mod paths;
mod prices;
mod trees;

use collsynth_model::{Kind, Runtime, Schedule};
use fastrand::Rng;
use itertools::Itertools;

use crate::candidate::{Candidate, Goal};
use crate::effort::Effort;
use crate::scale::MOST_TRANSFERS;
use crate::tune::{self, Setting};
use classic::Family;
pub use overlay::Overlay;
use packing::Packing;
use paths::Paths;
use prices::Prices;
use trees::Trees;

pub const METHODS: &[&str] = &["ring", "doubling", "all-pairs", "hierarchical", "trees", "flow"];

/// The chunks per part that are tried.
const LADDER: [u32; 17] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 20, 24, 32, 48, 64, 96];
/// Up to this many routes per GPU, a search over all of them is tried beside the thinned one.
const WHOLE_GRAPH_PEERS: usize = 63;
/// Within this factor of their links' time, a family's thread blocks are enough for them.
const KEEPS_UP: f64 = 1.1;
/// Where trees branch, the time to prove an allreduce grows with its transfers times their depth.
/// Beyond this product, only some GPUs get trees.
const MOST_TREE_WORK: u32 = 1 << 23;

/// Schedules for the goal's request, from every method or `only` one.
pub fn candidates(goal: &Goal, only: Option<&str>, effort: &Effort) -> Vec<Candidate> {
    let (topology, collective) = (&goal.request.topology, &goal.request.collective);
    if topology.gpus() == 1 {
        let schedule =
            Schedule { collective: collective.clone(), chunks: 1, transfers: Vec::new() };
        let named = METHODS.iter().copied().find(|&method| Some(method) == only);
        return vec![goal.candidate(schedule, named.unwrap_or("all-pairs"))];
    }

    let classics = families(goal, only, effort);
    let by_paths = paths::has_one_receiver_per_chunk(collective);
    let method = if by_paths { "flow" } else { "trees" };
    if only.is_some_and(|only| only != method) {
        return classics;
    }
    // Beside a family at the bound, a packing can win only by fewer hops, and the first has the
    // fewest. But below two hops for each pass over the data it is all-pairs, which is a family too.
    let passes = if collective.kind() == Kind::Allreduce { 2 } else { 1 };
    let work = match fewest_hops_at_bound(goal, &classics, effort) {
        Some(hops) if hops <= 2 * passes => return classics,
        Some(_) => 0,
        None => effort.work,
    };
    let effort = &Effort { work, ..*effort };
    let thinned = Overlay::thinned(topology);
    let mut found = pack(Packing { goal, overlay: &thinned, effort, method }, by_paths);
    let few_routes =
        (0..topology.gpus()).all(|gpu| topology.peers(gpu).nth(WHOLE_GRAPH_PEERS).is_none());
    if few_routes && goal.could_gain(&found, goal.limit.bandwidth.algbw, 0.04) {
        let whole = Overlay::whole(topology);
        if whole.edges.len() > thinned.edges.len() {
            found.extend(pack(Packing { goal, overlay: &whole, effort, method }, by_paths));
        }
    }
    // A packing that comes to a family's traffic would only use up tries.
    found.retain(|packed| classics.iter().all(|family| !family.traffic.is_like(&packed.traffic)));
    found.extend(classics);
    found
}

fn families(goal: &Goal, only: Option<&str>, effort: &Effort) -> Vec<Candidate> {
    let (topology, collective) = (&goal.request.topology, &goal.request.collective);
    let families: [(_, &dyn Fn() -> Vec<Family>); 4] = [
        ("all-pairs", &|| vec![Family::AllPairs]),
        ("doubling", &|| Vec::from_iter(Family::doubling(topology))),
        ("hierarchical", &|| Family::hierarchies(topology, collective.kind())),
        ("ring", &|| Vec::from_iter(Family::ring(topology))),
    ];
    let allowed =
        families.into_iter().filter(|(method, _)| only.is_none_or(|only| only == *method));
    let fitted = allowed.flat_map(|(method, fit)| {
        // A hierarchy is no larger than the least packing of trees, which is always built.
        let at_any_size = only.is_some()
            || (method == "hierarchical" && !paths::has_one_receiver_per_chunk(collective));
        let most_transfers = if at_any_size { MOST_TRANSFERS } else { effort.transfers };
        let schedule = move |form: Family| form.schedule(topology, collective, most_transfers);
        fit().into_iter().filter_map(schedule).map(move |schedule| goal.candidate(schedule, method))
    });
    fitted.collect()
}

/// Of the families that are sure enough to reach the bound. The deep stage takes none for that.
fn fewest_hops_at_bound(goal: &Goal, families: &[Candidate], effort: &Effort) -> Option<u32> {
    // The guess holds only where tiles pipeline freely, and never for a chain from one root.
    let guess_holds =
        goal.request.runtime == Runtime::Agent && !goal.request.collective.kind().has_root();
    if !guess_holds || effort.deadline.is_some() {
        return None;
    }
    let is_at_bound = |family: &&Candidate| {
        let keeps_up = |setting: &Setting| setting.guess_us <= KEEPS_UP * family.guess_us();
        !effort.could_save(goal.limit.time_us, family.guess_us())
            && tune::settings(goal, family, effort).iter().any(keeps_up)
    };
    let mut by_hops = families.iter().sorted_by_key(|family| family.traffic.steps());
    by_hops.find(is_at_bound).map(|family| family.traffic.steps())
}

fn pack(packing: Packing, by_paths: bool) -> Vec<Candidate> {
    let (overlay, collective) = (packing.overlay, &packing.goal.request.collective);
    let gpus = collective.ranks() as u32;
    let affordable = |transfers_per_chunk: usize| {
        let most = (packing.effort.transfers / transfers_per_chunk) as u32;
        LADDER.into_iter().take_while(move |&chunks| chunks == 1 || chunks <= most)
    };
    if by_paths {
        let hops = |demand: &paths::Demand| {
            usize::from(overlay.hops[demand.from as usize][demand.to as usize])
        };
        let ladder = affordable(paths::demands(collective, 1).iter().map(hops).sum());
        return packing.search(ladder, |chunks, prices, rng| {
            Paths::new(overlay, collective, chunks, prices, rng)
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
            let uneven = packing.goal.could_gain(&found, packing.goal.limit.bandwidth.algbw, 0.03);
            let few =
                LADDER.into_iter().take_while(|&chunks| chunks == 1 || (uneven && chunks < gpus));
            found.extend(packing.search(few, start));
            found
        }
        Kind::Broadcast | Kind::Reduce => packing.search(affordable(collective.ranks()), start),
        _ => packing.search(per_root, start),
    }
}
