//! Which ways to compile a candidate into bursts are worth trying. Only the protocol and the lanes
//! are open.

use collsynth_compile::{Options, Round};
use collsynth_model::Protocol;
use collsynth_simulate::Costs;
use collsynth_target::Pricing;
use collsynth_target::bound::time_us;

use super::candidate::Candidate;
use super::options::MOST_SPLIT_TRANSFERS;

const LANES: [u32; 11] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48];

/// The most promising options for each protocol, with their guesses. Among those within `gap` of the
/// links' time it takes the fewest lanes.
pub fn first_options(pricing: &Pricing, candidate: &Candidate, gap: f64) -> Vec<(Options, f64)> {
    let Some(rounds) = Rounds::of(pricing, candidate) else { return Vec::new() };
    let (one_shot, tile_bytes) = (candidate.is_one_shot, pricing.target.tiles()[0]);
    let base = pricing.target.options(pricing.request);
    let base = Options { bursts: true, one_shot, tile_bytes, ..base };
    let best = |protocol| {
        let all = rounds.lanes().map(|lanes| Options { protocol, lanes, ..base });
        let guess_us = |it: &Options| rounds.guess_us(it).max(candidate.link_us * (1.0 + gap));
        all.map(|it| (it, guess_us(&it))).min_by(|a, b| a.1.total_cmp(&b.1))
    };
    Protocol::SAFE.into_iter().filter_map(best).collect()
}

/// The options that differ from these in one choice. Each kind of change has its fixed place.
pub fn neighbours(pricing: &Pricing, candidate: &Candidate, from: Options) -> Vec<Option<Options>> {
    let lanes = Vec::from_iter(Rounds::of(pricing, candidate).iter().flat_map(Rounds::lanes));
    let with_lanes = |&lanes: &u32| Options { lanes, ..from };
    vec![
        lanes.iter().find(|&&more| more > from.lanes).map(with_lanes),
        lanes.iter().rfind(|&&fewer| fewer < from.lanes).map(with_lanes),
    ]
}

struct Rounds<'a> {
    pricing: &'a Pricing<'a>,
    candidate: &'a Candidate,
    rounds: Vec<Round>,
}

impl<'a> Rounds<'a> {
    fn of(pricing: &'a Pricing<'a>, candidate: &'a Candidate) -> Option<Self> {
        let fits = candidate.fits_bursts(pricing);
        fits.then(|| Self { pricing, candidate, rounds: candidate.traffic.rounds() })
    }

    fn lanes(&self) -> impl Iterator<Item = u32> {
        let affordable = MOST_SPLIT_TRANSFERS / self.candidate.traffic.transfers().max(1);
        let most = self.pricing.target.limits().blocks.min(affordable.max(1));
        LANES.into_iter().filter(move |&lanes| lanes as usize <= most)
    }

    /// Each burst takes as long as its block or its links need, and then its messages fly.
    fn guess_us(&self, options: &Options) -> f64 {
        let Pricing { request, target, .. } = self.pricing;
        let costs = Costs::new(target.costs(), &request.topology, options.protocol);
        let chunk_bytes = self.candidate.chunk_bytes(request);
        let lane_bytes = chunk_bytes / f64::from(options.lanes);
        let tiles = (lane_bytes / f64::from(options.tile_bytes)).ceil();
        let moving_us = |chunks: u32| f64::from(chunks) * lane_bytes / costs.block_rate();
        let buffer_chunks = request.size as f64 / chunk_bytes;
        let blocks = options.lanes as usize;
        let mut total_us = costs.launch_us(blocks) + self.pricing.block_surcharge_us(blocks);
        let mut received = 0;
        for &Round { most_sent, most_received, duration, slowest_route } in &self.rounds {
            let (kind, latency_us) = slowest_route;
            let wire_us = time_us(request, buffer_chunks / duration) / costs.payload(kind);
            total_us += moving_us(most_sent.max(received)).max(wire_us);
            total_us += tiles * (costs.step_us() + costs.flight_us(kind, latency_us));
            received = most_received;
        }
        // Most programs have a step with many peers in every other burst.
        let wide_us = costs.wide_us() * self.rounds.len().div_ceil(2) as f64;
        total_us
            + moving_us(received)
            + tiles * (costs.step_us() + wide_us)
            + (tiles - 1.0) * costs.tile_us()
    }
}
