//! The reports of our own library, one for each process. They hold sums, and no single calls.

use std::io::Read;

use itertools::Itertools;
use serde::Deserialize;

use super::ReadError;
use crate::Profile;
use crate::call::{Call, MAX_COMMUNICATOR_RANKS, Op};
use crate::member::{Class, Count, Gpu};

#[derive(Deserialize)]
struct Report {
    host: String,
    pid: u64,
    calls: Vec<Row>,
}

#[derive(Deserialize)]
struct Row {
    collective: String,
    communicator: String,
    rank: u32,
    rank_count: u32,
    ranks: Option<Vec<u32>>,
    root: Option<u32>,
    max_size: u64,
    bytes: u64,
    on_plan: u64,
    on_nccl: u64,
}

pub fn read(profile: &mut Profile, text: impl Read) -> Result<(), ReadError> {
    let Report { host, pid, calls } = super::document(text, "the library's report")?;
    profile.notes.insert(
        "The library's reports have no sends and receives, and count a call in a CUDA graph once.",
    );
    for row in calls {
        let (ranks, calls) = (row.rank_count, row.on_plan.saturating_add(row.on_nccl));
        let op = row.collective.parse().ok().map(Op::Collective);
        let call = op.and_then(|op| Call::of_size(op, row.max_size, row.root, ranks));
        let Some(call) = call.filter(|_| row.rank < ranks && calls > 0) else {
            profile.skipped_lines += 1;
            continue;
        };
        let gpu = || Gpu { host: host.clone(), pid: Some(pid), device: None };
        let member = profile.named_member((&row.communicator, ranks, row.rank), gpu)?;
        // One process that drives several GPUs has one `RANK` for all of them.
        let is_real = |list: &Vec<u32>| {
            list.len() == ranks as usize
                && list.iter().all(|&rank| rank < MAX_COMMUNICATOR_RANKS)
                && list.iter().all_unique()
        };
        if profile.members[member].job_ranks.is_none()
            && let Some(list) = row.ranks.filter(is_real)
        {
            profile.members[member].job_ranks = Some(profile.shared_list(&list));
        }
        let count = Count { calls, bytes: row.bytes };
        profile.members[member].counts.entry(Class::of(&call)).or_default().add(count);
        profile.calls += 1;
    }
    Ok(())
}
