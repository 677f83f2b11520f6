//! Packs spanning trees of bounded depth, for the collectives that copy to all or sum from all.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use collsynth_model::{Collective, Kind, Rank, Schedule};
use fastrand::Rng;

use super::forest::{self, Direction, TreeRoot};
use super::overlay::{Edge, Overlay};
use super::packing::Routing;
use super::prices::Prices;

const NO_EDGE: u32 = u32::MAX;
/// The most by which one level more makes an edge look dearer, as a share of its cost.
const LEVEL_PENALTY: f64 = 0.15;
/// The most by which chance makes an edge look dearer.
const NOISE: f64 = 0.05;

/// How one try at a tree sees the edges. Tries differ, and the cheaper tree is kept.
struct Bias {
    depth: u32,
    level_penalty: f64,
    salt: u32,
}

impl Bias {
    fn random(depth: u32, rng: &mut Rng) -> Self {
        Self { depth, level_penalty: LEVEL_PENALTY * rng.f64(), salt: rng.u32(..) | 1 }
    }

    /// `level` is the parent's.
    fn factor(&self, overlay: &Overlay, edge: u32, level: u32) -> f64 {
        let chance = f64::from(edge.wrapping_mul(self.salt)) / f64::from(u32::MAX);
        let Edge { to, crosses_network, .. } = overlay.edges[edge as usize];
        // A crossing that leaves no levels for the rest of the island serves one GPU, not all.
        let too_late = crosses_network && level + 1 + overlay.island_radii[to] > self.depth;
        let lateness = if too_late { overlay.island_sizes[to].pow(2) as f64 } else { 1.0 };
        (1.0 + self.level_penalty * f64::from(level) + NOISE * chance) * lateness
    }
}

#[derive(Clone)]
pub struct Trees<'a> {
    overlay: &'a Overlay,
    collective: &'a Collective,
    chunks: u32,
    trees: Vec<Tree>,
    /// The depth of the first trees.
    least_depth: u32,
}

#[derive(Clone)]
struct Tree {
    tree_root: TreeRoot,
    /// For each vertex, its parent and the edge between them. The root is its own parent.
    parents: Vec<u32>,
    edges: Vec<u32>,
}

impl<'a> Trees<'a> {
    /// Starts from trees of shortest paths.
    pub fn new(
        overlay: &'a Overlay,
        collective: &'a Collective,
        chunks: u32,
        prices: &mut Prices,
        rng: &mut Rng,
    ) -> Self {
        let tree_roots = forest::tree_roots(collective, chunks, &centres(overlay, chunks, rng));
        let mut trees: Vec<Tree> =
            tree_roots.into_iter().map(|tree_root| Tree::bare(tree_root, overlay.gpus())).collect();
        rng.shuffle(&mut trees);
        let mut least_depth = 0;
        for tree in &mut trees {
            tree.grow_nearest_first(overlay, prices, rng);
            least_depth = least_depth.max(forest::heights(&tree.parents)[tree.tree_root.root]);
        }
        Self { overlay, collective, chunks, trees, least_depth }
    }

    /// Offers each chunk of an allreduce another root. A root takes in a sum from every island, so
    /// a small island had better have few roots, which spares the trees longer ways round it.
    fn move_roots(&mut self, prices: &mut Prices, rng: &mut Rng) {
        let overlay = self.overlay;
        self.trees.sort_by_key(|tree| tree.tree_root.chunk);
        let mut pairs: Vec<_> = self.trees.chunks_mut(2).collect();
        rng.shuffle(&mut pairs);
        for pair in pairs {
            let root = rng.usize(..overlay.gpus());
            let edges = |trees: &[Tree]| Vec::from_iter(trees.iter().flat_map(Tree::used_edges));
            let old_cost: f64 = edges(pair).into_iter().map(|edge| prices.remove(edge)).sum();
            let mut moved = [0, 1]
                .map(|at| Tree::bare(TreeRoot { root, ..pair[at].tree_root }, overlay.gpus()));
            moved.iter_mut().for_each(|tree| tree.grow_nearest_first(overlay, prices, rng));
            let cost: f64 = edges(&moved).into_iter().map(|edge| prices.remove(edge)).sum();
            let is_shallow = |tree: &Tree| forest::heights(&tree.parents)[root] <= self.least_depth;
            if cost < old_cost && moved.iter().all(is_shallow) {
                pair.swap_with_slice(&mut moved);
            }
            edges(pair).into_iter().for_each(|edge| _ = prices.add(edge));
        }
    }
}

