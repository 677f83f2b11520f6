//! The rerouting search. Each chunk always has a valid tree of timed hops. The search moves one
//! branch at a time to its cheapest place, and raises the price of each limit that is overfull in
//! a phase, until none is. It finds schedules, and never proves that there is none.

use collsynth_model::{Rank, Transfer};
use fastrand::Rng;

use super::copies::Copies;
use super::instance::Instance;
use super::network::Network;
use super::ranks::Ranks;
use super::search::Turn;

/// Hops priced at level 0: about a hundredth of a second.
const WORK: u64 = 1_500_000;
const WORK_BETWEEN_CLOCK_READS: u64 = 100_000;

/// What any hop costs, before noise of up to as much again. An overflow costs 1 and its price.
const HOP_COST: f32 = 0.1;
/// The share of a slot's price that is paid even while it has room, which frees it for others.
const TOLL: f32 = 0.3;
/// What is left of a price after each sweep over all receivers.
const PRICE_DECAY: f32 = 0.995;
/// The chance that a blocked receiver takes all below it along.
const REGROW_CHANCE: f32 = 0.25;
/// The chance that a receiver which is not blocked moves anyway.
const DRIFT_CHANCE: f32 = 0.03;
/// The sweeps before the rounds are divided anew. Each later division gets a tenth more.
const SWEEPS_PER_DIVISION: u32 = 40;

const ABSENT: u32 = u32::MAX;

/// A rank's place in a chunk's tree.
#[derive(Clone, Copy)]
struct Node {
    /// The first step in which the rank can send the chunk.
    ready: u32,
    /// The hop that brings it.
    via: u32,
    children: Ranks,
}

struct Tree {
    chunk: u32,
    source: Rank,
    receivers: Ranks,
}

/// One limit in one phase.
#[derive(Clone, Copy, Default)]
struct Slot {
    /// Negative when it is overfull.
    room: i32,
    price: f32,
}

struct Router<'a> {
    network: &'a Network,
    instance: &'a Instance,
    trees: Vec<Tree>,
    /// By tree, then by rank.
    nodes: Vec<Node>,
    /// By phase, then by limit.
    slots: Vec<Slot>,
    first_slot_of_step: Vec<usize>,
    /// Of each phase.
    rounds: Vec<u32>,
    /// The cheapest way to have a chunk, by step and then by rank: its cost and its last hop.
    paths: Vec<(f32, u32)>,
    rng: Rng,
    work: u64,
}

/// Every receiver must be within `instance.steps` hops of its source.
pub fn search(copies: &Copies, instance: &Instance, turn: Turn) -> Option<Vec<Transfer>> {
    let mut router = Router::new(copies, instance, turn.seed());
    let mut order: Vec<(usize, Rank)> = (router.trees.iter().enumerate())
        .flat_map(|(index, tree)| tree.receivers.iter().map(move |rank| (index, rank)))
        .collect();
    let mut next_clock_read = 0;
    let mut patience = SWEEPS_PER_DIVISION;
    let mut next_division = patience;
    for sweep in 0.. {
        router.rng.shuffle(&mut order);
        for &(tree, rank) in &order {
            if router.node(tree, rank).ready == ABSENT {
                router.attach(tree, rank, instance.steps);
            } else if router.is_blocked(tree, rank) {
                if router.rng.f32() < REGROW_CHANCE {
                    router.regrow(tree, rank);
                } else {
                    router.reattach(tree, rank);
                }
            } else if router.rng.f32() < DRIFT_CHANCE {
                router.reattach(tree, rank);
            }
            if router.work >= next_clock_read {
                if turn.search.is_over() {
                    return None;
                }
                next_clock_read = router.work + WORK_BETWEEN_CLOCK_READS;
            }
        }
        if !router.raise_prices() {
            return Some(router.transfers(copies));
        }
        if router.work >= turn.work(WORK) {
            break;
        }
        if sweep >= next_division {
            router.move_a_round();
            patience += patience / 10;
            next_division += patience;
        }
    }
    None
}

