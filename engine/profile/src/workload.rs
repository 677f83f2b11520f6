//! What a job has sent, and which plans it needs. This is the JSON of `collsynth profile`.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::Timing;

/// Calls are counted for each rank that makes them, and their bytes are sizes as in nccl-tests.
#[derive(Debug, Serialize)]
pub struct Workload {
    pub operations: Vec<Operation>,
    pub skipped_lines: u64,
    pub dropped_calls: u64,
    /// What looks like communication but is not counted: how often each name occurs.
    pub left_out: BTreeMap<String, u64>,
    /// What the inputs lack.
    pub notes: Vec<&'static str>,
    pub gpus: u32,
    pub communicators: Vec<Communicator>,
    /// For "all", and then for each collective.
    pub matrices: Vec<Matrix>,
    pub copies: Vec<Copies>,
    pub timing: Option<Timing>,
    /// The most bytes first.
    pub needs: Vec<Need>,
}

#[derive(Debug, Serialize)]
pub struct Operation {
    pub collective: &'static str,
    pub calls: u64,
    pub bytes: u64,
    /// The calls by the power of two that their size rounds up to.
    pub sizes: BTreeMap<u64, u64>,
    pub algorithms: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Communicator {
    pub id: Option<String>,
    pub gpus: u32,
    pub ranks_in_input: usize,
    /// Which ranks belong to it is a guess.
    pub estimate: bool,
    pub operations: Vec<Operation>,
    /// The groups of its sends and receives that are alltoalls.
    pub alltoalls_in_sends: u64,
    pub mean_us_by_rank: BTreeMap<u32, f64>,
    /// The one that spends least time in collectives, since the others wait for it.
    pub slowest_rank: Option<u32>,
    pub disagreement: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Matrix {
    pub collective: &'static str,
    pub estimate: bool,
    /// Only ranks that the inputs have appear as senders.
    pub pairs: Vec<Pair>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Pair {
    pub from: u32,
    pub to: u32,
    pub bytes: u64,
    pub transfers: u64,
}

#[derive(Debug, Serialize)]
pub struct Copies {
    pub direction: &'static str,
    pub calls: u64,
    pub bytes: u64,
}

/// Calls that one plan would serve. Here they are counted once for the whole group.
#[derive(Debug, Serialize)]
pub struct Need {
    pub collective: &'static str,
    pub root: Option<u32>,
    pub gpus: u32,
    /// The job's ranks, unless the inputs do not tell.
    pub ranks: Option<Vec<u32>>,
    pub min_size: u64,
    pub max_size: u64,
    pub calls: u64,
    pub bytes: u64,
}
