//! A relay holds what it passes on in scratch. Where that would be too much at once, the chunks set
//! out in waves, one step apart.

use collsynth_model::{Kind, Schedule};
use collsynth_target::MOST_SCRATCH;
use rustc_hash::FxHashMap;

/// `build` makes a schedule, in which each chunk has one receiver, with that many waves.
pub fn fewest_that_fit(may_alias: bool, build: impl Fn(u32) -> Schedule) -> Schedule {
    let mut waves = 1;
    loop {
        let schedule = build(waves);
        // In place, what arrives in an alltoall waits in scratch too.
        let buffers =
            MOST_SCRATCH - u64::from(may_alias && schedule.collective.kind() == Kind::Alltoall);
        let room = buffers * schedule.collective.parts() as u64 * u64::from(schedule.chunks);
        let held = most_held(&schedule);
        if held <= room || waves as usize > schedule.transfers.len() {
            return schedule;
        }
        waves = (u64::from(waves) * held / room) as u32 + 1;
    }
}

/// A chunk takes its slot in the step that brings it, and in the next, which sends it on.
fn most_held(Schedule { collective, chunks, transfers }: &Schedule) -> u64 {
    let mut held = FxHashMap::<_, u64>::default();
    let is_relayed =
        |from, chunk: u32| collective.input_part(from, (chunk / chunks) as usize).is_none();
    for transfer in transfers.iter().filter(|transfer| is_relayed(transfer.from, transfer.chunk)) {
        for step in [transfer.step - 1, transfer.step] {
            *held.entry((transfer.from, step)).or_default() += 1;
        }
    }
    held.into_values().max().unwrap_or(0)
}
