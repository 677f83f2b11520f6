//! Dumps of PyTorch's flight recorder, which holds a rank's last calls, as JSON or as a pickle.

use std::io::Read;

use collsynth_model::Kind;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;

use super::pickle::unpickle;
use super::{NO_ROOTS, add_member, is_bookkeeping, numbers, op_named, tensor_bytes};
use crate::call::{Call, MAX_COMMUNICATOR_RANKS, Op, Parts};
use crate::member::NOT_COMPARED;
use crate::read::{document, whole};
use crate::{Profile, ReadError};

const WHAT: &str = "the flight recorder's dump";
/// A longer jump in a group's numbers means that they are not what they seem.
const MOST_UNRECORDED: u64 = 64;

#[derive(Deserialize)]
struct Dump {
    #[serde(default)]
    entries: Vec<Entry>,
    /// Each group's `ranks`, by its name.
    #[serde(default)]
    pg_config: Value,
    /// Has the groups that have made a call.
    #[serde(default)]
    pg_status: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    /// Such as `nccl:all_reduce` or `nccl:send 1->2`.
    profiling_name: String,
    /// Its name and description.
    process_group: Value,
    record_id: u64,
    /// A group's collectives are numbered from 1. Those that were coalesced share a number.
    #[serde(alias = "seq_id")]
    collective_seq_id: u32,
    is_p2p: bool,
    input_sizes: Value,
    input_dtypes: Value,
    output_sizes: Value,
    output_dtypes: Value,
    time_created_ns: Option<f64>,
    duration_ms: Option<f64>,
}

pub fn read_json_dump(profile: &mut Profile, name: &str, text: impl Read) -> Result<(), ReadError> {
    read(profile, name, &document(text, WHAT)?)
}

pub fn read_pickled_dump(
    profile: &mut Profile,
    name: &str,
    file: impl Read,
) -> Result<(), ReadError> {
    let damaged = |cause| ReadError::Damaged { what: WHAT, cause };
    let data = unpickle(&whole(file, WHAT)?, "frames").map_err(damaged)?;
    read(profile, name, &serde_json::from_value(data).map_err(|error| damaged(error.to_string()))?)
}

