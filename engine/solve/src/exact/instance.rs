//! A question for the exact search, and the answers that it can get.

use collsynth_model::{Schedule, Transfer};

use super::network::Network;

/// Can the collective be done with this many chunks, steps and rounds?
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instance {
    /// The chunks that each part is cut into.
    pub chunks: u32,
    /// A chunk makes at most one hop in a step.
    pub steps: u32,
    /// The most rounds of all steps together. Each step lasts at least one.
    pub rounds: u32,
    /// Steps this far apart run at the same time, and so share bandwidth.
    pub pipeline: Option<u32>,
    /// The chunks that a rank may hold at once, beyond the length of its input and output.
    pub scratch: Option<u32>,
}

impl Instance {
    pub fn new(chunks: u32, steps: u32, rounds: u32) -> Self {
        Self { chunks, steps, rounds, pipeline: None, scratch: None }
    }

    /// Steps that share bandwidth form a *phase*. Without a pipeline each step is its own.
    pub(super) fn phases(&self) -> usize {
        self.pipeline.map_or(self.steps, |period| period.min(self.steps)) as usize
    }

    pub(super) fn phase_of(&self, step: u32) -> usize {
        step as usize % self.phases()
    }

    pub(super) fn steps_in_phase(&self, phase: usize) -> u32 {
        (self.steps - phase as u32).div_ceil(self.phases() as u32)
    }

    pub(super) fn spare_rounds(&self) -> u32 {
        self.rounds - self.steps
    }

    /// The most rounds of bandwidth that the phases can have together.
    pub(super) fn usable_rounds(&self) -> u32 {
        self.phases() as u32 + self.spare_rounds() / self.steps_in_phase(self.phases() - 1)
    }

    /// The least rounds in which each step moves its transfers.
    pub(super) fn rounds_for(&self, network: &Network, transfers: &[Transfer]) -> Vec<u32> {
        let mut loads = vec![vec![0u32; network.capacity.len()]; self.phases()];
        for transfer in transfers {
            let hop = network.hop(transfer.from, transfer.to).expect("solvers use only real hops");
            for &(limit, weight) in &network.hops[hop].uses {
                loads[self.phase_of(transfer.step)][limit] += weight;
            }
        }
        let rounds = |loads: &Vec<u32>| {
            let needs = loads.iter().zip(&network.capacity).map(|(load, &c)| load.div_ceil(c));
            needs.fold(1, u32::max)
        };
        let of_phase: Vec<u32> = loads.iter().map(rounds).collect();
        (0..self.steps).map(|step| of_phase[self.phase_of(step)]).collect()
    }
}

/// A schedule that meets an instance.
#[derive(Clone, Debug, PartialEq)]
pub struct Algorithm {
    /// Of the collective that was asked for or, where its outputs cannot share one running sum,
    /// of a custom collective that gives each sum an address. [`Self::plan`] takes both.
    pub schedule: Schedule,
    /// The rounds of each step.
    pub rounds: Vec<u32>,
    /// The name of the method that found it.
    pub method: &'static str,
}

impl Algorithm {
    pub fn total_rounds(&self) -> u32 {
        self.rounds.iter().sum()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict<T = Algorithm> {
    Sat(T),
    /// Proved impossible, for this reason.
    Unsat(String),
    /// The work that was allowed did not settle it.
    Unknown,
}

impl<T> Verdict<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Verdict<U> {
        match self {
            Verdict::Sat(found) => Verdict::Sat(convert(found)),
            Verdict::Unsat(reason) => Verdict::Unsat(reason),
            Verdict::Unknown => Verdict::Unknown,
        }
    }

    /// For a solver that saw only some of the algorithms, and so cannot prove that none exists.
    pub(super) fn found(self) -> Option<T> {
        match self {
            Verdict::Sat(found) => Some(found),
            _ => None,
        }
    }

    pub(super) fn or_else(self, next: impl FnOnce() -> Self) -> Self {
        match self {
            Verdict::Unknown => next(),
            settled => settled,
        }
    }
}
