//! Checks the blocks that a program names, and fills in the channels that it leaves open.
//!
//! A block has one channel, and so have all the blocks that connections join to it.

use collsynth_model::Rank;
use collsynth_verify::Direction;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Operation;

/// Two operations whose blocks or channels cannot both be as they say.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Conflict {
    pub earlier: usize,
    pub later: usize,
    pub reason: String,
}

type BlockId = (Rank, Option<u32>);

/// The one connection that a block has in a direction.
#[derive(Clone, Copy)]
struct Link {
    other: BlockId,
    first_use: usize,
}

pub fn assign(operations: &mut [Operation]) -> Result<(), Conflict> {
    let links = links(operations)?;
    // Connections join blocks into paths and cycles. Each of those is a group of operations.
    let mut group_of = FxHashMap::default();
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (index, operation) in operations.iter().enumerate().filter(|(_, o)| !o.is_local()) {
        let [sender, _] = blocks(operation);
        if !group_of.contains_key(&sender) {
            let mut reached = vec![sender];
            while let Some(block) = reached.pop() {
                if group_of.insert(block, groups.len()).is_none() {
                    let both = [Direction::Send, Direction::Receive].into_iter();
                    reached.extend(both.filter_map(|way| Some(links.get(&(block, way))?.other)));
                }
            }
            groups.push(Vec::new());
        }
        groups[group_of[&sender]].push(index);
    }

    let named = groups.iter().map(|group| named_channel(operations, group));
    let named: Vec<_> = named.collect::<Result<_, _>>()?;
    let mut groups: Vec<_> = groups.into_iter().zip(named).collect();
    groups.sort_by_key(|(_, channel)| channel.is_none());
    let mut owners: FxHashMap<_, usize> = FxHashMap::default();
    for (group, named) in groups {
        let pair = |&index: &usize| (operations[index].from.rank, operations[index].to.rank);
        let pairs: FxHashSet<_> = group.iter().map(pair).collect();
        let is_free = |&channel: &u32| pairs.iter().all(|&p| !owners.contains_key(&(p, channel)));
        let channel = named.or_else(|| (0..).find(is_free)).expect("some channel is free");
        for index in group {
            let Operation { from, to, .. } = operations[index];
            let owner = *owners.entry(((from.rank, to.rank), channel)).or_insert(index);
            if operations[owner].from.block != from.block {
                let reason = format!(
                    "two blocks of rank {} send to rank {} on channel {channel}: \
                     give them different channels",
                    from.rank, to.rank
                );
                let (earlier, later) = (owner.min(index), owner.max(index));
                return Err(Conflict { earlier, later, reason });
            }
            operations[index].channel = Some(channel);
        }
    }
    Ok(())
}

fn blocks(operation: &Operation) -> [BlockId; 2] {
    [operation.from, operation.to].map(|end| (end.rank, end.block))
}

fn links(operations: &[Operation]) -> Result<FxHashMap<(BlockId, Direction), Link>, Conflict> {
    let mut links = FxHashMap::default();
    for (index, operation) in operations.iter().enumerate().filter(|(_, o)| !o.is_local()) {
        let [sender, receiver] = blocks(operation);
        for (block, direction, other) in
            [(sender, Direction::Send, receiver), (receiver, Direction::Receive, sender)]
        {
            let link = *links.entry((block, direction)).or_insert(Link { other, first_use: index });
            if link.other != other {
                let [block, first, second] = [block, link.other, other].map(name);
                let ends = format!("{block} {direction} {first} and {second}");
                let reason = format!("{ends}, but a block has one connection each way");
                return Err(Conflict { earlier: link.first_use, later: index, reason });
            }
        }
    }
    Ok(links)
}

fn named_channel(operations: &[Operation], group: &[usize]) -> Result<Option<u32>, Conflict> {
    let mut named = group.iter().filter_map(|&index| Some((index, operations[index].channel?)));
    let Some((earlier, channel)) = named.next() else { return Ok(None) };
    let Some((later, other)) = named.find(|&(_, other)| other != channel) else {
        return Ok(Some(channel));
    };
    let reason = format!(
        "{} would be on channels {channel} and {other}, but a block and its peers have one channel",
        name(blocks(&operations[later])[0])
    );
    Err(Conflict { earlier, later, reason })
}

fn name((rank, block): BlockId) -> String {
    match block {
        Some(block) => format!("block {block} of rank {rank}"),
        None => format!("the unnamed block of rank {rank}"),
    }
}