/// PyTorch ends a dump's name with the rank. Users may add an extension.
fn rank_in(name: &str) -> Option<u32> {
    let name = name.rsplit('/').next()?;
    name.rsplit(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?.parse().ok()
}

fn read(profile: &mut Profile, name: &str, dump: &Dump) -> Result<(), ReadError> {
    let job_rank = rank_in(name).unwrap_or_else(|| {
        profile
            .notes
            .insert("A dump's name does not end with its rank, so it is taken for rank 0.");
        0
    });
    if dump.entries.first().is_some_and(|first| first.record_id > 0) {
        profile
            .notes
            .insert("A flight recorder has kept only its last calls, so counts are too low.");
    }
    let groups = dump.entries.iter().into_group_map_by(|entry| entry.group());
    for (group, entries) in groups.iter().sorted_by_key(|(group, _)| *group) {
        let member = group_member(profile, &dump.pg_config[group], group, job_rank)?;
        count(profile, member, entries);
    }
    // A rank that has forgotten nothing has made no call in its other groups.
    let has_made_none = || dump.pg_status.as_object().is_some_and(|status| status.is_empty());
    if dump.entries.first().map_or_else(has_made_none, |first| first.record_id == 0) {
        for (group, config) in dump.pg_config.as_object().into_iter().flatten() {
            let is_in_it = numbers(&config["ranks"]).is_some_and(|all| all.contains(&job_rank));
            if is_in_it && !groups.contains_key(&**group) {
                let member = group_member(profile, config, group, job_rank)?;
                profile.members[member].calls_before = Some(0);
            }
        }
    }
    Ok(())
}

/// Takes one group's entries.
fn count(profile: &mut Profile, member: usize, entries: &[&Entry]) {
    // Some versions number batches of sends like collectives, though not all ranks make them.
    let are_numbered_alike = entries.iter().tuple_windows().all(|(before, entry)| {
        !entry.is_p2p || entry.collective_seq_id <= before.collective_seq_id
    });
    let earlier = [None].into_iter().chain(entries.iter().map(Some));
    for (before, entry) in earlier.zip(entries) {
        let call = entry.call(profile.members[member].ranks);
        let ends_recorded_calls = before.is_some_and(|before| {
            !before.ends_batch() && before.collective_seq_id == entry.collective_seq_id
        });
        profile.notes.extend(call.is_some_and(|it| it.lacks_root()).then_some(NO_ROOTS));
        match &call {
            Some(call) => profile.add(member, call),
            None if entry.ends_batch() && ends_recorded_calls => {}
            None if !entry.ends_batch() && is_bookkeeping(entry.name()) => {}
            None => profile.leave_out(&entry.profiling_name),
        }
        if are_numbered_alike {
            compare(profile, member, entry, call);
        }
    }
}

fn group_member(
    profile: &mut Profile,
    config: &Value,
    group: &str,
    job_rank: u32,
) -> Result<usize, ReadError> {
    let is_real = |list: &Vec<u32>| {
        (1..=MAX_COMMUNICATOR_RANKS as usize).contains(&list.len())
            && list.iter().all(|&rank| rank < MAX_COMMUNICATOR_RANKS)
    };
    let job_ranks = numbers(&config["ranks"]).filter(is_real);
    if job_ranks.is_none() {
        profile
            .notes
            .insert("A dump does not list a group's ranks, so its calls give no pairs or needs.");
    }
    let ranks = job_ranks.as_ref().map_or(1, |list| list.len() as u32);
    add_member(profile, (group, ranks), job_ranks, job_rank)
}

/// Ranks keep different stretches of a group's calls, so each goes to the place of its number.
fn compare(profile: &mut Profile, index: usize, entry: &Entry, call: Option<Call>) {
    let is_p2p = entry.is_p2p || call.is_some_and(|call| !matches!(call.op, Op::Collective(_)));
    let Some(place) = u64::from(entry.collective_seq_id).checked_sub(1).filter(|_| !is_p2p) else {
        return;
    };
    let member = &mut profile.members[index];
    let next = *member.calls_before.get_or_insert(place) + member.sequence.len() as u64;
    match place.checked_sub(next) {
        None => return,
        Some(gap @ ..=MOST_UNRECORDED) => member.sequence.extend((0..gap).map(|_| NOT_COMPARED)),
        Some(_) => (member.calls_before, member.sequence) = (Some(place), Vec::new()),
    }
    match call {
        Some(call) => profile.compare_pytorch(index, &call),
        None => member.sequence.push(NOT_COMPARED),
    }
}

impl Entry {
    fn name(&self) -> &str {
        self.profiling_name.rsplit(':').next().unwrap_or_default()
    }

    fn group(&self) -> &str {
        self.process_group[0].as_str().unwrap_or("0")
    }

    /// Such an entry has no tensors. The batch's calls stand before it, if they were recorded.
    fn ends_batch(&self) -> bool {
        ["coalesced", "ALLGATHER_coalesced", "REDUCE_SCATTER_coalesced"].contains(&self.name())
    }

    /// `None` also for one whose tensors' type or shape is unknown.
    fn call(&self, ranks: u32) -> Option<Call> {
        let op = op_named(self.name()).filter(|_| !self.ends_batch())?;
        let inputs = || tensor_bytes(&self.input_sizes, &self.input_dtypes);
        let outputs = || tensor_bytes(&self.output_sizes, &self.output_dtypes);
        if inputs().count() < self.input_sizes.as_array().map_or(0, Vec::len) {
            return None;
        }
        let input = inputs().fold(0, u64::saturating_add);
        let output = outputs().fold(0, u64::saturating_add);
        let size = match op {
            Op::Collective(Kind::Allgather) | Op::Recv => output.max(input),
            // Backends differ in which list has this rank's part, and which has the root's.
            Op::Collective(Kind::Scatter) => {
                inputs().chain(outputs()).max()?.checked_mul(ranks.into())?
            }
            Op::Collective(Kind::Gather) => input.checked_mul(ranks.into())?,
            _ => input,
        };
        let peer = self.name().split_once("->").or(self.name().split_once("<-"));
        let peer = peer.and_then(|(_, peer)| peer.parse().ok()).filter(|&peer| peer < ranks);
        let is_uneven = op == Op::Collective(Kind::Alltoall) && input != output;
        Some(Call {
            parts: if is_uneven { Parts::Unlisted } else { Parts::Equal },
            start_us: self.time_created_ns.map(|ns| ns / 1e3),
            duration_us: self.duration_ms.map(|ms| ms * 1e3),
            ..Call::of_size(op, size, peer, ranks)?
        })
    }
}
