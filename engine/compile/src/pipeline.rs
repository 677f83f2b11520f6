//! Decides which thread blocks carry the traffic between each pair of ranks.
//!
//! A block that sends early in a tile and again at its end cannot start the next tile until this
//! one has gone all the way round. So the steps are cut into *phases*, each with blocks of its own.
//! And one block cannot fill a fast link, so a pair gets *lanes* in proportion to what it carries.
//! Each lane of each phase is a channel.

use std::ops::Range;

use collsynth_model::{Arrival, LinkKind, Rank, Schedule, Topology};
use rustc_hash::{FxHashMap, FxHashSet};

/// So many of a schedule's sums show how they queue, since its chunks are much alike.
const SAMPLED_SUMS: usize = 4096;

/// The chunks that one rank sends to another in one step.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Batch {
    step: u32,
    from: Rank,
    to: Rank,
    chunks: u32,
}

/// Which pairs of ranks talk in which step, and how much.
pub struct Traffic {
    batches: Vec<Batch>,
    /// The steps that have transfers.
    steps: Vec<StepLoad>,
    /// Of each rank.
    domains: Vec<usize>,
    /// The chunks on the busiest resource, over the GB/s that it delivers.
    pub busiest_link: f64,
}

struct StepLoad {
    batches: Range<usize>,
    /// The time of its busiest resource.
    duration: f64,
    /// The same for its transfers inside domains alone, and for those between them.
    sides: [f64; 2],
    /// The kind and latency of its slowest route.
    slowest_route: (LinkKind, f64),
    /// The sums into one chunk that wait for another.
    queued_sums: u32,
}

/// One of a schedule's steps, as bursts see it.
pub struct Round {
    /// The most chunks that leave a rank, and that reach one.
    pub most_sent: u32,
    pub most_received: u32,
    /// The time of its busiest resource, in chunks over GB/s.
    pub duration: f64,
    pub slowest_route: (LinkKind, f64),
}

/// What one of a schedule's steps has for our kernel, or for the network.
#[derive(Clone, Copy, Default)]
pub struct Side {
    /// The time of its busiest resource, in chunks over GB/s.
    pub duration: f64,
    /// The most ranks that one sends to.
    pub peers: u32,
    /// The most chunks that leave a rank, and that reach one.
    pub chunks: [u32; 2],
}

impl Traffic {
    /// The schedule must have passed [`crate::check`].
    pub fn of(schedule: &Schedule, topology: &Topology) -> Self {
        let mut chunks = FxHashMap::<_, u32>::default();
        for transfer in &schedule.transfers {
            *chunks.entry((transfer.step, transfer.from, transfer.to)).or_default() += 1;
        }
        let batch = |((step, from, to), chunks)| Batch { step, from, to, chunks };
        let mut batches: Vec<_> = chunks.into_iter().map(batch).collect();
        batches.sort_unstable();
        let queued_sums = queued_sums(schedule);
        let mut steps: Vec<StepLoad> = Vec::new();
        let rates = topology.rates_under(batches.iter().map(|batch| (batch.from, batch.to)));
        let (mut loads, mut totals) = (FxHashMap::<_, [f64; 2]>::default(), vec![0.0; rates.len()]);
        for step in batches.chunk_by(|a, b| a.step == b.step) {
            let start = steps.last().map_or(0, |before| before.batches.end);
            let batches = start..start + step.len();
            let slowest_route = (LinkKind::Nvlink, 0.0);
            let queued_sums = queued_sums.get(&step[0].step).copied().unwrap_or(0);
            let mut load =
                StepLoad { batches, duration: 0.0, sides: [0.0; 2], slowest_route, queued_sums };
            for (batch, route) in
                step.iter().filter_map(|batch| Some((batch, topology.route(batch.from, batch.to)?)))
            {
                for &(used, share) in route.uses {
                    let busy = f64::from(batch.chunks) * share / rates[used];
                    loads.entry(used).or_default()[usize::from(route.kind == LinkKind::Network)] +=
                        busy;
                    totals[used] += busy;
                }
                if (route.kind, route.latency_us) > load.slowest_route {
                    load.slowest_route = (route.kind, route.latency_us);
                }
            }
            for (_, [inside, between]) in loads.drain() {
                load.duration = load.duration.max(inside + between);
                load.sides = [load.sides[0].max(inside), load.sides[1].max(between)];
            }
            steps.push(load);
        }
        let domains = (0..topology.gpus()).map(|rank| topology.domain_of(rank)).collect();
        Self { batches, steps, domains, busiest_link: totals.into_iter().fold(0.0, f64::max) }
    }

