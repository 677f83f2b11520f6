//! What each rank holds of each chunk, and the work that makes one such value from others.

use collsynth_model::{Arrival, Buffer, Kind, Memory, Rank, Schedule, Slot, Topology, Transfer};

use rustc_hash::FxHashSet;

use crate::CompileError;

/// A place in [`Flow::values`].
pub type Id = u32;

/// What one step of the schedule becomes, in the order in which it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// Of terms that the last step brought, where this step's messages need the sum.
    #[default]
    EarlySums,
    Packing,
    Network,
    Sums,
    Local,
    Outputs,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct When {
    pub step: u32,
    pub part: Part,
    /// Sums into one chunk take turns.
    pub turn: u16,
}

impl When {
    pub fn at(step: u32, part: Part) -> Self {
        Self { step, part, turn: 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spot {
    /// Not chosen yet. The value is a result, and may lie at this index of the output.
    Open(Option<u32>),
    Slot(Slot),
    /// At this offset in a run of scratch.
    Run(u32, u32),
}

#[derive(Clone, Copy)]
pub struct Value {
    pub rank: u32,
    pub spot: Spot,
    pub born: When,
    pub last_step: u32,
}

/// destination = source + addend. Works in a row with one destination are terms of one sum.
#[derive(Clone, Copy)]
pub struct Work {
    pub when: When,
    pub source: Id,
    pub destination: Id,
    pub addend: Option<Id>,
}

/// Chunks that cross the network together.
#[derive(Clone, Copy)]
pub struct Message {
    pub step: u32,
    pub from: u32,
    pub to: u32,
    pub chunk: u32,
    pub count: u32,
    pub source: Id,
    pub destination: Id,
}

/// A value that is to end up in the output, which it may not touch before `free_from`.
struct Output {
    value: Id,
    index: u32,
    free_from: u32,
}

pub struct Flow<'a> {
    pub schedule: &'a Schedule,
    pub values: Vec<Value>,
    pub works: Vec<Work>,
    pub messages: Vec<Message>,
    /// The length of each run of scratch.
    pub runs: Vec<u32>,
    outputs: Vec<Output>,
}

/// What one rank has to do with the chunk at hand.
#[derive(Clone, Copy, Default)]
struct Holding {
    value: Option<Id>,
    /// When its input was last read by anything but a sum that takes its place.
    input_read: Option<When>,
    /// The last steps that send its value or replace it, that send it, and that send it on the network.
    last_used: Option<u32>,
    last_sent: Option<u32>,
    last_message: Option<u32>,
}

struct Walk<'a, 'b> {
    flow: &'b mut Flow<'a>,
    topology: &'b Topology,
    chunk: u32,
    holdings: Vec<Holding>,
    /// Terms that the network has brought, and that are yet to be added.
    terms: Vec<(Transfer, Id)>,
    /// The ranks and steps in which those came while the rank sent its own value.
    swaps: FxHashSet<(Rank, u32)>,
    /// The steps for which a term may wait.
    delay: u32,
}

impl<'a> Flow<'a> {
    pub fn of(
        schedule: &'a Schedule,
        topology: &Topology,
        may_alias: bool,
        delay: u32,
    ) -> Result<Self, CompileError> {
        let Schedule { collective, chunks, transfers } = schedule;
        let (values, works, messages, runs, outputs) = Default::default();
        let mut flow = Self { schedule, values, works, messages, runs, outputs };
        // The copies of one sender are neighbours, and so are the terms of one receiver.
        let order = |it: &&Transfer| match it.arrival {
            Arrival::Copy => (it.chunk, it.step, it.arrival, it.from, it.to),
            Arrival::Reduce => (it.chunk, it.step, it.arrival, it.to, it.from),
        };
        let mut sorted = Vec::from_iter(transfers);
        sorted.sort_unstable_by_key(order);

        let (terms, swaps) = Default::default();
        let holdings = vec![Holding::default(); collective.ranks()];
        let mut walk = Walk { flow: &mut flow, topology, chunk: 0, holdings, terms, swaps, delay };
        let mut rest = &sorted[..];
        for chunk in 0..collective.addresses() as u32 * chunks {
            let own = rest.iter().take_while(|it| it.chunk == chunk).count();
            let own = rest.split_off(..own).unwrap_or_default();
            walk.chunk = chunk;
            own.chunk_by(|a, b| a.step == b.step).try_for_each(|step| walk.step(step))?;
            walk.add_terms(u32::MAX);
            walk.note_outputs(may_alias)?;
            for rank in own.iter().flat_map(|it| [it.from, it.to]) {
                walk.holdings[rank] = Holding::default();
            }
        }
        Ok(flow)
    }

    pub fn value(&self, id: Id) -> &Value {
        &self.values[id as usize]
    }

    pub fn add_value(&mut self, rank: u32, spot: Spot, born: When) -> Id {
        self.values.push(Value { rank, spot, born, last_step: born.step });
        self.values.len() as Id - 1
    }

    pub fn add_work(&mut self, work: Work) {
        for id in [work.source, work.destination].into_iter().chain(work.addend) {
            self.keep(id, work.when.step);
        }
        self.works.push(work);
    }

    pub fn keep(&mut self, id: Id, step: u32) {
        let last_step = &mut self.values[id as usize].last_step;
        *last_step = step.max(*last_step);
    }

    pub fn is_input(&self, id: Id) -> bool {
        matches!(self.value(id).spot, Spot::Slot(Slot { buffer: Buffer::Input, .. }))
    }

    /// Puts each result in the output: at once if it may, and otherwise by a copy.
    pub fn copy_outputs(&mut self, in_place: bool, at_the_end: bool) {
        let Schedule { collective, chunks, .. } = self.schedule;
        let end = if at_the_end { self.schedule.steps() } else { 0 };
        for Output { value: source, index, free_from } in std::mem::take(&mut self.outputs) {
            let home = Slot { buffer: Buffer::Output, index };
            let Value { rank, spot, born, last_step } = *self.value(source);
            let memory = Memory::of(collective, *chunks, in_place, rank as Rank);
            match spot {
                Spot::Open(Some(_)) => self.values[source as usize].spot = Spot::Slot(home),
                Spot::Slot(slot) if memory.locate(slot) == memory.locate(home) => {}
                _ => {
                    let arrived = born.step + u32::from(born.part == Part::Network);
                    let when =
                        When::at(last_step.max(arrived).max(free_from).max(end), Part::Outputs);
                    let destination = self.add_value(rank, Spot::Slot(home), when);
                    self.add_work(Work { when, source, destination, addend: None });
                }
            }
        }
    }
}

impl Walk<'_, '_> {
    fn held(&mut self, rank: Rank) -> Option<Id> {
        let Schedule { collective, chunks, .. } = self.flow.schedule;
        if self.holdings[rank].value.is_none() {
            let part = collective.input_part(rank, (self.chunk / chunks) as usize)?;
            let slot =
                Slot { buffer: Buffer::Input, index: part as u32 * chunks + self.chunk % chunks };
            let input = self.flow.add_value(rank as u32, Spot::Slot(slot), When::default());
            self.holdings[rank].value = Some(input);
        }
        self.holdings[rank].value
    }

    fn note_read(&mut self, rank: Rank, id: Id, when: When) {
        self.flow.keep(id, when.step);
        if self.flow.is_input(id) {
            self.holdings[rank].input_read = self.holdings[rank].input_read.max(Some(when));
        }
    }

    fn part_of(&self, transfer: &Transfer) -> Part {
        let [here, there] = [transfer.from, transfer.to].map(|rank| self.topology.domain_of(rank));
        if here == there { Part::Local } else { Part::Network }
    }

    fn step(&mut self, transfers: &[&Transfer]) -> Result<(), CompileError> {
        let (step, chunk) = (transfers[0].step, self.chunk);
        for transfer in transfers {
            let is_message = self.part_of(transfer) == Part::Network;
            self.holdings[transfer.from].last_used = Some(step);
            if is_message {
                self.holdings[transfer.from].last_message = Some(step);
            }
            if transfer.arrival == Arrival::Copy {
                self.holdings[transfer.to].last_used = Some(step);
            }
        }
        self.add_terms(step);
        let mut sources = Vec::with_capacity(transfers.len());
        for transfer in transfers {
            let rank = transfer.from;
            let source = self.held(rank).ok_or(CompileError::NotHeld { step, rank, chunk })?;
            self.note_read(rank, source, When::at(step, self.part_of(transfer)));
            self.holdings[rank].last_sent = Some(step);
            sources.push(source);
        }
        let first_new = self.flow.values.len() as Id;
        transfers
            .iter()
            .zip(sources)
            .try_for_each(|(it, source)| self.arrive(it, source, first_new))
    }

    /// Values from `first_new` on were made in this step.
    fn arrive(
        &mut self,
        transfer: &Transfer,
        source: Id,
        first_new: Id,
    ) -> Result<(), CompileError> {
        let &Transfer { step, from, to, chunk, arrival } = transfer;
        let mut when = When::at(step, self.part_of(transfer));
        let is_new = self.holdings[to].value >= Some(first_new);
        if arrival == Arrival::Copy && is_new {
            return Err(CompileError::ArrivesTwice { step, rank: to, chunk });
        }
        let addend = if arrival == Arrival::Reduce { self.held(to) } else { None };
        if when.part == Part::Network {
            let destination = self.flow.add_value(to as u32, Spot::Open(None), when);
            let ends = [from, to].map(|rank| rank as u32);
            let message =
                Message { step, from: ends[0], to: ends[1], chunk, count: 1, source, destination };
            self.flow.messages.push(message);
            match addend {
                Some(_) => {
                    self.terms.push((*transfer, destination));
                    self.swaps
                        .extend((self.holdings[to].last_sent == Some(step)).then_some((to, step)));
                }
                None => self.holdings[to].value = Some(destination),
            }
            return Ok(());
        }
        // One more term of the sum that the last transfer began.
        let goes_on =
            |last: &&Work| is_new && last.addend.is_some() && Some(last.destination) == addend;
        if let Some(&last) = self.flow.works.last().filter(goes_on) {
            self.flow.add_work(Work { source, ..last });
            return Ok(());
        }
        if let Some(earlier) = addend.map(|id| self.flow.value(id).born).filter(|&it| it >= when) {
            when.turn = earlier.turn + 1;
        }
        let destination = self.flow.add_value(to as u32, Spot::Open(None), when);
        self.flow.add_work(Work { when, source, destination, addend });
        self.holdings[to].value = Some(destination);
        Ok(())
    }

    /// Adds the terms that are due by this step, and those of ranks that use their value in it.
    fn add_terms(&mut self, now: u32) {
        let (holdings, delay) = (&self.holdings, self.delay);
        let is_due = |(term, _): &mut (Transfer, Id)| {
            term.step + delay <= now || holdings[term.to].last_used == Some(now)
        };
        let mut due = Vec::from_iter(self.terms.extract_if(.., is_due));
        due.sort_by_key(|(term, _)| term.to);
        let mut last = None;
        for terms in due.chunk_by(|(a, _), (b, _)| (a.to, a.step) == (b.to, b.step)) {
            let Transfer { step, to: rank, .. } = terms[0].0;
            let Holding { value, last_message, .. } = self.holdings[rank];
            let mut terms = Vec::from_iter(terms.iter().map(|&(it, id)| (it.from, id)));
            terms.insert(0, (rank, value.expect("a term is added to a value")));
            // Ranks that swap their values make the same sum, and must add in the same order.
            if self.swaps.remove(&(rank, step)) {
                terms.sort_by_key(|&(from, _)| (self.topology.domain_of(from), from));
            }
            // The first of each pair takes in the second, and their order does not matter.
            for pair in terms.chunks_exact_mut(2).filter(|pair| self.flow.is_input(pair[0].1)) {
                pair.swap(0, 1);
            }
            let step = now.min(step + delay);
            let part = if last_message == Some(step) { Part::EarlySums } else { Part::Sums };
            while terms.len() > 1 {
                let same =
                    last.filter(|&(it, when): &(Rank, When)| (it, when.step) == (rank, step));
                let when = When { step, part, turn: same.map_or(0, |(_, when)| when.turn + 1) };
                last = Some((rank, when));
                for pair in terms.chunks_exact(2) {
                    let (sum, source) = (pair[0].1, pair[1].1);
                    self.note_read(rank, source, when);
                    self.flow.add_work(Work { when, source, destination: sum, addend: Some(sum) });
                }
                terms = terms.into_iter().step_by(2).collect();
            }
            self.holdings[rank].value = Some(terms[0].1);
        }
    }

    fn note_outputs(&mut self, may_alias: bool) -> Result<(), CompileError> {
        let (Schedule { collective, chunks, .. }, chunk) = (self.flow.schedule, self.chunk);
        // In an alltoall, an output lies over the input of another chunk.
        let is_taken = may_alias && collective.kind() == Kind::Alltoall;
        for (rank, part) in collective.outputs_at((chunk / chunks) as usize) {
            let value = self.held(rank).ok_or(CompileError::NeverArrives { rank, chunk })?;
            let input_read =
                std::mem::take(&mut self.holdings[rank]).input_read.filter(|_| may_alias);
            let index = part as u32 * chunks + chunk % chunks;
            let Value { spot, born, .. } = &mut self.flow.values[value as usize];
            let is_free = !is_taken && input_read < Some(When { turn: 0, ..*born });
            if is_free && *spot == Spot::Open(None) {
                *spot = Spot::Open(Some(index));
            }
            let free_from = input_read.map_or(0, |when| when.step);
            self.flow.outputs.push(Output { value, index, free_from });
        }
        Ok(())
    }
}
