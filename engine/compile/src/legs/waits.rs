//! Has each leg wait for the last legs of other streams that use what it uses.

use collsynth_model::{Buffer, Legs, Memory, Rank, Schedule, Slot};

/// Legs are counted from 1 here, and 0 is none.
#[derive(Clone, Copy, Default)]
struct Uses {
    write: u32,
    /// By stream.
    reads: [u32; Legs::STREAMS],
}

pub fn add(legs: &mut Legs, schedule: &Schedule, may_alias: bool, scratch: &[u32]) {
    let memory = |rank| Memory::of(&schedule.collective, schedule.chunks, may_alias, rank);
    let memories = Vec::from_iter((0..scratch.len()).map(memory));
    let cells = |(memory, &index): (&Memory, &u32)| {
        vec![Uses::default(); memory.locate(Slot { buffer: Buffer::Scratch, index })]
    };
    let mut cells = Vec::from_iter(memories.iter().zip(scratch).map(cells));
    let streams = Vec::from_iter(legs.list.iter().map(|leg| usize::from(leg.stream)));
    // For each stream, the last leg of each other stream that it has waited for.
    let mut awaited = [[0; Legs::STREAMS]; Legs::STREAMS];
    for (index, &stream) in streams.iter().enumerate() {
        let (number, mut needed) = (index as u32 + 1, awaited[stream]);
        let mut touch = |rank: Rank, slot: Slot, count: u32, writes: bool| {
            for uses in &mut cells[rank][memories[rank].span(slot, count)] {
                let reads = uses.reads.into_iter().filter(|_| writes);
                for earlier in reads.chain([uses.write]).filter(|&it| it > 0) {
                    let latest = &mut needed[streams[earlier as usize - 1]];
                    *latest = earlier.max(*latest);
                }
                *if writes { &mut uses.write } else { &mut uses.reads[stream] } = number;
            }
        };
        for one in legs.list[index].moves() {
            let from = legs.ranks(one.from);
            from.iter().for_each(|&rank| touch(rank, one.source, one.count, false));
            for &rank in legs.ranks(one.to) {
                one.addend.into_iter().for_each(|own| touch(rank, own, one.count, false));
                let [source, destination] =
                    [one.source, one.destination].map(|slot| memories[rank].locate(slot));
                // A copy onto itself changes nothing.
                touch(rank, one.destination, one.count, from != [rank] || source != destination);
            }
        }
        let is_new = |&other: &usize| other != stream && needed[other] > awaited[stream][other];
        let after = (0..Legs::STREAMS).filter(is_new).map(|other| needed[other] - 1);
        legs.list[index].after = after.collect();
        awaited[stream] = needed;
    }
}
