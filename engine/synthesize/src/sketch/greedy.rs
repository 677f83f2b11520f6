//! Routes without a solver: each chunk in turn takes the tree or path that is cheapest, where a
//! resource costs exponentially more the fuller it is.

use collsynth_model::Policy;

use super::problem::{Chunk, Edge, Problem, Routes, tree_of};

const PASSES: usize = 6;
/// The edges that all passes after the first may look at.
const WORK: usize = 20_000_000;
/// A resource as full as the fullest costs e to this power times an empty one.
const STEEPNESS: f64 = 8.0;
/// What a policy makes an edge between new peers cost, or save.
const POLICY_FACTOR: f64 = 1.2;

struct Loads<'a> {
    problem: &'a Problem<'a>,
    busy_us: Vec<f64>,
    /// The chunks on each class of edges.
    users: Vec<i32>,
}

pub fn route(problem: &Problem, level_penalty: f64) -> Routes {
    let mut loads = Loads {
        problem,
        busy_us: vec![0.0; problem.resources],
        users: vec![0; problem.classes.len()],
    };
    let work: usize = problem.chunks.iter().map(|chunk| chunk.edges.len() * problem.gpus()).sum();
    let mut routes: Routes = vec![Vec::new(); problem.chunks.len()];
    let (mut best, mut least_us) = (routes.clone(), f64::INFINITY);
    let heaviest = problem.heaviest_us();
    for _ in 0..=PASSES.min(WORK / work.max(1)) {
        for (chunk, tree) in problem.chunks.iter().zip(&mut routes) {
            let slope = STEEPNESS / loads.busiest_us().max(2.0 * heaviest);
            tree.iter().for_each(|edge| loads.add(edge, -1));
            *tree = loads.grow(chunk, slope, level_penalty);
        }
        if loads.busiest_us() < least_us {
            (best, least_us) = (routes.clone(), loads.busiest_us());
        }
    }
    best
}

impl Loads<'_> {
    fn busiest_us(&self) -> f64 {
        self.busy_us.iter().copied().fold(0.0, f64::max)
    }

    fn add(&mut self, edge: &Edge, chunks: i32) {
        self.users[edge.class] += chunks;
        for &(resource, us) in &self.problem.classes[edge.class].loads {
            self.busy_us[resource] += f64::from(chunks) * us;
        }
    }

    fn cost(&self, edge: &Edge, slope: f64) -> f64 {
        let class = &self.problem.classes[edge.class];
        let price = |us: f64| (slope * us).min(300.0).exp();
        let rise = |at: usize, us: f64| price(self.busy_us[at] + us) - price(self.busy_us[at]);
        let rises = class.loads.iter().map(|&(at, us)| rise(at, us));
        let is_new = class.switched && self.users[edge.class] == 0;
        rises.sum::<f64>()
            * match self.problem.rules.sketch.policy.filter(|_| is_new) {
                Some(Policy::FewestPeers) => POLICY_FACTOR,
                Some(Policy::MostPeers) => 1.0 / POLICY_FACTOR,
                _ => 1.0,
            }
    }

    /// Prim's method for a tree, and Dijkstra's for a path.
    fn grow(&mut self, chunk: &Chunk, slope: f64, level_penalty: f64) -> Vec<Edge> {
        // Each rank's level, and the cost of the path to it.
        let mut reached: Vec<Option<(f64, f64)>> = vec![None; self.problem.gpus()];
        reached[chunk.owner] = Some((0.0, 0.0));
        let mut chosen = Vec::new();
        loop {
            let open = chunk.edges.iter().filter(|edge| reached[edge.far].is_none());
            let offers = open.filter_map(|edge| {
                let (level, so_far) = reached[edge.near]?;
                let cost = match chunk.receiver {
                    Some(_) => so_far + self.cost(edge, slope),
                    None => self.cost(edge, slope) * (1.0 + level_penalty).powf(level.min(20.0)),
                };
                Some((*edge, (level + 1.0, cost)))
            });
            let Some((edge, label)) = offers.min_by(|a, b| a.1.1.total_cmp(&b.1.1)) else { break };
            reached[edge.far] = Some(label);
            chosen.push(edge);
            self.add(&edge, 1);
        }
        chosen.iter().for_each(|edge| self.add(edge, -1));
        let tree = tree_of(chunk, &chosen);
        tree.iter().for_each(|edge| self.add(edge, 1));
        tree
    }
}