    /// Whether the same pairs send as much in the same steps.
    pub fn is_like(&self, other: &Traffic) -> bool {
        self.batches == other.batches
    }

    /// The steps that have transfers. More phases than this change nothing.
    pub fn steps(&self) -> u32 {
        self.steps.len() as u32
    }

    pub fn transfers(&self) -> usize {
        self.batches.iter().map(|batch| batch.chunks as usize).sum()
    }

    /// The most ranks that one sends to, or receives from.
    pub fn most_peers(&self) -> usize {
        let pairs = FxHashSet::from_iter(self.batches.iter().map(|batch| (batch.from, batch.to)));
        let [senders, receivers] = self.most_on_a_rank(pairs.into_iter().map(|pair| (pair, 1)));
        senders.max(receivers) as usize
    }

    pub fn rounds(&self) -> Vec<Round> {
        let round = |&StepLoad { ref batches, duration, slowest_route, .. }: &StepLoad| {
            let batches = self.batches[batches.clone()].iter();
            let [most_sent, most_received] =
                self.most_on_a_rank(batches.map(|it| ((it.from, it.to), it.chunks)));
            Round { most_sent, most_received, duration, slowest_route }
        };
        self.steps.iter().map(round).collect()
    }

    /// For each step, what stays inside the domains and what passes between them.
    pub fn sides(&self) -> Vec<[Side; 2]> {
        let side = |load: &StepLoad, crosses: bool| {
            let is_its = |it: &&Batch| (self.domains[it.from] != self.domains[it.to]) == crosses;
            let batches = self.batches[load.batches.clone()].iter().filter(is_its);
            Side {
                duration: load.sides[usize::from(crosses)],
                peers: self.most_on_a_rank(batches.clone().map(|it| ((it.from, it.to), 1)))[0],
                chunks: self.most_on_a_rank(batches.map(|it| ((it.from, it.to), it.chunks))),
            }
        };
        self.steps.iter().map(|load| [side(load, false), side(load, true)]).collect()
    }

    /// The largest total of any sender, and of any receiver.
    fn most_on_a_rank(&self, amounts: impl Iterator<Item = ((Rank, Rank), u32)>) -> [u32; 2] {
        let mut totals = [(); 2].map(|()| vec![0; self.domains.len()]);
        for ((from, to), amount) in amounts {
            totals[0][from] += amount;
            totals[1][to] += amount;
        }
        totals.map(|totals| totals.into_iter().max().unwrap_or(0))
    }

    /// Cuts the steps into at most `count` phases of about equal duration.
    pub fn pipeline(&self, count: u32) -> Pipeline {
        let mut phases: Vec<Phase> = Vec::new();
        let mut remaining: f64 = self.steps.iter().map(|load| load.duration).sum();
        let mut room = f64::NEG_INFINITY;
        for (index, load) in self.steps.iter().enumerate() {
            let StepLoad { batches, duration, slowest_route, queued_sums, .. } = load;
            let batches = &self.batches[batches.clone()];
            let phases_left = count.max(1) as usize - phases.len();
            let one_each = self.steps.len() - index <= phases_left;
            if phases_left > 0 && (one_each || room < duration / 2.0) {
                phases.push(Phase { first_step: batches[0].step, ..Phase::default() });
                room = remaining / phases_left as f64;
            }
            room -= duration;
            remaining -= duration;
            let phase = phases.last_mut().expect("the first step opens one");
            phase.duration += duration;
            phase.queued_sums += queued_sums;
            phase.slowest_routes.push(*slowest_route);
            phase.critical_chunks += batches.iter().map(|batch| batch.chunks).max().unwrap_or(0);
            for batch in batches {
                let chunks = phase.connections.entry((batch.from, batch.to)).or_default();
                *chunks += batch.chunks;
                phase.most_chunks = phase.most_chunks.max(*chunks);
            }
        }
        for phase in &mut phases {
            let mut peers = vec![0; self.domains.len()];
            for &(from, to) in phase.connections.keys() {
                peers[from] += u32::from(self.domains[from] != self.domains[to]);
            }
            phase.remote_peers = peers.into_iter().max().unwrap_or(0);
        }
        let most_chunks = phases.iter().map(|phase| phase.most_chunks).max().unwrap_or(1);
        Pipeline { ranks: self.domains.len(), phases, most_chunks }
    }
}

