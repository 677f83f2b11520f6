//! Which ways to compile a candidate are worth trying. There are thousands, so a formula on the
//! target's costs picks a few to start from, and each that is tried has neighbours.

use collsynth_compile::{Options, Phase, Pipeline};
use collsynth_model::{Kind, Protocol};
use collsynth_simulate::Costs;
use collsynth_target::bound::time_us;
use collsynth_target::{MOST_CHUNKS_PER_STEP, Pricing};
use itertools::{Itertools, iproduct};

use super::candidate::Candidate;
use crate::divide;

/// About evenly spaced in ratio, with the counts that divide a GPU's blocks among few peers.
const PHASES: [u32; 9] = [1, 2, 3, 4, 5, 6, 8, 12, 16];
const LANES: [u32; 15] = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 30, 48];
/// Where the runtime fixes the tile, chunks that are split into such pieces pipeline as smaller tiles would.
const FINE_PIECES: [u32; 5] = [1 << 20, 512 << 10, 256 << 10, 128 << 10, 64 << 10];
/// Chunks are not split into more transfers than compile in about a second.
pub const MOST_SPLIT_TRANSFERS: usize = 400_000;
/// Blocks that are nearly as slow as the links leave them idle whenever they wait.
const BLOCK_HEADROOM: f64 = 1.15;
/// Against the simulator, the formula is too kind to many small pieces, which are also the most work
/// to try. So the time above the links' grows with this power of their number.
const PIECE_EXPONENT: f64 = 0.05;
/// With one tile, only messages pipeline. So one holds its block for at most this many steps' time.
const LONGEST_MESSAGE_STEPS: f64 = 5.0;

/// The most promising options for each number of phases, pairing and protocol, with their guesses.
/// Among those within `gap` of the links' time the plainest is taken, as the least to compile.
pub fn first_options(pricing: &Pricing, candidate: &Candidate, gap: f64) -> Vec<(Options, f64)> {
    let good_enough_us = candidate.link_us * (1.0 + gap);
    let rank = |&(options, guess_us): &(Options, f64)| {
        (guess_us.max(good_enough_us), options.split, guess_us)
    };
    let better = |best, next| if rank(&next) < rank(&best) { next } else { best };
    let base =
        Options { joins_parts: candidate.joins_parts, ..pricing.target.options(pricing.request) };
    let (steps, mut found) = (candidate.traffic.steps().max(1), Vec::new());
    for phases in PHASES.into_iter().map(|phases| phases.min(steps)).dedup() {
        let phased = Phased::new(pricing, candidate, phases);
        let widths = LANES.into_iter().map(|lanes| (lanes, phased.pipeline.blocks(lanes)));
        let widths =
            widths.take_while(|(lanes, blocks)| phased.fits(*lanes, blocks.paired)).collect_vec();
        if widths.is_empty() {
            break;
        }
        for (paired, protocol) in iproduct!([false, true], Protocol::SAFE) {
            let outline = Options { protocol, phases, paired, ..base };
            let widths = widths.iter().map(|(lanes, blocks)| (*lanes, blocks.count(paired)));
            let widths = widths.filter(|&(lanes, blocks)| phased.fits(lanes, blocks));
            let outlines = widths.map(|(lanes, blocks)| {
                let wide = Options { lanes, ..outline };
                (Options { copy_blocks: phased.copy_blocks(&wide, blocks), ..wide }, blocks)
            });
            let tiled = outlines.clone().flat_map(|(wide, blocks)| phased.tiled(wide, blocks));
            let fine = outlines.flat_map(|(wide, blocks)| phased.finely_split(wide, blocks));
            let best = [tiled.reduce(better), fine.reduce(better)].into_iter().flatten();
            found.extend(best.map(|best| (best.0, rank(&best).0)));
        }
    }
    found
}

