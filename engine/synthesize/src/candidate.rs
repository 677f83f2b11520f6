//! Schedules that wait to be judged, and the cheap figures that decide which are worth it.

use collsynth_bound::{Limit, time_us};
use collsynth_compile::Traffic;
use collsynth_model::{Request, Schedule};
use collsynth_simulate::least_time_us;

use crate::allowance::Allowance;
use crate::divide;

/// The most that fewer chunks and hops save: this factor, and this time on top.
const SIMPLER_SAVES: f64 = 1.02;
const SIMPLER_SAVES_US: f64 = 50.0;

/// A request, what its plan may take, and what no plan for it can beat.
pub struct Goal<'a> {
    pub request: &'a Request,
    pub allowance: Allowance,
    pub limit: Limit,
    /// The chunks of a part must divide this, for a runtime that cuts no chunk short.
    pub most_chunks: Option<u32>,
}

pub struct Candidate {
    pub schedule: Schedule,
    pub method: &'static str,
    pub traffic: Traffic,
    /// How long the busiest link is busy.
    pub link_us: f64,
    /// The least time for its steps, at any size.
    pub latency_us: f64,
}

impl Candidate {
    /// A rough guess, only for the order in which candidates are tried.
    pub fn guess_us(&self) -> f64 {
        self.link_us + self.latency_us
    }
}

impl<'a> Goal<'a> {
    pub fn new(request: &'a Request) -> Self {
        Self::within(request, Allowance::WHOLE_GPU)
    }

    pub fn within(request: &'a Request, allowance: Allowance) -> Self {
        let most_chunks = request.most_chunks();
        Self { request, allowance, limit: Limit::of(request), most_chunks }
    }

    /// Whether a part may have this many chunks.
    pub fn takes(&self, chunks: u32) -> bool {
        self.most_chunks.is_none_or(|most| most.is_multiple_of(chunks))
    }

    /// The candidate, or if the runtime would not run it, those nearest to it that it would.
    pub fn runnable(&self, candidate: Candidate, most_transfers: usize) -> Vec<Candidate> {
        match self.most_chunks {
            Some(most) if !self.takes(candidate.schedule.chunks) => self.candidates(
                divide::cuts(&candidate.schedule, most, most_transfers),
                candidate.method,
            ),
            _ => vec![candidate],
        }
    }

    pub fn candidate(&self, schedule: Schedule, method: &'static str) -> Candidate {
        let Request { topology, collective, .. } = self.request;
        let traffic = Traffic::of(&schedule, topology);
        let buffer_chunks = collective.parts() as f64 * f64::from(schedule.chunks);
        let link_us = time_us(self.request, buffer_chunks / traffic.busiest_link(topology));
        let latency_us = least_time_us(topology, traffic.steps());
        Candidate { schedule, method, traffic, link_us, latency_us }
    }

    pub fn candidates(&self, schedules: Vec<Schedule>, method: &'static str) -> Vec<Candidate> {
        schedules.into_iter().map(|schedule| self.candidate(schedule, method)).collect()
    }

    /// Whether a simpler schedule, whose links allow `algbw`, might beat one that reaches `best`.
    pub fn could_compete(&self, algbw: f64, best: f64) -> bool {
        time_us(self.request, algbw)
            <= time_us(self.request, best) * SIMPLER_SAVES + SIMPLER_SAVES_US
    }

    /// Whether a schedule whose links allow `algbw` could be worth having beside those found.
    pub fn could_gain(&self, found: &[Candidate], algbw: f64, gap: f64) -> bool {
        let link_us = time_us(self.request, algbw);
        found.iter().all(|known| known.link_us - link_us > gap * known.guess_us())
    }
}
