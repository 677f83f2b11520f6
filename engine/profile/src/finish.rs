//! Sums up what the ranks have done, into a workload.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;

use collsynth_model::{MAX_RANKS, Rank, Topology};
use collsynth_simulate::nccl_ring_hops;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::call::Op;
use crate::communicator::{Joined, join, mend_hosts};
use crate::disagreement::disagreement;
use crate::matrix::matrices;
use crate::member::{Class, Count, Member};
use crate::timing::timing;
use crate::{Communicator, Copies, Need, Operation, Profile, Workload};

impl Profile {
    pub fn finish(self) -> Workload {
        self.finish_on(|_| None)
    }

    /// `topology_of` has the wiring of some of the job's GPUs. Where the inputs lack NCCL's rings,
    /// they are then searched on it, and not taken to go in rank order.
    pub fn finish_on(mut self, topology_of: impl Fn(&[Rank]) -> Option<Topology>) -> Workload {
        self.members.iter_mut().for_each(Member::close_group);
        mend_hosts(&mut self.members);
        let timing = timing(std::mem::take(&mut self.spans));
        let mut joined = join(&self.members);
        let mut searched = FxHashMap::default();
        for joined in joined.iter_mut().filter(|it| it.ranks as usize <= MAX_RANKS) {
            let gpus = (0..joined.ranks).map(|rank| joined.numbers.of(rank) as Rank).collect_vec();
            let hops = searched.entry(gpus).or_insert_with_key(|gpus| {
                topology_of(gpus).map(|topology| nccl_ring_hops(&topology)).unwrap_or_default()
            });
            let hops = hops.iter().map(|&(from, to, share)| (from as u32, (to as u32, share)));
            joined.likely_rings = hops.into_group_map().into_iter().collect();
        }
        let signatures: FxHashMap<_, _> =
            self.signatures.iter().map(|(&signature, &number)| (number, signature)).collect();
        let counts = joined.iter().map(|joined| self.counts(joined)).collect_vec();
        let matrices = matrices(&joined, &counts);
        let mut notes = self.notes.clone();
        notes.extend(timing.is_none().then_some("The inputs have no times."));
        notes.extend(joined.iter().any(|joined| joined.is_guess).then_some(
            "The inputs do not say which ranks are in each communicator, so that is estimated. \
             Logs say it with INIT in NCCL_DEBUG_SUBSYS.",
        ));
        let lacks_ranks = joined.iter().any(|joined| joined.members.len() < joined.ranks as usize);
        notes.extend(
            lacks_ranks.then_some("The inputs lack some ranks, whose calls are not counted."),
        );
        let communicators = zip(&joined, &counts).map(|(joined, counts)| {
            communicator(joined, counts, disagreement(joined, &signatures, self.has_compared_all()))
        });
        let outside = self.outside_nccl.iter().map(|(&class, &count)| (0, class, count));
        Workload {
            operations: operations(counts.iter().flatten().chain(&outside.collect_vec())),
            left_out: self.left_out.clone(),
            skipped_lines: self.skipped_lines,
            dropped_calls: self.dropped_calls,
            notes: notes.into_iter().collect(),
            gpus: joined.iter().map(|it| it.numbers.end(it.ranks)).max().unwrap_or(0),
            communicators: communicators.collect(),
            matrices,
            copies: self
                .copies
                .iter()
                .map(|(direction, &Count { calls, bytes })| Copies { direction, calls, bytes })
                .collect(),
            timing,
            needs: needs(&joined),
        }
    }

    /// Each rank's calls, with the method that any of the ranks has logged for them.
    fn counts(&self, joined: &Joined) -> Vec<Counted> {
        let processes = joined.members.values().map(|member| member.gpu.pid).unique().collect_vec();
        let mut logged = FxHashMap::default();
        let mut method = |class: &Class| {
            *logged.entry((class.op, class.size)).or_insert_with(|| {
                let keys = processes
                    .iter()
                    .flat_map(|&pid| [Some(class.op), None].map(|op| (pid, op, class.size)));
                keys.filter(|_| matches!(class.op, Op::Collective(_)))
                    .find_map(|key| self.methods.get(&key).copied())
            })
        };
        let all = joined.members.iter().flat_map(|(&rank, member)| {
            member.counts.iter().map(move |(&class, &count)| (rank, class, count))
        });
        all.map(|(rank, class, count)| {
            (rank, Class { method: method(&class).unwrap_or(class.method), ..class }, count)
        })
        .collect()
    }
}

/// A rank, and some of its calls.
pub type Counted = (u32, Class, Count);

fn operations<'a>(counts: impl Iterator<Item = &'a Counted>) -> Vec<Operation> {
    let mut by_name = BTreeMap::<_, (Count, BTreeMap<u64, u64>, BTreeSet<String>)>::new();
    for (_, class, count) in counts {
        let (total, sizes, methods) = by_name.entry(class.op.name()).or_default();
        total.add(*count);
        let calls = sizes.entry(class.size).or_default();
        *calls = calls.saturating_add(count.calls);
        methods.extend(class.method.name());
    }
    let operations =
        by_name.into_iter().map(|(collective, (Count { calls, bytes }, sizes, methods))| {
            Operation { collective, calls, bytes, sizes, algorithms: methods.into_iter().collect() }
        });
    operations.collect()
}

fn communicator(joined: &Joined, counts: &[Counted], disagreement: Option<String>) -> Communicator {
    let timed = joined.members.iter().filter(|(_, member)| member.timed.0 > 0);
    let means: BTreeMap<_, _> =
        timed.map(|(&rank, member)| (rank, member.timed.1 / member.timed.0 as f64)).collect();
    let quickest = means.iter().min_by(|a, b| a.1.total_cmp(b.1)).map(|(&rank, _)| rank);
    let alltoalls = joined.members.values().flat_map(|member| member.alltoalls.values());
    Communicator {
        id: joined.id.map(Into::into),
        gpus: joined.ranks,
        ranks_in_input: joined.members.len(),
        estimate: joined.is_guess,
        operations: operations(counts.iter()),
        alltoalls_in_sends: alltoalls.map(|count| count.calls).sum(),
        slowest_rank: quickest.filter(|_| means.len() > 1),
        mean_us_by_rank: means,
        disagreement,
    }
}

fn needs(joined: &[Joined]) -> Vec<Need> {
    let mut totals = BTreeMap::<_, Count>::new();
    for joined in joined.iter().filter(|joined| (2..=MAX_RANKS as u32).contains(&joined.ranks)) {
        let ranks = (!joined.is_guess)
            .then(|| (0..joined.ranks).map(|rank| joined.numbers.of(rank)).collect_vec());
        let of_ranks = joined.members.values().flat_map(|member| member.needs());
        let most = of_ranks.into_grouping_map().max_by_key(|_, count| count.calls);
        for ((kind, root, size), count) in most {
            let need = (kind.name(), root, joined.ranks, ranks.clone(), size);
            totals.entry(need).or_default().add(count);
        }
    }
    let needs = totals.into_iter().filter(|((.., size), _)| *size > 0).map(
        |((collective, root, gpus, ranks, size), Count { calls, bytes })| Need {
            collective,
            root: collective.parse().is_ok_and(collsynth_model::Kind::has_root).then_some(root),
            gpus,
            ranks,
            min_size: size / 2 + 1,
            max_size: size,
            calls,
            bytes,
        },
    );
    needs.sorted_by_key(|need| std::cmp::Reverse(need.bytes)).collect()
}