/// The options that differ from these in one choice. Each kind of change has its fixed place, and
/// those that most often gain come first. `longest` is the most chunks that a message got. They have
/// yet to be [`fitted`].
pub fn neighbours(
    pricing: &Pricing,
    from: Options,
    longest: u32,
    chunk_bytes: u64,
) -> [Option<Options>; 16] {
    let Options { lanes, split, phases, paired, tile_bytes, .. } = from;
    // A split that gave each lane a piece goes on doing so.
    let with_lanes =
        |new| Options { lanes: new, split: if split == lanes { new } else { split }, ..from };
    let with_tile = |&tile_bytes: &u32| Options { tile_bytes, ..from };
    let (tiles, cuts) = (pricing.target.tiles(), |tile: u32| u64::from(tile) < chunk_bytes);
    let other = Protocol::SAFE.into_iter().find(|&protocol| protocol != from.protocol);
    [
        tiles.iter().find(|&&tile| tile < tile_bytes && cuts(tile)).map(with_tile),
        tiles.iter().rfind(|&&tile| tile > tile_bytes && cuts(tile_bytes)).map(with_tile),
        Some(Options { split: lanes, ..from }),
        Some(Options { max_count: longest / 2, ..from }),
        Some(Options { split: split * 2, ..from }),
        LANES.into_iter().find(|&more| more > lanes).map(with_lanes),
        Some(with_lanes(lanes * 2)),
        Some(Options { paired: !paired, ..from }),
        Some(Options { phases: phases + 1, ..from }),
        Some(Options { phases: phases - 1, ..from }),
        LANES.into_iter().rfind(|&fewer| fewer < lanes).map(with_lanes),
        Some(Options { split: split / 2, ..from }),
        (longest == from.max_count).then_some(Options { max_count: MOST_CHUNKS_PER_STEP, ..from }),
        (longest > 1).then_some(Options { max_count: 1, ..from }),
        Some(Options { phases: 1, ..from }),
        other.map(|protocol| Options { protocol, ..from }),
    ]
    .map(|wish| wish.filter(|it| it.phases > 0 && it.split > 0 && it.max_count > 0 && *it != from))
}

/// `wish`, with the copying blocks and the size of messages that go with it. `None` if it does not
/// fit the runtime, or is too large to compile.
pub fn fitted(pricing: &Pricing, candidate: &Candidate, wish: Options) -> Option<Options> {
    let phased = Phased::new(pricing, candidate, wish.phases);
    let phases = wish.phases.min(candidate.traffic.steps().max(1));
    let wish = Options { split: phased.runnable_split(wish.split), phases, ..wish };
    let blocks = phased.pipeline.blocks(wish.lanes).count(wish.paired);
    (phased.fits(wish.lanes, blocks) && wish.split <= phased.most_split()).then(|| Options {
        copy_blocks: phased.copy_blocks(&wish, blocks),
        max_count: wish.max_count.min(phased.most_count(&wish, blocks)),
        ..wish
    })
}

/// A candidate, cut into phases.
struct Phased<'a> {
    pricing: &'a Pricing<'a>,
    candidate: &'a Candidate,
    pipeline: Pipeline,
    is_relay: bool,
    /// About the chunks that a rank copies within its own memory.
    copies: u32,
    most_chunks: Option<u32>,
    /// For each of the safe protocols: its costs, and the flights of each phase's steps, added up.
    costs: [(Protocol, Costs, Vec<f64>); 2],
}

impl<'a> Phased<'a> {
    fn new(pricing: &'a Pricing<'a>, candidate: &'a Candidate, phases: u32) -> Self {
        let Pricing { request, target, .. } = pricing;
        let (pipeline, options) = (candidate.traffic.pipeline(phases), target.options(request));
        let (ranks, chunks) = (request.collective.ranks() as u32, candidate.schedule.chunks);
        let copies = match request.collective.kind() {
            Kind::Alltoall if options.may_alias() => chunks * ranks,
            _ if options.in_place => 0,
            Kind::Allreduce | Kind::ReduceScatter | Kind::Reduce if ranks > 1 => 0,
            _ => chunks,
        };
        let costs = Protocol::SAFE.map(|protocol| {
            let costs = Costs::new(target.costs(), &request.topology, protocol);
            let flight_us = |&(kind, latency_us): &(_, f64)| costs.flight_us(kind, latency_us);
            let of_phase = |phase: &Phase| phase.slowest_routes.iter().map(flight_us).sum();
            (protocol, costs, pipeline.phases.iter().map(of_phase).collect())
        });
        let (is_relay, most_chunks) = (pipeline.is_relay(), request.most_chunks());
        Self { pricing, candidate, is_relay, pipeline, copies, most_chunks, costs }
    }

    fn costs(&self, protocol: Protocol) -> (&Costs, &[f64]) {
        let (_, costs, flights_us) = &self.costs[usize::from(self.costs[0].0 != protocol)];
        (costs, flights_us)
    }

    fn fits(&self, lanes: u32, blocks: usize) -> bool {
        let limits = self.pricing.target.limits();
        let channels =
            self.pipeline.phases.iter().map(|it| self.pipeline.lanes(it.most_chunks, lanes));
        blocks <= limits.talking_blocks && channels.sum::<u32>() <= limits.channels
    }

    fn copy_blocks(&self, options: &Options, other_blocks: usize) -> u32 {
        // Copies are never slowed by the protocol, so they keep up with fewer blocks.
        let (costs, _) = self.costs(options.protocol);
        let lanes = f64::from(self.pipeline.lanes(self.copies, options.lanes));
        let wanted = (lanes * costs.block_rate() / costs.copy_rate()).ceil() as u32;
        wanted.max(1).min((self.pricing.target.limits().blocks - other_blocks) as u32)
    }

