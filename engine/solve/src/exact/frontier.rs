//! Walks from the fewest steps to the fewest rounds per chunk.
//!
//! For each number of steps, the linear relaxation says how few rounds per chunk might be
//! possible, and each number of chunks is tried between that and the best so far. A first pass
//! uses only the cheap solvers. Later passes go back to what it left open, with more work.

use std::ops::ControlFlow;

use num_rational::Ratio;
use rustc_hash::FxHashMap;

use super::instance::{Algorithm, Instance, Verdict};
use super::portfolio::Attempt;
use super::search::{Search, Solver};
use super::task::{ExactError, MAX_ROUNDS, MAX_STEPS, Summing, Task};

/// A pass with the costly solvers leaves a number of steps after this many open questions.
const OPEN_QUESTIONS: u32 = 2;
/// An allreduce of few chunks may gain from the direct encoding. One of more is composed.
const MAX_DIRECT_CHUNKS: u32 = 4;

/// The class in which nothing has as few steps and rounds per chunk as a point, and fewer of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Optimality {
    NotProved,
    /// The algorithms with the numbers of chunks that were searched.
    SearchedChunks,
    /// All algorithms, however finely they cut the data.
    AnyChunks,
}

#[derive(Clone, Debug)]
pub struct Point {
    pub algorithm: Algorithm,
    pub optimality: Optimality,
    /// No algorithm with as many steps has fewer rounds per chunk.
    pub bound: Ratio<u64>,
}

#[derive(Clone, Debug)]
pub struct Frontier {
    /// By rising steps and falling rounds per chunk.
    pub points: Vec<Point>,
    /// No algorithm has fewer rounds per chunk.
    pub bound: Ratio<u64>,
    pub searched_chunks: Vec<u32>,
    /// False if the deadline or the caller stopped the walk.
    pub finished: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Scope {
    /// For an allreduce, this counts the chunks of each rank's share.
    pub max_chunks: u32,
    pub pipeline: Option<u32>,
    pub scratch: Option<u32>,
    /// Each gives the solvers four times the work of the one before.
    pub passes: u32,
}

/// What is known about one number of steps.
#[derive(Default)]
struct Row {
    steps: u32,
    bound: Ratio<u64>,
    best: Option<Algorithm>,
    /// Whether all that would improve on it, and on the rows before, is refuted.
    settled: bool,
    /// By chunks and rounds.
    attempts: FxHashMap<(u32, u32), Attempt>,
}

struct Walk<'a> {
    task: &'a Task,
    scope: Scope,
    search: &'a Search,
    chunks: Vec<u32>,
}

impl Algorithm {
    /// The bandwidth cost: the time to move one part over a link of one unit counts 1.
    pub fn rounds_per_chunk(&self) -> Ratio<u64> {
        Ratio::new(self.total_rounds().into(), self.schedule.chunks.into())
    }
}

impl Task {
    /// Calls `on_point` with each algorithm that improves on all of as many steps or fewer.
    pub fn frontier(
        &self,
        scope: Scope,
        search: &Search,
        on_point: &mut dyn FnMut(&Algorithm) -> ControlFlow<()>,
    ) -> Result<Frontier, ExactError> {
        self.check(&Instance { pipeline: scope.pipeline, ..Instance::new(1, 1, 1) })?;
        let walk = Walk { task: self, scope, search, chunks: self.chunk_counts(scope.max_chunks) };
        let bound = self.rounds_bound(None, search);
        let mut rows = Vec::new();
        let finished = (0..scope.passes)
            .all(|level| walk.pass(&mut rows, bound, level, on_point).is_continue());
        Ok(Frontier { points: points(&rows), bound, searched_chunks: walk.chunks, finished })
    }

    fn chunk_counts(&self, max_chunks: u32) -> Vec<u32> {
        let ranks = self.network.ranks as u32;
        let most = match self.forms[0].summing {
            _ if self.steps_bound() == 0 => 1,
            Summing::SharedSums => max_chunks.saturating_mul(ranks),
            _ => max_chunks,
        };
        let worth_trying = |&chunks: &u32| {
            self.forms[0].summing != Summing::SharedSums
                || chunks <= MAX_DIRECT_CHUNKS
                || chunks % ranks == 0
        };
        (1..=most.clamp(1, self.max_chunks())).filter(worth_trying).collect()
    }
}

