//! Runs the program once on symbols.

use std::collections::VecDeque;

use collsynth_model::{Buffer, Op, Program, Rank, Slot};

use crate::graph::{Graph, StepId};
use crate::memory::Memory;
use crate::outputs::{self, Value};
use crate::sums::Sums;
use crate::{Fault, Mistake, Place};

/// If all outputs are right, says whether equal sums were added in the same order everywhere.
pub fn check(
    program: &Program,
    graph: &Graph,
    memories: &[Memory],
    order: &[StepId],
) -> Result<bool, Fault> {
    let mut machine = Interpreter::new(program, graph, [memories], order);
    order.iter().try_for_each(|&step| machine.run(step))?;
    let mut sums = std::mem::replace(&mut machine.sums, Sums::new(0));
    let value = |rank, slot| machine.views[0].value(rank, slot);
    let verdict =
        outputs::check(program, &mut sums, value, |rank, slot| machine.last_writer(rank, slot));
    let Some((place, slot)) = machine.first_unwritten else { return verdict };
    let is_apart = |fault: &Fault| matches!(fault, Fault::WrongOutput { mistake, .. } if *mistake != Mistake::Mixed);
    Err(Fault::Unwritten { place, slot, also: verdict.err().filter(is_apart).map(Box::new) })
}

/// Whether the outputs are the same whichever of the two placements each rank takes.
pub fn agree(
    program: &Program,
    graph: &Graph,
    placements: [&[Memory]; 2],
    order: &[StepId],
) -> Result<bool, Fault> {
    let mut machine = Interpreter::new(program, graph, placements, order);
    order.iter().try_for_each(|&step| machine.run(step))?;
    let Program { collective, chunks, .. } = program;
    let is_certain = |rank: Rank, index: u32| {
        let slot = Slot { buffer: Buffer::Output, index };
        let [first, second] = machine.views.each_ref().map(|view| view.value(rank, slot));
        let is_unused = collective.output_address(rank, (index / chunks) as usize).is_none();
        is_unused || (first == second && first != Value::MIXED)
    };
    let outputs = 0..program.length(0, Buffer::Output) as u32;
    Ok((0..collective.ranks()).all(|rank| outputs.clone().all(|index| is_certain(rank, index))))
}

/// What all ranks hold under one placement.
struct View<'a> {
    memories: &'a [Memory],
    /// The memory of each rank.
    cells: Vec<Vec<Value>>,
}

impl View<'_> {
    fn value(&self, rank: Rank, slot: Slot) -> Value {
        self.cells[rank][self.memories[rank].cell(slot)]
    }
}

/// Runs each step under all its placements, which share the connections.
struct Interpreter<'a, const PLACEMENTS: usize> {
    graph: &'a Graph<'a>,
    order: &'a [StepId],
    views: [View<'a>; PLACEMENTS],
    /// The chunks that were sent and not yet received.
    connections: Vec<VecDeque<Value>>,
    /// What the chunk at hand adds up, in order.
    terms: Vec<Value>,
    sums: Sums<'a>,
    first_unwritten: Option<(Place, Slot)>,
}

impl<'a, const PLACEMENTS: usize> Interpreter<'a, PLACEMENTS> {
    fn new(
        program: &'a Program,
        graph: &'a Graph<'a>,
        placements: [&'a [Memory]; PLACEMENTS],
        order: &'a [StepId],
    ) -> Self {
        let ranks = program.ranks.len();
        let view = |memories: &'a [Memory]| View {
            memories,
            cells: (0..ranks)
                .map(|rank| outputs::first_values(program, &memories[rank], rank))
                .collect(),
        };
        Self {
            graph,
            order,
            views: placements.map(view),
            connections: vec![VecDeque::new(); graph.connections.len()],
            terms: Vec::new(),
            sums: Sums::new(ranks),
            first_unwritten: None,
        }
    }

    fn run(&mut self, id: StepId) -> Result<(), Fault> {
        let graph = self.graph;
        let (node, step) = (graph.node_of(id), graph.step(id));
        let mut messages = Vec::new();
        for offset in 0..step.count {
            messages.clear();
            for connection in graph.incoming(node, step.senders()) {
                messages.push(self.connections[connection].pop_front().expect("the send has run"));
            }
            let mut result = self.run_chunk(0, id, offset, &messages)?;
            for view in 1..PLACEMENTS {
                if self.run_chunk(view, id, offset, &messages)? != result {
                    result = Value::MIXED;
                }
            }
            for connection in node.outgoing(step.receivers()) {
                self.connections[connection].push_back(result);
            }
        }
        Ok(())
    }

    /// Computes and stores one chunk of a step, and returns it.
    fn run_chunk(
        &mut self,
        view: usize,
        id: StepId,
        offset: u32,
        messages: &[Value],
    ) -> Result<Value, Fault> {
        let graph = self.graph;
        let (rank, step) = (graph.node_of(id).rank, graph.step(id));
        let View { memories, cells } = &mut self.views[view];
        let (memory, cells) = (&memories[rank], &mut cells[rank]);
        let mut read = |first: Slot| match cells[memory.cell(first) + offset as usize] {
            Value::UNWRITTEN => {
                self.first_unwritten.get_or_insert((graph.place(id), first.plus(offset)));
                Value::MIXED
            }
            value => value,
        };
        self.terms.clear();
        self.terms.extend(messages);
        if step.op == Op::Reduce {
            self.terms.push(read(step.destination));
        }
        if step.op.reads_source() {
            self.terms.insert(step.source_place.into(), read(step.source));
        }
        let mut value = self.terms[0];
        for (at, other) in self.terms.iter().enumerate().skip(1) {
            value = value.plus(*other, &mut self.sums, at + 1 == self.terms.len())?;
        }
        if step.op.writes_destination() {
            cells[memory.cell(step.destination) + offset as usize] = value;
        }
        Ok(value)
    }
}

impl Interpreter<'_, 1> {
    fn last_writer(&self, rank: Rank, slot: Slot) -> Option<Place> {
        let (graph, memory) = (self.graph, &self.views[0].memories[rank]);
        let cell = memory.cell(slot);
        let writes =
            |id| memory.accesses(graph.step(id)).any(|a| a.writes && a.cells.contains(&cell));
        let last = self.order.iter().rfind(|&&id| graph.node_of(id).rank == rank && writes(id));
        last.map(|&id| graph.place(id))
    }
}