    fn most_split(&self) -> u32 {
        (MOST_SPLIT_TRANSFERS / self.candidate.schedule.transfers.len().max(1)).max(1) as u32
    }

    /// The largest split up to `wish` that the runtime runs.
    fn runnable_split(&self, wish: u32) -> u32 {
        divide::runnable(wish, self.most_chunks.map(|most| most / self.candidate.schedule.chunks))
    }

    fn buffer_chunks(&self) -> f64 {
        self.candidate.schedule.buffer_chunks() as f64
    }

    fn chunk_bytes(&self, split: u32) -> f64 {
        self.pricing.request.size as f64 / (self.buffer_chunks() * f64::from(split))
    }

    /// The chunks that fit one message. May be 0.
    fn fitting_count(&self, options: &Options, blocks: usize) -> u32 {
        let incoming = if options.paired { blocks } else { blocks.div_ceil(2) };
        let bytes = self.chunk_bytes(options.split).min(options.tile_bytes.into());
        (self.pricing.target.largest_message(options, incoming) as f64 / bytes) as u32
    }

    fn most_count(&self, options: &Options, blocks: usize) -> u32 {
        self.fitting_count(options, blocks).clamp(1, MOST_CHUNKS_PER_STEP)
    }

    /// Completes `outline` with each split and tile size that is worth trying.
    fn tiled(&self, outline: Options, blocks: usize) -> impl Iterator<Item = (Options, f64)> {
        let most_split = outline.lanes.min(self.most_split());
        let splits = [1, 2, 3, 4, outline.lanes.max(5)].into_iter();
        let splits =
            splits.map(|wish| self.runnable_split(wish)).dedup().filter(move |&n| n <= most_split);
        let (tiles, most_steps) =
            (self.pricing.target.tiles(), self.pricing.target.limits().steps_per_block);
        iproduct!(splits, tiles).filter_map(move |(split, &tile_bytes)| {
            let mut options = Options { split, tile_bytes, ..outline };
            let is_one_tile = self.chunk_bytes(split) <= tile_bytes.into();
            // All tiles that hold a whole chunk are alike, and the smallest is cut down if need be.
            let fits =
                || self.fitting_count(&options, blocks) > 0 || tiles.last() == Some(&tile_bytes);
            if is_one_tile && tile_bytes != tiles[0] || !fits() {
                return None;
            }
            options.max_count = self.most_count(&options, blocks);
            let (costs, _) = self.costs(options.protocol);
            let bytes = LONGEST_MESSAGE_STEPS * costs.step_us() * costs.block_rate();
            let short = ((bytes / self.chunk_bytes(split)) as u32).clamp(1, options.max_count);
            // Short messages take more steps, and their waits as many again.
            if is_one_tile
                && 2 * self.block_steps(&Options { max_count: short, ..options }) <= most_steps
            {
                options.max_count = short;
            }
            let tile_bytes = self.fixed_tile(outline.protocol).unwrap_or(tile_bytes);
            self.has_room(&options).then(|| (options, self.guess_us(&options, tile_bytes, blocks)))
        })
    }

    fn fixed_tile(&self, protocol: Protocol) -> Option<u32> {
        self.pricing.target.costs().cuts_messages.then(|| protocol.nccl_message_bytes())
    }

    /// Completes `outline` with [`FINE_PIECES`]. Unlike tiles, they overlap only where each step has
    /// blocks of its own.
    fn finely_split(
        &self,
        outline: Options,
        blocks: usize,
    ) -> impl Iterator<Item = (Options, f64)> {
        let overlaps = outline.phases == self.candidate.traffic.steps();
        let tile = self.fixed_tile(outline.protocol).filter(|_| overlaps).unwrap_or(0);
        FINE_PIECES.into_iter().filter(move |&bytes| bytes < tile).filter_map(move |bytes| {
            let split = self
                .runnable_split(((self.chunk_bytes(1) as u64 / u64::from(bytes)) as u32).max(1));
            let fine = Options {
                split,
                max_count: 1,
                tile_bytes: self.pricing.target.tiles()[0],
                ..outline
            };
            let as_tiles = Options { split: self.runnable_split(outline.lanes), ..fine };
            // The busiest rank may have twice the average of steps, and its waits are as many again.
            let fits =
                split <= self.most_split() && self.has_room(&Options { split: 4 * split, ..fine });
            (split > outline.lanes && fits).then(|| (fine, self.guess_us(&as_tiles, bytes, blocks)))
        })
    }

    /// The steps of the busiest block.
    fn block_steps(&self, options: &Options) -> usize {
        let of = |phase: &Phase| {
            let lanes = self.pipeline.lanes(phase.most_chunks, options.lanes);
            (phase.most_chunks * options.split).div_ceil(options.max_count * lanes)
        };
        self.pipeline.phases.iter().map(of).max().unwrap_or(0) as usize
    }

