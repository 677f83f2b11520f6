//! Chooses how to compile a schedule: protocol, stages, lanes and tile size.
//!
//! There are thousands of ways. A rough formula ranks them, and the simulator prices the best few.

use collsynth_bound::time_us;
use collsynth_compile::{Options, Pipeline, compile};
use collsynth_formats::msccl_xml::{MOST_ELEMENTS, check_loads};
use collsynth_model::{Kind, Program, Protocol, RankProgram, Request};
use collsynth_simulate::{Prediction, block_bandwidth, simulate};
use collsynth_verify::verify;
use itertools::Itertools;

use crate::allowance::Allowance;
use crate::candidate::{Candidate, Goal};
use crate::effort::Effort;
use crate::waves::MOST_SCRATCH;
use crate::{SynthesisError, divide};

const STAGES: [u32; 9] = [1, 2, 3, 4, 5, 6, 8, 12, 16];
pub const LANES: [u32; 15] = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 30, 48];
pub const TILES: [u32; 7] =
    [1 << 20, 512 << 10, 256 << 10, 128 << 10, 64 << 10, 32 << 10, 16 << 10];
/// Chunks are not split once the schedule would have this many transfers.
const MOST_SPLIT_TRANSFERS: usize = 400_000;
/// Below the limit of every runtime, so that any plan can be exported.
pub const MOST_CHUNKS_PER_STEP: u32 = 64;
/// Blocks that are nearly as slow as the links leave them idle whenever they wait.
const BLOCK_HEADROOM: f64 = 1.15;
/// About what a block adds to a launch.
const BLOCK_US: f64 = 0.08;

/// With one tile, only messages pipeline. So one holds its block for at most this many steps' time.
const LONGEST_MESSAGE_STEPS: f64 = 4.0;

/// Round figures for a protocol's costs, which the simulator knows better.
struct Rough {
    /// The bytes on a link per byte of data.
    inflation: f64,
    step_us: f64,
    flight_us: f64,
    network_flight_us: f64,
}

impl Rough {
    fn of(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Ll => {
                Self { inflation: 2.0, step_us: 0.5, flight_us: 0.7, network_flight_us: 2.7 }
            }
            _ => Self { inflation: 1.0, step_us: 1.5, flight_us: 4.0, network_flight_us: 13.0 },
        }
    }
}

/// One way to compile a candidate.
pub struct Setting {
    pub options: Options,
    /// Only for the order in which settings are tried.
    pub guess_us: f64,
    /// The simulator cannot predict less.
    pub least_us: f64,
}

/// The best setting for each number of stages, pairing and protocol that fits the runtime.
pub fn settings(goal: &Goal, candidate: &Candidate, effort: &Effort) -> Vec<Setting> {
    // Among settings this fast, the plainest is taken: it is the least to compile and to prove.
    let good_enough_us = candidate.link_us * (1.0 + effort.gap);
    let rank = |setting: &Setting| {
        (setting.guess_us.max(good_enough_us), setting.options.split, setting.guess_us)
    };
    let steps = candidate.traffic.steps().max(1);
    let mut settings = Vec::new();
    for stages in STAGES.into_iter().map(|stages| stages.min(steps)).dedup() {
        let shape = Shape::new(goal, candidate, stages);
        let widths = LANES.into_iter().map(|lanes| (lanes, shape.pipeline.blocks(lanes)));
        let widths: Vec<_> =
            widths.take_while(|(lanes, blocks)| shape.fits(*lanes, blocks.paired)).collect();
        if widths.is_empty() {
            break;
        }
        for (paired, protocol) in itertools::iproduct!([false, true], Protocol::SAFE) {
            let outline = Options {
                in_place: goal.request.in_place,
                either_placement: goal.allowance.in_job,
                protocol,
                stages,
                paired,
                ..Options::default()
            };
            let widths = widths.iter().map(|(lanes, blocks)| (*lanes, blocks.count(paired)));
            let fitting = widths.filter(|&(lanes, blocks)| shape.fits(lanes, blocks));
            let all = fitting
                .flat_map(|(lanes, blocks)| shape.settings(Options { lanes, ..outline }, blocks));
            let best =
                all.min_by(|a, b| rank(a).partial_cmp(&rank(b)).expect("guesses are numbers"));
            settings.extend(best.map(|best| Setting { guess_us: rank(&best).0, ..best }));
        }
    }
    settings
}

