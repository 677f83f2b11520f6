//! What no algorithm can beat, by counting alone: distances, and chunks against capacity.

use collsynth_model::Rank;
use num_rational::Ratio;

use super::network::Network;
use super::ranks::Ranks;
use super::task::Address;

/// Up to this many ranks every cut is tried, and above it only those around one rank.
const RANKS_FOR_ALL_CUTS: usize = 10;

/// The input that is farthest from an output that needs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Farthest {
    pub hops: u32,
    pub from: Rank,
    pub to: Rank,
}

pub fn farthest(network: &Network, address: &Address) -> Farthest {
    let pairs =
        address.outputs.iter().flat_map(|&(to, sum)| sum.iter().map(move |from| (from, to)));
    let pairs = pairs.map(|(from, to)| Farthest { hops: network.distance(from, to), from, to });
    pairs.max().unwrap_or_default()
}

/// Transfers that some hops must make, and the most that those hops can make in a round.
#[derive(Clone, Copy, Debug)]
pub struct Bottleneck {
    transfers: u64,
    capacity: u64,
    /// The ranks that the hops leave and enter, or `None` for all hops.
    cut: Option<(Ranks, Ranks)>,
}

impl Bottleneck {
    pub fn rounds(&self) -> Ratio<u64> {
        Ratio::new(self.transfers, self.capacity.max(1))
    }

    pub fn explain(&self, chunks: u32) -> String {
        let transfers = self.transfers * u64::from(chunks);
        let need = match self.cut {
            None => format!("{transfers} transfers are needed, and all links together carry"),
            Some((from, to)) if from.len() < to.len() => {
                format!("{transfers} chunks must leave {from}, and the links out carry")
            }
            Some((_, to)) => format!("{transfers} chunks must enter {to}, and the links in carry"),
        };
        let rounds = transfers.div_ceil(self.capacity.max(1));
        format!("{need} {} a round, which takes {rounds} rounds", self.capacity)
    }
}

/// The capacity out of sets of ranks, and of the whole network.
#[derive(Debug)]
pub struct Cuts {
    out_of: Vec<(Ranks, u64)>,
    whole: u64,
}

impl Cuts {
    pub fn of(network: &Network) -> Self {
        let all = Ranks::below(network.ranks);
        let sets: Vec<Ranks> = if network.ranks <= RANKS_FOR_ALL_CUTS {
            (1..all.0).map(Ranks).collect()
        } else {
            all.iter().flat_map(|rank| [Ranks::only(rank), all - Ranks::only(rank)]).collect()
        };
        let members = network.hops_of_limits();
        let capacity = |from: Ranks, to: Ranks| {
            let hops = network.hops.iter().map(|hop| from.has(hop.from) && to.has(hop.to));
            covering_capacity(network, &members, hops.collect())
        };
        let out_of = sets.into_iter().map(|set| (set, capacity(set, all - set))).collect();
        Self { out_of, whole: capacity(all, all) }
    }

    /// The tightest of them for these addresses, each with its number of chunks.
    pub fn bottleneck(&self, network: &Network, addresses: &[(&Address, u64)]) -> Bottleneck {
        let all = Ranks::below(network.ranks);
        let total = |each: &dyn Fn(&Address) -> u64| {
            addresses.iter().map(|&(address, chunks)| each(address) * chunks).sum()
        };
        let cuts = self.out_of.iter().map(|&(inside, capacity)| {
            let leaves = |address: &Address| {
                address.outputs.iter().any(|&(to, sum)| !inside.has(to) && sum.meets(inside)).into()
            };
            Bottleneck { transfers: total(&leaves), capacity, cut: Some((inside, all - inside)) }
        });
        let transfers = total(&|address| least_transfers(network, address));
        let whole = Bottleneck { transfers, capacity: self.whole, cut: None };
        let tightest = std::iter::once(whole).chain(cuts).max_by_key(Bottleneck::rounds);
        tightest.unwrap_or(whole)
    }
}

/// Every transfer on the marked hops counts against some limit of a set that covers them, so the
/// capacities of such a set bound their number. This picks the set greedily.
fn covering_capacity(network: &Network, members: &[Vec<usize>], mut marked: Vec<bool>) -> u64 {
    let mut covers = vec![0u64; members.len()];
    let limits_of = |hop: usize| network.hops[hop].uses.iter().map(|&(limit, _)| limit);
    (0..marked.len()).filter(|&hop| marked[hop]).flat_map(limits_of).for_each(|l| covers[l] += 1);
    let capacity = |limit: usize| u64::from(network.capacity[limit]);
    let mut useful: Vec<usize> = (0..members.len()).collect();
    let mut total = 0;
    loop {
        useful.retain(|&limit| covers[limit] > 0);
        let per_hop =
            |&&a: &&usize, &&b: &&usize| (capacity(a) * covers[b]).cmp(&(capacity(b) * covers[a]));
        let Some(&cheapest) = useful.iter().min_by(per_hop) else { return total };
        total += capacity(cheapest);
        for &hop in &members[cheapest] {
            if std::mem::take(&mut marked[hop]) {
                limits_of(hop).for_each(|limit| covers[limit] -= 1);
            }
        }
    }
}

fn least_transfers(network: &Network, address: &Address) -> u64 {
    let incomplete = address.outputs.iter().filter(|&&(to, sum)| sum != Ranks::only(to)).count();
    // Before any rank has a sum of k inputs, k - 1 transfers have been made. Each other rank that
    // wants that sum takes one more.
    let gossip = address.common_sum().map_or(0, |sum| sum.len() - 1 + address.outputs.len() - 1);
    (incomplete.max(gossip) as u64).max(farthest(network, address).hops.into())
}
