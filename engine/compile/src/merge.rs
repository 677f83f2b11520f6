//! Deals the moves out to channels, puts them all in one order, and joins chunks that are
//! neighbours at both ends into messages.

use collsynth_model::Arrival;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Options;
use crate::pipeline::Pipeline;
use crate::place::Move;

/// Positions within a step run from 0 to this.
const STEP_LENGTH: usize = 1 << 30;

/// Returns the messages in the order that every block follows.
pub fn merge(
    mut moves: Vec<Move>,
    pipeline: &Pipeline,
    options: &Options,
    chunks: u32,
) -> Vec<Move> {
    let continues = |run: &Move, count: u32, next: &Move| {
        (run.step, run.connection(), run.arrival) == (next.step, next.connection(), next.arrival)
            && (run.source.plus(count), run.destination.plus(count))
                == (next.source, next.destination)
            && options.may_extend(count, [next.source, next.destination], chunks)
            && next.operand.is_none_or(|operand| options.may_extend(count, [operand; 2], chunks))
    };

    moves.sort_unstable_by_key(|m| (m.step, m.from, m.to, m.source));
    deal(&mut moves, pipeline, options.lanes);
    // Paired blocks must alternate between sending and receiving, so all connections advance
    // together. Otherwise one sender follows another: where two add to the same slots, only the
    // second then ever waits.
    if options.paired {
        for batch in moves.chunk_by_mut(|a, b| (a.step, a.connection()) == (b.step, b.connection()))
        {
            let mut start = 0;
            for index in 0..batch.len() {
                if !continues(&batch[start], (index - start) as u32, &batch[index]) {
                    start = index;
                }
                batch[index].position = (start * STEP_LENGTH / batch.len()) as u32;
            }
        }
        moves.sort_by_key(|m| (m.step, m.position));
    }
    chain_reductions(&mut moves);

    moves.dedup_by(|next, message| {
        let joins = message.position == next.position
            && message.operand.map(|first| first.plus(message.count)) == next.operand
            && continues(message, message.count, next);
        message.count += u32::from(joins);
        joins
    });
    moves
}

/// Cuts each batch into runs, one per lane. Batches with fewer chunks than lanes take turns.
fn deal(moves: &mut [Move], pipeline: &Pipeline, widest: u32) {
    let mut next_lane = FxHashMap::<_, usize>::default();
    for batch in moves.chunk_by_mut(|a, b| (a.step, a.from, a.to) == (b.step, b.from, b.to)) {
        let Move { step, from, to, .. } = batch[0];
        let channels = pipeline.channels(step, (from, to), widest);
        let (chunks, runs) = (batch.len(), batch.len().min(channels.len()));
        let first_lane = next_lane.entry((from, to)).or_default();
        for (index, chunk) in batch.iter_mut().enumerate() {
            chunk.channel =
                channels.start + ((*first_lane + index * runs / chunks) % channels.len()) as u32;
        }
        *first_lane = (*first_lane + runs) % channels.len();
    }
}

/// Of several reductions into one slot in one step, all but the first add to that slot itself.
fn chain_reductions(moves: &mut [Move]) {
    let mut started = FxHashSet::default();
    for step in moves.chunk_by_mut(|a, b| a.step == b.step) {
        started.clear();
        for reduction in step.iter_mut().filter(|m| m.arrival == Arrival::Reduce) {
            if !started.insert((reduction.to, reduction.destination)) {
                reduction.operand = Some(reduction.destination);
            }
        }
    }
}
