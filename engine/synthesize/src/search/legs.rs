//! Which ways to compile a candidate into legs are worth trying.

use collsynth_compile::{LEG_SLACK, LegOptions, Options, Side};
use collsynth_model::{Kind, Legs, LinkKind, Protocol};
use collsynth_simulate::{Costs, Group};
use collsynth_target::Pricing;
use collsynth_target::bound::time_us;
use itertools::{Itertools, iproduct};

use super::candidate::Candidate;
use super::options::MOST_SPLIT_TRANSFERS;

const LANES: [u32; 9] = [1, 2, 4, 8, 12, 16, 24, 32, 64];
const SPLITS: [u32; 6] = [1, 2, 4, 8, 16, 32];
/// A launch with few steps does best with the first, and one with many with the second.
const PASSES: [u32; 2] = [256 << 10, 512 << 10];

/// The most promising options for each number of streams, with their guesses.
pub fn first_options(pricing: &Pricing, candidate: &Candidate) -> Vec<(Options, f64)> {
    let steps = Steps { pricing, candidate, sides: candidate.traffic.sides() };
    let base = pricing.target.options(pricing.request);
    let is_alltoall = pricing.request.collective.kind() == Kind::Alltoall;
    let best = |side_streams: u8| {
        let legs = Some(LegOptions { side_streams, packs: side_streams == 0 || is_alltoall });
        let splits = splits(candidate).take_while(|&split| split == 1 || side_streams > 0);
        let all =
            iproduct!(splits.collect_vec(), Protocol::SAFE, lanes(pricing).collect_vec(), PASSES);
        let all = all.map(|(split, protocol, lanes, tile_bytes)| Options {
            split,
            protocol,
            lanes,
            tile_bytes,
            legs,
            ..base
        });
        all.map(|it| (it, steps.guess_us(&it))).min_by(|a, b| a.1.total_cmp(&b.1))
    };
    (0..Legs::STREAMS as u8).filter_map(best).collect()
}

/// The options that differ from these in one choice. Each kind of change has its fixed place.
pub fn neighbours(
    pricing: &Pricing,
    candidate: &Candidate,
    from: Options,
    legs: LegOptions,
) -> Vec<Option<Options>> {
    let splits = || splits(candidate).filter(|_| legs.side_streams > 0);
    let other = Protocol::SAFE.into_iter().find(|&protocol| protocol != from.protocol);
    vec![
        PASSES
            .into_iter()
            .find(|&it| it != from.tile_bytes)
            .map(|tile_bytes| Options { tile_bytes, ..from }),
        lanes(pricing).find(|&more| more > from.lanes).map(|lanes| Options { lanes, ..from }),
        splits().find(|&more| more > from.split).map(|split| Options { split, ..from }),
        Some(Options { legs: Some(LegOptions { packs: !legs.packs, ..legs }), ..from }),
        lanes(pricing)
            .filter(|&fewer| fewer < from.lanes)
            .last()
            .map(|lanes| Options { lanes, ..from }),
        splits().filter(|&fewer| fewer < from.split).last().map(|split| Options { split, ..from }),
        other.map(|protocol| Options { protocol, ..from }),
    ]
}

fn lanes(pricing: &Pricing) -> impl Iterator<Item = u32> {
    let most = pricing.target.limits().blocks as u32;
    LANES.into_iter().map(move |lanes| lanes.min(most)).dedup().filter(|&lanes| lanes > 0)
}

fn splits(candidate: &Candidate) -> impl Iterator<Item = u32> {
    let most = MOST_SPLIT_TRANSFERS / candidate.traffic.transfers().max(1);
    let most = if candidate.is_pipelined { 1 } else { most };
    SPLITS.into_iter().take_while(move |&split| split == 1 || split as usize <= most)
}

struct Steps<'a> {
    pricing: &'a Pricing<'a>,
    candidate: &'a Candidate,
    sides: Vec<[Side; 2]>,
}

