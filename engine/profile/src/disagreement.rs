//! Finds the call on which the ranks of a communicator part ways, which hangs a job.

use collsynth_model::format_size;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::communicator::Joined;
use crate::profile::Signature;

/// The first collective that is not the same on all ranks that got as far.
pub fn disagreement(joined: &Joined, signatures: &FxHashMap<u32, Signature>) -> Option<String> {
    let longest = &joined.members.values().max_by_key(|member| member.sequence.len())?.sequence;
    let differs = joined
        .members
        .values()
        .filter_map(|member| member.sequence.iter().zip(longest).position(|(a, b)| a != b));
    let index = differs.min()?;
    let calls = joined
        .members
        .iter()
        .filter_map(|(&rank, member)| Some((*member.sequence.get(index)?, (rank, member))));
    let sides =
        calls.into_group_map().into_iter().sorted_by_key(|(_, ranks)| (ranks.len(), ranks[0].0));
    let mut sides = sides.map(|(signature, ranks)| {
        let ((op, size, root), (rank, member)) = (signatures[&signature], ranks[0]);
        let who = match (member.rank, member.gpu.device) {
            (None, Some(device)) => format!("GPU {device} of {}", member.gpu.host),
            _ => format!("rank {rank}"),
        };
        let more =
            if ranks.len() > 1 { format!(" and {} more", ranks.len() - 1) } else { String::new() };
        let root = root.map_or(String::new(), |root| format!(", root {root}"));
        format!("{} of {} ({size} B{root}) on {who}{more}", op.name(), format_size(size))
    });
    let doubt = if joined.members.values().all(|member| member.has_start) {
        ""
    } else {
        ". Lines that the inputs lack could also explain it"
    };
    Some(format!("call {} is {}{doubt}", index + 1, sides.by_ref().take(4).join(", but ")))
}
