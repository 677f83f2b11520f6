//! A schedule that waits to be tried, with the figures that need no compiling.

use collsynth_compile::{Traffic, one_shot};
use collsynth_model::{Peers, Request, Schedule};
use collsynth_simulate::least_time_us;
use collsynth_target::Pricing;
use collsynth_target::bound::time_us;

pub struct Candidate {
    pub schedule: Schedule,
    pub method: &'static str,
    pub joins_parts: bool,
    pub is_pipelined: bool,
    pub leaves_sum_order_open: bool,
    /// Whether the compiler is to take a hop off the schedule. The figures below are for what is left.
    pub is_one_shot: bool,
    pub chunks: u32,
    pub traffic: Traffic,
    /// How long the busiest link is busy.
    pub link_us: f64,
    /// The least time for its steps, at any size.
    pub latency_us: f64,
}

impl Candidate {
    pub fn new(pricing: &Pricing, schedule: Schedule) -> Self {
        let topology = &pricing.request.topology;
        let traffic = Traffic::of(&schedule, topology);
        let buffer_chunks = schedule.buffer_chunks() as f64;
        Self {
            link_us: time_us(pricing.request, buffer_chunks / traffic.busiest_link),
            latency_us: least_time_us(topology, traffic.steps(), pricing.target.costs()),
            chunks: schedule.chunks,
            schedule,
            is_one_shot: false,
            method: "",
            joins_parts: true,
            is_pipelined: false,
            leaves_sum_order_open: false,
            traffic,
        }
    }

    /// Whether the target has bursts here, and one block can have all of a rank's peers.
    pub fn fits_bursts(&self, pricing: &Pricing) -> bool {
        pricing.has_bursts() && self.traffic.most_peers() <= Peers::MOST
    }

    /// The same schedule with a hop less, if the target can run that.
    pub fn as_one_shot(&self, pricing: &Pricing) -> Option<Self> {
        let shorter = self
            .fits_bursts(pricing)
            .then(|| one_shot(&self.schedule, &pricing.request.topology))??;
        Some(Self {
            schedule: self.schedule.clone(),
            method: self.method,
            leaves_sum_order_open: self.leaves_sum_order_open,
            is_one_shot: true,
            ..Self::new(pricing, shorter)
        })
    }

    /// One with another's traffic would only use up trials.
    pub fn is_like(&self, other: &Self) -> bool {
        self.traffic.is_like(&other.traffic) && self.chunks == other.chunks
    }

    pub fn chunk_bytes(&self, request: &Request) -> f64 {
        request.size as f64 / (request.collective.parts() as f64 * f64::from(self.chunks))
    }

    /// Its time if nothing but links and hops cost any.
    pub fn ideal_us(&self) -> f64 {
        self.link_us + self.latency_us
    }
}
