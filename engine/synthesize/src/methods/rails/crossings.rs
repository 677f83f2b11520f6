//! Which two GPUs carry each chunk between its owner's node and each other node, and in which group.
//! It is told as an allgather, from the owner outward.

use collsynth_compile::LEG_SLACK;
use collsynth_model::Rank;
use itertools::Itertools;

use super::nodes::Nodes;

/// An owner sends all its own chunks if that takes no longer than this many times an even deal.
const FAIR: f64 = 1.05;

#[derive(Clone, Copy)]
pub struct Unit {
    pub owner: Rank,
    /// Which of its owner's chunks it is.
    pub piece: usize,
    pub chunk: u32,
}

#[derive(Clone, Copy)]
pub struct Crossing {
    /// The group's number, from 1.
    pub step: u32,
    pub unit: Unit,
    /// In the owner's node. It is the owner, unless that has more than its share.
    pub near: Rank,
    pub far: Rank,
}

pub struct Crossings {
    pub groups: u32,
    pub all: Vec<Crossing>,
    /// Each unit, with the step in which it is passed round its owner's node.
    pub at_home: Vec<(Unit, u32)>,
    /// Units that a GPU of another group in lockstep sends, with that GPU and the step that gives it them.
    pub handed: Vec<(Unit, Rank, u32)>,
}

impl Crossings {
    pub fn deal(nodes: &Nodes, units: &[Unit], turns_in_a_group: usize) -> Self {
        let (node_of, count) = (|gpu| nodes.topology.domain_of(gpu), nodes.count());
        // Each node asks the one after it first, so that no two ask the same at once.
        let wanted = |node: usize| {
            let abroad = (0..units.len()).filter(|&unit| node_of(units[unit].owner) != node);
            let order = |&unit: &usize| {
                let Unit { owner, piece, .. } = units[unit];
                (piece, (node_of(owner) + count - node) % count, owner)
            };
            abroad.sorted_by_cached_key(order).collect_vec()
        };
        let wanted = (0..count).map(wanted).collect_vec();
        // Any group that is longer than the rest holds the pipeline up. So the busiest node gets the
        // same turns in each, and what is left over first.
        let turns = |node: usize| nodes.turns(node, wanted[node].len());
        let most_turns = (0..count).map(turns).max().unwrap_or(0).max(1);
        let groups = most_turns.div_ceil(turns_in_a_group);
        let (mut arriving, mut leaving) = (Dealer::new(nodes), Dealer::new(nodes));
        let leads = leads(nodes, units);
        let mut at_home = units.iter().map(|&unit| (unit, LEG_SLACK)).collect_vec();
        let mut all = Vec::new();
        for (group, step) in (0..groups).zip(1..) {
            let mut by_owner = vec![Vec::new(); count];
            for (node, wanted) in wanted.iter().enumerate() {
                let end = |group: usize| {
                    let left = (groups - group) * turns_in_a_group * turns(node) / most_turns;
                    wanted
                        .len()
                        .saturating_sub((left as f64 * nodes.carriers(node)).round() as usize)
                };
                let taken = &wanted[end(group)..end(group + 1)];
                let on_rail = |&unit: &usize| same_rail(nodes, units[unit].owner, node);
                let fars = arriving.deal(node, taken.iter().map(on_rail).collect(), 0.0);
                for (&unit, far) in taken.iter().zip(fars) {
                    by_owner[node_of(units[unit].owner)].push((unit, far));
                }
            }
            for (node, asked) in by_owner.into_iter().enumerate() {
                let owners = asked.iter().map(|&(unit, _)| units[unit].owner).collect();
                for ((unit, far), near) in
                    asked.into_iter().zip(leaving.deal(node, owners, leads[node]))
                {
                    if near != units[unit].owner {
                        at_home[unit].1 = at_home[unit].1.min(step - 1);
                    }
                    all.push(Crossing { step, unit: units[unit], near, far });
                }
            }
        }
        Self { groups: groups as u32, all, at_home, handed: Vec::new() }
    }

