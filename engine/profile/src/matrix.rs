//! Who sends how much to whom, by the formulas of ComScribe (arXiv 2110.10401). Unlike there, each
//! of NCCL's channels carries an equal share.

use std::collections::BTreeMap;

use collsynth_model::Kind;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::call::{Op, Parts};
use crate::communicator::Joined;
use crate::finish::Counted;
use crate::member::{Class, Count};
use crate::{Matrix, Pair};

/// Larger communicators get no row for what goes to every rank, which would grow with their square.
const MOST_RANKS_ALL_TO_ALL: u32 = 2048;

/// The peers of one rank, each with its share of a call's size.
struct Row {
    shares: Vec<(u32, f64)>,
    /// The input lacks the algorithm, or its rings or trees.
    is_guess: bool,
}

pub fn matrices(joined: &[Joined], counts: &[Vec<Counted>]) -> Vec<Matrix> {
    let mut matrices = BTreeMap::<_, (bool, BTreeMap<(u32, u32), (f64, u64)>)>::new();
    for (joined, counts) in joined.iter().zip(counts) {
        let mut alike = FxHashMap::<_, Count>::default();
        for &(rank, Class { op, other, method, parts, .. }, count) in
            counts.iter().filter(|(_, class, _)| class.op != Op::Recv)
        {
            alike.entry((rank, op, other, method.algorithm(), parts)).or_default().add(count);
        }
        for ((rank, op, other, algorithm, parts), count) in alike {
            let row = row(joined, rank, op, other, algorithm, parts);
            for name in ["all", op.name()] {
                let (estimate, pairs) = matrices.entry(name).or_default();
                *estimate |= row.is_guess || joined.is_guess;
                for &(peer, share) in &row.shares {
                    let ends = (joined.numbers.of(rank), joined.numbers.of(peer));
                    let (bytes, transfers) = pairs.entry(ends).or_default();
                    *bytes += share * count.bytes as f64;
                    *transfers = transfers.saturating_add(count.calls);
                }
            }
        }
    }
    let matrices = matrices.into_iter().map(|(collective, (estimate, pairs))| {
        let pairs = pairs.into_iter().map(|((from, to), (bytes, transfers))| {
            let bytes = bytes.round() as u64;
            Pair { from, to, bytes, transfers }
        });
        Matrix { collective, estimate, pairs: pairs.collect() }
    });
    matrices.collect()
}

fn row(
    joined: &Joined,
    rank: u32,
    op: Op,
    other: Option<u32>,
    algorithm: Option<&str>,
    parts: Parts,
) -> Row {
    let (ranks, root) = (f64::from(joined.ranks), other.unwrap_or(0));
    let direct = |shares: Vec<_>, is_guess| Row { shares, is_guess };
    let is_too_large = joined.ranks > MOST_RANKS_ALL_TO_ALL;
    let all = if is_too_large { 0..0 } else { 0..joined.ranks };
    let to_all = || all.map(|peer| (peer, 1.0 / ranks)).collect();
    let on_rings = |share: &dyn Fn(u32) -> f64| {
        let (nexts, is_guess) = ring_peers(joined, rank);
        let shares = nexts.iter().map(|&(next, part)| (next, share(next) * part)).collect();
        // Only an allreduce has a tree, and the others seldom leave the ring.
        let may_leave =
            algorithm.map_or(op == Op::Collective(Kind::Allreduce), |name| name != "ring");
        Row { shares, is_guess: is_guess || may_leave }
    };
    let mut row = match op {
        Op::Recv => direct(Vec::new(), false),
        Op::Send => direct(other.map(|peer| (peer, 1.0)).into_iter().collect(), other.is_none()),
        Op::Collective(Kind::Allreduce) if algorithm == Some("tree") => on_trees(joined, rank),
        Op::Collective(Kind::Allreduce) => on_rings(&|_| 2.0 * (ranks - 1.0) / ranks),
        Op::Collective(Kind::Broadcast) => on_rings(&|next| f64::from(next != root)),
        Op::Collective(Kind::Reduce) => on_rings(&|_| f64::from(rank != root)),
        Op::Collective(Kind::Alltoall) if parts == Parts::Listed => {
            let bytes = &joined.members[&rank].listed_parts;
            let total: f64 = bytes.iter().sum();
            direct((0..).zip(bytes.iter().map(|part| part / total)).collect(), false)
        }
        Op::Collective(Kind::Alltoall) => direct(to_all(), is_too_large),
        Op::Collective(Kind::Gather) => direct(vec![(root, 1.0 / ranks)], false),
        Op::Collective(Kind::Scatter) => {
            direct(if rank == root { to_all() } else { Vec::new() }, false)
        }
        Op::Collective(_) => on_rings(&|_| (ranks - 1.0) / ranks),
    };
    row.is_guess |= parts == Parts::Unlisted;
    row.is_guess |= other.is_none() && matches!(op, Op::Collective(kind) if kind.has_root());
    row.shares.retain(|&(peer, share)| peer != rank && peer < joined.ranks && share > 0.0);
    Row { shares: row.shares.into_iter().into_grouping_map().sum().into_iter().collect(), ..row }
}

/// The next rank on each channel with the channel's share, and whether that is a guess.
fn ring_peers(joined: &Joined, rank: u32) -> (Vec<(u32, f64)>, bool) {
    let own = joined.members[&rank].routes.next.values().copied().collect_vec();
    let whole = joined.members.get(&0).into_iter().flat_map(|first| first.routes.rings.values());
    let after =
        |ring: &Vec<u32>| Some(ring[(ring.iter().position(|&it| it == rank)? + 1) % ring.len()]);
    let from_whole =
        || whole.filter(|ring| ring.len() == joined.ranks as usize).filter_map(after).collect();
    let nexts: Vec<u32> = if own.is_empty() { from_whole() } else { own };
    if nexts.is_empty() {
        let in_rank_order = vec![((rank + 1) % joined.ranks, 1.0)];
        let likely = joined.likely_rings.get(&rank).cloned();
        return (likely.unwrap_or(in_rank_order), joined.ranks > 2);
    }
    (nexts.iter().map(|&next| (next, 1.0 / nexts.len() as f64)).collect(), false)
}

fn on_trees(joined: &Joined, rank: u32) -> Row {
    let trees = &joined.members[&rank].routes.tree;
    if trees.is_empty() {
        let binary = [rank.saturating_sub(1) / 2, 2 * rank + 1, 2 * rank + 2];
        return Row { shares: binary.map(|peer| (peer, 1.0)).into(), is_guess: joined.ranks > 2 };
    }
    Row {
        shares: trees.values().flatten().map(|&peer| (peer, 1.0 / trees.len() as f64)).collect(),
        is_guess: false,
    }
}