impl Steps<'_> {
    fn links_us(&self, side: &Side) -> f64 {
        let request = self.pricing.request;
        time_us(request, request.size as f64 / self.candidate.chunk_bytes(request) / side.duration)
    }

    /// The kernel's legs take one time together, and the network's another. Where they overlap, the
    /// shorter shows only while the pipeline fills.
    fn guess_us(&self, options: &Options) -> f64 {
        let side_streams = options.legs.map_or(0, |legs| legs.side_streams);
        let (kernel_us, network_us) =
            (self.kernel_us(options), self.network_us(options, side_streams));
        let has_both = |sides: &&[Side; 2]| sides.iter().all(|side| side.peers > 0);
        let depth = options.split as usize + self.sides.iter().filter(has_both).count();
        let wait_us = self.costs(options).host_launch_us();
        match side_streams {
            0 => kernel_us + network_us,
            _ => {
                kernel_us.max(network_us) + kernel_us.min(network_us) / depth as f64 + 2.0 * wait_us
            }
        }
    }

    fn costs(&self, options: &Options) -> Costs {
        Costs::new(self.pricing.target.costs(), &self.pricing.request.topology, options.protocol)
    }

    /// How many legs each of these steps stands for, where its pieces share them with other steps.
    fn legs_per_step(&self, side: usize, split: u32) -> f64 {
        let steps = self.sides.iter().filter(|sides| sides[side].peers > 0).count().max(1) as f64;
        let most = f64::from(split) + f64::from(LEG_SLACK) * self.sides.len() as f64;
        f64::from(split).min(most / steps)
    }

    fn kernel_us(&self, options: &Options) -> f64 {
        let (costs, lanes) = (self.costs(options), options.lanes as usize);
        let lane_bytes = self.candidate.chunk_bytes(self.pricing.request) / lanes as f64;
        let launches = self.legs_per_step(0, options.split);
        let may_add = f64::from(self.pricing.request.collective.kind().sums());
        let terms = self.sides.iter().map(|[_, between]| between.peers).max().unwrap_or(0);
        let adding_us =
            may_add * f64::from((terms + 1).next_power_of_two().ilog2()) * costs.step_us();
        let step_us = |side: &Side| {
            let bursts_us = side.chunks.map(|chunks| costs.burst_us(chunks.into()));
            let fixed_us =
                adding_us + bursts_us[0] + costs.flight_us(LinkKind::Nvlink, 0.0) + bursts_us[1];
            let [sent, received] = side.chunks.map(|chunks| f64::from(chunks) * lane_bytes);
            let passes = launches * (received / launches / f64::from(options.tile_bytes)).ceil();
            let lanes_us = passes * fixed_us + (sent + received) / costs.block_rate();
            let last_us = launches * (fixed_us + received / passes / costs.block_rate());
            let links_us = self.links_us(side) / costs.payload(LinkKind::Nvlink);
            launches * costs.launch_us(lanes) + lanes_us.max(links_us + last_us)
        };
        // What the network brings may have to be added, or copied.
        let arrivals =
            self.sides.iter().map(|[_, between]| f64::from(between.chunks[1]) * lane_bytes);
        let inside = self.sides.iter().map(|[inside, _]| inside).filter(|side| side.peers > 0);
        inside.map(step_us).sum::<f64>()
            + may_add * arrivals.sum::<f64>() / costs.copy_rate()
            + self.pricing.block_surcharge_us(lanes)
    }

    fn network_us(&self, options: &Options, side_streams: u8) -> f64 {
        let (request, split) = (self.pricing.request, f64::from(options.split));
        let groups = self.legs_per_step(1, options.split);
        let (mut links_us, mut fixed_us, mut posting_us, mut longest_us) = (0.0, 0.0, 0.0, 0.0_f64);
        for side in self.sides.iter().map(|[_, between]| between).filter(|side| side.peers > 0) {
            let bytes = f64::from(side.chunks[1]) * self.candidate.chunk_bytes(request) / split;
            let busy_us = |costs: &Costs| self.links_us(side) / costs.payload(LinkKind::Network);
            let message = bytes / f64::from(side.peers);
            let group = Group::fastest(&request.topology, bytes, message, |it| busy_us(it) / split);
            let own_us = group.fixed_us(side.peers);
            links_us += busy_us(&group.costs);
            posting_us += split * group.posting_us(side.peers);
            fixed_us += groups * own_us + (split - groups) * group.posting_us(side.peers);
            longest_us = longest_us.max(own_us);
        }
        let at_best_us = links_us.max(posting_us) + longest_us;
        at_best_us
            .max((links_us + fixed_us) / f64::from(side_streams.max(1)))
            .min(links_us + fixed_us)
    }
}