/// By step, the most sums into one chunk of one rank, less the first.
fn queued_sums(schedule: &Schedule) -> FxHashMap<u32, u32> {
    let (mut sums, mut most) = (FxHashMap::<_, u32>::default(), FxHashMap::<_, u32>::default());
    let all = schedule.transfers.iter().filter(|transfer| transfer.arrival == Arrival::Reduce);
    for sum in all.take(SAMPLED_SUMS) {
        let before = sums.entry((sum.step, sum.to, sum.chunk)).or_default();
        let most = most.entry(sum.step).or_default();
        *most = u32::max(*most, *before);
        *before += 1;
    }
    most
}

#[derive(Default)]
pub struct Phase {
    first_step: u32,
    /// The chunks of each (sender, receiver).
    connections: FxHashMap<(Rank, Rank), u32>,
    /// For each of its steps, the kind and latency of the slowest route.
    pub slowest_routes: Vec<(LinkKind, f64)>,
    /// The most peers across the network that a rank sends to.
    pub remote_peers: u32,
    /// The chunks of its busiest pair.
    pub most_chunks: u32,
    /// The largest batch of each step, added up.
    pub critical_chunks: u32,
    /// The sums that wait for another into the same chunk, added up over its steps.
    pub queued_sums: u32,
    /// Its time if each step waits for the last, in chunks over GB/s.
    pub duration: f64,
}

pub struct Pipeline {
    ranks: usize,
    pub phases: Vec<Phase>,
    /// The chunks of the busiest pair of any phase.
    pub most_chunks: u32,
}

/// The most blocks that send or receive on any rank.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    pub unpaired: usize,
    pub paired: usize,
}

impl Blocks {
    pub fn count(self, paired: bool) -> usize {
        if paired { self.paired } else { self.unpaired }
    }
}

impl Pipeline {
    /// The lanes for this many chunks, if the busiest pair gets `widest`.
    pub fn lanes(&self, chunks: u32, widest: u32) -> u32 {
        (u64::from(chunks) * u64::from(widest)).div_ceil(self.most_chunks.into()) as u32
    }

    /// Whether each rank only passes data from one peer on to one other, as in a ring.
    pub fn is_relay(&self) -> bool {
        matches!(&self.phases[..], [only] if only.slowest_routes.len() > 1 && self.blocks(1).paired == 1)
    }

    pub fn blocks(&self, widest: u32) -> Blocks {
        let width = widest as usize;
        let mut totals = vec![(0, 0); self.ranks];
        for phase in &self.phases {
            // Per rank and lane, the connections that leave and that enter.
            let mut ends = vec![(0, 0); self.ranks * width];
            for (&(from, to), &chunks) in &phase.connections {
                for lane in 0..self.lanes(chunks, widest) as usize {
                    ends[from * width + lane].0 += 1;
                    ends[to * width + lane].1 += 1;
                }
            }
            for ((unpaired, paired), lanes) in totals.iter_mut().zip(ends.chunks(width)) {
                for &(leaving, entering) in lanes {
                    *unpaired += leaving + entering;
                    *paired += usize::max(leaving, entering);
                }
            }
        }
        let most = |pick: fn(&(usize, usize)) -> usize| totals.iter().map(pick).max().unwrap_or(0);
        Blocks { unpaired: most(|total| total.0), paired: most(|total| total.1) }
    }

    /// The channels that a pair may use in a step.
    pub(crate) fn channels(&self, step: u32, pair: (Rank, Rank), widest: u32) -> Range<u32> {
        let index = self.phases.partition_point(|phase| phase.first_step <= step) - 1;
        let first =
            self.phases[..index].iter().map(|phase| self.lanes(phase.most_chunks, widest)).sum();
        first..first + self.lanes(self.phases[index].connections[&pair], widest)
    }
}
