//! Plans that can run inside a job, under NCCL's API.
//!
//! Such a plan is out of place, and has `either_placement`, `keeps_input` and `same_sum_order`. Its
//! blocks, FIFOs and scratch fit the job's room at any size, and it is priced as it runs.

use collsynth_model::Request;
use collsynth_model::{Plan, Program, Protocol};
use collsynth_target::{Pricing, Target, in_job};
use collsynth_verify::{Verified, verify};

use crate::SynthesisError;
use crate::search::Effort;
use crate::stages::{compile_given, first_plan};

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
    let (request, target) = in_job(request, most_blocks);
    let (plan, _) = match first_plan(&request, &target, Effort::IN_JOB) {
        Err(SynthesisError::BeyondLimits(..)) => return Err(JobError::NoPlan(most_blocks)),
        found => found?,
    };
    fitted(&plan, &target).map_err(JobError::Miscompiled)?;
    Ok(plan)
}

/// Keeps the plan's program if a job can run it, with a smaller tile if need be. Otherwise
/// compiles its schedule again.
pub fn refit_for_job(
    plan: &Verified<Plan>,
    most_blocks: usize,
) -> Result<Verified<Plan>, JobError> {
    let (request, target) = in_job(&plan.request, most_blocks);
    let refitted = match (fitted(plan, &target), plan.schedule.clone()) {
        (Ok(program), schedule) => {
            let priced = Pricing::new(&request, &target).price(program, &plan.method);
            Plan { schedule, layout: plan.layout, ..priced.map_err(SynthesisError::from)? }
        }
        (Err(_), Some(schedule)) => {
            match compile_given(&request, &target, Effort::IN_JOB, schedule, &plan.method) {
                Err(SynthesisError::BeyondLimits(..)) => {
                    return Err(JobError::TooWide(most_blocks));
                }
                compiled => compiled?,
            }
        }
        (Err(misfit), None) => return Err(JobError::Fixed(misfit)),
    };
    let refitted = verify(refitted).map_err(|fault| SynthesisError::Target(fault.into()))?;
    fitted(&refitted, &target).map_err(JobError::Miscompiled)?;
    Ok(refitted)
}

/// The plan's program, with a tile with which a job can run it.
fn fitted(plan: &Verified<Plan>, target: &dyn Target) -> Result<Program, Misfit> {
    let (mut program, properties) = (plan.program.clone(), plan.properties());
    let (blocks, limit) = (program.most_blocks_on_a_rank(), target.limits().blocks);
    let conditions = [
        (properties.keeps_input, Misfit::OverwritesInput),
        (properties.either_placement, Misfit::Placement),
        (properties.same_sum_order, Misfit::SumOrder),
        (Protocol::SAFE.contains(&program.protocol), Misfit::Protocol),
        (blocks <= limit, Misfit::Blocks { blocks, limit }),
    ];
    match conditions.into_iter().find(|(holds, _)| !holds) {
        Some((_, misfit)) => Err(misfit),
        None => {
            target.fit(&mut program, &plan.request).map(|()| program).map_err(|_| Misfit::Memory)
        }
    }
}
