//! Joins the chunks that cross the network into messages.
//!
//! A message is one piece of memory at each end, at every size of a call. So it lies in scratch, or
//! within one part of the input or the output.

use collsynth_model::{Buffer, Slot};

use super::values::{Flow, Id, Message, Part, Spot, When, Work};

pub fn join(flow: &mut Flow, packs: bool) {
    let mut singles = std::mem::take(&mut flow.messages);
    singles.sort_unstable_by_key(|it| (it.step, it.from, it.to, it.chunk));
    for of_sender in singles.chunk_by(|a, b| (a.step, a.from) == (b.step, b.from)) {
        let mut packed = Packed::default();
        for batch in of_sender.chunk_by(|a, b| a.to == b.to) {
            let runs = Vec::from_iter(batch.chunk_by(|a, b| continues(flow, a, b)));
            if packs && runs.len() > 1 {
                place(flow, batch, false, &mut packed);
            } else {
                runs.into_iter().for_each(|run| place(flow, run, true, &mut packed));
            }
        }
    }
}

/// The values that a sender has copied together last, and the first of the copies.
#[derive(Default)]
struct Packed(Vec<Id>, Id);

fn continues(flow: &Flow, last: &Message, next: &Message) -> bool {
    let may_follow = |a: Id, b: Id| match (flow.value(a).spot, flow.value(b).spot) {
        (Spot::Open(a), Spot::Open(b)) => a.is_some() == b.is_some(),
        (a, b) => follows(a, b),
    };
    next.chunk == last.chunk + 1
        && !next.chunk.is_multiple_of(flow.schedule.chunks)
        && may_follow(last.source, next.source)
        && may_follow(last.destination, next.destination)
}

fn follows(last: Spot, next: Spot) -> bool {
    match last {
        Spot::Open(_) => false,
        Spot::Slot(slot) => next == Spot::Slot(slot.plus(1)),
        Spot::Run(run, offset) => next == Spot::Run(run, offset + 1),
    }
}

fn place(flow: &mut Flow, chunks: &[Message], in_one_part: bool, packed: &mut Packed) {
    let step = chunks[0].step;
    let sources = Vec::from_iter(chunks.iter().map(|it| it.source));
    let destinations = Vec::from_iter(chunks.iter().map(|it| it.destination));
    let spots = sources.iter().map(|&id| flow.value(id).spot);
    // An average scales its inputs as the kernel reads them, so those must pass through it.
    let may_leave_from = match flow.value(sources[0]).spot {
        Spot::Open(_) => false,
        Spot::Run(..) => true,
        Spot::Slot(_) if flow.is_input(sources[0]) && flow.schedule.collective.kind().sums() => {
            false
        }
        Spot::Slot(_) => in_one_part,
    };
    let source = if may_leave_from && spots.clone().zip(spots.skip(1)).all(|(a, b)| follows(a, b)) {
        sources[0]
    } else if packed.0 == sources {
        packed.1
    } else {
        let first = lay_out(flow, &sources, in_one_part, step);
        *packed = Packed(sources, first);
        first
    };
    let destination = lay_out(flow, &destinations, in_one_part, step);
    flow.messages.push(Message { count: chunks.len() as u32, source, destination, ..chunks[0] });
}

/// Puts values side by side, and copies those that already lie elsewhere. Returns the first.
fn lay_out(flow: &mut Flow, values: &[Id], may_use_output: bool, step: u32) -> Id {
    let run = flow.runs.len() as u32;
    flow.runs.push(values.len() as u32);
    let mut first = None;
    for (offset, &id) in (0..).zip(values) {
        let (value, spot) = (&mut flow.values[id as usize], Spot::Run(run, offset));
        match value.spot {
            Spot::Open(Some(index)) if may_use_output => {
                value.spot = Spot::Slot(Slot { buffer: Buffer::Output, index });
            }
            Spot::Open(_) => value.spot = spot,
            _ => {
                let (rank, when) = (value.rank, When::at(step, Part::Packing));
                let destination = flow.add_value(rank, spot, when);
                flow.add_work(Work { when, source: id, destination, addend: None });
                first.get_or_insert(destination);
            }
        }
        first.get_or_insert(id);
    }
    first.expect("a message has a chunk")
}
