//! Stage 1: which edges each chunk takes. The program minimises the time of the busiest resource
//! plus the latency of the deepest tree, and lets the sketch's policy settle near-ties.

use std::time::Duration;

use collsynth_model::Policy;
use itertools::Itertools;

use crate::linear::{Model, Variable};
use collsynth_synthesize::sketch::{Chunk, Edge, Problem, Routes, tree_of};

/// HiGHS reads its clock seldom, so a larger program would overrun the budget.
const MAX_FLAGS: usize = 20_000;
/// The most that a policy is worth, as a share of the time.
const POLICY_WEIGHT: f64 = 0.01;
/// Each level delays a pipeline by about one tile, and a large chunk has about this many.
const TILES: f64 = 64.0;

/// Starts from the best of `starts`.
pub fn solve(problem: &Problem, starts: &[Routes], time_limit: Duration) -> Option<Routes> {
    if problem.chunks.iter().map(|chunk| chunk.edges.len()).sum::<usize>() > MAX_FLAGS {
        return None;
    }
    let start = starts.iter().min_by(|a, b| time_us(problem, a).total_cmp(&time_us(problem, b)))?;
    // Times are in shares of the start's, which keeps the factors near 1.
    let unit_us = time_us(problem, start);
    let loads = loads_us(problem, start).into_iter().map(|us| us / unit_us).collect_vec();
    let mut program = Model::with_room_for(usize::MAX);
    let busiest = program.real_from(1.0, f64::INFINITY, loads.iter().copied().fold(0.0, f64::max));
    let start_depth = f64::from(depth(problem, start));
    let deepest = program.real_from(level_us(problem) / unit_us, start_depth + 2.0, start_depth);
    let depths = (deepest, start_depth + 2.0);
    let add = |(chunk, tree): (_, &Vec<_>)| add_chunk(&mut program, problem, chunk, tree, depths);
    let flags = problem.chunks.iter().zip(start).map(add).collect_vec();

    let mut users = vec![Vec::new(); problem.classes.len()];
    for (chunk, flags) in problem.chunks.iter().zip(&flags) {
        chunk.edges.iter().zip(flags).for_each(|(edge, &flag)| users[edge.class].push(flag));
    }
    // Resources that the symmetries turn into each other have equal rows.
    let mut rows = vec![Vec::new(); problem.resources];
    for (index, class) in problem.classes.iter().enumerate() {
        for &(resource, us) in &class.loads {
            rows[resource].push((index, (us / unit_us).to_bits()));
        }
    }
    let rows =
        rows.iter().enumerate().filter(|(_, row)| !row.is_empty()).unique_by(|&(_, row)| row);
    let load = |row: &[(usize, u64)], sign: f64| {
        let terms = row.iter().flat_map(|&(class, time)| {
            users[class].iter().map(move |&flag| (flag, sign * f64::from_bits(time)))
        });
        terms.collect_vec()
    };
    for (_, row) in rows.clone() {
        program.at_least(load(row, -1.0).into_iter().chain([(busiest, 1.0)]), 0.0);
    }
    match problem.rules.sketch.policy {
        None => {}
        Some(policy @ (Policy::FewestPeers | Policy::MostPeers)) => {
            add_peers(&mut program, problem, start, &users, policy == Policy::FewestPeers);
        }
        Some(policy) => {
            let sign = if policy == Policy::LowestPeak { 1.0 } else { -1.0 };
            let inside = rows.filter(|&(resource, _)| problem.is_nvlink(resource));
            let at_start =
                inside.clone().map(|(resource, _)| sign * loads[resource]).reduce(f64::max);
            let extreme =
                program.real_from(sign * POLICY_WEIGHT, 2.0, at_start.map_or(0.0, f64::abs));
            inside.for_each(|(_, row)| {
                program.at_least(load(row, -sign).into_iter().chain([(extreme, sign)]), 0.0)
            });
        }
    }

    let solution = program.improve(super::GAP, time_limit)?;
    let trees = problem.chunks.iter().zip(flags).map(|(chunk, flags)| {
        let chosen = chunk.edges.iter().zip(flags).filter(|&(_, flag)| solution[flag]);
        tree_of(chunk, &chosen.map(|(&edge, _)| edge).collect_vec())
    });
    Some(trees.collect())
}

