//! Checks a job's spec, and lists the bindings that it needs.

use std::collections::HashSet;

use collsynth_model::{Collective, Kind, Runtime, format_size};
use collsynth_proto::{WireEnum, v1};
use itertools::Itertools;
use tonic::Status;

use crate::arguments::check_name;
use crate::errors::{invalid, over_limit};

const MOST_RANKS: usize = 16_384;
const MOST_GROUP_SETS: usize = 256;
const MOST_BINDINGS: usize = 65_536;
/// The ranks of all bindings together.
const MOST_BOUND_RANKS: usize = 1 << 21;
const LARGEST_SIZE: u64 = 1 << 40;
/// One plan serves the sizes between two powers of this.
const SIZE_FACTOR: u64 = 16;

pub fn runtime(spec: &v1::JobSpec) -> Result<Runtime, Status> {
    if spec.runtime == 0 {
        return Err(invalid("the runtime is missing: say what will run the plans"));
    }
    Runtime::from_wire(spec.runtime).map_err(invalid)
}

/// The bindings have neither a plan nor a fallback yet. Those of one group follow each other.
pub fn empty_bindings(
    spec: &v1::JobSpec,
    largest_group: usize,
) -> Result<Vec<v1::Binding>, Status> {
    if runtime(spec)? != Runtime::Agent && spec.group_sets.iter().any(|set| set.lockstep) {
        return Err(invalid("only the runtime `agent` can run groups in lockstep"));
    }
    check_places(&spec.ranks)?;
    if spec.group_sets.len() > MOST_GROUP_SETS {
        return Err(over_limit(format!("a job may have at most {MOST_GROUP_SETS} group sets")));
    }
    if let Some(name) = spec.group_sets.iter().map(|set| &set.name).duplicates().next() {
        return Err(invalid(format!("two group sets are called {name:?}")));
    }
    let (mut bindings, mut bound_ranks) = (Vec::new(), 0);
    for (group_set, set) in (0..).zip(&spec.group_sets) {
        check_name("group set", &set.name)?;
        check_groups(set, spec.ranks.len(), largest_group)?;
        for (group, v1::Group { ranks }) in (0..).zip(&set.groups) {
            for (need, wanted) in (0..).zip(&set.needs) {
                let pieces = pieces(wanted, ranks.len());
                let pieces =
                    pieces.map_err(|why| invalid(format!("need {need} of {}: {why}", set.name)))?;
                bound_ranks += pieces.len() * ranks.len();
                bindings.extend(pieces.into_iter().map(|(min_size, max_size)| v1::Binding {
                    group_set,
                    group,
                    need,
                    min_size,
                    max_size,
                    ..v1::Binding::default()
                }));
                if bindings.len() > MOST_BINDINGS || bound_ranks > MOST_BOUND_RANKS {
                    return Err(over_limit(format!(
                        "a job may have {MOST_BINDINGS} bindings, with {MOST_BOUND_RANKS} ranks in \
                         all: ask for fewer needs, or narrower ranges of sizes"
                    )));
                }
            }
        }
    }
    Ok(bindings)
}

fn check_places(places: &[v1::Place]) -> Result<(), Status> {
    if places.is_empty() {
        return Err(invalid("the job has no ranks"));
    }
    if places.len() > MOST_RANKS {
        return Err(over_limit(format!(
            "the job has {} ranks, and the limit is {MOST_RANKS}",
            places.len()
        )));
    }
    let mut taken = HashSet::new();
    for v1::Place { node, gpu } in places {
        check_name("node", node)?;
        if *gpu as usize >= MOST_RANKS {
            return Err(invalid(format!("no node has a GPU {gpu}")));
        }
        if !taken.insert((node, gpu)) {
            return Err(invalid(format!("two ranks are on GPU {gpu} of {node}")));
        }
    }
    Ok(())
}

fn check_groups(set: &v1::GroupSet, job_ranks: usize, largest_group: usize) -> Result<(), Status> {
    let (name, mut taken) = (&set.name, HashSet::new());
    for v1::Group { ranks } in &set.groups {
        if ranks.is_empty() {
            return Err(invalid(format!("a group of {name} has no ranks")));
        }
        if ranks.len() > largest_group {
            return Err(over_limit(format!(
                "a group of {name} has {} ranks, and this server's limit is {largest_group}",
                ranks.len()
            )));
        }
        for rank in ranks {
            if *rank as usize >= job_ranks {
                let last = job_ranks - 1;
                return Err(invalid(format!(
                    "{name} names rank {rank}, but the job's ranks are 0 to {last}"
                )));
            }
            if !taken.insert(rank) {
                return Err(invalid(format!(
                    "{name} names rank {rank} twice: groups that overlap belong in different sets"
                )));
            }
        }
    }
    Ok(())
}

/// The least and the largest size of each piece of a need's range.
fn pieces(need: &v1::Need, ranks: usize) -> anyhow::Result<Vec<(u64, u64)>> {
    let kind = Kind::from_wire(need.kind)?;
    anyhow::ensure!(Kind::STANDARD.contains(&kind), "a job cannot ask for {kind}");
    anyhow::ensure!(kind.has_root() || need.root == 0, "{kind} has no root");
    Collective::new(kind, ranks, need.root as usize)?;
    let (least, most) =
        (need.min_size, if need.max_size == 0 { need.min_size } else { need.max_size });
    anyhow::ensure!(
        1 <= least && least <= most && most <= LARGEST_SIZE,
        "the sizes must rise, and lie from 1 B to {}",
        format_size(LARGEST_SIZE)
    );
    // A range that starts at a power of 16 gets no piece for that one size.
    let cuts = std::iter::successors(Some(SIZE_FACTOR), |cut| Some(cut * SIZE_FACTOR));
    let cuts = cuts.skip_while(|&cut| cut <= least).take_while(|&cut| cut < most);
    let ends = std::iter::once(least - 1).chain(cuts).chain([most]);
    Ok(ends.tuple_windows().map(|(before, last)| (before + 1, last)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(min_size: u64, max_size: u64) -> Vec<(u64, u64)> {
        let kind = v1::Kind::Allreduce.into();
        pieces(&v1::Need { kind, min_size, max_size, ..v1::Need::default() }, 2).unwrap()
    }

    #[test]
    fn a_range_is_cut_at_the_powers_of_16() {
        assert_eq!(cut(1000, 0), [(1000, 1000)]);
        assert_eq!(cut(4096, 65536), [(4096, 65536)]);
        assert_eq!(cut(1000, 70000), [(1000, 4096), (4097, 65536), (65537, 70000)]);
        assert_eq!(cut(1, LARGEST_SIZE).len(), 10);
    }
}