impl Walk<'_> {
    fn pass(
        &self,
        rows: &mut Vec<Row>,
        bound: Ratio<u64>,
        level: u32,
        on_point: &mut dyn FnMut(&Algorithm) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let first = self.task.steps_bound().max(1);
        let most_chunks = self.chunks.last().map_or(1, |&chunks| u64::from(chunks));
        let mut to_beat: Option<Ratio<u64>> = None;
        let mut last_gain = first;
        for (index, steps) in (first..=MAX_STEPS).enumerate() {
            // Each step takes a round, so with few chunks more steps soon cannot help.
            let floor = bound.max(Ratio::new(steps.into(), most_chunks));
            if to_beat.is_some_and(|best| best <= floor) || steps > last_gain + first + 1 {
                break;
            }
            if index == rows.len() {
                let reached = rows.last().is_some_and(|row| row.bound == bound);
                let bound = match reached {
                    true => bound,
                    false => self.task.rounds_bound(Some(steps), self.search).max(bound),
                };
                rows.push(Row { steps, bound, ..Row::default() });
            }
            let row = &mut rows[index];
            if !row.settled && self.improve(row, to_beat, level) {
                on_point(row.best.as_ref().expect("it has improved"))?;
            }
            let cost = row.best.as_ref().map(Algorithm::rounds_per_chunk);
            if cost.is_some_and(|cost| to_beat.is_none_or(|best| cost < best)) {
                (to_beat, last_gain) = (cost, steps);
            }
            if self.search.is_over() {
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    }

    /// Says whether it found a better algorithm.
    fn improve(&self, row: &mut Row, earlier_rows: Option<Ratio<u64>>, level: u32) -> bool {
        let is_costly = level > 0 || self.search.solver != Solver::Portfolio;
        let (mut improved, mut open) = (false, 0);
        let cost =
            |row: &Row| row.best.iter().map(Algorithm::rounds_per_chunk).chain(earlier_rows).min();
        for &chunks in &self.chunks {
            if self.search.is_over() || (is_costly && open == OPEN_QUESTIONS) {
                return improved;
            }
            let rounds_at = |cost: Ratio<u64>| {
                (cost * u64::from(chunks)).ceil().to_integer().min(MAX_ROUNDS.into()) as u32
            };
            let mut least = rounds_at(row.bound).max(row.steps);
            let mut most =
                cost(row).map_or(self.ample_rounds(row.steps), |cost| rounds_at(cost) - 1);
            // The bound is often met. If not, one failure at the far end rules out all between.
            let mut guesses = [least, most].into_iter();
            let mut refuted = true;
            while least <= most {
                let rounds = guesses.next().unwrap_or(least.midpoint(most));
                match self.attempt(row, chunks, rounds, level) {
                    Verdict::Sat(algorithm) => {
                        most = algorithm.total_rounds() - 1;
                        (row.best, improved) = (Some(algorithm), true);
                    }
                    failure => (least, refuted) = (rounds + 1, failure != Verdict::Unknown),
                }
            }
            open += u32::from(!refuted);
            if cost(row).is_none() {
                // What one chunk cannot do in ample rounds, more chunks cannot do either.
                row.settled = refuted && self.ample_rounds(row.steps) < MAX_ROUNDS;
                return false;
            }
        }
        row.settled = open == 0;
        improved
    }

    /// Enough for one chunk of every address to take every hop in every step.
    fn ample_rounds(&self, steps: u32) -> u32 {
        let addresses = self.task.forms[0].addresses.len();
        let per_step = addresses * self.task.network.ranks.pow(2);
        (per_step * steps as usize).min(MAX_ROUNDS as usize) as u32
    }

    fn attempt(&self, row: &mut Row, chunks: u32, rounds: u32, level: u32) -> Verdict {
        let Scope { pipeline, scratch, .. } = self.scope;
        let instance = Instance { chunks, steps: row.steps, rounds, pipeline, scratch };
        let new = || Attempt::new(self.task, instance);
        let attempt = row.attempts.entry((chunks, rounds)).or_insert_with(new);
        attempt.work_up_to(level, self.task, self.search)
    }
}

fn points(rows: &[Row]) -> Vec<Point> {
    let mut points: Vec<Point> = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        let Some(algorithm) = &row.best else { continue };
        let cost = algorithm.rounds_per_chunk();
        if points.last().is_some_and(|point| point.algorithm.rounds_per_chunk() <= cost) {
            continue;
        }
        let proof = |other: &Row| {
            if other.bound > cost || (other.steps == row.steps && other.bound == cost) {
                Optimality::AnyChunks
            } else if other.settled {
                Optimality::SearchedChunks
            } else {
                Optimality::NotProved
            }
        };
        let optimality = rows[..=index].iter().map(proof).fold(Optimality::AnyChunks, Ord::min);
        points.push(Point { algorithm: algorithm.clone(), optimality, bound: row.bound });
    }
    points
}