    /// By what share the groups would take longer, if each waited for its busiest GPU.
    pub fn unevenness(&self, nodes: &Nodes) -> f64 {
        let busiest = |crossings: &[Crossing]| {
            let mut times = vec![[0.0; 2]; nodes.gpus()];
            for &Crossing { near, far, .. } in crossings {
                times[near][0] += 1.0 / nodes.rates[near];
                times[far][1] += 1.0 / nodes.rates[far];
            }
            times.into_iter().flatten().fold(0.0, f64::max)
        };
        self.all.chunk_by(|a, b| a.step == b.step).map(busiest).sum::<f64>() / busiest(&self.all)
            - 1.0
    }
}

/// For each node, by how many chunks an owner may run ahead of its share. Another GPU must first be
/// given the chunk, which pays only where the shares are far from fair.
fn leads(nodes: &Nodes, units: &[Unit]) -> Vec<f64> {
    let mut owned = vec![0.0; nodes.gpus()];
    units.iter().for_each(|unit| owned[unit.owner] += 1.0);
    let lead = |(node, gpus): (usize, &Vec<Rank>)| {
        let time = gpus.iter().map(|&gpu| owned[gpu]).sum::<f64>() / nodes.rate(node);
        let is_fair = gpus.iter().all(|&gpu| owned[gpu] <= FAIR * time * nodes.rates[gpu]);
        if is_fair { f64::INFINITY } else { 1.0 }
    };
    nodes.members.iter().enumerate().map(lead).collect()
}

/// The GPU of a node that is nearest to this one. Of several, the one at the same place.
fn same_rail(nodes: &Nodes, gpu: Rank, node: usize) -> Rank {
    let (topology, there) = (nodes.topology, &nodes.members[node]);
    let place = nodes.members[topology.domain_of(gpu)].partition_point(|&other| other < gpu);
    let in_turn = (0..there.len()).map(|shift| there[(place + shift) % there.len()]);
    let links =
        |&to: &Rank| topology.route(gpu, to).map_or(u32::MAX, |it| topology.network_links(&it));
    in_turn.min_by_key(links).expect("a node has a GPU")
}

/// Keeps what each GPU of a node has carried in proportion to its rate.
struct Dealer<'a> {
    nodes: &'a Nodes<'a>,
    carried: Vec<f64>,
}

impl<'a> Dealer<'a> {
    fn new(nodes: &'a Nodes<'a>) -> Self {
        Self { nodes, carried: vec![0.0; nodes.gpus()] }
    }

    /// Grants each wish for a GPU while that has less than its share and `lead`. The rest go to the
    /// GPUs that would be done first.
    fn deal(&mut self, node: usize, wishes: Vec<Rank>, lead: f64) -> Vec<Rank> {
        let (Nodes { members, rates, .. }, carried) = (self.nodes, &mut self.carried);
        let before: f64 = members[node].iter().map(|&gpu| carried[gpu]).sum();
        let time = (before + wishes.len() as f64) / self.nodes.rate(node);
        let grant = |&gpu: &Rank| {
            let has_room =
                rates[gpu] > 0.0 && carried[gpu] + 1.0 <= time * rates[gpu] + lead + 1e-6;
            carried[gpu] += f64::from(has_room);
            has_room.then_some(gpu)
        };
        let granted = wishes.iter().map(grant).collect_vec();
        let mut idlest = || {
            let time = |&&gpu: &&Rank| ((carried[gpu] + 1.0) / rates[gpu]).to_bits();
            let &gpu = members[node].iter().min_by_key(time).expect("a node has a GPU");
            carried[gpu] += 1.0;
            gpu
        };
        granted.into_iter().map(|gpu| gpu.unwrap_or_else(&mut idlest)).collect()
    }
}
