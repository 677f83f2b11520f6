//! Proves a program of legs.
//!
//! It cannot deadlock if it has the right shape. A leg holds both ends of each of its messages, a
//! group of NCCL's has one step, and every wait is for an earlier leg. So the first leg that has not
//! ended on all ranks can run on all. That needs no buffer in the network, and no two streams to
//! overlap.
//!
//! The rest is one run on symbols, in the order of the list. It also notes who has used each cell,
//! and demands that a stream or a wait orders every two uses of which one is a write.

use collsynth_model::{Buffer, Kind, Leg, Legs, Move, Peers, Program, Rank, Slot};

use crate::memory::Memory;
use crate::outputs::{self, Value};
use crate::sums::Sums;
use crate::{Fault, Properties, limits, shape};

/// The steps of all legs are numbered from 1. 0 stands for the time before the call.
type Stamp = u16;

#[derive(Clone, Copy)]
struct Cell {
    value: Value,
    written: Stamp,
    /// The last read on each stream.
    read: [Stamp; Legs::STREAMS],
}

pub fn prove(program: &Program, legs: &Legs) -> Result<Properties, Fault> {
    let memories = Memory::of_each_rank(program, program.in_place)?;
    check_shape(program, legs, &memories)?;
    let cell = |value| Cell { value, written: 0, read: Default::default() };
    let cells = |rank| outputs::first_values(program, &memories[rank], rank).into_iter().map(cell);
    let mut run = Run {
        program,
        memories: &memories,
        cells: (0..memories.len()).map(|rank| cells(rank).collect()).collect(),
        sums: Sums::new(memories.len()),
        steps: vec![(0, 0)],
        over: Default::default(),
        overwritten: vec![vec![false; program.length(0, Buffer::Input) as usize]; memories.len()],
        keeps_input: true,
        either_placement: !program.in_place,
    };
    // For each leg and each stream, the last step that is over once the leg is.
    let mut ends: Vec<[Stamp; Legs::STREAMS]> = Vec::new();
    let mut of_streams = [run.over; Legs::STREAMS];
    for (number, leg) in legs.list.iter().enumerate() {
        let stream = usize::from(leg.stream);
        run.over = of_streams[stream];
        for awaited in leg.after.iter().map(|&earlier| ends[earlier as usize]) {
            run.over = std::array::from_fn(|stream| run.over[stream].max(awaited[stream]));
        }
        for step in &leg.steps {
            run.steps.push((number, stream));
            for one in step {
                (0..one.count).try_for_each(|offset| run.move_chunk(legs, leg, one, offset))?;
            }
            run.over[stream] = run.now();
        }
        of_streams[stream] = run.over;
        ends.push(run.over);
    }
    let Run { cells, mut sums, keeps_input, either_placement, .. } = run;
    let value = |rank: Rank, slot| cells[rank][memories[rank].cell(slot)].value;
    Ok(Properties {
        keeps_input,
        same_sum_order: outputs::check(program, &mut sums, value, |_, _| None)?,
        survives_splitting: true,
        ordered_within_ranks: true,
        either_placement: either_placement && keeps_input,
    })
}

fn check_shape(program: &Program, legs: &Legs, memories: &[Memory]) -> Result<(), Fault> {
    let is_a_team = |team: &Vec<Rank>| {
        team.is_sorted_by(|a, b| a < b) && team.last().is_some_and(|&last| last < memories.len())
    };
    require(program.blocks().next().is_none(), "it has thread blocks too").map_err(Fault::Legs)?;
    require(legs.lanes > 0 && legs.pass_bytes > 0, "its lanes move nothing")
        .map_err(Fault::Legs)?;
    require(legs.teams.iter().all(is_a_team), "a team is not ranks in rising order")
        .map_err(Fault::Legs)?;
    let steps = legs.list.iter().map(|leg| leg.steps.len().max(1) as u64);
    limits::LEG_STEPS.check(steps.sum())?;
    let members = |one: &Move| (legs.ranks(one.from).len() + legs.ranks(one.to).len()) as u64;
    limits::MOVES.check(legs.moves().map(|one| u64::from(one.count) * members(one)).sum())?;
    for (number, leg) in legs.list.iter().enumerate() {
        let checked = check_leg(number, leg).and_then(|()| {
            check_collective(legs, number, memories.len())?;
            leg.moves().try_for_each(|one| check_move(program, legs, memories, leg, one))
        });
        checked.map_err(|why| Fault::BadLeg { leg: number, why })?;
    }
    Ok(())
}

