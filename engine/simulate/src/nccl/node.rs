//! The search for an order that visits every GPU of one node.

use collsynth_model::Rank;
use fastrand::Rng;

use super::paths::{Path, Paths, Reach};

/// A GPU with more peers than this keeps the best ones. NCCL has fewer channels anyway.
const MOST_PEERS: usize = 64;
/// Sums of shares are not exact, and a path that is this much too narrow still fits.
pub(super) const SLACK: f64 = 1e-6;

/// GPUs are numbered within the node.
pub(super) struct Node {
    pub(super) gpus: Vec<Rank>,
    /// From each GPU, the paths to others.
    paths: Vec<Vec<(usize, Path)>>,
}

/// The hops of a node that are open to one search.
pub(super) struct Open {
    /// From each GPU, with a rank for each hop: lower is better.
    next: Vec<Vec<(usize, (Reach, usize))>>,
    is_open: Vec<bool>,
}

impl Node {
    pub(super) fn new(paths: &Paths, gpus: &[Rank]) -> Self {
        let from = |from: usize| {
            // Outwards from the GPU, so that both ends of a pair tend to keep it.
            let count = gpus.len();
            let offsets =
                (1..count).map(|n| if n % 2 == 1 { n.div_ceil(2) } else { count - n / 2 });
            let peers = offsets.map(|offset| (from + offset) % count);
            let mut found: Vec<_> =
                peers.filter_map(|to| Some((to, paths.between(gpus[from], gpus[to])?))).collect();
            found.sort_by_key(|(_, path)| path.reach);
            found.truncate(MOST_PEERS);
            found.shrink_to_fit();
            found
        };
        Self { gpus: gpus.to_vec(), paths: (0..gpus.len()).map(from).collect() }
    }

    pub(super) fn path(&self, from: usize, to: usize) -> Option<&Path> {
        self.paths[from].iter().find(|(peer, _)| *peer == to).map(|(_, path)| path)
    }

    pub(super) fn has(&self, reach: Reach) -> bool {
        self.paths.iter().flatten().any(|(_, path)| path.reach == reach)
    }

    /// No order is wider than the best hop out of its worst GPU.
    pub(super) fn widest(&self, reach: Reach, spare: &[f64]) -> f64 {
        let best = |paths: &Vec<(usize, Path)>| {
            let allowed = paths.iter().filter(|(_, path)| path.reach <= reach);
            allowed.map(|(_, path)| path.width(spare)).fold(0.0, f64::max)
        };
        let with_peers = self.paths.iter().filter(|paths| !paths.is_empty());
        with_peers.map(best).fold(f64::INFINITY, f64::min)
    }

    /// The hops that have `width` to spare.
    pub(super) fn open(&self, reach: Reach, width: f64, spare: &[f64]) -> Open {
        let count = self.gpus.len();
        let mut open = Open { next: vec![Vec::new(); count], is_open: vec![false; count * count] };
        for (from, paths) in self.paths.iter().enumerate() {
            for (to, path) in paths {
                if path.reach <= reach && path.width(spare) + SLACK >= width {
                    // Short paths first: a ring then crosses each PCIe switch and socket once.
                    open.next[from].push((*to, (path.reach, path.uses.len())));
                    open.is_open[from * count + to] = true;
                }
            }
        }
        open
    }
}

impl Open {
    pub(super) fn ways_out(&self, gpu: usize) -> usize {
        self.next[gpu].len()
    }

    fn joins(&self, from: usize, to: usize) -> bool {
        self.is_open[from * self.next.len() + to]
    }

    /// Grows an order greedily. When it is stuck, it joins its head to an earlier GPU and turns
    /// the part between them around (Pósa's rotation), which gives it a new head.
    ///
    /// If `last` is also the first, the order is a cycle and names it twice. With no `last` it ends
    /// anywhere, and every hop must work in both directions.
    pub(super) fn order(
        &self,
        first: usize,
        last: Option<usize>,
        rng: &mut Rng,
    ) -> Option<Vec<usize>> {
        let count = self.next.len();
        if count == 1 {
            return Some(vec![first]);
        }
        let usable = |from, to| self.joins(from, to) && (last.is_some() || self.joins(to, from));
        let length = count - usize::from(last.is_some_and(|last| last != first));
        let mut place = vec![None; count];
        let mut order = vec![first];
        place[first] = Some(0);
        for _ in 0..count * (8 + count.isqrt() * 4) {
            let head = order[order.len() - 1];
            if order.len() == length && last.is_none_or(|last| self.joins(head, last)) {
                order.extend(last);
                return Some(order);
            }
            let is_free = |gpu: usize| place[gpu].is_none() && Some(gpu) != last;
            let ways_on = |gpu: usize| self.next[gpu].iter().filter(|(to, _)| is_free(*to)).count();
            let free = self.next[head].iter().filter(|&&(to, _)| is_free(to) && usable(head, to));
            if let Some(&(to, _)) = free.min_by_key(|&&(to, rank)| (rank, ways_on(to), rng.u8(..)))
            {
                place[to] = Some(order.len());
                order.push(to);
                continue;
            }
            let earlier = self.next[head].iter().filter_map(|&(gpu, _)| place[gpu]);
            let pivots = earlier.filter(|&at| at + 2 < order.len() && usable(order[at], head));
            let turnable = |&at: &usize| order[at + 1..].windows(2).all(|w| self.joins(w[1], w[0]));
            match rng.choice(pivots.collect::<Vec<_>>()).filter(turnable) {
                Some(pivot) => {
                    order[pivot + 1..].reverse();
                    (pivot + 1..order.len()).for_each(|at| place[order[at]] = Some(at));
                }
                None if order.len() == 1 => return None,
                None => order.drain(rng.usize(1..order.len())..).for_each(|gpu| place[gpu] = None),
            }
        }
        None
    }
}
