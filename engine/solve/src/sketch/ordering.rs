//! Stage 2: the order of the chunks on each link and switch port. The chunk that can start first
//! goes first, and among equals the one with the longest way still to go.

use collsynth_model::{Arrival, Rank};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use collsynth_synthesize::sketch::{Hop, Problem, Routes};

/// A longer chunk moves in tiles, and it is their order that counts.
const TILE_BYTES: f64 = 262_144.0;

/// What carries one message at a time. Each stands for all its images.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Queue {
    Link(usize),
    Leaving(Rank),
    Entering(Rank),
}

/// Indices are into the order, and always of earlier sends.
pub struct Send {
    pub hop: Hop,
    /// The send that brings the chunk to this one.
    pub parent: Option<usize>,
    /// The send before it in each of its queues.
    pub ahead: Vec<usize>,
    /// The sketch wants it before the relayed chunks of its link.
    pub goes_first: bool,
    /// The cost of a message, and that of a chunk in it.
    pub alpha_us: f64,
    pub beta_us: f64,
    pub start_us: f64,
}

impl Send {
    pub fn end_us(&self) -> f64 {
        self.start_us + self.alpha_us + self.beta_us
    }
}

pub fn order(problem: &Problem, routes: &Routes) -> Vec<Send> {
    let trees = routes.iter().zip(&problem.chunks).enumerate();
    let first_hops = trees.flat_map(|(chunk, (tree, of))| {
        let from_owner = tree.iter().filter(|edge| edge.near == of.owner);
        from_owner.map(move |&edge| (Hop { chunk, edge }, None))
    });
    let mut ready: Vec<(Hop, Option<usize>)> = first_hops.collect();
    let heights = routes.iter().map(|tree| {
        let mut heights = vec![0u32; problem.gpus()];
        for edge in tree.iter().rev() {
            heights[edge.near] = heights[edge.near].max(heights[edge.far] + 1);
        }
        heights
    });
    let heights = heights.collect_vec();
    let (mut order, mut last) = (Vec::<Send>::new(), FxHashMap::<Queue, usize>::default());
    loop {
        let ahead = |hop: Hop| {
            queues(problem, hop).into_iter().flatten().filter_map(|queue| last.get(&queue).copied())
        };
        let start_us = |&(hop, parent): &(Hop, Option<usize>)| {
            ahead(hop).chain(parent).map(|earlier| order[earlier].end_us()).fold(0.0, f64::max)
        };
        let urgency = |send: &&(Hop, Option<usize>)| {
            let height = heights[send.0.chunk][send.0.edge.far];
            (!goes_first(problem, send.0), start_us(send).to_bits(), u32::MAX - height)
        };
        let Some(next) = ready.iter().position_min_by_key(urgency) else { return order };
        let (start_us, (hop, parent)) = (start_us(&ready[next]), ready.remove(next));
        let (alpha_us, beta_us) = costs_us(problem, hop);
        let (ahead, goes_first) = (ahead(hop).unique().collect(), goes_first(problem, hop));
        last.extend(queues(problem, hop).into_iter().flatten().map(|queue| (queue, order.len())));
        let onward = routes[hop.chunk].iter().filter(|edge| edge.near == hop.edge.far);
        ready.extend(onward.map(|&edge| (Hop { edge, ..hop }, Some(order.len()))));
        order.push(Send { hop, parent, ahead, goes_first, alpha_us, beta_us, start_us });
    }
}

fn goes_first(problem: &Problem, Hop { chunk, edge }: Hop) -> bool {
    let is_own = problem.arrival == Arrival::Copy && problem.chunks[chunk].owner == edge.near;
    problem.rules.sketch.own_chunks_first && is_own && problem.classes[edge.class].crosses
}

fn queues(problem: &Problem, Hop { edge, .. }: Hop) -> [Option<Queue>; 2] {
    if !problem.classes[edge.class].switched {
        return [Some(Queue::Link(edge.class)), None];
    }
    let least_image = |rank: Rank| problem.rules.turns.iter().map(|turn| turn[rank]).min();
    [least_image(edge.near).map(Queue::Leaving), least_image(edge.far).map(Queue::Entering)]
}

fn costs_us(problem: &Problem, Hop { edge, .. }: Hop) -> (f64, f64) {
    let (request, (from, to)) = (problem.request, problem.ends(edge.near, edge.far));
    let latency_us = request.topology.route(from, to).map_or(0.0, |route| route.latency_us);
    let chunk_us = problem.classes[edge.class].loads.iter().map(|&(_, us)| us).fold(0.0, f64::max);
    let tile_share = (TILE_BYTES / (request.size as f64 * problem.chunk_share())).min(1.0);
    (problem.hop_us() + latency_us, chunk_us * tile_share)
}
