//! Packs a rank's scratch. A stretch takes the place of an earlier one of its length whose steps
//! are all over before its own begin, so reuse adds no wait. Chunks that nothing touches go.

use std::collections::VecDeque;

use collsynth_model::{Block, Buffer, Slot, Step, StepRef};
use rustc_hash::FxHashMap;

use crate::unfolded::Clocks;

/// Only the places that have been idle longest are tried, which keeps the pass linear.
const PLACES_TRIED: usize = 16;

/// Chunks that must stay neighbours, because steps touch them together.
#[derive(Default)]
struct Stretch {
    start: u32,
    length: u32,
    /// For each block that touches it, the first and the last step that does.
    uses: FxHashMap<u32, (StepRef, StepRef)>,
    new_start: u32,
}

impl Stretch {
    fn ends_before(&self, other: &Stretch, clocks: &Clocks) -> bool {
        let is_before = |last| other.uses.values().all(|&(first, _)| clocks.precedes(last, first));
        self.uses.values().all(|&(_, last)| is_before(last))
    }
}

/// Returns the new length of the scratch.
pub fn reuse(blocks: &mut [Block], clocks: &Clocks, chunks: u32) -> u32 {
    let (mut stretches, stretch_of) = stretches(blocks, chunks);
    let mut by_first_use = Vec::new();
    for &at in &clocks.order {
        for slot in scratch_slots(&mut blocks[at.block as usize].steps[at.step as usize]) {
            let index = stretch_of[slot.index as usize];
            let uses = &mut stretches[index].uses;
            by_first_use.extend(uses.is_empty().then_some(index));
            uses.entry(at.block).or_insert((at, at)).1 = at;
        }
    }

    let mut end = 0;
    let mut occupants: FxHashMap<u32, VecDeque<usize>> = FxHashMap::default();
    for index in by_first_use {
        let stretch = &stretches[index];
        let occupants = occupants.entry(stretch.length).or_default();
        let has_left = |&old: &usize| stretches[old].ends_before(stretch, clocks);
        let left = occupants.iter().take(PLACES_TRIED).position(has_left);
        stretches[index].new_start = match left.and_then(|at| occupants.remove(at)) {
            Some(old) => stretches[old].new_start,
            None => {
                end += stretch.length;
                end - stretch.length
            }
        };
        occupants.push_back(index);
    }

    for slot in blocks.iter_mut().flat_map(|block| &mut block.steps).flat_map(scratch_slots) {
        let stretch = &stretches[stretch_of[slot.index as usize]];
        slot.index = stretch.new_start + (slot.index - stretch.start);
    }
    end
}

/// Also gives the stretch of each chunk.
fn stretches(blocks: &mut [Block], chunks: u32) -> (Vec<Stretch>, Vec<usize>) {
    let mut reaches = vec![0; chunks as usize];
    for step in blocks.iter_mut().flat_map(|block| &mut block.steps) {
        let count = step.count;
        for slot in scratch_slots(step) {
            reaches[slot.index as usize] = reaches[slot.index as usize].max(slot.index + count);
        }
    }
    let mut stretches: Vec<Stretch> = Vec::new();
    let mut stretch_of = Vec::with_capacity(reaches.len());
    for (start, reach) in (0..).zip(reaches) {
        match stretches.last_mut().filter(|last| start < last.start + last.length) {
            Some(last) => last.length = last.length.max(reach.saturating_sub(last.start)),
            None if reach > 0 => {
                stretches.push(Stretch { start, length: reach - start, ..Stretch::default() });
            }
            None => {}
        }
        stretch_of.push(stretches.len().saturating_sub(1));
    }
    (stretches, stretch_of)
}

fn scratch_slots(step: &mut Step) -> impl Iterator<Item = &mut Slot> {
    let source = step.op.reads_source().then_some(&mut step.source);
    let destination = step.op.writes_destination().then_some(&mut step.destination);
    source.into_iter().chain(destination).filter(|slot| slot.buffer == Buffer::Scratch)
}