fn require(holds: bool, fault: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(fault) }
}

fn check_leg(number: usize, leg: &Leg) -> Result<(), &'static str> {
    let streams = if leg.on_network { Legs::STREAMS } else { 1 };
    require(usize::from(leg.stream) < streams, "is on a stream that it cannot have")?;
    require(
        leg.after.iter().all(|&earlier| (earlier as usize) < number),
        "waits for one that is not queued before it, which deadlocks where streams take turns",
    )?;
    require(!leg.on_network || leg.steps.len() == 1, "is a group of NCCL's, but not one step")
}

fn check_collective(legs: &Legs, number: usize, ranks: usize) -> Result<(), &'static str> {
    let leg = &legs.list[number];
    let Some(kind) = leg.collective else { return Ok(()) };
    require(legs.rails(leg, ranks).is_some(), "is not one of NCCL's collectives on each rail")?;
    // For an output that ends within the chunk, NCCL sums in place, which spoils the terms.
    let is_last = number + 1 == legs.list.len() && legs.list.iter().all(|leg| leg.stream == 0);
    require(
        kind != Kind::ReduceScatter || is_last,
        "is a reduce-scatter on rails, but not the last of one stream",
    )
}

fn check_move(
    program: &Program,
    legs: &Legs,
    memories: &[Memory],
    leg: &Leg,
    one: &Move,
) -> Result<(), &'static str> {
    let (from, to) = (legs.ranks(one.from), legs.ranks(one.to));
    let is_fit =
        |team: &[Rank]| leg.collective.is_some() || (1..=Peers::MOST + 1).contains(&team.len());
    require(is_fit(from) && is_fit(to), "names a team that is missing or too large")?;
    require(one.count > 0, "has a move of no chunks")?;
    let is_message = from.len() == 1 && to.len() == 1 && from != to && one.addend.is_none();
    require(!leg.has_messages() || is_message, "asks the network for more than a message")?;
    // The kernel reads one chunk of its own for a sum, or adds one to the destination.
    let accumulates = from.len() == 1 && from == to && one.addend == Some(one.destination);
    require(
        one.addend.is_none() || accumulates || !to.iter().any(|rank| from.contains(rank)),
        "has a sum with two terms of one rank",
    )?;
    let own = [Some(one.destination), one.addend].into_iter().flatten();
    for (ranks, slot) in own.map(|slot| (to, slot)).chain([(from, one.source)]) {
        let end = u64::from(slot.index) + u64::from(one.count);
        let in_one_part =
            (end - 1) / u64::from(program.chunks) == (slot.index / program.chunks).into();
        require(in_one_part || slot.buffer == Buffer::Scratch, "has a move that spans parts")?;
        for &rank in ranks {
            let is_there = end <= memories[rank].buffer(slot.buffer).len() as u64
                && shape::absent_buffer(program, rank) != Some(slot.buffer);
            require(is_there, "uses a chunk that a rank does not have")?;
        }
    }
    Ok(())
}

struct Run<'a> {
    program: &'a Program,
    memories: &'a [Memory],
    cells: Vec<Vec<Cell>>,
    sums: Sums<'a>,
    /// By stamp, the leg and the stream of each step up to the current one.
    steps: Vec<(usize, usize)>,
    /// For each stream, the last step that is over when the current one starts.
    over: [Stamp; Legs::STREAMS],
    /// For each rank, the chunks of its input that would be gone by now if it had called in place.
    overwritten: Vec<Vec<bool>>,
    keeps_input: bool,
    either_placement: bool,
}