/// `wish`, with the copying blocks and the size of messages that go with it. `None` if it does not
/// fit the runtime, or is too large to compile.
pub fn fitted(goal: &Goal, candidate: &Candidate, wish: Options) -> Option<Options> {
    let shape = Shape::new(goal, candidate, wish.stages);
    let wish = Options { split: shape.runnable_split(wish.split), ..wish };
    let blocks = shape.pipeline.blocks(wish.lanes).count(wish.paired);
    (shape.fits(wish.lanes, blocks) && wish.split <= shape.most_split()).then(|| Options {
        copy_blocks: shape.copy_blocks(&wish, blocks),
        max_count: wish.max_count.min(shape.most_count(&wish, blocks)),
        ..wish
    })
}

/// A candidate, cut into stages.
struct Shape<'a> {
    request: &'a Request,
    allowance: Allowance,
    most_chunks: Option<u32>,
    candidate: &'a Candidate,
    pipeline: Pipeline,
    is_relay: bool,
}

impl<'a> Shape<'a> {
    fn new(goal: &Goal<'a>, candidate: &'a Candidate, stages: u32) -> Self {
        let pipeline = candidate.traffic.pipeline(stages);
        let Goal { request, allowance, most_chunks, .. } = *goal;
        Self { request, allowance, most_chunks, candidate, is_relay: pipeline.is_relay(), pipeline }
    }

    fn fits(&self, lanes: u32, blocks: usize) -> bool {
        let channels: u32 = self
            .pipeline
            .stages
            .iter()
            .map(|stage| self.pipeline.lanes(stage.most_chunks, lanes))
            .sum();
        blocks <= self.allowance.talking_blocks()
            && channels <= self.request.runtime.limits().channels
    }

    /// About the chunks that a rank copies within its own memory.
    fn copies(&self) -> u32 {
        let (collective, chunks) = (&self.request.collective, self.candidate.schedule.chunks);
        match (collective.kind(), self.request.in_place) {
            (Kind::Alltoall, in_place) if in_place || self.allowance.in_job => {
                chunks * collective.ranks() as u32
            }
            (_, true) => 0,
            (Kind::Allreduce | Kind::ReduceScatter | Kind::Reduce, _) if collective.ranks() > 1 => {
                0
            }
            _ => chunks,
        }
    }

    fn copy_blocks(&self, options: &Options, other_blocks: usize) -> u32 {
        // Copies are never slowed by the protocol, so they keep up with fewer blocks.
        let bandwidth = |protocol| block_bandwidth(&self.request.topology, protocol);
        let slowdown = bandwidth(Protocol::Simple) / bandwidth(options.protocol);
        let wanted = f64::from(self.pipeline.lanes(self.copies(), options.lanes)) / slowdown;
        (wanted.ceil() as u32).max(1).min((self.allowance.blocks - other_blocks) as u32)
    }

    fn most_split(&self) -> u32 {
        (MOST_SPLIT_TRANSFERS / self.candidate.schedule.transfers.len().max(1)).max(1) as u32
    }

    /// The largest split up to `wish` that the runtime runs.
    fn runnable_split(&self, wish: u32) -> u32 {
        divide::runnable(wish, self.most_chunks.map(|most| most / self.candidate.schedule.chunks))
    }

    /// Whether the busiest blocks could keep to the runtime's limit on steps.
    fn has_steps_for(&self, options: &Options) -> bool {
        self.pipeline.stages.iter().all(|stage| {
            let lanes = self.pipeline.lanes(stage.most_chunks, options.lanes);
            let messages = (stage.most_chunks * options.split).div_ceil(options.max_count * lanes);
            messages as usize <= self.request.runtime.limits().steps_per_block
        })
    }

