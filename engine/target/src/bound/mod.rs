//! Limits that no plan can pass.
//!
//! The bounds let data take any path through the switches, where a plan must keep to the hardware's
//! routes. So a bound is always safe, and on some machines no plan reaches it.

mod bandwidth;
mod cut;
mod distance;
mod flow;
mod lockstep;
mod partition;

pub use bandwidth::{Bound, bandwidth_bound};
use collsynth_model::Request;
use collsynth_simulate::least_time_us;

use crate::Target;

/// What no plan for a request can beat, at the rates that its links deliver.
#[derive(Clone)]
pub struct Limit {
    pub bandwidth: Bound,
    /// What the links alone allow.
    pub link_us: f64,
    pub time_us: f64,
    pub limited_by: String,
}

impl Limit {
    pub fn of(request: &Request, target: &dyn Target) -> Self {
        let Request { topology, collective, .. } = request;
        let bandwidth = bandwidth::bound_at(topology, topology.rates(), collective);
        let hops = bandwidth::least_hops(topology, collective);
        let link_us = time_us(request, bandwidth.algbw);
        let latency_us = least_time_us(topology, hops, target.costs());
        // Latency and bandwidth can overlap, so only the larger of the two is a bound.
        let limited_by = match hops {
            _ if link_us >= latency_us => bandwidth.limited_by.clone(),
            0 => "the kernel's launch".into(),
            1 => "the latency of a launch and 1 hop".into(),
            _ => format!("the latency of a launch and {hops} hops"),
        };
        Self { bandwidth, link_us, time_us: link_us.max(latency_us), limited_by }
    }
}

/// The time of the request's size at an algbw.
pub fn time_us(request: &Request, algbw: f64) -> f64 {
    request.size as f64 / (algbw * 1e3)
}
