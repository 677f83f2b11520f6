//! Finds the call on which the ranks of a communicator part ways, which hangs a job.

use std::collections::BTreeMap;

use collsynth_model::format_size;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::communicator::Joined;
use crate::member::{Member, NOT_COMPARED};
use crate::profile::Signature;

/// `are_whole` says that no sequence was cut short for lack of room.
pub fn disagreement(
    joined: &Joined,
    signatures: &FxHashMap<u32, Signature>,
    are_whole: bool,
) -> Option<String> {
    differing_call(joined, signatures).or_else(|| missing_call(joined).filter(|_| are_whole))
}

/// The signature of a member's call, counted from the communicator's first.
fn call_at(member: &Member, index: u64) -> Option<u32> {
    let index = index.checked_sub(member.calls_before.unwrap_or(0))?;
    member.sequence.get(index as usize).copied().filter(|&call| call != NOT_COMPARED)
}

fn end(member: &Member) -> u64 {
    member.calls_before.unwrap_or(0) + member.sequence.len() as u64
}

/// The first collective that is not the same on all ranks that got as far.
fn differing_call(joined: &Joined, signatures: &FxHashMap<u32, Signature>) -> Option<String> {
    let furthest = joined.members.values().max_by_key(|member| end(member))?;
    let differs = joined.members.values().filter_map(|member| {
        let calls = (member.calls_before.unwrap_or(0)..).zip(&member.sequence);
        let mut calls = calls.filter(|&(_, &call)| call != NOT_COMPARED);
        calls.find(|&(index, &call)| call_at(furthest, index).is_some_and(|other| other != call))
    });
    let (index, _) = differs.min()?;
    let mut sides = BTreeMap::<_, Vec<_>>::new();
    for (&rank, member) in &joined.members {
        call_at(member, index).inspect(|&call| sides.entry(call).or_default().push(rank));
    }
    let sides = sides.into_iter().sorted_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
    let sides = sides.map(|(signature, ranks)| {
        let (op, size, root) = signatures[&signature];
        let root = root.map_or(String::new(), |root| format!(", root {root}"));
        let size = match size {
            0 => String::new(),
            _ => format!(" of {} ({size} B{root})", format_size(size)),
        };
        format!("{}{size} on {}", op.name(), name(joined, &ranks))
    });
    let is_aligned = |member: &&Member| member.has_start || member.calls_before.is_some();
    let doubt = match joined.members.values().all(is_aligned) {
        true => "",
        false => ". Lines that the inputs lack could also explain it",
    };
    Some(format!("call {} is {}{doubt}", index + 1, sides.take(4).join(", but ")))
}

/// Only dumps tell that a rank has not made a call. A log may just end early.
fn missing_call(joined: &Joined) -> Option<String> {
    let dumped = joined.members.iter().filter(|(_, member)| member.calls_before.is_some());
    let least = dumped.clone().map(|(_, member)| end(member)).min()?;
    let (behind, ahead): (Vec<u32>, Vec<u32>) =
        dumped.map(|(&rank, _)| rank).partition(|rank| end(joined.members[rank]) == least);
    (!ahead.is_empty()).then(|| {
        let (behind, ahead) = (name(joined, &behind), name(joined, &ahead));
        format!("call {} is missing on {behind}, but was made on {ahead}", least + 1)
    })
}

/// Such as `rank 0 and 2 more`.
fn name(joined: &Joined, ranks: &[u32]) -> String {
    let first = joined.members[&ranks[0]];
    let who = match (first.rank, first.gpu.device) {
        (None, Some(device)) if !first.gpu.host.is_empty() => {
            format!("GPU {device} of {}", first.gpu.host)
        }
        _ => format!("rank {}", ranks[0]),
    };
    if ranks.len() > 1 { format!("{who} and {} more", ranks.len() - 1) } else { who }
}
