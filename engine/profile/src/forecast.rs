//! A workload on a topology: its load on the links, and what plans would save.

use collsynth_model::{Collective, Kind, Request, Runtime, Topology};
use collsynth_renumber::canonical;
use collsynth_simulate::predict_nccl;
use collsynth_topology::subset;
use itertools::Itertools;
use serde::Serialize;

use crate::{LinkLoad, Need, Workload, link_loads, weakened};

/// The needs that are priced and warmed: those that take NCCL longest.
const MOST_NEEDS: usize = 64;

/// Every time in it is predicted, and is the sum over the calls.
#[derive(Serialize)]
pub struct Forecast {
    pub links: Vec<LinkLoad>,
    pub links_are_estimate: bool,
    pub nccl_us: f64,
    /// With the busiest link at half its speed, and without it. Absent if the job could not run.
    pub nccl_us_with_slow_link: Option<f64>,
    pub nccl_us_with_failed_link: Option<f64>,
    pub saving_us: f64,
    pub savings: Vec<Saving>,
}

#[derive(Serialize)]
pub struct Saving {
    pub collective: &'static str,
    pub gpus: u32,
    pub size: u64,
    pub calls: u64,
    pub nccl_us: f64,
    pub predicted_us: f64,
    /// 0 where NCCL is as good.
    pub saving_us: f64,
    /// The plan on a server.
    pub plan_id: Option<String>,
}

/// What a forecast needs to know of a plan.
pub struct Quote {
    pub predicted_us: f64,
    pub nccl_us: Option<f64>,
    pub use_nccl: bool,
    pub plan_id: Option<String>,
}

/// `quote` finds a plan for each request. The topology must hold the workload's GPUs.
pub fn forecast<E>(
    workload: &Workload,
    topology: &Topology,
    runtime: Runtime,
    quote: impl FnOnce(Vec<Request>) -> Result<Vec<Quote>, E>,
) -> Result<Forecast, E> {
    let links = workload.matrices.first().map_or(Vec::new(), |all| link_loads(all, topology));
    let timed = workload.needs.iter().filter_map(|need| Some((need, nccl_us(need, topology)?)));
    let timed = timed.sorted_by(|a, b| b.1.total_cmp(&a.1)).collect_vec();
    let with_link_at = |share| {
        let topology = weakened(topology, links.first()?.resource, share)?;
        timed.iter().map(|(need, _)| nccl_us(need, &topology)).sum()
    };
    let priced = &timed[..timed.len().min(MOST_NEEDS)];
    let requests = priced.iter().filter_map(|(need, _)| request(need, topology));
    let plans = quote(requests.map(|request| Request { runtime, ..request }).collect())?;
    let savings = priced.iter().zip(plans).map(|(&(need, nccl_us), plan)| {
        // The plan is priced at its size class, and NCCL at the calls' mean size.
        let predicted_us = nccl_us * plan.predicted_us / plan.nccl_us.unwrap_or(plan.predicted_us);
        let saving_us = if plan.use_nccl { 0.0 } else { nccl_us - predicted_us };
        let &Need { collective, gpus, max_size: size, calls, .. } = need;
        let plan_id = plan.plan_id;
        Saving { collective, gpus, size, calls, nccl_us, predicted_us, saving_us, plan_id }
    });
    let savings = savings.collect_vec();
    Ok(Forecast {
        nccl_us: timed.iter().map(|(_, us)| us).sum(),
        nccl_us_with_slow_link: with_link_at(0.5),
        nccl_us_with_failed_link: with_link_at(0.0),
        saving_us: savings.iter().map(|saving| saving.saving_us).sum(),
        savings,
        links,
        links_are_estimate: workload.matrices.first().is_some_and(|all| all.estimate),
    })
}

/// The request that a job with this need makes. A group of unknown ranks is taken to be the first.
fn request(need: &Need, topology: &Topology) -> Option<Request> {
    let ranks = need.ranks.clone().unwrap_or_else(|| (0..need.gpus).collect());
    let group =
        subset(topology, &ranks.into_iter().map(|rank| rank as usize).collect_vec()).ok()?;
    let kind: Kind = need.collective.parse().ok()?;
    let group = canonical(&group, need.root.map(|root| root as usize)).topology;
    Request::new(group, Collective::new(kind, need.gpus as usize, 0).ok()?, need.max_size).ok()
}

fn nccl_us(need: &Need, topology: &Topology) -> Option<f64> {
    let Request { topology, collective, .. } = request(need, topology)?;
    Some(predict_nccl(&topology, &collective, need.bytes / need.calls)?.time_us * need.calls as f64)
}