/// One crossing, with a hop before it and a hop after it, is shorter than two crossings.
fn length(overlay: &Overlay, edge: u32) -> usize {
    if overlay.edges[edge as usize].crosses_network { 3 } else { 1 }
}

/// The GPUs nearest to all others, as many as an allreduce of `chunks` needs for its roots.
fn centres(overlay: &Overlay, chunks: u32, rng: &mut Rng) -> Vec<Rank> {
    let mut gpus: Vec<Rank> = (0..overlay.gpus()).collect();
    if (chunks as usize) < gpus.len() {
        rng.shuffle(&mut gpus);
        gpus.sort_by_cached_key(|&gpu| overlay.hops[gpu].iter().max().copied());
    } else {
        // Chunks with roots on one rail travel together inside an island, and merge if adjacent.
        gpus.sort_by_key(|&gpu| overlay.rails[gpu]);
    }
    gpus
}

impl Routing for Trees<'_> {
    fn reroute(&mut self, prices: &mut Prices, slack: u32, rng: &mut Rng) {
        let depth = self.least_depth + slack;
        let has_islands = self.overlay.island_sizes[0] < self.overlay.gpus();
        if self.collective.kind() == Kind::Allreduce && has_islands && slack == 0 {
            self.move_roots(prices, rng);
        }
        rng.shuffle(&mut self.trees);
        for tree in &mut self.trees {
            // Each vertex leaves room for its old subtree, so the new tree can always be finished.
            let latest: Vec<u32> =
                forest::heights(&tree.parents).iter().map(|height| depth - height).collect();
            let old_cost: f64 = tree.used_edges().map(|edge| prices.remove(edge)).sum();
            let mut new = Tree::bare(tree.tree_root, self.overlay.gpus());
            if new.grow(self.overlay, prices, &latest, &Bias::random(depth, rng)) < old_cost {
                *tree = new;
            } else {
                new.used_edges().for_each(|edge| _ = prices.remove(edge));
                tree.used_edges().for_each(|edge| _ = prices.add(edge));
            }
            tree.regraft(self.overlay, prices, depth, rng);
        }
    }

    fn work_per_pass(&self) -> usize {
        self.trees.len() * self.overlay.edges.len()
    }

    fn schedules(&self) -> Vec<Schedule> {
        let trees = self.trees.iter().map(|tree| (tree.tree_root, tree.parents.clone()));
        vec![forest::schedule(self.collective, self.chunks, trees)]
    }
}

impl Tree {
    fn bare(tree_root: TreeRoot, gpus: usize) -> Self {
        Self { tree_root, parents: vec![tree_root.root as u32; gpus], edges: vec![NO_EDGE; gpus] }
    }

    fn used_edges(&self) -> impl Iterator<Item = u32> {
        self.edges.iter().copied().filter(|&edge| edge != NO_EDGE)
    }