impl<'a> Router<'a> {
    fn new(copies: &'a Copies, instance: &'a Instance, seed: u64) -> Self {
        let network = &*copies.network;
        let trees = copies.moving().flat_map(|demand| {
            let (source, receivers) = (demand.source, demand.receivers());
            demand.chunks.iter().map(move |&chunk| Tree { chunk, source, receivers })
        });
        let trees: Vec<Tree> = trees.collect();
        let absent = Node { ready: ABSENT, via: ABSENT, children: Ranks::NONE };
        let mut nodes = vec![absent; trees.len() * network.ranks];
        for (index, tree) in trees.iter().enumerate() {
            nodes[index * network.ranks + tree.source].ready = 0;
        }
        let limits = network.capacity.len();
        let first_slots = (0..instance.steps).map(|step| instance.phase_of(step) * limits);
        let mut router = Self {
            network,
            instance,
            trees,
            nodes,
            slots: vec![Slot::default(); instance.phases() * limits],
            first_slot_of_step: first_slots.collect(),
            rounds: vec![0; instance.phases()],
            paths: vec![(0.0, ABSENT); (instance.steps as usize + 1) * network.ranks],
            rng: Rng::with_seed(seed),
            work: 0,
        };
        // Later steps have more senders to choose from, so they get the rounds that are left over.
        let mut left = instance.rounds;
        while left >= instance.steps_in_phase(instance.phases() - 1) {
            for phase in (0..instance.phases()).rev() {
                if let Some(rest) = left.checked_sub(instance.steps_in_phase(phase)) {
                    left = rest;
                    router.add_rounds(phase, 1);
                }
            }
        }
        router
    }

    fn node(&self, tree: usize, rank: Rank) -> &Node {
        &self.nodes[tree * self.network.ranks + rank]
    }

    fn node_mut(&mut self, tree: usize, rank: Rank) -> &mut Node {
        &mut self.nodes[tree * self.network.ranks + rank]
    }

    fn add_rounds(&mut self, phase: usize, rounds: i32) {
        self.rounds[phase] = self.rounds[phase].saturating_add_signed(rounds);
        let capacity = &self.network.capacity;
        for (slot, &capacity) in self.slots[phase * capacity.len()..].iter_mut().zip(capacity) {
            slot.room += rounds * capacity as i32;
        }
    }

    fn occupy(&mut self, hop: u32, step: u32, chunks: i32) {
        let slots = &mut self.slots[self.first_slot_of_step[step as usize]..];
        for &(limit, weight) in &self.network.hops[hop as usize].uses {
            slots[limit].room -= chunks * weight as i32;
        }
    }

    fn cost(&mut self, hop: usize, step: u32) -> f32 {
        let slots = &self.slots[self.first_slot_of_step[step as usize]..];
        let mut cost = HOP_COST * (1.0 + self.rng.f32());
        for &(limit, weight) in &self.network.hops[hop].uses {
            let Slot { room, price } = slots[limit];
            let overflow = (weight as i32 - room).clamp(0, weight as i32);
            cost += overflow as f32 * (1.0 + price) + TOLL * price * weight as f32;
        }
        cost
    }

    /// Whether an overfull slot lies between a receiver and the receiver or source above it.
    fn is_blocked(&mut self, tree: usize, mut rank: Rank) -> bool {
        loop {
            self.work += 1;
            let Node { ready, via, .. } = *self.node(tree, rank);
            let hop = &self.network.hops[via as usize];
            let slots = &self.slots[self.first_slot_of_step[ready as usize - 1]..];
            if hop.uses.iter().any(|&(limit, _)| slots[limit].room < 0) {
                return true;
            }
            rank = hop.from;
            if rank == self.trees[tree].source || self.trees[tree].receivers.has(rank) {
                return false;
            }
        }
    }

    /// Takes away the transfer into `rank`, which keeps its children, and gives its sender.
    fn unlink(&mut self, tree: usize, rank: Rank) -> Rank {
        let Node { ready, via, .. } = *self.node(tree, rank);
        self.occupy(via, ready - 1, -1);
        self.node_mut(tree, rank).ready = ABSENT;
        let parent = self.network.hops[via as usize].from;
        self.node_mut(tree, parent).children.remove(rank);
        parent
    }

    /// Takes away relays that no longer lead to a receiver, from `rank` upwards.
    fn prune(&mut self, tree: usize, mut rank: Rank) {
        loop {
            let node = self.node(tree, rank);
            let is_relay = node.ready != 0 && !self.trees[tree].receivers.has(rank);
            if !is_relay || node.ready == ABSENT || !node.children.is_empty() {
                return;
            }
            rank = self.unlink(tree, rank);
        }
    }

    /// Moves the way to one receiver, in time for what it sends on.
    fn reattach(&mut self, tree: usize, rank: Rank) {
        let sends = self.node(tree, rank).children.iter();
        let due = sends.map(|child| self.node(tree, child).ready - 1).min();
        let parent = self.unlink(tree, rank);
        self.prune(tree, parent);
        self.attach(tree, rank, due.unwrap_or(self.instance.steps));
    }

