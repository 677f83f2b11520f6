//! Improves how the winning schedule is compiled: changes one option at a time, and keeps each
//! change that the simulator finds faster. This mends what the rough formula of `tune` misses.

use collsynth_compile::Options;
use collsynth_model::{Protocol, Request};
use collsynth_simulate::simulate;

use crate::SynthesisError;
use crate::candidate::{Candidate, Goal};
use crate::effort::Effort;
use crate::tune::{self, Built, LANES, MOST_CHUNKS_PER_STEP, TILES};

/// A change must bring the time below this share of what it was.
const GAIN: f64 = 0.998;
/// Compiling a transfer takes about as long as simulating this many steps.
const STEPS_PER_TRANSFER: usize = 4;
/// About the most tiles that the simulator replays.
const REPLAYED_TILES: u64 = 16;

type Change = fn(&Built) -> Option<Options>;

/// Those that most often gain come first.
const CHANGES: [Change; 14] = [
    |Built { options, .. }| Some(Options { split: options.lanes, ..*options }),
    |built| Some(Options { max_count: longest_message(built) / 2, ..built.options }),
    |Built { options, .. }| Some(Options { split: options.split * 2, ..*options }),
    |Built { options, .. }| {
        with_lanes(options, LANES.into_iter().find(|&more| more > options.lanes))
    },
    |Built { options, .. }| Some(Options { paired: !options.paired, ..*options }),
    |Built { options, .. }| Some(Options { stages: options.stages + 1, ..*options }),
    |Built { options, .. }| Some(Options { stages: options.stages - 1, ..*options }),
    |Built { options, .. }| {
        with_lanes(options, LANES.into_iter().rfind(|&fewer| fewer < options.lanes))
    },
    |Built { options, .. }| Some(Options { split: options.split / 2, ..*options }),
    |Built { options, .. }| Some(Options { max_count: MOST_CHUNKS_PER_STEP, ..*options }),
    |Built { options, .. }| Some(Options { max_count: 1, ..*options }),
    |Built { options, .. }| Some(Options { protocol: Protocol::Ll, ..*options }),
    |Built { options, .. }| Some(Options { protocol: Protocol::Simple, ..*options }),
    |Built { options, .. }| Some(Options { stages: 1, ..*options }),
];

pub fn refine(
    goal: &Goal,
    candidate: &Candidate,
    mut best: Built,
    effort: &Effort,
) -> Result<Built, SynthesisError> {
    let request = goal.request;
    let goes_on = |Built { prediction, .. }: &Built| {
        effort.could_save(prediction.busiest_us, prediction.time_us) && !effort.is_over()
    };
    if goes_on(&best) {
        tune_tile(goal, &mut best)?;
    }
    let (mut tried, mut work_left) = (vec![best.options], effort.refining);
    let (mut turn, mut fruitless) = (0, 0);
    while fruitless < CHANGES.len() && goes_on(&best) {
        let wish = CHANGES[turn % CHANGES.len()](&best).filter(|wish| {
            let stages = 1..=candidate.traffic.steps();
            stages.contains(&wish.stages)
                && wish.split > 0
                && wish.max_count > 0
                && work(request, candidate, &best, wish) <= work_left
        });
        let options = wish.and_then(|wish| tune::fitted(goal, candidate, wish));
        let mut built = None;
        if let Some(options) = options.filter(|options| !tried.contains(options)) {
            tried.push(options);
            work_left -= work(request, candidate, &best, &options);
            built = tune::build(goal, candidate, options)?;
        }
        let gains = |new: &Built| {
            new.prediction.time_us < best.prediction.time_us * GAIN && new.fits_scratch()
        };
        // A change that gains is made again at once.
        match built.filter(gains) {
            Some(better) => (best, fruitless) = (better, 0),
            None => (turn, fruitless) = (turn + 1, fruitless + 1),
        }
    }
    if best.options != tried[0] && goes_on(&best) {
        tune_tile(goal, &mut best)?;
    }
    Ok(best)
}

/// A split that gave each lane a piece goes on doing so.
fn with_lanes(options: &Options, lanes: Option<u32>) -> Option<Options> {
    let lanes = lanes?;
    let split = if options.split == options.lanes { lanes } else { options.split };
    Some(Options { lanes, split, ..*options })
}

fn longest_message(built: &Built) -> u32 {
    let steps = built.program.blocks().flat_map(|(_, block)| &block.steps);
    steps.filter(|step| step.op.sends()).map(|step| step.count).max().unwrap_or(0)
}

/// About what it takes to compile and price `options`, in simulated steps.
fn work(request: &Request, candidate: &Candidate, near: &Built, options: &Options) -> usize {
    let chunk_bytes = request.size / near.program.buffer_chunks();
    let tiles = chunk_bytes.div_ceil(options.tile_bytes.into()).min(REPLAYED_TILES) as usize;
    let transfers = candidate.schedule.transfers.len() * options.split as usize;
    STEPS_PER_TRANSFER * transfers + tiles * near.program.steps()
}

/// Halves or doubles the tile for as long as that gains. This needs no compiling.
fn tune_tile(goal: &Goal, best: &mut Built) -> Result<(), SynthesisError> {
    let request = goal.request;
    if request.runtime.reads_xml() {
        return Ok(());
    }
    let Built { options, program, prediction } = best;
    let chunk_bytes = request.size / program.buffer_chunks();
    let first = options.tile_bytes;
    let smaller = TILES.into_iter().filter(|&tile| tile < first && u64::from(tile) < chunk_bytes);
    let larger =
        TILES.into_iter().rev().filter(|&tile| tile > first && u64::from(tile / 2) < chunk_bytes);
    for tiles in [Vec::from_iter(smaller), Vec::from_iter(larger)] {
        for tile_bytes in tiles {
            program.tile_bytes = tile_bytes;
            if goal.allowance.fitting_tile(program) != Some(tile_bytes) {
                break;
            }
            let new = simulate(program, &request.topology, request.size, request.runtime)?;
            if new.time_us >= prediction.time_us * GAIN {
                break;
            }
            (options.tile_bytes, *prediction) = (tile_bytes, new);
        }
        if options.tile_bytes != first {
            break;
        }
    }
    program.tile_bytes = options.tile_bytes;
    Ok(())
}