    /// Each vertex's possible children, and its possible parents, as (vertex, edge).
    fn neighbours<'a>(&self, overlay: &'a Overlay) -> [&'a [Vec<(u32, u32)>]; 2] {
        match self.tree_root.direction {
            Direction::Outward => [&overlay.leaving, &overlay.entering],
            Direction::Inward => [&overlay.entering, &overlay.leaving],
        }
    }

    /// Each vertex's distance from the root, by Dial's method.
    fn distances(&self, overlay: &Overlay) -> Vec<usize> {
        let [below, _] = self.neighbours(overlay);
        let mut distances = vec![usize::MAX; overlay.gpus()];
        distances[self.tree_root.root] = 0;
        let (mut reached, mut distance) = (vec![vec![self.tree_root.root]], 0);
        while distance < reached.len() {
            for near in std::mem::take(&mut reached[distance]) {
                for &(far, edge) in &below[near] {
                    let through = distance + length(overlay, edge);
                    if through < distances[far as usize] {
                        distances[far as usize] = through;
                        reached.resize(reached.len().max(through + 1), Vec::new());
                        reached[through].push(far as usize);
                    }
                }
            }
            distance += 1;
        }
        distances
    }

    /// Gives each vertex its cheapest parent among those on a shortest path from the root.
    fn grow_nearest_first(&mut self, overlay: &Overlay, prices: &mut Prices, rng: &mut Rng) {
        let ([_, above], distances) = (self.neighbours(overlay), self.distances(overlay));
        let bias = Bias { level_penalty: 0.0, ..Bias::random(u32::MAX, rng) };
        for vertex in (0..overlay.gpus()).filter(|&vertex| distances[vertex] > 0) {
            let nearer = above[vertex].iter().filter(|&&(parent, edge)| {
                distances[parent as usize] + length(overlay, edge) == distances[vertex]
            });
            let priced = nearer.map(|&(parent, edge)| {
                (prices.cost(edge) * bias.factor(overlay, edge, 0), parent, edge)
            });
            let (_, parent, edge) =
                priced.min_by(|a, b| a.0.total_cmp(&b.0)).expect("it has a path");
            (self.parents[vertex], self.edges[vertex]) = (parent, edge);
            prices.add(edge);
        }
    }

    /// Prim's method, with no vertex deeper than its `latest` level. Returns the tree's cost.
    fn grow(&mut self, overlay: &Overlay, prices: &mut Prices, latest: &[u32], bias: &Bias) -> f64 {
        const OUTSIDE: u32 = u32::MAX;
        let [below, above] = self.neighbours(overlay);
        let mut levels = vec![OUTSIDE; overlay.gpus()];
        let mut offers = vec![f64::INFINITY; overlay.gpus()];
        let offer =
            |prices: &Prices, edge, level| prices.cost(edge) * bias.factor(overlay, edge, level);
        // The bits of non-negative floats sort as the floats do.
        let mut heap = BinaryHeap::from([Reverse((0, self.tree_root.root))]);
        let mut cost = 0.0;
        while let Some(Reverse((bits, vertex))) = heap.pop() {
            if vertex == self.tree_root.root {
                levels[vertex] = 0;
            } else if levels[vertex] != OUTSIDE || bits != offers[vertex].to_bits() {
                continue;
            } else {
                // The tree's own edges have raised prices since this offer was made.
                let allowed = above[vertex]
                    .iter()
                    .filter(|&&(parent, _)| levels[parent as usize] < latest[vertex]);
                let priced = allowed.map(|&(parent, edge)| {
                    (offer(prices, edge, levels[parent as usize]), parent, edge)
                });
                let (price, parent, edge) =
                    priced.min_by(|a, b| a.0.total_cmp(&b.0)).expect("it had an offer");
                if price > offers[vertex] * 1.5 {
                    offers[vertex] = price;
                    heap.push(Reverse((price.to_bits(), vertex)));
                    continue;
                }
                (self.parents[vertex], self.edges[vertex]) = (parent, edge);
                levels[vertex] = levels[parent as usize] + 1;
                cost += prices.add(edge);
            }
            for &(child, edge) in &below[vertex] {
                let child = child as usize;
                if levels[child] == OUTSIDE && levels[vertex] < latest[child] {
                    let price = offer(prices, edge, levels[vertex]);
                    if price < offers[child] {
                        offers[child] = price;
                        heap.push(Reverse((price.to_bits(), child)));
                    }
                }
            }
        }
        cost
    }

    /// Moves each vertex, with its subtree, to its cheapest parent within the depth.
    fn regraft(&mut self, overlay: &Overlay, prices: &mut Prices, depth: u32, rng: &mut Rng) {
        let [_, above] = self.neighbours(overlay);
        let root = self.tree_root.root;
        // Upper bounds: they rise with each move and never fall.
        let mut heights = forest::heights(&self.parents);
        let first = rng.usize(..overlay.gpus());
        for vertex in (first..overlay.gpus()).chain(0..first).filter(|&vertex| vertex != root) {
            let mut best =
                (prices.remove(self.edges[vertex]), self.parents[vertex], self.edges[vertex]);
            for &(parent, edge) in &above[vertex] {
                let cost = prices.cost(edge);
                let mut near_enough =
                    self.ancestors(parent).take((depth - heights[vertex]) as usize);
                if cost < best.0
                    && near_enough.find(|&above| above == root || above == vertex) == Some(root)
                {
                    best = (cost, parent, edge);
                }
            }
            prices.add(best.2);
            if best.2 != self.edges[vertex] {
                (self.parents[vertex], self.edges[vertex]) = (best.1, best.2);
                for (ancestor, height) in self.ancestors(best.1).zip(heights[vertex] + 1..) {
                    heights[ancestor] = heights[ancestor].max(height);
                }
            }
        }
    }

    /// From `vertex` itself up to the root.
    fn ancestors(&self, vertex: u32) -> impl Iterator<Item = Rank> {
        let parent =
            |&vertex: &Rank| (vertex != self.tree_root.root).then(|| self.parents[vertex] as Rank);
        std::iter::successors(Some(vertex as Rank), parent)
    }
}
