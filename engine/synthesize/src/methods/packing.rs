//! The search that trees and paths share: finer chunks and more hops, for as long as they pay.

use collsynth_model::Schedule;
use collsynth_target::Pricing;
use collsynth_target::bound::time_us;
use fastrand::Rng;
use itertools::Itertools;

use super::overlay::Overlay;
use super::prices::Prices;
use crate::divide;
use crate::search::{Candidate, Effort};

/// A load within this factor of the least possible is left as it is.
const CLOSE_ENOUGH: f64 = 1.005;
/// More hops stop being tried after this many tries that gained nothing.
const FRUITLESS_SLACKS: u32 = 2;
/// A load this far above the least possible gets twice as many tries.
const FAR: f64 = 1.1;
/// The most that fewer chunks and hops save: this factor, and this time on top.
const SIMPLER_SAVES: f64 = 1.02;
const SIMPLER_SAVES_US: f64 = 50.0;

/// A route for every chunk.
pub trait Routing: Clone {
    /// Offers each chunk a cheaper route, with at most `slack` hops more than the fewest.
    fn reroute(&mut self, prices: &mut Prices, slack: u32, rng: &mut Rng);
    /// About the edges that one `reroute` looks at.
    fn work_per_pass(&self) -> usize;
    /// One or more timings of these routes.
    fn schedules(&self) -> Vec<Schedule>;
}

pub struct Packing<'a> {
    pub pricing: &'a Pricing<'a>,
    pub overlay: &'a Overlay,
    pub effort: &'a Effort,
}

impl<'a> Packing<'a> {
    /// Tries each number of chunks in turn. `start` lays the first routes.
    pub fn search<R: Routing>(
        &self,
        ladder: impl Iterator<Item = u32>,
        start: impl Fn(u32, &mut Prices, &mut Rng) -> R,
    ) -> Vec<Candidate> {
        let mut rng = Rng::with_seed(self.effort.seed);
        let mut found: Vec<Candidate> = Vec::new();
        let mut work_left = self.effort.work;
        let collective = &self.pricing.request.collective;
        let limit = |chunks| self.pricing.limit.bandwidth.algbw_in_whole_chunks(collective, chunks);
        let ladder = ladder
            .map(|chunks| divide::runnable(chunks, self.pricing.request.most_chunks()))
            .dedup();
        let ladder: Vec<(u32, f64)> = ladder.map(|chunks| (chunks, limit(chunks))).collect();
        let best_algbw = ladder.iter().map(|&(_, algbw)| algbw).fold(0.0, f64::max);
        for (chunks, algbw) in
            ladder.into_iter().filter(|&(_, algbw)| self.could_compete(algbw, best_algbw))
        {
            // Loads are in chunks over GB/s.
            let floor = collective.parts() as f64 * f64::from(chunks) / algbw;
            if !found.is_empty() && (work_left == 0 || self.effort.is_over()) {
                break;
            }
            let is_worth_it = |found: &[Candidate]| {
                let gap = self.effort.gap;
                self.could_gain(found, best_algbw, gap) && self.could_gain(found, algbw, gap / 2.0)
            };
            if !is_worth_it(&found) {
                continue;
            }
            let mut prices = Prices::new(self.overlay, floor);
            let mut routing = start(chunks, &mut prices, &mut rng);
            let (mut least, mut fruitless) = (f64::INFINITY, 0);
            for slack in slacks(self.overlay.gpus()) {
                let (best, load) =
                    self.balance(&mut routing, &mut prices, floor, slack, &mut work_left, &mut rng);
                fruitless = if load * CLOSE_ENOUGH < least { 0 } else { fruitless + 1 };
                if fruitless == 0 {
                    least = load;
                    found.extend(
                        best.schedules().into_iter().map(|it| Candidate::new(self.pricing, it)),
                    );
                }
                let spent = work_left == 0 || self.effort.is_over();
                let settled = fruitless >= FRUITLESS_SLACKS
                    && (least < floor * FAR || fruitless >= 2 * FRUITLESS_SLACKS);
                if spent || settled || !is_worth_it(&found) {
                    break;
                }
            }
        }
        found
    }

    /// Whether a simpler schedule, whose links allow `algbw`, might beat one that reaches `best`.
    fn could_compete(&self, algbw: f64, best: f64) -> bool {
        let request = self.pricing.request;
        time_us(request, algbw) <= time_us(request, best) * SIMPLER_SAVES + SIMPLER_SAVES_US
    }

    /// Whether a schedule whose links allow `algbw` could be worth having beside those found.
    pub fn could_gain(&self, found: &[Candidate], algbw: f64, gap: f64) -> bool {
        let link_us = time_us(self.pricing.request, algbw);
        found.iter().all(|known| known.link_us - link_us > gap * known.ideal_us())
    }

    /// Reroutes until the load stops falling. Returns the best routes seen, and their load.
    fn balance<R: Routing>(
        &self,
        routing: &mut R,
        prices: &mut Prices,
        floor: f64,
        slack: u32,
        work_left: &mut usize,
        rng: &mut Rng,
    ) -> (R, f64) {
        let (mut best, mut least) = (routing.clone(), prices.busiest());
        // Small problems are lumpy and cheap, so they get more passes.
        let patience = (self.effort.work / 400 / routing.work_per_pass().max(1))
            .clamp(2, self.effort.patience);
        let mut stale = 0;
        while stale < patience
            && least > floor * CLOSE_ENOUGH
            && *work_left > 0
            && !self.effort.is_over()
        {
            prices.start_pass((floor * CLOSE_ENOUGH).max(least * 0.97));
            routing.reroute(prices, slack, rng);
            *work_left = work_left.saturating_sub(routing.work_per_pass());
            let load = prices.busiest();
            stale = if load * 1.002 < least { 0 } else { stale + 1 };
            if load < least * (1.0 - 1e-9) {
                (best, least) = (routing.clone(), load);
            }
        }
        (best, least)
    }
}

/// 0, 1, 2, 3, 5, 8, 12 and so on, while a route could be that much longer.
fn slacks(gpus: usize) -> impl Iterator<Item = u32> {
    let slacks = std::iter::successors(Some(0u32), |&slack| Some(slack + slack.div_ceil(2).max(1)));
    slacks.take_while(move |&slack| slack == 0 || (slack as usize) + 1 < gpus)
}