    fn has_room(&self, options: &Options) -> bool {
        let (schedule, limits) = (&self.candidate.schedule, self.pricing.target.limits());
        let pieces = schedule.transfers.len() * options.split as usize;
        let messages = pieces / options.max_count.min(options.split) as usize;
        self.block_steps(options) <= limits.steps_per_block
            && 2 * messages / schedule.collective.ranks() <= limits.steps_per_rank
    }

    /// A launch, the time of the slowest phase over all tiles, and that of filling the pipeline.
    fn guess_us(&self, options: &Options, tile_bytes: u32, blocks: usize) -> f64 {
        let &Options { split, lanes, protocol, paired, .. } = options;
        let blocks = blocks + options.copy_blocks as usize;
        let (Self { pipeline, candidate, .. }, (costs, flights_us)) = (self, self.costs(protocol));
        let (chunk_bytes, step_us) = (self.chunk_bytes(split), costs.step_us());
        let tiles = (chunk_bytes / f64::from(tile_bytes)).ceil();
        let (moving_us, copying_us) =
            (chunk_bytes / costs.block_rate(), chunk_bytes / costs.copy_rate());
        let per_lane = |chunks: u32, lanes: u32| f64::from((chunks * split).div_ceil(lanes));
        // Unless its steps fuse, a block that both sends and receives does one after the other.
        let ends = if paired && !self.is_relay { 2.0 } else { 1.0 };
        let passes = if paired && self.is_relay { 1.0 } else { 2.0 };
        // Without blocks of their own, copies hold up the others.
        let (own_blocks_us, shared_blocks_us) = match options.copy_blocks {
            0 => (0.0, per_lane(self.copies, blocks.max(1) as u32) * copying_us),
            copiers => (per_lane(self.copies, copiers) * copying_us, 0.0),
        };
        let (mut period_us, mut one_tile_us) =
            (own_blocks_us.max(candidate.link_us / protocol.payload()), 0.0);
        let mut starts_us = 0.0;
        for (phase, flights_us) in pipeline.phases.iter().zip(flights_us) {
            let (lanes, steps) =
                (pipeline.lanes(phase.most_chunks, lanes), phase.slowest_routes.len() as u32);
            // A step takes a whole piece, and a message, however many lanes there are.
            let in_chain = f64::from(steps) * per_lane(phase.critical_chunks, lanes * steps);
            let messages = |chunks: u32| {
                let by_count = (chunks * split).div_ceil(lanes * options.max_count);
                tiles * f64::from(chunks.div_ceil(lanes).max(chunks.min(steps)).max(by_count))
            };
            let work_us =
                |chunks: u32| per_lane(chunks, lanes) * moving_us + messages(chunks) * step_us;
            let critical_us = in_chain * moving_us + messages(phase.critical_chunks) * step_us;
            let slowest = phase.slowest_routes.iter().map(|&(kind, _)| kind).max();
            let wire_us = time_us(self.pricing.request, self.buffer_chunks() / phase.duration)
                / slowest.map_or(1.0, |kind| costs.payload(kind));
            starts_us += f64::from(phase.remote_peers * lanes) * costs.peer_us();
            let flight_us = flights_us / f64::from(steps);
            let message_us = critical_us / messages(phase.critical_chunks);
            let hop_us = flight_us + (passes - 1.0) * message_us;
            let chain_us = critical_us.max(wire_us) + f64::from(steps) * tiles * hop_us;
            one_tile_us += chain_us / tiles + f64::from(phase.queued_sums) * message_us;
            // Within a phase, the next tile's first step waits for this tile's last.
            let stall_us = chain_us - tiles * hop_us;
            // A sender also waits for room, which comes back a round trip later.
            let round_trips =
                (messages(phase.most_chunks) / protocol.fifo_depth() as f64 - 1.0).max(0.0);
            let window_us = round_trips * (2.0 * ends * message_us + 1.5 * flight_us);
            let tiles_us = (tiles - 1.0) * costs.tile_us();
            let block_us =
                (ends * work_us(phase.most_chunks) + shared_blocks_us + tiles_us).max(window_us);
            period_us = period_us.max(BLOCK_HEADROOM * block_us).max(stall_us);
        }
        let pieces = f64::from(split * candidate.schedule.chunks);
        let slack =
            (period_us + (one_tile_us - period_us / tiles).max(0.0) - candidate.link_us).max(0.0);
        // Connections across the network are started while the links work.
        let busy_us = candidate.link_us.max(starts_us);
        let launch_us = costs.launch_us(blocks) + self.pricing.block_surcharge_us(blocks);
        launch_us + busy_us + slack * pieces.powf(PIECE_EXPONENT)
    }
}