impl Run<'_> {
    fn now(&self) -> Stamp {
        (self.steps.len() - 1) as Stamp
    }

    fn cell(&mut self, rank: Rank, slot: Slot) -> &mut Cell {
        &mut self.cells[rank][self.memories[rank].cell(slot)]
    }

    fn is_over(&self, stamp: Stamp) -> bool {
        stamp <= self.over[self.steps[usize::from(stamp)].1]
    }

    fn demand_over(&self, stamp: Stamp, rank: Rank, slot: Slot) -> Result<(), Fault> {
        let legs = || [stamp, self.now()].map(|stamp| self.steps[usize::from(stamp)].0);
        if self.is_over(stamp) { Ok(()) } else { Err(Fault::LegRace { rank, slot, legs: legs() }) }
    }

    fn move_chunk(&mut self, legs: &Legs, leg: &Leg, one: &Move, offset: u32) -> Result<(), Fault> {
        let (from, to) = (legs.ranks(one.from), legs.ranks(one.to));
        let (source, destination) = (one.source.plus(offset), one.destination.plus(offset));
        let addend = one.addend.map(|first| first.plus(offset));
        let mut sum = self.read(from[0], source)?;
        for (terms, &rank) in (2..).zip(&from[1..]) {
            let term = self.read(rank, source)?;
            sum = sum.plus(term, &mut self.sums, terms == from.len() && addend.is_none())?;
        }
        if leg.on_network {
            self.check_length(sum, [source, destination])?;
        }
        for &rank in to {
            let own = addend.map(|slot| self.read(rank, slot)).transpose()?;
            let value = own.map_or(Ok(sum), |own| sum.plus(own, &mut self.sums, true))?;
            let copied = (from == [rank] && addend.is_none()).then_some(source);
            self.write(rank, destination, value, copied)?;
        }
        // Noted last, since a move may overwrite what it has read itself.
        let (now, stream) = (self.now(), usize::from(leg.stream));
        from.iter().for_each(|&rank| self.cell(rank, source).read[stream] = now);
        for (&rank, slot) in to.iter().filter_map(|rank| Some((rank, addend?))) {
            self.cell(rank, slot).read[stream] = now;
        }
        Ok(())
    }

    /// A message ends where the caller's part does, so a chunk must be at its own place in a part.
    fn check_length(&self, value: Value, ends: [Slot; 2]) -> Result<(), Fault> {
        let piece = |chunk: u32| chunk % self.program.chunks;
        let is_whole =
            |end: &Slot| end.buffer == Buffer::Scratch || piece(end.index) == piece(value.chunk);
        let leg = self.steps[usize::from(self.now())].0;
        require(ends.iter().all(is_whole), "sends a chunk through a place that may be shorter")
            .map_err(|why| Fault::BadLeg { leg, why })
    }

    fn read(&mut self, rank: Rank, slot: Slot) -> Result<Value, Fault> {
        let Cell { value, written, .. } = *self.cell(rank, slot);
        self.demand_over(written, rank, slot)?;
        if value == Value::UNWRITTEN {
            let leg = self.steps[usize::from(self.now())].0;
            return Err(Fault::LegReadsUnwritten { leg, rank, slot });
        }
        if slot.buffer == Buffer::Input && self.overwritten[rank][slot.index as usize] {
            self.either_placement = false;
        }
        Ok(value)
    }

    /// `copied` is the source, if the rank only copies a chunk of its own.
    fn write(
        &mut self,
        rank: Rank,
        slot: Slot,
        value: Value,
        copied: Option<Slot>,
    ) -> Result<(), Fault> {
        let memory = &self.memories[rank];
        if copied.is_some_and(|source| memory.cell(source) == memory.cell(slot)) {
            return Ok(());
        }
        let Cell { written, read, .. } = *self.cell(rank, slot);
        read.into_iter().chain([written]).try_for_each(|it| self.demand_over(it, rank, slot))?;
        self.keeps_input &= self.program.in_place || slot.buffer != Buffer::Input;
        if let Some(twin) = self.twin(rank, slot).filter(|&twin| copied != Some(twin)) {
            let reads = self.cell(rank, twin).read;
            self.either_placement &= reads.into_iter().all(|stamp| self.is_over(stamp));
            self.overwritten[rank][twin.index as usize] = true;
        }
        let written = self.now();
        *self.cell(rank, slot) = Cell { value, written, read: Default::default() };
        Ok(())
    }

    /// The input that an output would overwrite in place. If all its reads are over by then, and none
    /// follows, a rank does and sends the same under both placements.
    fn twin(&self, rank: Rank, output: Slot) -> Option<Slot> {
        let (program, chunks) = (self.program, self.program.chunks);
        let (input_start, output_start) = program.collective.in_place_starts(rank);
        let index = (output_start as u32 * chunks + output.index)
            .checked_sub(input_start as u32 * chunks)?;
        let is_there = (index as usize) < self.overwritten[rank].len();
        (output.buffer == Buffer::Output && is_there)
            .then_some(Slot { buffer: Buffer::Input, index })
    }
}
