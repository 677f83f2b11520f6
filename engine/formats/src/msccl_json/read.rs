//! Reads an algorithm file as a schedule.

use std::collections::HashMap;

use collsynth_model::{Arrival, Collective, Kind, Rank, Schedule, Topology, Transfer};
use serde::Deserialize;
use serde_json::Value;

use super::Error;
use super::collective::{self, Numbered};
use super::topology::{MSCCL_UNIT, read_msccl};

/// An algorithm as its file gives it. Nothing says yet that it is right.
#[derive(Clone, Debug)]
pub struct Algorithm {
    pub name: String,
    pub topology: Topology,
    pub schedule: Schedule,
    /// The rounds of each step.
    pub rounds: Vec<u32>,
    /// Whole sentences.
    pub warnings: Vec<String>,
}

#[derive(Deserialize)]
struct File {
    name: String,
    instance: Instance,
    steps: Vec<Step>,
    collective: collective::File,
    topology: Value,
}

#[derive(Deserialize)]
struct Instance {
    chunks: u32,
}

#[derive(Deserialize)]
struct Step {
    rounds: u32,
    /// Address, sender and receiver.
    sends: Vec<(usize, Rank, Rank)>,
}

pub fn read_algorithm(text: &str) -> Result<Algorithm, Error> {
    let file: File = super::parse(text, "algorithm")?;
    let topology = read_msccl(&file.topology, MSCCL_UNIT)?;
    let Numbered { collective, addresses } = file.collective.interpret()?;
    let (ranks, gpus) = (collective.ranks(), topology.gpus());
    if ranks != gpus {
        let message = format!("the collective has {ranks} ranks, but the topology has {gpus}");
        return Err(Error::Invalid(message));
    }
    let mut chunks = file.instance.chunks as usize;
    let mut warnings = Vec::new();
    let mut sends = file.steps.iter().flat_map(|step| &step.sends);
    if collective.kind() == Kind::Allreduce && sends.any(|&(address, ..)| address >= chunks) {
        warnings.push(format!(
            "The file says {chunks} chunks but sends more, as `msccl compose allreduce` writes it; \
             it is read as {chunks} for each rank."
        ));
        chunks *= ranks;
    }
    if !(1..=u32::MAX as usize).contains(&(chunks * addresses.len())) {
        return Err(Error::Invalid(format!("an algorithm cannot have {chunks} chunks")));
    }
    let mut transfers = Vec::new();
    for (Step { sends, .. }, step) in file.steps.iter().zip(0..) {
        for &(address, from, to) in sends {
            let invalid = |fault: &str| {
                let send = format!("[{address}, {from}, {to}]");
                Error::Invalid(format!("in step {}, the send {send} {fault}", step + 1))
            };
            if from.max(to) >= ranks {
                return Err(invalid("names a rank that the topology does not have"));
            }
            let ours = addresses.get(&(address / chunks));
            let ours =
                ours.ok_or_else(|| invalid("names an address that the collective does not have"))?;
            let chunk = (ours * chunks + address % chunks) as u32;
            transfers.push(Transfer { step, from, to, chunk, arrival: Arrival::Copy });
        }
    }
    mark_reductions(&mut transfers, &collective, chunks);
    let schedule = Schedule { collective, chunks: chunks as u32, transfers };
    let rounds = file.steps.iter().map(|step| step.rounds).collect();
    Ok(Algorithm { name: file.name, topology, schedule, rounds, warnings })
}

/// The file does not say what a receiver does. A value that has all of the receiver's inputs in it
/// replaces the receiver's, and any other is added, so the verifier sees an input counted twice.
fn mark_reductions(transfers: &mut [Transfer], collective: &Collective, chunks: usize) {
    let outputs = itertools::iproduct!(0..collective.ranks(), 0..collective.output_parts());
    if outputs.into_iter().all(|(rank, part)| collective.contributors(rank, part).len() <= 1) {
        return;
    }
    // The inputs in each value, one bit for each rank.
    let mut sums: HashMap<(Rank, u32), Vec<u64>> = HashMap::new();
    let input = |rank: Rank, chunk: u32| {
        let mut bits = vec![0u64; collective.ranks().div_ceil(64)];
        let has_input = collective.input_part(rank, chunk as usize / chunks).is_some();
        bits[rank / 64] = u64::from(has_input) << (rank % 64);
        bits
    };
    for step in transfers.chunk_by_mut(|a, b| a.step == b.step) {
        let value =
            |rank, chunk| sums.get(&(rank, chunk)).cloned().unwrap_or_else(|| input(rank, chunk));
        let values: Vec<_> =
            step.iter().map(|t| (value(t.from, t.chunk), value(t.to, t.chunk))).collect();
        for (transfer, (sent, held)) in step.iter_mut().zip(values) {
            let covers = sent.iter().zip(&held).all(|(sent, held)| held & !sent == 0);
            if !covers || held.iter().all(|&bits| bits == 0) {
                transfer.arrival = Arrival::Reduce;
            }
            let sum = sums.entry((transfer.to, transfer.chunk)).or_insert(held);
            sum.iter_mut().zip(sent).for_each(|(sum, sent)| *sum |= sent);
        }
    }
}
