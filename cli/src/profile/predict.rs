//! A workload on a topology: its load on the links, and what plans would save.

use anyhow::anyhow;
use collsynth_client::v1::PlanSummary;
use collsynth_formats::topology::subset;
use collsynth_model::{Collective, Kind, Request, Topology};
use collsynth_profile::{LinkLoad, Need, Workload, link_loads, weakened};
use collsynth_renumber::canonical;
use collsynth_simulate::predict_nccl;
use itertools::Itertools;
use serde::Serialize;

use super::Arguments;
use crate::failure::{Blame, Failure};
use crate::output::spinner;
use crate::service::block_on;

/// The needs that are priced and warmed: those that take NCCL longest.
const MOST_NEEDS: usize = 64;

/// Every time in it is predicted, and is the sum over the calls.
#[derive(Serialize)]
pub struct Prediction {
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
    /// With `--warm`, the plan on the server.
    pub plan_id: Option<String>,
}

pub fn predict(
    workload: &Workload,
    topology: &Topology,
    arguments: &Arguments,
) -> Result<Prediction, Failure> {
    if workload.gpus as usize > topology.gpus() {
        let (job, machine) = (workload.gpus, topology.gpus());
        return Err(anyhow!("the job has {job} GPUs and the topology only {machine}: add --nodes"))
            .bad_input();
    }
    topology.check_connected().bad_input()?;
    let links = workload.matrices.first().map_or(Vec::new(), |all| link_loads(all, topology));
    let timed = workload.needs.iter().filter_map(|need| Some((need, nccl_us(need, topology)?)));
    let timed = timed.sorted_by(|a, b| b.1.total_cmp(&a.1)).collect_vec();
    let with_link_at = |share| {
        let topology = weakened(topology, links.first()?.resource, share)?;
        timed.iter().map(|(need, _)| nccl_us(need, &topology)).sum()
    };
    let priced = &timed[..timed.len().min(MOST_NEEDS)];
    let requests = priced.iter().map(|(need, _)| {
        Ok(Request { runtime: arguments.runtime, ..request(need, topology).bad_input()? })
    });
    let plans = plans(&requests.collect::<Result<Vec<_>, Failure>>()?, arguments)?;
    let savings = priced.iter().zip(plans).map(|(&(need, nccl_us), plan)| {
        // The plan is priced at its size class, and NCCL at the calls' mean size.
        let predicted_us = nccl_us * plan.predicted_us / plan.nccl_us.unwrap_or(plan.predicted_us);
        let saving_us = if plan.use_nccl { 0.0 } else { nccl_us - predicted_us };
        let &Need { collective, gpus, max_size: size, calls, .. } = need;
        let plan_id = arguments.warm.then_some(plan.id);
        Saving { collective, gpus, size, calls, nccl_us, predicted_us, saving_us, plan_id }
    });
    let savings = savings.collect_vec();
    Ok(Prediction {
        nccl_us: timed.iter().map(|(_, us)| us).sum(),
        nccl_us_with_slow_link: with_link_at(0.5),
        nccl_us_with_failed_link: with_link_at(0.0),
        saving_us: savings.iter().map(|saving| saving.saving_us).sum(),
        savings,
        links,
        links_are_estimate: workload.matrices.first().is_some_and(|all| all.estimate),
    })
}

/// From the server with `--warm`, and else from the quick stage.
fn plans(requests: &[Request], arguments: &Arguments) -> Result<Vec<PlanSummary>, Failure> {
    let progress = spinner(String::new());
    let requests = requests.iter().zip(1..).map(|(request, number)| {
        progress.set_message(format!("planning {number} of {}", requests.len()));
        request
    });
    if arguments.warm {
        return block_on(async {
            let (client, mut plans) = (arguments.server.connect().await?, Vec::new());
            for request in requests {
                plans.push(client.request_plan(request, arguments.budget).await?.plan);
            }
            Ok(plans)
        });
    }
    let quick = |request| {
        let plan = collsynth_synthesize::quick(request).could_not_finish()?;
        let (predicted_us, nccl_us, use_nccl) = (plan.predicted_us, plan.nccl_us, plan.use_nccl());
        Ok(PlanSummary { predicted_us, nccl_us, use_nccl, ..PlanSummary::default() })
    };
    requests.map(quick).collect()
}

/// The request that a job with this need makes. A group of unknown ranks is taken to be the first.
fn request(need: &Need, topology: &Topology) -> anyhow::Result<Request> {
    let ranks = need.ranks.clone().unwrap_or_else(|| (0..need.gpus).collect());
    let group = subset(topology, &ranks.into_iter().map(|rank| rank as usize).collect_vec())?;
    let kind: Kind = need.collective.parse()?;
    let group = canonical(&group, need.root.map(|root| root as usize)).topology;
    Ok(Request::new(group, Collective::new(kind, need.gpus as usize, 0)?, need.max_size)?)
}

fn nccl_us(need: &Need, topology: &Topology) -> Option<f64> {
    let request = request(need, topology).ok()?;
    Some(
        predict_nccl(&request.topology, &request.collective, need.bytes / need.calls)?.time_us
            * need.calls as f64,
    )
}
