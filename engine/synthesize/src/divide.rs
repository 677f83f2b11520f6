//! An MSCCL runtime runs a file only if its chunks divide the call's count. A request knows that
//! count only as rounded, so its plan cuts each part into a power of two of chunks.

use collsynth_model::{Request, Schedule, Transfer};
use itertools::Itertools;

/// The cuts that are tried, as multiples of the nearest. Finer ones load the links more evenly.
const FINER: [u32; 5] = [1, 2, 4, 8, 16];
/// nccl-tests keeps each rank's part to whole 16 bytes, which hold this many floats.
const FLOATS_IN_ANY_PART: u64 = 4;

/// The most chunks in a part with which the request's runtime runs a call of `bytes`, and one of
/// the request's own size. `None` if the runtime takes any number.
pub fn most_chunks(request: &Request, bytes: u64) -> Option<u32> {
    let collective = &request.collective;
    // Where the ranks do not divide the request's size, no call has just that size.
    let own = match collective.parts().is_power_of_two() {
        true => collective.floats_in_a_part(request.size),
        false => FLOATS_IN_ANY_PART,
    };
    let counts =
        own | collective.floats_in_a_part(request.size) | collective.floats_in_a_part(bytes);
    request.runtime.reads_xml().then(|| 1 << counts.trailing_zeros().min(u32::BITS - 1))
}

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
    counts
        .map(|times| most.min(nearest * times))
        .dedup()
        .map(|chunks| recut(schedule, chunks))
        .collect()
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
