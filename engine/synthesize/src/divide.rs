//! Cuts schedules into the power of two of chunks that an MSCCL runtime needs.

use collsynth_model::{Schedule, Transfer};
use itertools::Itertools;

/// The cuts that are tried, as multiples of the nearest. Finer ones load the links more evenly.
const FINER: [u32; 5] = [1, 2, 4, 8, 16];

/// The largest number up to `wish` that divides `most`.
pub fn runnable(wish: u32, most: Option<u32>) -> u32 {
    most.map_or(wish, |most| most.min(1 << wish.ilog2()))
}

/// A few cuts of the schedule whose chunks divide `most`.
pub fn cuts(schedule: &Schedule, most: u32, most_transfers: usize) -> Vec<Schedule> {
    let transfers =
        |chunks: u32| schedule.transfers.len() * chunks as usize / schedule.chunks as usize;
    let mut nearest = schedule.chunks.next_power_of_two();
    if transfers(nearest) > most_transfers {
        nearest /= 2;
    }
    let counts = FINER
        .into_iter()
        .filter(|&times| times == 1 || transfers(nearest * times) <= most_transfers);
    let counts = counts.map(|times| most.min(nearest * times)).dedup();
    counts.map(|chunks| recut(schedule, chunks)).collect()
}

/// Each new chunk goes the way of the old one in which it starts.
fn recut(schedule: &Schedule, chunks: u32) -> Schedule {
    let first =
        |old: u32| (u64::from(old) * u64::from(chunks)).div_ceil(schedule.chunks.into()) as u32;
    let pieces = |&whole: &Transfer| {
        (first(whole.chunk)..first(whole.chunk + 1)).map(move |chunk| Transfer { chunk, ..whole })
    };
    let transfers = schedule.transfers.iter().flat_map(pieces).collect();
    Schedule { collective: schedule.collective.clone(), chunks, transfers }
}