    /// Cuts off a receiver and all below it, and brings them back in random order.
    fn regrow(&mut self, tree: usize, top: Rank) {
        let mut cut = vec![top];
        let mut next = 0;
        while let Some(&rank) = cut.get(next) {
            cut.extend(self.node(tree, rank).children.iter());
            next += 1;
        }
        for &rank in cut.iter().rev() {
            let parent = self.unlink(tree, rank);
            if rank == top {
                self.prune(tree, parent);
            }
        }
        self.rng.shuffle(&mut cut);
        for rank in cut {
            if self.trees[tree].receivers.has(rank) && self.node(tree, rank).ready == ABSENT {
                self.attach(tree, rank, self.instance.steps);
            }
        }
    }

    /// Brings the chunk to `target` before step `due` by the cheapest path. The path may reach a
    /// rank of the tree earlier than the tree does, and then takes over that rank's branch.
    fn attach(&mut self, tree: usize, target: Rank, due: u32) {
        let network = self.network;
        let ranks = network.ranks;
        for rank in 0..ranks {
            let cost = if self.node(tree, rank).ready == 0 { 0.0 } else { f32::INFINITY };
            self.paths[rank] = (cost, ABSENT);
        }
        for step in 0..due {
            let (now, next) = (step as usize * ranks, (step as usize + 1) * ranks);
            self.work += ranks as u64;
            for rank in 0..ranks {
                if self.node(tree, rank).ready <= step + 1 {
                    self.paths[next + rank] = (0.0, ABSENT);
                    continue;
                }
                let mut best = (self.paths[now + rank].0, ABSENT);
                if step + network.distance(rank, target) < due {
                    self.work += network.entering[rank].len() as u64;
                    for &hop in &network.entering[rank] {
                        let before = self.paths[now + network.hops[hop].from].0;
                        if before + HOP_COST < best.0.min(self.paths[now + target].0) {
                            let cost = before + self.cost(hop, step);
                            if cost < best.0 {
                                best = (cost, hop as u32);
                            }
                        }
                    }
                }
                self.paths[next + rank] = best;
            }
        }
        let mut deserted = Ranks::NONE;
        let mut rank = target;
        for ready in (1..=due).rev() {
            let (cost, via) = self.paths[ready as usize * ranks + rank];
            if cost == 0.0 {
                break;
            } else if via == ABSENT {
                continue;
            }
            if self.node(tree, rank).ready != ABSENT {
                deserted.insert(self.unlink(tree, rank));
            }
            self.occupy(via, ready - 1, 1);
            let node = self.node_mut(tree, rank);
            (node.ready, node.via) = (ready, via);
            let parent = network.hops[via as usize].from;
            self.node_mut(tree, parent).children.insert(rank);
            rank = parent;
        }
        deserted.iter().for_each(|rank| self.prune(tree, rank));
    }

    /// Says whether any slot is overfull.
    fn raise_prices(&mut self) -> bool {
        self.work += self.slots.len() as u64;
        let mut overfull = false;
        for slot in &mut self.slots {
            slot.price *= PRICE_DECAY;
            if slot.room < 0 {
                slot.price += 1.0;
                overfull = true;
            }
        }
        overfull
    }

    /// Takes a round from a phase whose slots are cheap, and gives it to one whose slots are dear.
    fn move_a_round(&mut self) {
        let instance = self.instance;
        let capacity = &self.network.capacity;
        let worth = self.slots.chunks(capacity.len()).map(|slots| {
            let prices = slots.iter().zip(capacity).map(|(slot, &c)| slot.price * c as f32);
            (1.0 + prices.sum::<f32>()) * (0.5 + self.rng.f32())
        });
        let worth: Vec<f32> = worth.collect();
        let by_worth = |a: &usize, b: &usize| worth[*a].total_cmp(&worth[*b]);
        let phases = 0..instance.phases();
        let Some(poorer) = phases.clone().filter(|&phase| self.rounds[phase] > 1).min_by(by_worth)
        else {
            return;
        };
        let spent = phases.clone().map(|phase| self.rounds[phase] * instance.steps_in_phase(phase));
        let left = instance.rounds - spent.sum::<u32>() + instance.steps_in_phase(poorer);
        let affordable = |&phase: &usize| phase != poorer && instance.steps_in_phase(phase) <= left;
        if let Some(richer) = phases.filter(affordable).max_by(by_worth) {
            self.add_rounds(poorer, -1);
            self.add_rounds(richer, 1);
            self.slots.iter_mut().for_each(|slot| slot.price = 0.0);
        }
    }

    fn transfers(&self, copies: &Copies) -> Vec<Transfer> {
        let trees = self.trees.iter().zip(self.nodes.chunks(self.network.ranks));
        let transfers = trees.flat_map(|(tree, nodes)| {
            let fed = nodes.iter().filter(|node| node.ready != 0 && node.ready != ABSENT);
            fed.map(|node| copies.transfer(tree.chunk, node.via as usize, node.ready - 1))
        });
        transfers.collect()
    }
}
