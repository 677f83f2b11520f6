//! The time of [`Rounds`] as PyTorch runs them on NCCL.
//!
//! Each rank's Python issues the calls one by one, without waiting for its GPU. The GPU runs each
//! batch as one kernel, which ends once all of its messages have, and then a kernel for each copy
//! or sum. Every cost of its own here is assumed: `docs/pytorch.md` lists them.

use collsynth_model::{Cut, Generation, Protocol, Rank, Round, Rounds, Route, Topology};

use crate::costs::Costs;
use crate::placement::SimulateError;

/// What Python spends on a collective, on a batch, and on each message, copy or sum.
const CALL_US: f64 = 50.0;
const BATCH_US: f64 = 20.0;
const OPERATION_US: f64 = 10.0;
/// What a copy or a sum takes on the GPU, apart from moving its bytes.
const KERNEL_US: f64 = 3.0;
/// The thread blocks of a batch.
const CHANNELS: usize = 32;
/// The share of the memory's nominal bandwidth that a copy or a sum gets.
const MEMORY_EFFICIENCY: f64 = 0.8;

/// In GB/s, of the P100, V100, A100 40 GB, H100 and B200.
fn memory_bandwidth(generation: Generation) -> f64 {
    match generation {
        Generation::Pascal => 732.0,
        Generation::Volta => 900.0,
        Generation::Ampere => 1555.0,
        Generation::Hopper => 3350.0,
        Generation::Blackwell => 8000.0,
    }
}

/// Predicts the microseconds that compiled `rounds` take when a rank's longer buffer has `size`
/// bytes.
pub fn simulate_rounds(
    rounds: &Rounds,
    topology: &Topology,
    size: u64,
) -> Result<f64, SimulateError> {
    let (ranks, gpus) = (rounds.ranks.len(), topology.gpus());
    if ranks != gpus {
        return Err(SimulateError::Ranks { ranks, gpus });
    }
    let mut clocks = Clocks {
        topology,
        costs: Costs::new(topology, Protocol::Simple),
        cut: Cut::new(rounds.chunks, size.div_ceil(rounds.collective.parts() as u64)),
        host_us: vec![CALL_US; ranks],
        gpu_us: vec![CALL_US; ranks],
    };
    for index in 0..rounds.ranks[0].rounds.len() {
        let round: Vec<_> = rounds.ranks.iter().map(|rank| &rank.rounds[index]).collect();
        clocks.exchange(&round)?;
        round.iter().enumerate().for_each(|(rank, round)| clocks.compute(rank, round));
    }
    Ok(clocks.gpu_us.into_iter().fold(0.0, f64::max))
}

/// When each rank's Python, and its GPU, are done with the work so far.
struct Clocks<'a> {
    topology: &'a Topology,
    costs: Costs,
    cut: Cut,
    host_us: Vec<f64>,
    gpu_us: Vec<f64>,
}

impl Clocks<'_> {
    /// `round` is by rank.
    fn exchange(&mut self, round: &[&Round]) -> Result<(), SimulateError> {
        let Self { topology, costs, cut, .. } = *self;
        let mut messages: Vec<(Rank, Rank, Route)> = Vec::new();
        let mut busy_us = vec![0.0; topology.resources()];
        let (mut starts_us, mut blocks_us) = (self.gpu_us.clone(), Vec::new());
        for (from, Round { sends, receives, .. }) in round.iter().copied().enumerate() {
            let lengths = [sends, receives].map(|all| all.iter().map(|m| cut.length(m.pieces)));
            let most_bytes = lengths.clone().map(Iterator::sum::<u64>).into_iter().max();
            blocks_us.push(most_bytes.unwrap_or(0) as f64 / CHANNELS as f64 / costs.block_rate());
            let calls = lengths.into_iter().flatten().filter(|&bytes| bytes > 0).count();
            if calls > 0 {
                self.host_us[from] += BATCH_US + OPERATION_US * calls as f64;
                starts_us[from] =
                    self.gpu_us[from].max(self.host_us[from]) + costs.launch_us(CHANNELS);
            }
            for send in sends.iter().filter(|send| cut.length(send.pieces) > 0) {
                let (to, bytes) = (send.peer, cut.length(send.pieces) as f64);
                let route = topology.route(from, to).ok_or(SimulateError::NoRoute { from, to })?;
                for &(resource, share) in route.uses {
                    busy_us[resource] +=
                        bytes * share / costs.link_rate(topology.bandwidth(resource));
                }
                messages.push((from, to, route));
            }
        }
        // Messages that share a link are taken to end together.
        for (from, to, route) in messages {
            let links_us = route.uses.iter().map(|&(resource, _)| busy_us[resource]);
            let end_us = starts_us[from].max(starts_us[to])
                + links_us.fold(blocks_us[from].max(blocks_us[to]), f64::max)
                + 2.0 * costs.step_us()
                + costs.flight_us(route.kind, route.latency_us);
            for rank in [from, to] {
                self.gpu_us[rank] = self.gpu_us[rank].max(end_us);
            }
        }
        Ok(())
    }

    fn compute(&mut self, rank: Rank, round: &Round) {
        let rate = memory_bandwidth(self.topology.generation()) * 1e3 * MEMORY_EFFICIENCY;
        for local in round.local.iter().filter(|local| self.cut.length(local.pieces) > 0) {
            let passes = if local.operand.is_some() { 3.0 } else { 2.0 };
            self.host_us[rank] += OPERATION_US;
            self.gpu_us[rank] = self.gpu_us[rank].max(self.host_us[rank])
                + KERNEL_US
                + passes * self.cut.length(local.pieces) as f64 / rate;
        }
    }
}
