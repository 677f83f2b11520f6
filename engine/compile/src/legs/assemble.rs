//! Turns works and messages into moves between teams, and those into legs.

use std::collections::BTreeMap;

use collsynth_model::{Leg, Legs, Move, Peers, Rank, Slot, Team, Topology};
use rustc_hash::{FxHashMap, FxHashSet};

use super::values::{Flow, Id, Part, Spot, When, Work};
use crate::CompileError;

struct Assembly<'a> {
    flow: &'a Flow<'a>,
    /// The first ones are the ranks, each alone.
    teams: Vec<Vec<Rank>>,
    numbers: FxHashMap<Vec<Rank>, Team>,
    steps: BTreeMap<When, Vec<Move>>,
}

/// They have no lanes and no waits yet.
pub fn legs(flow: &Flow, topology: &Topology, side_streams: u8) -> Result<Legs, CompileError> {
    let teams = (0..topology.gpus()).map(|rank| vec![rank]).collect();
    let mut assembly =
        Assembly { flow, teams, numbers: Default::default(), steps: BTreeMap::new() };
    let is_one_sum = |a: &Work, b: &Work| a.destination == b.destination;
    let is_one_copy = |a: &Work, b: &Work| a.source == b.source && a.addend.or(b.addend).is_none();
    for works in
        flow.works.chunk_by(|a, b| a.when == b.when && (is_one_sum(a, b) || is_one_copy(a, b)))
    {
        if works[0].addend.is_some() { assembly.add_sum(works) } else { assembly.add_copies(works) }
    }
    for message in &flow.messages {
        let ((from, source), (to, destination)) =
            (assembly.place(message.source), assembly.place(message.destination));
        let one = assembly.make_move((&[from], source), (&[to], destination), None);
        assembly.add(When::at(message.step, Part::Network), Move { count: message.count, ..one });
    }

    let (mut list, mut groups, mut last) = (Vec::<Leg>::new(), 0, None);
    let local = assembly.steps.keys().filter(|when| when.part == Part::Local);
    let (steps_that_talk, mut talks) = (FxHashSet::from_iter(local.map(|when| when.step)), false);
    for (when, moves) in assembly.steps {
        let on_network = when.part == Part::Network;
        // Where streams overlap, a launch that did more would also have to wait for more. That is
        // cheap only if it has no more to do than to add and to copy.
        let launch = (side_streams > 0).then_some((when.step, when.part < Part::Network));
        let is_cheap = !talks && launch.is_some_and(|(step, _)| !steps_that_talk.contains(&step));
        let joins = !on_network && last.is_some_and(|last| last == launch || is_cheap);
        last = (!on_network).then_some(launch);
        talks = joins && talks || when.part == Part::Local;
        if !joins {
            let is_aside = on_network && side_streams > 0;
            let stream = if is_aside { 1 + (groups % usize::from(side_streams)) as u8 } else { 0 };
            groups += usize::from(on_network);
            list.push(Leg { on_network, stream, ..Leg::default() });
        }
        list.last_mut().expect("the first step opens a leg").steps.push(moves);
    }
    let legs = Legs { teams: assembly.teams, list, ..Legs::default() };
    check_peers(&legs, topology).map(|()| legs)
}

impl Assembly<'_> {
    fn place(&self, id: Id) -> (Rank, Slot) {
        let value = self.flow.value(id);
        let Spot::Slot(slot) = value.spot else { unreachable!("every value has a slot by now") };
        (value.rank as Rank, slot)
    }

    /// The ranks that have these values, by the slots in which they have them.
    fn by_slot(&self, values: impl Iterator<Item = Id>) -> Vec<(Slot, Vec<Rank>)> {
        let mut places = Vec::from_iter(values.map(|id| self.place(id)));
        places.sort_unstable_by_key(|&(rank, slot)| (slot, rank));
        let alike = places.chunk_by(|a, b| a.1 == b.1);
        alike.map(|same| (same[0].1, same.iter().map(|&(rank, _)| rank).collect())).collect()
    }

    fn team(&mut self, ranks: &[Rank]) -> Team {
        if let [rank] = ranks {
            return *rank as Team;
        }
        self.numbers.get(ranks).copied().unwrap_or_else(|| {
            self.numbers.insert(ranks.into(), self.teams.len() as Team);
            self.teams.push(ranks.into());
            self.teams.len() as Team - 1
        })
    }

    fn make_move(
        &mut self,
        (from, source): (&[Rank], Slot),
        (to, destination): (&[Rank], Slot),
        addend: Option<Slot>,
    ) -> Move {
        Move { from: self.team(from), source, to: self.team(to), destination, count: 1, addend }
    }

    fn add(&mut self, when: When, one: Move) {
        self.steps.entry(when).or_default().push(one);
    }

    fn add_copies(&mut self, works: &[Work]) {
        let (from, source) = self.place(works[0].source);
        for (destination, to) in self.by_slot(works.iter().map(|work| work.destination)) {
            let one = self.make_move((&[from], source), (&to, destination), None);
            self.add(works[0].when, one);
        }
    }

    /// Terms that lie in other slots than the first are added in later turns.
    fn add_sum(&mut self, works: &[Work]) {
        let Work { mut when, destination, addend, .. } = works[0];
        let (to, destination) = self.place(destination);
        let mut addend = addend.map(|id| self.place(id).1);
        for (source, mut from) in self.by_slot(works.iter().map(|work| work.source)) {
            if addend.take_if(|own| *own == source).is_some() {
                from.insert(from.partition_point(|&rank| rank < to), to);
            }
            let one = self.make_move((&from, source), (&[to], destination), addend);
            self.add(when, one);
            (when.turn, addend) = (when.turn + 1, Some(destination));
        }
    }
}

/// A launch has one block for each lane, which talks to all of the rank's peers.
fn check_peers(legs: &Legs, topology: &Topology) -> Result<(), CompileError> {
    let mut sizes = vec![0; topology.domains()];
    (0..topology.gpus()).for_each(|rank| sizes[topology.domain_of(rank)] += 1);
    let is_large = sizes.into_iter().any(|size: usize| size > Peers::MOST + 1);
    for leg in legs.list.iter().filter(|leg| is_large && !leg.on_network) {
        let mut peers = vec![[0; 2]; topology.gpus()];
        for (from, to) in FxHashSet::from_iter(leg.moves().flat_map(|one| legs.pairs(one))) {
            peers[from][0] += 1;
            peers[to][1] += 1;
        }
        if let Some(rank) = peers.iter().position(|both| both[0].max(both[1]) > Peers::MOST) {
            return Err(CompileError::Peers { rank });
        }
    }
    Ok(())
}