    fn chunk_bytes(&self, split: u32) -> f64 {
        let chunks = f64::from(self.candidate.schedule.chunks * split);
        self.request.size as f64 / (self.request.collective.parts() as f64 * chunks)
    }

    fn largest_message(&self, options: &Options, blocks: usize) -> f64 {
        let incoming = if options.paired { blocks } else { blocks.div_ceil(2) };
        self.allowance.largest_message(options.protocol, incoming) as f64
    }

    /// The most chunks that one message may have.
    fn most_count(&self, options: &Options, blocks: usize) -> u32 {
        // Two blocks that both send a step in pieces before they receive would deadlock.
        if self.request.runtime.reads_xml() && options.paired {
            return 1;
        }
        let bytes = self.chunk_bytes(options.split).min(options.tile_bytes.into());
        ((self.largest_message(options, blocks) / bytes) as u32).clamp(1, MOST_CHUNKS_PER_STEP)
    }

    /// The chunks that one message had best have. XML runtimes have too few steps to be choosy.
    fn likely_count(&self, options: &Options, blocks: usize) -> u32 {
        let chunk_bytes = self.chunk_bytes(options.split);
        if self.request.runtime.reads_xml() || chunk_bytes > options.tile_bytes.into() {
            return self.most_count(options, blocks);
        }
        let bytes_per_us = block_bandwidth(&self.request.topology, options.protocol) * 1e3;
        let bytes = LONGEST_MESSAGE_STEPS * Rough::of(options.protocol).step_us * bytes_per_us;
        ((bytes / chunk_bytes) as u32).clamp(1, self.most_count(options, blocks))
    }

    /// Completes `outline` with each split and tile size that is worth trying.
    fn settings(&self, outline: Options, blocks: usize) -> impl Iterator<Item = Setting> {
        let copy_blocks = self.copy_blocks(&outline, blocks);
        let most_split = outline.lanes.min(self.most_split());
        let splits = [1, 2, 3, 4, outline.lanes.max(5)].into_iter();
        let splits = splits.map(|wish| self.runnable_split(wish)).dedup();
        let tiles = if self.request.runtime.reads_xml() { &TILES[..1] } else { &TILES[..] };
        let cuts = itertools::iproduct!(splits.filter(move |&split| split <= most_split), tiles);
        // All tiles that hold a whole chunk are alike.
        let is_new = |&(split, &tile): &(u32, &u32)| {
            tile == TILES[0] || self.chunk_bytes(split) > tile.into()
        };
        let largest = self.largest_message(&outline, blocks);
        let fits = move |&(split, &tile): &(u32, &u32)| {
            self.chunk_bytes(split).min(tile.into()) <= largest || tile == TILES[TILES.len() - 1]
        };
        cuts.filter(is_new).filter(fits).filter_map(move |(split, &tile_bytes)| {
            let options = Options { split, tile_bytes, copy_blocks, ..outline };
            let options = Options { max_count: self.likely_count(&options, blocks), ..options };
            self.has_steps_for(&options).then(|| self.guess(options, blocks + copy_blocks as usize))
        })
    }