/// Returns a flag for each of the chunk's edges.
fn add_chunk(
    program: &mut Model,
    problem: &Problem,
    chunk: &Chunk,
    start: &[Edge],
    (deepest, most_levels): (Variable, f64),
) -> Vec<Variable> {
    let is_taken =
        |edge: &Edge| start.iter().any(|taken| (taken.near, taken.far) == (edge.near, edge.far));
    let flags = chunk.edges.iter().map(|edge| program.flag_from(0.0, is_taken(edge))).collect_vec();
    let edges = || chunk.edges.iter().zip(flags.iter().copied());
    for rank in edges().map(|(edge, _)| edge.far).unique() {
        let entering = edges().filter(|(edge, _)| edge.far == rank).map(|(_, flag)| (flag, 1.0));
        let leaving = edges().filter(|(edge, _)| edge.near == rank).map(|(_, flag)| (flag, -1.0));
        match chunk.receiver {
            Some(receiver) if receiver != rank => {
                program.between(0.0, entering.chain(leaving), 0.0)
            }
            _ => program.between(1.0, entering, 1.0),
        }
    }
    // A path's edges all lead on. A tree needs levels, which rule out cycles.
    if chunk.receiver.is_none() {
        let levels = problem.levels(start).into_iter();
        let levels =
            levels.map(|level| program.real_from(0.0, most_levels, level.into())).collect_vec();
        for (edge, flag) in edges() {
            let terms =
                [(levels[edge.far], 1.0), (levels[edge.near], -1.0), (flag, -1.0 - most_levels)];
            program.at_least(terms, -most_levels);
        }
        levels.into_iter().for_each(|level| program.at_least([(deepest, 1.0), (level, -1.0)], 0.0));
    }
    flags
}

/// Prices each class of pairs that talk through a switch.
fn add_peers(
    program: &mut Model,
    problem: &Problem,
    start: &Routes,
    users: &[Vec<Variable>],
    fewest: bool,
) {
    let switched = problem.classes.iter().positions(|class| class.switched).collect_vec();
    let weight = POLICY_WEIGHT / switched.len() as f64;
    for class in switched {
        let is_used = start.iter().flatten().any(|edge| edge.class == class);
        let used = program.flag_from(if fewest { weight } else { -weight }, is_used);
        if fewest {
            let flags = users[class].iter();
            flags.for_each(|&flag| program.at_least([(used, 1.0), (flag, -1.0)], 0.0));
        } else {
            program
                .at_least(users[class].iter().map(|&flag| (flag, 1.0)).chain([(used, -1.0)]), 0.0);
        }
    }
}

fn loads_us(problem: &Problem, routes: &Routes) -> Vec<f64> {
    let mut loads = vec![0.0; problem.resources];
    let uses = routes.iter().flatten().flat_map(|edge| &problem.classes[edge.class].loads);
    uses.for_each(|&(resource, us)| loads[resource] += us);
    loads
}

fn depth(problem: &Problem, routes: &Routes) -> u32 {
    routes.iter().flat_map(|tree| problem.levels(tree)).max().unwrap_or(0)
}

fn level_us(problem: &Problem) -> f64 {
    problem.hop_us() + problem.heaviest_us() / TILES
}

fn time_us(problem: &Problem, routes: &Routes) -> f64 {
    let busiest_us = loads_us(problem, routes).into_iter().fold(0.0, f64::max);
    busiest_us + level_us(problem) * f64::from(depth(problem, routes).max(1))
}
