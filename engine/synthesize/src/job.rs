//! Plans that can run inside a job, under NCCL's API.
//!
//! Such a plan is out of place, and has `either_placement`, `keeps_input` and `same_sum_order`. Its
//! blocks, FIFOs and scratch fit the job's [`Allowance`] at any size, and it is priced as it runs.

use collsynth_model::{Plan, Program, Protocol, Request, Runtime};
use collsynth_simulate::simulate;
use collsynth_verify::{Verified, verify};

use crate::allowance::Allowance;
use crate::candidate::{Candidate, Goal};
use crate::effort::Effort;
use crate::scale::check_scale;
use crate::stages::first_candidates;
use crate::{SynthesisError, check_method, judge};

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error("no plan was found that fits the limit on thread blocks, which is {0}")]
    NoPlan(usize),
    #[error("the plan's schedule does not fit the limit on thread blocks, which is {0}")]
    TooWide(usize),
    #[error("the plan {0}, and has no schedule to compile again")]
    Fixed(Misfit),
    #[error("the compiled plan {0}")]
    Miscompiled(Misfit),
    #[error(transparent)]
    Synthesis(#[from] SynthesisError),
}

/// Why a correct program cannot run in a job.
#[derive(Debug, thiserror::Error)]
pub enum Misfit {
    #[error("is right only if all ranks call in place, or only if none does")]
    Placement,
    #[error("overwrites its input")]
    OverwritesInput,
    #[error("adds in different orders on different ranks")]
    SumOrder,
    #[error("uses LL128")]
    Protocol,
    #[error("takes {blocks} thread blocks where the limit is {limit}")]
    Blocks { blocks: usize, limit: usize },
    #[error("has more scratch or longer messages than a job has room for")]
    Memory,
}

/// The quick stage for a job. The same arguments always give the same plan. The request's placement
/// and runtime are ignored.
pub fn quick_for_job(request: &Request, most_blocks: usize) -> Result<Verified<Plan>, JobError> {
    let request = for_job(request);
    check_method(&request)?;
    check_scale(&request)?;
    let goal = Goal::within(&request, Allowance::in_job(most_blocks));
    let candidates = first_candidates(&goal, &Effort::IN_JOB)?;
    best(&goal, candidates)?.ok_or(JobError::NoPlan(most_blocks))
}

/// Keeps the plan's program if a job can run it, with a smaller tile if need be. Otherwise
/// compiles its schedule again.
pub fn refit_for_job(
    plan: &Verified<Plan>,
    most_blocks: usize,
) -> Result<Verified<Plan>, JobError> {
    let request = for_job(&plan.request);
    let goal = Goal::within(&request, Allowance::in_job(most_blocks));
    let method = plan.method.clone();
    let refitted = match (fitting_tile(plan, goal.allowance), &plan.schedule) {
        (Ok(tile_bytes), _) => {
            let program = Program { tile_bytes, ..plan.program.clone() };
            let prediction = simulate(&program, &request.topology, request.size, request.runtime);
            let time_us = prediction.map_err(SynthesisError::from)?.time_us;
            let priced = goal.limit.plan(&request, program, &method, time_us);
            Plan { schedule: plan.schedule.clone(), layout: plan.layout, ..priced }
        }
        (Err(_), Some(schedule)) => {
            collsynth_compile::check(schedule, &request.topology).map_err(SynthesisError::from)?;
            let compiled = best(&goal, vec![goal.candidate(schedule.clone(), "")])?;
            Plan { method, ..compiled.ok_or(JobError::TooWide(most_blocks))?.into_inner() }
        }
        (Err(misfit), None) => return Err(JobError::Fixed(misfit)),
    };
    Ok(verify(refitted).map_err(SynthesisError::from)?)
}

fn for_job(request: &Request) -> Request {
    Request { in_place: false, runtime: Runtime::Agent, ..request.clone() }
}

fn best(goal: &Goal, candidates: Vec<Candidate>) -> Result<Option<Verified<Plan>>, JobError> {
    let Some(plan) = judge::best(goal, candidates, &Effort::IN_JOB, f64::INFINITY)? else {
        return Ok(None);
    };
    let plan = verify(plan).map_err(SynthesisError::from)?;
    fitting_tile(&plan, goal.allowance).map_err(JobError::Miscompiled)?;
    Ok(Some(plan))
}

/// The tile with which a job can run the plan's program.
fn fitting_tile(plan: &Verified<Plan>, allowance: Allowance) -> Result<u32, Misfit> {
    let (program, properties) = (&plan.program, plan.properties());
    let (blocks, limit) = (program.most_blocks_on_a_rank(), allowance.blocks);
    let conditions = [
        (properties.keeps_input, Misfit::OverwritesInput),
        (properties.either_placement, Misfit::Placement),
        (properties.same_sum_order, Misfit::SumOrder),
        (Protocol::SAFE.contains(&program.protocol), Misfit::Protocol),
        (blocks <= limit, Misfit::Blocks { blocks, limit }),
    ];
    match conditions.into_iter().find(|(holds, _)| !holds) {
        Some((_, misfit)) => Err(misfit),
        None => allowance.fitting_tile(program).ok_or(Misfit::Memory),
    }
}