    fn guess(&self, options: Options, blocks: usize) -> Setting {
        let chunk_bytes = self.chunk_bytes(options.split);
        let Self { request, candidate, pipeline, .. } = self;
        let Options { split, lanes, protocol, .. } = options;
        let Rough { inflation, step_us, flight_us, network_flight_us } = Rough::of(protocol);
        let tiles = (chunk_bytes / f64::from(options.tile_bytes)).ceil();
        let chunk_us =
            |protocol| chunk_bytes / (block_bandwidth(&request.topology, protocol) * 1e3);
        let (moving_us, copying_us) = (chunk_us(protocol), chunk_us(Protocol::Simple));
        let per_lane = |chunks: u32, lanes: u32| f64::from((chunks * split).div_ceil(lanes));
        // Unless its steps fuse, a block that both sends and receives does one after the other.
        let ends = if options.paired && !self.is_relay { 2.0 } else { 1.0 };
        let passes = if options.paired && self.is_relay { 1.0 } else { 2.0 };
        let buffer_chunks =
            request.collective.parts() as f64 * f64::from(candidate.schedule.chunks);

        let link_us = candidate.link_us * inflation;
        // Without blocks of their own, copies hold up the others.
        let (own_blocks_us, shared_blocks_us) = match options.copy_blocks {
            0 => (0.0, per_lane(self.copies(), blocks.max(1) as u32) * copying_us),
            copiers => (per_lane(self.copies(), copiers) * copying_us, 0.0),
        };
        let mut period_us = link_us.max(own_blocks_us);
        let mut one_tile_us = 0.0;
        for stage in &pipeline.stages {
            let lanes = pipeline.lanes(stage.most_chunks, lanes);
            let messages = |chunks: u32| {
                tiles * f64::from(chunks.div_ceil(lanes).max(chunks.min(stage.steps)))
            };
            let work_us =
                |chunks: u32| per_lane(chunks, lanes) * moving_us + messages(chunks) * step_us;
            let wire_us = time_us(request, buffer_chunks / stage.duration) * inflation;
            let steps = f64::from(stage.steps);
            let flight_us = flight_us
                + (network_flight_us - flight_us) * f64::from(stage.network_steps) / steps;
            let message_us = work_us(stage.critical_chunks) / messages(stage.critical_chunks);
            let hop_us = flight_us + (passes - 1.0) * message_us;
            let chain_us = work_us(stage.critical_chunks).max(wire_us) + steps * tiles * hop_us;
            one_tile_us += chain_us / tiles + f64::from(stage.queued_sums) * message_us;
            // Within a stage, the next tile's first step waits for this tile's last.
            let stall_us = chain_us - tiles * hop_us;
            // A sender also waits for room, which comes back a round trip later.
            let round_trips =
                (messages(stage.most_chunks) / protocol.fifo_depth() as f64 - 1.0).max(0.0);
            let window_us = round_trips * (2.0 * ends * message_us + 1.5 * flight_us);
            let block_us = (ends * work_us(stage.most_chunks) + shared_blocks_us).max(window_us);
            period_us = period_us.max(BLOCK_HEADROOM * block_us).max(stall_us);
        }
        let filling_us = (one_tile_us - period_us / tiles).max(0.0);
        let guess_us = period_us + filling_us + candidate.latency_us + BLOCK_US * blocks as f64;
        Setting { options, guess_us, least_us: link_us }
    }
}

/// A candidate that has been compiled and priced.
pub struct Built {
    pub options: Options,
    pub program: Program,
    pub prediction: Prediction,
}

impl Built {
    pub fn fits_scratch(&self) -> bool {
        let room = MOST_SCRATCH * self.program.buffer_chunks();
        self.program.ranks.iter().all(|rank| u64::from(rank.scratch_chunks) <= room)
    }
}

/// `None` if the program is beyond the runtime's limits, or the goal's allowance.
pub fn build(
    goal: &Goal,
    candidate: &Candidate,
    options: Options,
) -> Result<Option<Built>, SynthesisError> {
    let Goal { request, allowance, .. } = goal;
    let mut program = compile(&candidate.schedule, &request.topology, &options)?;
    let Some(tile_bytes) = allowance.fitting_tile(&program) else { return Ok(None) };
    program.tile_bytes = tile_bytes;
    let options = Options { tile_bytes, ..options };
    let runtime = request.runtime;
    let has_too_many_steps = |rank: &RankProgram| {
        rank.blocks.iter().map(|block| block.steps.len()).sum::<usize>() > MOST_ELEMENTS
    };
    if (runtime.reads_xml() && program.ranks.iter().any(has_too_many_steps))
        || program.most_steps_in_a_block() > runtime.limits().steps_per_block
        || program.most_blocks_on_a_rank() > allowance.blocks
        || (runtime.reads_xml() && check_loads(&verify(&program)?, runtime, request.size).is_err())
    {
        return Ok(None);
    }
    let prediction = simulate(&program, &request.topology, request.size, request.runtime)?;
    Ok(Some(Built { options, program, prediction }))
}
