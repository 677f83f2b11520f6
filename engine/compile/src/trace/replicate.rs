//! Makes the instances of a program: copies with blocks and channels of their own, each of which
//! moves one share of the data.
//!
//! Where no operation spans two parts, each instance gets its own stretch of every part, and no
//! instance ever waits for another. Otherwise every chunk is cut into pieces where it lies, and an
//! instance takes its share of each operation's range. Later passes then find the waits between
//! instances as they find any others.

use collsynth_model::{Buffer, Slot};

use super::{End, Operation, Trace};

pub fn replicate(trace: &mut Trace, instances: u32) {
    if instances == 1 {
        return;
    }
    let spans_parts = trace.operations.iter().any(|operation| {
        let spans = |slot| trace.spans_parts(slot, operation.count);
        spans(operation.from.slot) || spans(operation.to.slot)
    });
    let transfers = trace.operations.iter().filter(|operation| !operation.is_local());
    let channels = transfers.filter_map(|operation| operation.channel).max().unwrap_or(0) + 1;
    let instance_of = |operation: &Operation, instance: u32| {
        let end = |End { rank, slot: Slot { buffer, index }, block }| {
            let index = match buffer {
                _ if spans_parts => index * instances + instance * operation.count,
                Buffer::Scratch => index + instance * trace.scratch_chunks[rank],
                _ => {
                    let (part, chunk) = (index / trace.chunks, index % trace.chunks);
                    (part * instances + instance) * trace.chunks + chunk
                }
            };
            let block = Some(block.map_or(0, |block| block + 1) * instances + instance);
            End { rank, slot: Slot { buffer, index }, block }
        };
        let channel = operation.channel.map(|channel| channel + instance * channels);
        Operation { from: end(operation.from), to: end(operation.to), channel, ..*operation }
    };
    let copies = |operation| (0..instances).map(move |instance| instance_of(operation, instance));
    trace.operations = trace.operations.iter().flat_map(copies).collect();
    trace.chunks *= instances;
    trace.scratch_chunks.iter_mut().for_each(|chunks| *chunks *= instances);
}
